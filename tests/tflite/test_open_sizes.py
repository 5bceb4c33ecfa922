"""One model with open axes, at many sizes, beside a model that is fixed at each and beside LiteRT."""

import os
import random
import re

import numpy as np
import pytest

import armlite
from armlite.sizes import Dim
from support.onnx.open_sizes import Tracing, plans, resized
from support.tflite import cases_computing, cases_moving, cases_stablehlo
from support.tflite.formats import Maker, usual_format
from support.tflite.judge import assert_close, compiled, litert
from support.tflite.recurrent import BATCH, INPUTS, lstm_states, lstm_weights
from support.tflite.writer import SAME, TANH, Graph, Op, const, given, result, write

pytestmark = pytest.mark.filterwarnings("error::armlite.ArmliteWarning")
CASES = cases_computing.CASES | cases_moving.CASES | cases_stablehlo.CASES
RUNS = int(os.environ.get("ARMLITE_TEST_SEEDS", "5"))


def outcome(run):
    try:
        return list(run().values())
    except armlite.ArmliteError as error:
        return error


class Opened:
    """The graph's inputs are open as their `signature` says. Every tensor's rank is stated, as converters do."""

    def __init__(self, *graphs):
        self.data = write(*graphs)
        self.model = armlite.optimize(armlite.load(self.data), [Tracing], threads=1)

    def check(self, *arrays):
        """The results of a fixed model, or `None` where that is an error too."""
        shapes = {name: array.shape for name, array in zip(self.model.inputs, arrays)}
        wanted = outcome(lambda: compiled(self.data, shapes=shapes).run(*arrays))
        found = outcome(lambda: self.model.run(*arrays))
        self.model.reset_state()
        assert isinstance(found, list) == isinstance(wanted, list), (shapes, found, wanted)
        if not isinstance(found, list):
            return None
        for mine, reference in zip(found, wanted, strict=True):
            assert_close(mine, reference)
        return found

    def serves(self, *feeds, most_plans=2):
        """The first sizes get a plan of their own, and one more takes all the others, with LiteRT's answers."""
        for arrays in feeds:
            for mine, reference in zip(self.check(*arrays), litert(self.data)(*arrays), strict=True):
                assert_close(mine, reference)
        assert len(plans(self.model)) <= most_plans
        last = plans(self.model)[-1]
        assert last.tracer and not any(layer.type == "Deferred" for layer in last.layers)
        return last


def with_open_axes(op, lists_from_data=False):
    graph = Graph.around(op)
    for tensor, array in zip(graph.outputs, compiled(write(graph)).run(*graph.feeds).values()):
        tensor.shape, tensor.signature, tensor.fields = array.shape, (-1,) * array.ndim, {"has_rank": True}
    for tensor in graph.inputs[op.kind == "FILL" :]:  # whose first input sets the rank
        tensor.signature = (-1,) * len(tensor.shape)
    for tensor in op.inputs if lists_from_data else ():
        if tensor and tensor.is_constant and tensor.dtype == "int32" and tensor.scale is None and tensor.value.size:
            tensor.is_constant = False
    return Graph.around(op)


@pytest.mark.parametrize("kind", [kind for kind in CASES if not re.search("RANDOM|MULTINOMIAL|RNG", kind)])
def test_each_operator_at_many_sizes(kind):
    draw = random.Random(kind)
    for place, op in enumerate(CASES[kind](kind, Maker(usual_format(kind), 0))):
        graph = with_open_axes(op, lists_from_data=draw.random() < 0.3)
        opened, varies = Opened(graph), [bool(tensor.signature) for tensor in graph.inputs]
        opened.model._executor.plans._first_shapes = tuple(() for _ in varies)  # so that every run is traced
        assert opened.check(*graph.feeds) is not None
        assert opened.model._executor.plans._failures == 0
        for _ in range(RUNS if place < 3 else RUNS // 5):
            opened.check(*resized(graph.feeds, varies, draw))


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def open_input(*signature):
    return given(floats(*(4 if size < 0 else size for size in signature)), signature=signature)


def ranked(rank, dtype="float32"):
    return result(dtype, shape=(1,) * rank, signature=(-1,) * rank, fields={"has_rank": True})


def sizes_of(x, start, stop):
    """The operators that take part of a shape. The last one's output is that."""
    shape = result("int32", shape=(len(x.shape),))
    part = [shape, const([start]), const([stop]), const([1])]
    return [Op("SHAPE", [x], [shape], out_type=2), Op("STRIDED_SLICE", part, [result("int32", shape=(stop - start,))])]


@pytest.mark.parametrize(("corners", "centres"), [(False, False), (False, True), (True, False), (True, True)])
def test_nearest_resize_to_the_size_of_another_picture_rounds_as_litert_does(corners, centres):
    x, other = open_input(1, -1, -1, 2), open_input(1, -1, -1, 1)
    steps = sizes_of(other, 1, 3)
    options = {"align_corners": corners, "half_pixel_centers": centres}
    resize = Op("RESIZE_NEAREST_NEIGHBOR", [x, *steps[-1].outputs], [ranked(4)], **options)
    sides = [
        [2, 3, 4, 5],
        [3, 5, 7, 11],
        [1, 14, 9, 46],
        [26, 6, 22, 1],
        *np.random.default_rng(0).integers(1, 60, (12, 4)),
    ]
    feeds = [(floats(1, a, b, 2), floats(1, c, d, 1)) for a, b, c, d in sides]
    Opened(Graph([x, other], resize.outputs, [*steps, resize])).serves(*feeds)


def test_a_decoder_that_doubles_its_picture():
    x = open_input(-1, -1, -1, 2)
    steps = sizes_of(x, 0, 4)
    target = Op("MUL", [*steps[-1].outputs, const([1, 2, 2, 1])], [result("int32", shape=(4,))])
    sides = Op("SLICE", [*target.outputs, const([1]), const([2])], [result("int32", shape=(2,))])
    inputs = [*target.outputs, const(floats(2, 3, 3, 2)), x]
    spread = Op("TRANSPOSE_CONV", inputs, [ranked(4)], padding=SAME, stride_h=2, stride_w=2)
    nearest = Op("RESIZE_NEAREST_NEIGHBOR", [x, *sides.outputs], [ranked(4)], half_pixel_centers=True)
    total = Op("ADD", [*spread.outputs, *nearest.outputs], [ranked(4)])
    opened = Opened(Graph.around(*steps, target, sides, spread, nearest, total))
    graph = opened.serves(*([floats(*shape, 2)] for shape in [(1, 4, 4), (2, 3, 5), (1, 1, 1), (3, 8, 2)]))
    assert [layer.type for layer in graph.layers] == ["TransposeConv2d", "Resize", "Elementwise"]


def test_the_last_step_of_a_sequence():
    x = open_input(BATCH, -1, INPUTS)
    weights, _ = lstm_weights(Maker("float32", 0), ())
    lstm = Op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *weights, *lstm_states(())], [ranked(3)], fused_activation_function=TANH
    )
    cuts = [const([0, -1, 0]), const([0, 0, 0]), const([1, 1, 1])]
    last = Op("STRIDED_SLICE", [*lstm.outputs, *cuts], [ranked(2)], begin_mask=5, end_mask=5, shrink_axis_mask=2)
    opened = Opened(Graph.around(lstm, last))
    graph = opened.serves(*([floats(BATCH, steps, INPUTS)] for steps in (4, 6, 1, 2, 9)))
    assert not any(isinstance(size, Dim) for size in graph.results[0].shape)
    assert opened.check(floats(BATCH, 0, INPUTS)) is None


