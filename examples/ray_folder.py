"""Classify a folder of pictures on a local Ray cluster.

    pip install ray
    python examples/ray_folder.py MODEL FOLDER LABELS

A model pickles, so it goes to the workers as any other value does. Each actor compiles it once, on arrival.

Even with its usage statistics off, Ray asks the cloud metadata addresses where it is running, unless the file
~/ray_bootstrap_config.yaml exists. One that holds only {} stops that.
"""

import os
import sys

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on the loopback address

import ray
from ray.util import ActorPool

import armlite
from armlite.tools.images import read_image
from armlite.tools.input_files import find_samples
from armlite.tools.labels import read_labels


@ray.remote(num_cpus=1)
class Classifier:
    def __init__(self, model):
        self.model = model

    def classify(self, path):
        (info,) = self.model.inputs.values()
        (scores,) = self.model.run(read_image(path, info), floats=True).values()
        return scores.ravel()


def main(model_path, folder, labels_path):
    model = armlite.optimize(armlite.load(model_path), threads=1)  # Ray gives each actor one core
    (output,) = model.outputs.values()
    labels = read_labels(labels_path, output.shape[-1])
    paths = [os.path.abspath(sample.title) for sample in find_samples([folder], list(model.inputs))]
    with ray.init(address="local", include_dashboard=False):
        shared = ray.put(model)
        workers = min(len(paths), int(ray.cluster_resources()["CPU"]))
        pool = ActorPool([Classifier.remote(shared) for _ in range(workers)])
        for path, scores in zip(paths, pool.map(lambda actor, path: actor.classify.remote(path), paths)):
            print(f"{os.path.basename(path)}: {labels[scores.argmax()]} ({scores.max():.2f})")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
