"""Small backends for the tests of the plugin contract, and random graphs to put on them."""

import random

import numpy as np

from armlite import Network, layers
from armlite.backends import Backend, LayerRegistry, Memory, Rejected, Task, Workload
from armlite.layers import TYPES

SHAPE = (2, 3, 5)


class PlanarMemory(Memory):
    """Keeps the axes reversed and each byte inverted, after a header, so that a missing copy cannot go unseen."""

    alignment = 16
    HEADER = 24

    def __init__(self, name):
        self.name, self.arenas, self.moves = name, [], []

    def size(self, info):
        return self.HEADER + info.nbytes

    def allocate(self, nbytes):
        self.arenas.append(nbytes)
        return np.full(nbytes, 0xA5, np.uint8)

    def view(self, arena, offset, info):
        assert offset % self.alignment == 0 and offset + self.size(info) <= len(arena)
        return arena[offset : offset + self.size(info)]

    def scratch(self, arena, offset, nbytes):
        assert not nbytes or offset + nbytes <= len(arena)
        return arena[offset : offset + nbytes]

    def write(self, buffer, info, array):
        self.moves.append("write")
        self.store(buffer, array)

    def read(self, buffer, info, array):
        self.moves.append("read")
        array[...] = self.load(buffer, info)

    def store(self, buffer, array):
        buffer[: self.HEADER] = 0
        buffer[self.HEADER :] = ~np.frombuffer(array.T.tobytes(), np.uint8)

    def load(self, buffer, info):
        return (~buffer[self.HEADER :]).view(info.dtype).reshape(info.sizes[::-1]).T


class Interpreted(Workload):
    """Scribbles over its outputs and scratch before it reads anything, which exposes buffers that overlap."""

    scratch_bytes = 100

    def __init__(self, subgraph, memory):
        self.subgraph, self.memory = subgraph, memory

    def bind(self, inputs, outputs, scratch):
        subgraph, planar = self.subgraph, isinstance(self.memory, PlanarMemory)

        def run():
            for buffer in outputs:
                buffer[...] = 77
            values = {t: self.memory.load(b, t.info) if planar else b.copy() for t, b in zip(subgraph.inputs, inputs)}
            for layer in subgraph.layers:
                values.update(zip(layer.outputs, layer.evaluate(*(values.get(t, t.value) for t in layer.inputs))))
            for tensor, buffer in zip(subgraph.outputs, outputs):
                (self.memory.store if planar else np.copyto)(buffer, values[tensor])
            scratch[...] = 99

        return Task(run)


def toy(name, takes=lambda layer: True, memory=None, rejects=lambda layer, subgraph: False, **attributes):
    """A fusing backend. `compiled` lists the subgraphs that it accepted."""

    class Toy(Backend):
        contract, layers, compiled = 1, LayerRegistry(), []

        def refusal(self, layer):
            return None if takes(layer) else f"{name} does not like it"

        def compile(self, subgraph):
            if unwanted := [layer for layer in subgraph.layers if rejects(layer, subgraph)]:
                raise Rejected(dict.fromkeys(unwanted, f"{name} changed its mind"))
            self.compiled.append(subgraph)
            return Interpreted(subgraph, self.memory)

    return type(name, (Toy,), {"name": name, **({"memory": memory} if memory else {}), **attributes})


def layerwise(kind, function, **support):
    """A backend that runs one layer type as `function(layer, *arrays)`."""

    class Planted(Backend):
        name, contract, layers = "planted", 1, LayerRegistry()

    Planted.layers.register(kind, **support)(lambda layer: lambda *arrays: function(layer, *arrays))
    return Planted


def open_toy(name="open", takes=lambda layer: True, opens=lambda layer: True):
    """A backend that opts in to open sizes for the layers that it `opens`. `compiled` lists its subgraphs."""

    class Open(Backend):
        contract, open_sizes, compiled = 1, True, []
        layers = LayerRegistry()
        layers.register(*TYPES.values(), open_sizes=True)(lambda layer: layer.evaluate)

        def refusal(self, layer):
            is_taken = layer.is_static and layer.type not in ("If", "While") and takes(layer)
            return None if is_taken and (opens(layer) or not layer.is_open) else f"{name} does not like it"

        def compile(self, subgraph):
            self.compiled.append(subgraph)
            return super().compile(subgraph)

    return type(name, (Open,), {"name": name})


def spoiling(spoil, when, **attributes):
    """A backend that spoils the result of a layer, when `when(layer, subgraph)` says so."""

    class Faulty(Interpreted):
        def bind(self, inputs, outputs, scratch):
            def run():
                values = dict(zip(self.subgraph.inputs, inputs))
                for layer in self.subgraph.layers:
                    results = layer.evaluate(*(values.get(tensor, tensor.value) for tensor in layer.inputs))
                    values.update(zip(layer.outputs, map(spoil, results) if when(layer, self.subgraph) else results))
                for tensor, buffer in zip(self.subgraph.outputs, outputs):
                    buffer[...] = values[tensor]

            return Task(run)

    return toy("faulty", compile=lambda self, subgraph: Faulty(subgraph, self.memory), **attributes)


def named(*names):
    return lambda layer, *_: layer.name in names


def sine(network, x, name):
    """A layer that no pass folds into its neighbours."""
    return network.apply(layers.Unary(op="sin"), x, name=name)


def chain(*names):
    network = Network()
    x = network.input("x", SHAPE)
    for name in names:
        x = sine(network, x, name)
    network.output(x, "y")
    return network


def random_graph(seed, size=24):
    """Branches that part and meet, layers with two outputs, and outputs taken from the middle."""
    rng, network = random.Random(seed), Network()
    tensors = [network.input(name, SHAPE) for name in "ab"]
    for index in range(size):
        x, other, name = rng.choice(tensors[-5:]), rng.choice(tensors), f"n{index}"
        kind = rng.choice(["unary", "binary", "binary", "split"])
        if kind == "unary":
            tensors.append(network.apply(layers.Unary(op=rng.choice(["sin", "cos", "atan"])), x, name=name))
        elif kind == "binary":
            tensors.append(network.apply(layers.Elementwise(op=rng.choice(["sub", "atan2"])), x, other, name=name))
        else:
            left, right = network.split(x, (2, 3), -1, name=f"{name}/split")
            tensors.append(network.concat([right, sine(network, left, f"{name}/sine")], -1, name=name))
    for tensor in dict.fromkeys([*tensors[-2:], *rng.sample(tensors[2:], 2)]):
        network.output(tensor)
    return network


def assert_right(model, network, seed=0):
    """The model gives what the network's layers give when they are evaluated one by one."""
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(tensor.shape).astype(np.float32) for tensor in network.inputs.values()]
    for actual, expected in zip(model.run(*arrays).values(), network.evaluate(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def homes(model):
    return {record.layer: record.backend for record in model.placement}