def test_sizes_from_data_serve_what_follows():
    x = open_input(-1)
    positive = Op("GREATER", [x, const(0.0)], [ranked(1, "bool")])
    places = Op("WHERE", positive.outputs, [ranked(2, "int64")])
    flat = Op("SQUEEZE", places.outputs, [ranked(1, "int64")], squeeze_dims=[1])
    kept = Op("GATHER", [x, *flat.outputs], [ranked(1)])
    whole = Op("CAST", kept.outputs, [ranked(1, "int32")])
    unique = Op("UNIQUE", whole.outputs, [ranked(1, "int32"), ranked(1, "int32")], idx_out_type=2)
    count = Op("SHAPE", unique.outputs[:1], [result("int32", shape=(1,))], out_type=2)
    sums = Op("UNSORTED_SEGMENT_SUM", [*kept.outputs, unique.outputs[1], *count.outputs], [ranked(1)])
    opened = Opened(Graph.around(positive, places, flat, kept, whole, unique, count, sums))
    opened.serves(*([floats(length) * 3] for length in (9, 30, 4, 17)), [np.float32([2])])
    assert opened.check(np.float32([-1, -2]))[0].shape == (0,)


def test_segment_sum_finds_its_count_in_the_run():
    x, ids = open_input(-1, 2), given(np.int32([0, 0, 1, 3]), signature=(-1,))
    feeds = [(floats(len(each), 2), np.int32(each)) for each in ([0, 0, 1, 2], [0], [0, 1, 1], [0, 1, 2, 3, 4])]
    Opened(Graph.around(Op("SEGMENT_SUM", [x, ids], [ranked(2)]))).serves(*feeds)


def test_a_slice_at_a_place_that_comes_from_data():
    x, start = open_input(-1, 3), given(np.int32([0]))
    row = Op("STRIDED_SLICE", [x, start, const([0]), const([1])], [ranked(1)], shrink_axis_mask=1)
    opened = Opened(Graph.around(row))
    opened.serves(*((floats(rows, 3), np.int32([index])) for rows, index in [(4, 1), (2, 0), (1, 0), (9, 8)]))
    assert opened.check(floats(3, 3), np.int32([-1]))[0].tolist() == floats(3, 3)[-1].tolist()
    assert opened.check(floats(3, 3), np.int32([3])) is None


def test_a_loop_whose_value_grows():
    def ports():
        return [ranked(1), ranked(1)]

    x, y = open_input(-1), open_input(-1)
    (grown, item), (seen, unused) = ports(), ports()
    length = Op("SHAPE", [seen], [result("int32", shape=(1,))], out_type=2)
    short = Op("LESS", [*length.outputs, const([20])], [result("bool", shape=(1,))])
    join = Op("CONCATENATION", [grown, item], [ranked(1)])
    loop = Op("WHILE", [x, y], ports(), cond_subgraph_index=1, body_subgraph_index=2)
    bodies = Graph([seen, unused], short.outputs, [length, short]), Graph([grown, item], [*join.outputs, item], [join])
    opened = Opened(Graph([x, y], loop.outputs[:1], [loop]), *bodies)
    opened.serves(*((floats(a), floats(b)) for a, b in [(4, 4), (2, 5), (1, 1), (25, 3), (7, 2)]))


def test_a_constant_shape_takes_only_the_batch_that_it_was_written_for():
    opened = Opened(Graph.around(Op("RESHAPE", [open_input(-1, -1, 3), const([1, -1, 6])], [ranked(3)])))
    opened.serves([floats(1, 4, 3)], [floats(1, 6, 3)], [floats(2, 3, 3)], [floats(4, 1, 3)])
    assert opened.check(floats(1, 3, 3)) is None
    assert opened.check(floats(0, 3, 3))[0].shape == (1, 0, 6)
