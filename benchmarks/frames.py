"""What it costs to turn a camera's BGR frame into a model's input: compiled into the model, and in NumPy.

    python benchmarks/frames.py MODEL...

Each way runs in turn on one thread. The times are medians of the thread's own clock, in milliseconds.
"""

import statistics
import sys
import time

import numpy as np

import armlite
from armlite.tools.frames import with_frames
from armlite.tools.images import PictureReader
from armlite.tools.images.scaling import Scaling, stored
from armlite.tools.ports import Layout

ROUNDS = 200


def measure(path: str) -> dict[str, float]:
    network = armlite.load(path)
    plain, framed = (armlite.optimize(each, threads=1) for each in (network, with_frames(network, "bgr")))
    (frame,), (info,) = framed.sample_inputs().values(), plain.inputs.values()
    scaling, axes = PictureReader(network).scaling, (0, 3, 1, 2) if Layout.of(info).planar else (0, 1, 2, 3)
    if scaling and axes[1] == 3:
        scaling = Scaling(scaling.mean[:, None, None], scaling.std[:, None, None])

    def convert() -> np.ndarray:
        return stored(np.ascontiguousarray(frame[..., ::-1].transpose(axes)), info, scaling)

    ready = convert()
    ways = {"alone": lambda: plain.run(ready), "compiled": lambda: framed.run(frame)}
    ways["NumPy"] = lambda: plain.run(convert())
    times = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            start = time.thread_time()
            way()
            times[name].append(time.thread_time() - start)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


if __name__ == "__main__":
    for model in sys.argv[1:] or sys.exit(__doc__):
        print(model, *(f"{name} {value:.2f}" for name, value in measure(model).items()), sep="  ")
