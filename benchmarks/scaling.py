"""How costs grow on the cpu backend: with the batch, the layers and the threads, and the arena.

python benchmarks/scaling.py batch MODEL      a model whose batch may vary, at 10 against 1
python benchmarks/scaling.py layers           optimising 2,000 layers against 200
python benchmarks/scaling.py threads MODEL    1, 2, 4 and 8 threads
python benchmarks/scaling.py arena MODEL...   working memory against the largest set of tensors alive at once
"""

import sys
from functools import partial
from pathlib import Path

import models
import numpy as np
from turns import median_times

import armlite
from armlite.optimizer.passes import tidy


def batch(path):
    model = armlite.optimize(armlite.load(path), ["cpu"], threads=1)
    single = model.sample_inputs()
    several = {name: np.repeat(array, 10, axis=0) for name, array in single.items()}
    one, ten = median_times([lambda: model.run(single), lambda: model.run(several)], rounds=9)
    print(f"batch 1: {one * 1e3:.1f} ms, batch 10: {ten * 1e3:.1f} ms, {ten / one:.1f}x")


def layers():
    def residual_chain(blocks):
        network, rng = armlite.Network(), np.random.default_rng(0)
        x = network.input("x", (1, 16, 16, 16))
        for _ in range(blocks):
            y = network.relu(network.depthwise_conv2d(x, rng.normal(size=(1, 3, 3, 16)), padding="same"))
            x = network.add(x, network.conv2d(y, rng.normal(size=(16, 1, 1, 16))))
        network.output(x)
        return lambda: armlite.optimize(network, ["cpu"], threads=1)

    kernels = residual_chain(10)()  # kept, so that neither size pays for compiling them
    few, many = median_times([residual_chain(50), residual_chain(500)], rounds=5)
    kernels.close()
    print(f"200 layers: {few:.3f} s, 2,000 layers: {many:.3f} s, {many / few:.1f}x")


def threads(path):
    network, times = armlite.load(path, models.shapes(path)), {}
    for count in (1, 2, 4, 8):
        model = armlite.optimize(network, ["cpu"], threads=count)
        inputs = model.sample_inputs()
        (times[count],) = median_times([partial(model.run, inputs)], rounds=41)
    print(path.name, *(f"{count}: {took * 1e3:.2f} ms ({times[1] / took:.1f}x)" for count, took in times.items()))


def arena(path):
    network = armlite.load(path, models.shapes(path))
    model = armlite.optimize(network, ["cpu"], threads=1)
    inputs = model.sample_inputs()
    graph = tidy(network.specialise({name: info.with_shape(inputs[name].shape) for name, info in model.inputs.items()}))
    born = dict.fromkeys(graph.sources, 0) | {t: n for n, layer in enumerate(graph.layers) for t in layer.outputs}
    dies = {t: n for n, layer in enumerate(graph.layers) for t in layer.inputs}
    dies |= dict.fromkeys(graph.results, len(graph.layers))
    alive = max(
        sum(tensor.info.nbytes for tensor, first in born.items() if first <= step <= dies.get(tensor, first))
        for step in range(len(graph.layers))
    )
    used = sum(model.explanation.working_bytes.values())
    print(f"{path.name}: arena {used:,} bytes, alive {alive:,}, {used / alive:.2f}x")


if __name__ == "__main__":
    if sys.argv[1:] == ["layers"]:
        layers()
    elif len(sys.argv) > 2 and (measure := {f.__name__: f for f in (batch, threads, arena)}.get(sys.argv[1])):
        for name in sys.argv[2:]:
            measure(Path(name))
    else:
        sys.exit(__doc__)
