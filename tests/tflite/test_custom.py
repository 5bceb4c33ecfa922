"""The custom operators that armlite knows, and one that a plugin adds along with its layer type."""

import pickle
import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import armlite
from armlite.backends import discovery, hookimpl
from support.tflite.cases_other import detector
from support.tflite.formats import Maker
from support.tflite.judge import assert_agrees, assert_close, litert, outputs
from support.tflite.writer import Graph, Op, const, given, result, write


@pytest.mark.parametrize("backend", ["ref", "cpu"])
@pytest.mark.parametrize("format", ["float32", "quint8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"background": 0, "nms_score_threshold": 0.97},
        {"max_detections": 50},
        {"max_classes_per_detection": 2},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 1},
    ],
    ids=str,
)
def test_detection_post_process(options, format, backend):
    graph = Graph.around(detector(Maker(format, 1), **options))
    found, wanted = outputs(graph, backend), litert(write(graph))(*graph.feeds)
    assert_close(found[3], wanted[3])
    used = int(wanted[3][0]) * options.get("max_classes_per_detection", 1)  # LiteRT leaves the rest unwritten
    assert used > 1
    for mine, theirs in zip(found[:3], wanted):
        assert mine.shape == theirs.shape
        assert_close(mine[:, :used], theirs[:, :used])
        assert not mine[:, used:].any()


def test_detection_outputs_that_are_declared_as_scalars():
    op = detector(Maker("float32", 0))
    for output in op.outputs:
        output.fields = {"has_rank": True}
    assert [array.shape for array in outputs(Graph.around(op))] == [(1, 6, 4), (1, 6), (1, 6), (1,)]


@pytest.mark.parametrize(("custom", "message"), [(b"\x01\x02", "damaged"), (flexbuffers.Dumps({}), "lack max_det")])
def test_bad_detection_options(custom, message):
    op = detector(Maker("float32", 0))
    op.custom = bytes(custom)
    with pytest.raises(armlite.ArmliteError, match=message):
        armlite.load(write(Graph.around(op)))


@pytest.mark.parametrize(
    ("padding", "kernel", "strides"), [(1, (2, 2), (2, 2)), (2, (3, 2), (2, 1)), (1, (4, 4), (2, 2))]
)
def test_transposed_convolution_with_bias(padding, kernel, strides):
    m = Maker("float32", kernel)
    x = m.x(1, 4, 6, 3)
    sizes = [n * s if padding == 1 else (n - 1) * s + k for n, s, k in zip((4, 6), strides, kernel)]
    custom = struct.pack("<3i", padding, *strides[::-1])
    op = Op(
        "Convolution2DTransposeBias", [x, *m.weights(x, 2, *kernel, 3)], [result(shape=(1, *sizes, 2))], custom=custom
    )
    assert_agrees(op, kernels="AUTO")  # only XNNPACK has it


class Roll(armlite.layers.Descriptor):
    shift: int

    def infer(self, inputs):
        return inputs

    def evaluate(self, arrays, inputs, outputs):
        return [np.roll(arrays[0], self.shift)]


def lower_roll(graph, inputs, options, outputs):
    x, absent, times = inputs
    assert absent is None
    return [graph.apply(Roll(shift=options[0] * int(times.contents)), x, output=outputs[0])]


class Plugin:
    @hookimpl
    def armlite_operators(self, register):
        register("tflite", "Roll", lower_roll)


@pytest.mark.parametrize("make", [const, given], ids=["constant", "from data"])
def test_a_plugin_adds_an_operator_and_its_layer_type(make, request):
    graph = Graph.around(
        Op("Roll", [given(np.float32([1, 2, 3, 4, 5])), None, make(np.int32(2))], [result()], custom=b"\x02")
    )
    with pytest.raises(armlite.ArmliteError, match=r"Roll \(custom\); a plugin can add"):
        armlite.load(write(graph))
    discovery.register_plugin(plugin := Plugin())
    request.addfinalizer(lambda: discovery.unregister_plugin(plugin))
    network = pickle.loads(pickle.dumps(armlite.load(write(graph))))
    (rolled,) = armlite.optimize(network).run(*graph.feeds).values()
    assert rolled.tolist() == [2, 3, 4, 5, 1]


def lower_refold(graph, inputs, options, outputs):
    shape = outputs[0].sizes if outputs[0].ranked else (-1,)
    return [graph.apply(armlite.layers.Reshape(shape=shape), inputs[0], output=outputs[0])]


class Refolding:
    @hookimpl
    def armlite_operators(self, register):
        register("tflite", "Refold", lower_refold)


@pytest.mark.parametrize(
    ("declared", "shapes", "expected"), [((3, 2), None, (3, 2)), ((), None, (6,)), ((3, 2), {"t0": (4, 3)}, (12,))]
)
def test_a_plugin_gets_the_declared_shapes_while_they_hold(declared, shapes, expected, request):
    discovery.register_plugin(plugin := Refolding())
    request.addfinalizer(lambda: discovery.unregister_plugin(plugin))
    op = Op("Refold", [given(np.ones((2, 3), np.float32))], [result(shape=declared)], custom=b"")
    (output,) = armlite.load(write(Graph.around(op)), shapes).outputs.values()
    assert output.shape == expected
