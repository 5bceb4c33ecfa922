"""The many inputs of TFLite's LSTM operators. The features are "cifg", "peephole", "projection" and "norm"."""

import numpy as np

from support.tflite.formats import Maker
from support.tflite.writer import TANH, Op, const, result, variable

BATCH, STEPS, INPUTS, UNITS, PROJECTED = 2, 5, 7, 8, 3


def matrix(m, rows, columns, integer=False):
    return m.symmetric(rows, columns) if integer else m.c(rows, columns, low=-0.6, high=0.6)


def width(features):
    return PROJECTED if "projection" in features else UNITS


def gates(features, make, count=4, needs=None):
    wanted = needs is None or needs in features
    return [make() if wanted and (gate or "cifg" not in features) else None for gate in range(count)]


def lstm_weights(m, features, hybrid=False):
    """Inputs 1 to 17, and the four for layer normalisation."""
    projection = [matrix(m, PROJECTED, UNITS, hybrid), m.c(PROJECTED, low=-0.2, high=0.2)]
    weights = [
        *gates(features, lambda: matrix(m, UNITS, INPUTS, hybrid)),
        *gates(features, lambda: matrix(m, UNITS, width(features), hybrid)),
        *gates(features, lambda: m.symmetric(UNITS) if hybrid else m.c(UNITS, low=-1, high=1), 3, "peephole"),
        *gates(features, lambda: m.c(UNITS, low=-1, high=1)),
        *(projection if "projection" in features else [None, None]),
    ]
    return weights, gates(features, lambda: m.c(UNITS, low=0.2, high=1), needs="norm")


def lstm_states(features):
    return [variable((BATCH, width(features))), variable((BATCH, UNITS))]


def integer_lstm(kind, features, cell_bits):
    m = Maker("qint8", (features, cell_bits))
    x = m.x(BATCH, INPUTS) if kind == "LSTM" else m.x(BATCH, STEPS, INPUTS)
    hidden = (0.004, -3) if "projection" in features else (0.006, 5)

    def bias(size, most):
        return const(m.rng.integers(-most, most, size, np.int32))

    inputs = [
        x,
        *gates(features, lambda: m.symmetric(UNITS, INPUTS)),
        *gates(features, lambda: m.symmetric(UNITS, width(features))),
        *gates(features, lambda: m.symmetric(UNITS, dtype="int16"), 3, "peephole"),
        *gates(features, lambda: bias(UNITS, 10**7 if "norm" in features else 8000)),
        *([m.symmetric(PROJECTED, UNITS), bias(PROJECTED, 3000)] if "projection" in features else [None, None]),
        variable((BATCH, width(features)), "int8", *hidden),
        variable((BATCH, UNITS), "int16", 2.0**-cell_bits),
        *gates(features, lambda: m.symmetric(UNITS, span=2, dtype="int16"), needs="norm"),
    ]
    intermediates = [*(result("int16", 3e-4 + gate * 1e-4) for gate in range(4)), result("int8", 0.006, 5)]
    options = {"fused_activation_function": TANH, "cell_clip": m.pick(0, 1.5), "proj_clip": m.pick(0, 0.3)}
    return Op(kind, inputs, [result("int8", *hidden)], intermediates=intermediates, **options)
