"""LSTM, RNN and SVDF against LiteRT, over several runs so that the state counts."""

import numpy as np
import pytest

import armlite
from support.tflite.formats import Maker
from support.tflite.judge import assert_agrees, assert_close, compiled, litert, outputs
from support.tflite.recurrent import BATCH, INPUTS, STEPS, UNITS, integer_lstm, lstm_states, lstm_weights, matrix
from support.tflite.writer import RELU, RELU6, TANH, Graph, Op, const, given, result, variable, write

VARIANTS = [(), ("cifg",), ("peephole",), ("projection",), ("cifg", "peephole", "projection", "norm"), ("norm",)]
FORMATS = ["float", "symmetric", "asymmetric"]


def agrees(op, format):
    # Dynamic range rounds every step's state to 8 bits, and a tie may fall the other way.
    op.options["asymmetric_quantize_inputs"] = format == "asymmetric"
    assert_agrees(op, runs=3, tolerance=2e-5 if format == "float" else 1e-2)


def sequence(m, time_major, width=INPUTS):
    return m.x(*((STEPS, BATCH) if time_major else (BATCH, STEPS)), width, low=-1, high=1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("features", VARIANTS, ids="-".join)
@pytest.mark.parametrize("kind", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_lstm(kind, features, format):
    m = Maker("float32", features)
    options = {"fused_activation_function": TANH, "cell_clip": m.pick(0, 0.7), "proj_clip": m.pick(0, 0.3)}
    options |= {} if kind == "LSTM" else {"time_major": "cifg" in features}
    x = m.x(BATCH, INPUTS) if kind == "LSTM" else sequence(m, options["time_major"])
    weights, norms = lstm_weights(m, features, format != "float")
    agrees(Op(kind, [x, *weights, *lstm_states(features), *norms], [result()], **options), format)


@pytest.mark.parametrize("activation", [RELU, RELU6])
def test_lstm_with_another_activation_and_twenty_inputs(activation):
    m = Maker("float32", activation)
    inputs = [sequence(m, False), *lstm_weights(m, ())[0], *lstm_states(())]
    agrees(Op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result()], fused_activation_function=activation), "float")


def test_a_state_that_starts_from_float16_carries_from_run_to_run():
    m, states = Maker("float32", 0), lstm_states(())
    starts = [Op("DEQUANTIZE", [const(m.values(state.shape, -1, 1).astype(np.float16))], [state]) for state in states]
    inputs = [sequence(m, False), *lstm_weights(m, ())[0], *states]
    lstm = Op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result()], fused_activation_function=TANH)
    assert_agrees(*starts, lstm, runs=3)


def test_lstm_with_diagonal_recurrent_weights():
    m = Maker("float32", 0)
    weights, norms = lstm_weights(m, ())
    weights[4:8] = [m.c(UNITS, low=-1, high=1) for _ in range(4)]
    options = {"fused_activation_function": TANH, "diagonal_recurrent_tensors": True}
    inputs = [sequence(m, False), *weights, *lstm_states(()), *norms]
    agrees(Op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result()], **options), "float")


# With a projection, LiteRT's integer peepholes take the wrong size, so the two are held to it separately.
@pytest.mark.parametrize("cell_bits", [9, 11, 15])
@pytest.mark.parametrize(
    "features", [*VARIANTS[:4], ("cifg", "projection", "norm"), ("peephole", "norm")], ids="-".join
)
@pytest.mark.parametrize("kind", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_integer_lstm_gives_the_same_bytes(kind, features, cell_bits):
    op = integer_lstm(kind, features, cell_bits)
    model = assert_agrees(op, runs=4, steps=0)
    assert len(np.unique(next(iter(model.run(op.inputs[0].value).values())))) > 4


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_integer_lstm_with_a_cell_finer_than_litert_can_squash(backend):
    """The converter picks such a scale for a cell that stays under 1/2."""
    graphs = [Graph.around(integer_lstm("LSTM", (), 15)) for _ in range(2)]
    graphs[1].operators[0].inputs[19].scale = 2.0**-16
    for graph in graphs:
        graph.operators[0].options["cell_clip"] = 0.45
    coarse, fine = (outputs(graph, backend)[0] for graph in graphs)
    assert len(np.unique(coarse)) > 4
    assert_close(fine, coarse, steps=1)


@pytest.mark.parametrize("format", ["float32", "quint8"])
def test_basic_lstm_cell(format):
    m = Maker(format, 0)
    x, previous = (given(m.values((2, n), -1, 1), *((1 / 128, 128) if m.is_quantised else ())) for n in (3, 4))
    weights, bias = m.weights(x, 16, 7)
    cell = given(m.rng.integers(-4000, 4000, (2, 4), np.int16), 2.0**-11) if m.is_quantised else m.x(2, 4)
    hidden, joined = (result(x.dtype, x.scale, x.zero_point) for _ in range(2))
    outputs = [hidden, result(cell.dtype, cell.scale), joined, result(cell.dtype, cell.scale and 2.0**-12)]
    op = Op("LSTM", [x, previous, weights, bias, cell], outputs, kernel_type=1, fused_activation_function=TANH)
    assert_agrees(Graph([x, previous, cell], outputs[:1], [op]))


# Batch first, LiteRT strays outside its buffers with merged outputs or an auxiliary input.
BOTH_WAYS = [(False, False, None), (True, True, None), (False, True, "weighted"), (True, True, "backward")]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("merge", "time_major", "auxiliary"), BOTH_WAYS)
def test_bidirectional_lstm(merge, time_major, auxiliary, format):
    m, hybrid = Maker("float32", merge), format != "float"
    features = ("cifg", "peephole", "projection") if merge and not auxiliary else ()
    weights = [tensor for _ in range(2) for tensor in lstm_weights(m, features, hybrid)[0]]
    extra = [matrix(m, UNITS, INPUTS, hybrid) if auxiliary == "weighted" else None for _ in range(8)]
    states = [*lstm_states(features), *lstm_states(features)]
    inputs = [sequence(m, time_major), *weights, *states, auxiliary and sequence(m, time_major), *extra]
    options = {"fused_activation_function": TANH, "merge_outputs": merge, "time_major": time_major}
    agrees(Op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result() for _ in range(2 - merge)], **options), format)


