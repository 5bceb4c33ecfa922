"""Generated code checks no bounds, so each of these must be refused as it enters a network."""

import pytest

from armlite import ArmliteError, Network, Quantization, TensorInfo
from armlite import layers as L


def floats(*shape):
    return TensorInfo(shape)


def ints(*shape):
    return TensorInfo(shape, "int32")


def stored(*shape, scale=0.5, axis=None):
    return TensorInfo(shape, "int8", Quantization(scale, 0, axis))


IMAGE, FILTERS, MATRIX = floats(1, 5, 5, 4), floats(6, 3, 3, 4), floats(2, 3)

CASES = [
    (L.Conv2d(), [floats(5, 5, 4), FILTERS], "rank 4"),
    (L.Conv2d(), [IMAGE, floats(6, 3, 3, 3)], "channels"),
    (L.Conv2d(), [IMAGE, floats(6, 7, 3, 4)], "does not fit"),
    (L.Conv2d(), [IMAGE, floats(6, 0, 3, 4)], "empty"),
    (L.Conv2d(), [IMAGE, FILTERS, floats(5)], "bias"),
    (L.Conv2d(), [IMAGE, FILTERS, ints(6)], "does not suit"),
    (L.Conv2d(dilations=(3, 1)), [IMAGE, FILTERS], "does not fit"),
    (L.Conv2d(strides=(1,)), [IMAGE, FILTERS], "2 entries"),
    (L.Conv2d(groups=4), [IMAGE, floats(6, 3, 3, 1)], "groups"),
    (L.Conv2d(clamp=(1, 0)), [IMAGE, FILTERS], "clamp"),
    (L.Conv2d(), [stored(1, 5, 5, 4), FILTERS], "cannot multiply"),
    (L.Conv2d(), [stored(1, 5, 5, 2), stored(6, 3, 3, 2, scale=[1, 2], axis=3)], "output channels"),
    (L.DepthwiseConv2d(), [IMAGE, floats(1, 3, 3, 6)], "do not divide"),
    (L.DepthwiseConv2d(), [IMAGE, floats(2, 3, 3, 4)], "first size"),
    (L.TransposeConv2d(padding=((4, 4), (0, 0))), [IMAGE, FILTERS], "leaves nothing"),
    (L.FullyConnected(), [MATRIX, floats(4, 2)], "differ"),
    (L.FullyConnected(), [floats(), floats(4, 1)], "scalar"),
    (L.MatMul(), [MATRIX, MATRIX], "inner sizes"),
    (L.MatMul(), [floats(2, 2, 3), floats(3, 3, 2)], "broadcast"),
    (L.Attention(heads=3, key_heads=2, scale=1), [floats(1, 2, 6)] * 3, "key heads"),
    (L.Attention(heads=2, scale=1), [floats(1, 2, 6), *[floats(1, 3, 2, 3)] * 2], "numbers of heads"),
    (L.Attention(heads=2, scale=1), [*[floats(1, 2, 6)] * 3, TensorInfo((2,), "int32")], "batch"),
    (L.Attention(heads=4, scale=1), [floats(1, 2, 6)] * 3, "heads"),
    (L.Attention(heads=2, scale=1), [*[floats(1, 2, 6)] * 3, floats(1, 3, 2, 2)], "mask"),
    (L.Pool2d(op="max", kernel=(6, 1)), [IMAGE], "does not fit"),
    (L.Pool2d(op="average", kernel=(2, 2)), [ints(1, 4, 4, 1)], "float or quantised"),
    (L.Elementwise(op="add"), [MATRIX, floats(2)], "broadcast"),
    (L.Elementwise(op="add"), [MATRIX, ints(2, 3)], "share a type"),
    (L.Elementwise(op="and"), [MATRIX, MATRIX], "not defined"),
    (L.Elementwise(op="less", clamp=(0, 1)), [MATRIX, MATRIX], "cannot be clamped"),
    (L.Elementwise(op="add"), [stored(2, scale=[1, 2], axis=0), stored(2)], "one scale"),
    (L.Select(), [MATRIX] * 3, "must be bool"),
    (L.Unary(op="exp"), [ints(2)], "not defined"),
    (L.Softmax(axis=2), [MATRIX], "axis 2"),
    (L.Normalize(op="layer"), [MATRIX, floats(4, 2, 3)], "broadcast"),
    (L.Reduce(op="any", axes=(0,)), [MATRIX], "not defined"),
    (L.ArgReduce(op="max", axis=0), [floats(0, 3)], "empty"),
    (L.Reshape(shape=(-1, -1)), [MATRIX], "only one"),
    (L.Reshape(shape=(4, -1)), [MATRIX], "cannot reshape"),
    (L.Reshape(shape=(0, -1)), [floats(0, 3)], "cannot reshape"),
    (L.Transpose(permutation=(0, 0)), [MATRIX], "does not permute"),
    (L.Pad(pads=((1, 1),)), [MATRIX], "rank 1"),
    (L.Pad(pads=((1, 1),), value=200), [stored(2)], "is no int8"),
    (L.Pad(pads=((1, 1),), mode="edge"), [floats(0)], "empty axis"),
    (L.Split(axis=1, parts=2), [MATRIX], "equal parts"),
    (L.Split(axis=1, parts=(4, -1)), [MATRIX], "add up"),
    (L.Concat(axis=0), [MATRIX, floats(2, 4)], "axis 1"),
    (L.Concat(axis=0), [stored(2), stored(2, scale=1)], "quantisation"),
    (L.Slice(slices=((0, 1, 0),)), [floats(2)], "step"),
    (L.Gather(), [MATRIX, floats(2)], "plain integers"),
    (L.GatherNd(), [MATRIX, ints(4, 3)], "do not fit"),
    (L.Dequantize(), [ints(2)], "must be quantised"),
    (L.Bitcast(dtype="int8"), [MATRIX], "differ in size"),
]


def add(descriptor, infos, output=None):
    n = Network()
    inputs = [n.input(f"x{index}", info) for index, info in enumerate(infos)]
    return n.apply_all(descriptor, *inputs, name="suspect", outputs=output and [output])


@pytest.mark.parametrize(("descriptor", "infos", "cause"), CASES, ids=[f"{c[0].label}: {c[2]}" for c in CASES])
def test_a_layer_that_cannot_take_its_inputs_is_refused_by_name(descriptor, infos, cause):
    with pytest.raises(ArmliteError, match=f"layer 'suspect'.*{cause}"):
        add(descriptor, infos)


@pytest.mark.parametrize(
    ("descriptor", "infos", "output"),
    [
        (L.Reshape(shape=(2,)), [stored(2)], stored(2, scale=1)),
        (L.Softmax(), [floats(2)], stored(2)),
        (L.Softmax(), [stored(2)], stored(2, scale=[1, 2], axis=0)),
        (L.FullyConnected(), [MATRIX, floats(4, 3)], floats(2, 5)),
        (L.FullyConnected(), [MATRIX, stored(4, 3)], stored(2, 4)),
    ],
)
def test_an_output_that_the_layer_cannot_give_is_refused(descriptor, infos, output):
    with pytest.raises(ArmliteError, match="layer 'suspect'"):
        add(descriptor, infos, output)


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.Conv2d(strides=(0, 1)),
        lambda: L.Conv2d(padding="full"),
        lambda: L.Pad(pads=((-1, 0),)),
        lambda: L.Unary(op="relu7"),
        lambda: L.Split(axis=0, parts=0),
        lambda: L.Reshape(),
    ],
)
def test_bad_fields_are_refused(make):
    with pytest.raises(ArmliteError, match="invalid"):
        make()
