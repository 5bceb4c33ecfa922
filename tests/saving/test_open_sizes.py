"""Sizes that are open stay open, whether a file, a builder or a backend's subgraph has them."""

import numpy as np
import onnx
import pytest

import armlite
from armlite import Network, Quantization, layers
from armlite.optimizer.passes import tidy
from armlite.planning.tracing import traced
from support.onnx.models import load, parsed
from support.onnx.saving import as_subgraph, assert_alike, assert_kept, in_onnxruntime, saved
from support.tflite.writer import SAME, Graph, Op, const, given, result, write

pytestmark = pytest.mark.filterwarnings("error::armlite.ArmliteWarning")
PICTURES = [(1, 4, 4, 2), (2, 3, 5, 2), (1, 1, 1, 2), (3, 9, 2, 2)]


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ports(model):
    sizes = lambda port: [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]  # noqa: E731
    return [(port.name, sizes(port)) for port in (*model.graph.input, *model.graph.output)]


SOURCES = {
    "shapes": (17, """
        s = Shape(x)  zero = Constant<value_ints=[0]>()  two = Constant<value_ints=[2]>()
        heads = Constant<value_ints=[2, 2]>()  front = Slice(s, zero, two)  wide = Concat<axis=0>(front, heads)
        r = Reshape(x, wide)  t = Transpose<perm=[0, 1, 3, 2]>(r)  u = Unsqueeze(t, zero)  y = Reshape(u, s)"""),
    "old softmax": (11, "y = Softmax<axis=1>(x)"),
    "attributes of old": (9, """
        s = Shape(x)  r = Reshape(x, s)  u = Unsqueeze<axes=[0]>(r)  q = Squeeze(u)  back = Reshape(q, s)
        c = Clip<min=-0.5, max=0.5>(q)  d = Reshape(c, s)  y = Add(d, back)"""),
    "scan": (17, """
        start = ReduceSum<keepdims=0>(x)
        last, y = Scan<num_scan_inputs=1, scan_input_directions=[1], body=step(float old, float[n, 4] row) => (
            float new, float[n, 4] item) { t = ReduceSum<keepdims=0>(row)  new = Add(old, t)  item = Mul(row, new) }
        >(start, x)"""),
    "sequence": (17, """
        items = SplitToSequence<axis=1>(x)  more = SequenceInsert(items, x)  last = Constant<value_int=-1>()
        y = SequenceAt(more, last)"""),
}  # fmt: skip


@pytest.mark.parametrize("name", SOURCES)
def test_operators_that_wait_for_their_shapes(name):
    opset, text = SOURCES[name]
    model = parsed(f"g (float[batch, tokens, 4] x) => (float[batch, tokens, 4] y) {{ {text} }}", opset)
    network = load(model)
    assert any(layer.type == "Deferred" for layer in network.layers)
    data, original = saved(network), in_onnxruntime(model.SerializeToString())
    assert [sizes[:2] for _, sizes in ports(onnx.load_from_string(data))] == [["batch", "tokens"]] * 2
    theirs, again = in_onnxruntime(data), armlite.optimize(armlite.load(data), ["ref"])
    for x in (floats(1, 1, 4), floats(2, 5, 4), floats(3, 2, 4)):
        for found in (theirs(x), again.run(x).values()):
            assert_alike(network, found, original(x), [x])


def open_picture():
    x, shape = given(floats(1, 4, 4, 2), signature=(-1, -1, -1, 2)), result("int32", shape=(4,))
    return x, shape, Op("SHAPE", [x], [shape], out_type=2)


def ranked():
    return result(shape=(1,) * 4, signature=(-1,) * 4, fields={"has_rank": True})


def test_a_tflite_decoder_that_computes_its_shapes():
    x, shape, first = open_picture()
    target = Op("MUL", [shape, const([1, 2, 2, 1])], [result("int32", shape=(4,))])
    sides = Op("SLICE", [*target.outputs, const([1]), const([2])], [result("int32", shape=(2,))])
    inputs = [*target.outputs, const(floats(2, 3, 3, 2)), x]
    spread = Op("TRANSPOSE_CONV", inputs, [ranked()], padding=SAME, stride_h=2, stride_w=2)
    nearest = Op("RESIZE_NEAREST_NEIGHBOR", [x, *sides.outputs], [ranked()], half_pixel_centers=True)
    total = Op("ADD", [*spread.outputs, *nearest.outputs], [ranked()])
    network = armlite.load(write(Graph.around(first, target, sides, spread, nearest, total)))
    assert_kept(network, *([floats(*shape)] for shape in PICTURES))


def test_what_is_taken_for_granted_is_said_and_checked():
    x = given(floats(1, 4, 1), signature=(1, -1, -1))
    network = armlite.load(write(Graph.around(Op("SQUEEZE", [x], [result()]))))
    with pytest.warns(armlite.ArmliteWarning, match="takes only sizes for which"):
        theirs = in_onnxruntime(saved(network))
    assert theirs(floats(1, 6, 1))[0].shape == (6,)
    with pytest.raises(Exception, match="was saved for"):
        theirs(floats(1, 1, 1))


@pytest.mark.parametrize(
    "window", [{"strides": 2}, {"strides": 2, "dilations": 2}, {"strides": 4}, {"strides": 4, "padding": "same_lower"}]
)
def test_same_padding_follows_the_size(window):
    network, window = Network(), {"padding": "same", **window}
    x = network.input("x", (None, None, None, 2))
    network.output(network.conv2d(x, floats(3, 3, 3, 2), **window))
    network.output(network.average_pool(x, 3, **window))
    network.output(network.pad(x, [(0, 0), (5, 2), (0, 3), (0, 0)], mode="symmetric"))
    assert_kept(network, *([floats(*shape)] for shape in PICTURES))


def test_a_quantised_resize_with_an_open_batch():
    network = Network()
    x = network.input("x", (None, 3, 3, 2), "int8", Quantization(0.1, 2))
    network.output(network.apply(layers.Resize(op="linear", sizes=(None, 6, 5, None)), x))
    assert_kept(network, *([(floats(batch, 3, 3, 2) * 30).astype(np.int8)] for batch in (1, 3)))


def test_a_subgraph_whose_sizes_are_expressions():
    text = """g (float[a, b, 4] x) => (float[c, d] y) {
        s = Shape(x)  one = Constant<value_ints=[1]>()  zero = Constant<value_ints=[0]>()
        two = Constant<value_ints=[2]>()
        b = Gather(s, one)  half = Div(b, two)  front = Slice(x, zero, half, one)  repeats = Concat<axis=0>(one, b, one)
        tiled = Tile(front, repeats)  y = Flatten<axis=1>(tiled)
    }"""
    graph = tidy(traced(load(parsed(text)), ((3, 6, 4),), {(0, 0): "a", (0, 1): "b"}, {}))
    assert as_subgraph(graph).is_open
    assert_kept(graph, *([floats(*shape, 4)] for shape in [(3, 6), (2, 9), (5, 4)]), what=as_subgraph(graph))
