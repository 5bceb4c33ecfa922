"""Circle's own operators and types, against their definitions. The rest is shared with TFLite."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import armlite
from support.tflite.formats import Maker
from support.tflite.judge import assert_close, compiled, litert, outputs
from support.tflite.writer import RELU, Graph, Op, const, pack, result, write


def circle(op):
    return outputs(Graph.around(op), circle=True)[0]


def test_the_sample_gives_what_its_graph_gives_in_litert(models):
    data = (models / "conv_pool_sample_f32.circle").read_bytes()
    model = schema.ModelT.InitFromPackedBuf(data)
    model.version = 3
    x = Maker("float32", 0).x(1, 3, 224, 224).value
    for backend in "ref", "cpu":
        for found, wanted in zip(compiled(data, backend).run(x).values(), litert(pack(model))(x), strict=True):
            assert_close(found, wanted)


@pytest.mark.parametrize(("shape", "axes", "spread"), [((2, 4, 5, 3), (1, 2), (3,)), ((2, 3, 9), (2,), (3, 1))])
def test_instance_norm(shape, axes, spread):
    m = Maker("float32", 0)
    inputs = m.x(*shape), m.c(3), m.c(3)
    x, scale, offset = inputs[0].value, *(tensor.value.reshape(spread) for tensor in inputs[1:])
    wanted = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01) * scale + offset
    op = Op("INSTANCE_NORM", inputs, [result()], epsilon=0.01, fused_activation_function=RELU)
    assert_close(circle(op), np.maximum(wanted, 0))


def test_rms_norm():
    m = Maker("float32", 0)
    x, scale = m.x(2, 3, 8), m.c(8)
    wanted = x.value / np.sqrt(np.square(x.value).mean(-1, keepdims=True) + 0.1) * scale.value
    assert_close(circle(Op("RMS_NORM", [x, scale], [result()], epsilon=0.1)), wanted)


def test_rope_is_a_complex_rotation():
    m = Maker("float32", 0)
    x, angles = m.x(1, 2, 3, 8), m.x(1, 1, 3, 4).value
    tables = [const(np.tile(function(angles), 2)) for function in (np.sin, np.cos)]
    turned = (x.value[..., :4] + 1j * x.value[..., 4:]) * np.exp(1j * angles)
    assert_close(circle(Op("ROPE", [x, *tables], [result()], mode=0)), np.concatenate([turned.real, turned.imag], -1))


@pytest.mark.parametrize("return_sequences", [False, True])
def test_gru(return_sequences):
    m = Maker("float32", 0)
    inputs = [m.x(4, 1, 5), *(m.c(*shape, low=-1, high=1) for shape in ((9, 3), (9,), (9, 5), (9,), (1, 3)))]
    x, recurrent, recurrent_bias, weights, bias, state = (tensor.value for tensor in inputs)
    states = []
    for row in x:
        fed, back = row @ weights.T + bias, state @ recurrent.T + recurrent_bias
        update, reset = np.split(1 / (1 + np.exp(-(fed + back)[:, :6])), 2, axis=1)
        states.append(state := update * state + (1 - update) * np.tanh(fed[:, 6:] + reset * back[:, 6:]))
    found = circle(Op("GRU", inputs, [result()], return_sequences=return_sequences))
    assert_close(found, states if return_sequences else states[-1:])


def test_ggml_blocks():
    def row(dtype, *parts):
        table = const(np.frombuffer(b"".join(map(bytes, parts)), np.uint8), dtype=dtype, shape=(1, 32))
        return circle(Op("GATHER", [table, const(0)], [result()])).tolist()

    half, three = np.float16(0.5).tobytes(), np.float16(3).tobytes()
    assert row("ggml_q4_0", half, [0x9F] * 16) == [3.5] * 16 + [0.5] * 16
    assert row("ggml_q4_1", half, three, [0x9F] * 16) == [10.5] * 16 + [7.5] * 16
    assert row("ggml_q8_0", half, [254, 6] * 16) == row("ggml_q8_1", half, three, [254, 6] * 16) == [-1, 3] * 16


def test_unsupported_circle_operators_are_named():
    graph = Graph.around(Op("BCQ_GATHER", [Maker("float32", 0).x(2)], [result()]))
    with pytest.raises(armlite.ArmliteError, match="unsupported operators: BCQ_GATHER"):
        armlite.load(write(graph, circle=True))
