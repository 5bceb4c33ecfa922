"""An operator whose inputs or attributes do not suit it is refused by a check, and not by some other exception."""

import contextlib
import random

import numpy as np
import onnx
from onnx import numpy_helper

import armlite
from support.onnx import node_cases

EXTREMES = (0, -1, 1, 3, -7, 2**31, 2**63 - 1, -(2**63))


def spoilt_array(array, rng):
    ways = [
        lambda: array.ravel(),
        lambda: array[None],
        lambda: np.resize(array, ()),
        lambda: np.resize(array, [max(size + rng.choice((-1, 0, 1)), 0) for size in array.shape]),
        lambda: np.resize(array, [size * rng.randrange(2) for size in array.shape]),
        lambda: np.resize(array, array.shape[1:]),
        lambda: array.astype(rng.choice(("float32", "int64", "uint8", "bool", "float16", "complex64"))),
        lambda: np.full(array.shape, rng.choice((*EXTREMES, np.inf, np.nan))).astype(array.dtype),
    ]
    return np.asarray(rng.choice(ways)())


def spoilt(model, arrays, rng):
    """The model of one node with something wrong. Some inputs become constants, and some sizes unknown."""
    model, arrays = onnx.ModelProto.FromString(model.SerializeToString()), list(arrays)
    node = model.graph.node[0]
    for _ in range(rng.choice((1, 1, 2))):
        roll = rng.random()
        if roll < 0.25 and node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i, attribute.f = rng.choice(EXTREMES), rng.choice((0, -1, np.inf, np.nan))
            attribute.ints[:] = rng.choice(
                [attribute.ints[1:], [*attribute.ints, 1], [attribute.i, *attribute.ints[1:]]]
            )
        elif roll < 0.3 and node.input:
            node.input.pop()
        elif arrays:
            index = rng.randrange(len(arrays))
            arrays[index] = spoilt_array(arrays[index], rng)
    for index, (port, array) in enumerate(zip(model.graph.input, arrays)):
        tensor, roll = numpy_helper.from_array(array, port.name), rng.random()
        shape = [None] * array.ndim if roll > 0.85 else array.shape
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.data_type, shape))
        if roll < (0.7 if index else 0.1):
            model.graph.initializer.append(tensor)
    return model


def test_spoilt_node_cases(monkeypatch):
    monkeypatch.setattr(armlite.limits, "tensor_bytes", 1 << 22)
    monkeypatch.setattr(armlite.limits, "loop_iterations", 50)
    rng, loaded = random.Random(0), 0
    for case in node_cases.cases():
        with np.errstate(all="ignore"):
            model = spoilt(case.model, node_cases.arrays(case.data_sets[0][0]), rng)
        with contextlib.suppress(armlite.ArmliteError):
            armlite.load(model.SerializeToString())
            loaded += 1
    assert 0.2 < loaded / len(node_cases.cases()) < 0.8