def rnn_operands(m, hybrid):
    return [matrix(m, UNITS, INPUTS, hybrid), matrix(m, UNITS, UNITS, hybrid), m.c(UNITS), variable((BATCH, UNITS))]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("time_major", [None, False, True])
def test_rnn(time_major, format):
    m = Maker("float32", time_major)
    operands = rnn_operands(m, format != "float")
    if time_major is None:
        agrees(Op("RNN", [m.x(BATCH, INPUTS), *operands], [result()], fused_activation_function=RELU), format)
    else:
        options = {"fused_activation_function": TANH, "time_major": time_major}
        agrees(Op("UNIDIRECTIONAL_SEQUENCE_RNN", [sequence(m, time_major), *operands], [result()], **options), format)


@pytest.mark.parametrize(
    ("merge", "time_major", "auxiliary", "format"),
    # Time first, LiteRT's dynamic-range kernel crashes.
    [
        *((*layout, "float") for layout in BOTH_WAYS),
        (False, False, None, "symmetric"),
        (True, False, None, "asymmetric"),
    ],
)
def test_bidirectional_rnn(merge, time_major, auxiliary, format):
    m, hybrid = Maker("float32", merge), format != "float"
    extra = [matrix(m, UNITS, INPUTS, hybrid) if auxiliary == "weighted" else None for _ in range(2)]
    operands = [*rnn_operands(m, hybrid), *rnn_operands(m, hybrid), auxiliary and sequence(m, time_major), *extra]
    options = {"fused_activation_function": TANH, "merge_outputs": merge, "time_major": time_major}
    outputs = [result() for _ in range(2 - merge)]
    agrees(Op("BIDIRECTIONAL_SEQUENCE_RNN", [sequence(m, time_major), *operands], outputs, **options), format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rank", [1, 2])
def test_svdf(rank, format):
    m, hybrid = Maker("float32", rank), format != "float"
    weights = [matrix(m, 6, INPUTS, hybrid), matrix(m, 6, 2, hybrid), m.c(6 // rank) if rank == 2 else None]
    inputs = [m.x(BATCH, INPUTS), *weights, variable((BATCH, 12))]
    agrees(Op("SVDF", inputs, [result()], rank=rank, fused_activation_function=RELU), format)


def test_integer_svdf():
    m = Maker("qint8", 0)
    by_age, state = m.symmetric(6, 3, dtype="int16"), variable((BATCH, 18), "int16", 1e-3)
    bias = const(m.rng.integers(-(10**7), 10**7, 3, np.int32), 1e-3 * by_age.scale)
    inputs = [m.x(BATCH, INPUTS), m.symmetric(6, INPUTS), by_age, bias, state]
    assert_agrees(Op("SVDF", inputs, [m.y(-4, 4)], rank=2, fused_activation_function=RELU), runs=5)


def test_reset_state_returns_to_the_zero_point():
    graph = Graph.around(integer_lstm("LSTM", (), 11))
    model = compiled(write(graph))
    first, second = (list(model.run(*graph.feeds).values()) for _ in range(2))
    model.reset_state()
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(list(model.run(*graph.feeds).values()), first)


def test_an_integer_lstm_without_its_scales_is_refused():
    op = integer_lstm("LSTM", (), 11)
    op.intermediates = []
    with pytest.raises(armlite.ArmliteError, match="five intermediate tensors"):
        armlite.load(write(Graph.around(op)))


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_a_sequence_of_no_steps_leaves_the_state_as_it_is(backend):
    m = Maker("float32", 0)
    x = given(m.values((BATCH, 3, INPUTS), -1, 1), signature=(BATCH, -1, INPUTS))
    inputs = [x, *lstm_weights(m, ())[0], *lstm_states(())]
    data = write(Graph.around(Op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result()], fused_activation_function=TANH)))
    ours, theirs = compiled(data, backend), litert(data)
    for _ in range(2):
        assert_close(*ours.run(x.value).values(), *theirs(x.value))
        (empty,) = ours.run(x.value[:, :0]).values()
        assert empty.shape == (BATCH, 0, UNITS)
