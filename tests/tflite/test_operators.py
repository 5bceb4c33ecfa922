"""Each stateless builtin against LiteRT's reference kernels, in every format that LiteRT takes for it."""

import numpy as np
import pytest

from armlite.importers.tflite import operators, schema, survey
from support.tflite import cases_computing, cases_moving, cases_stablehlo
from support.tflite.formats import FORMATS, QUANTISED, Maker
from support.tflite.judge import assert_agrees, litert
from support.tflite.writer import Graph, Op, given, result, write

CASES = cases_computing.CASES | cases_moving.CASES | cases_stablehlo.CASES
UNSCALED = {"int8", "uint8", "int16"}
UNTYPED = {"float16", "float64", "uint16", "bool", "complex64"}

# Formats that LiteRT lets through although its kernel has no meaning for them: it aborts, or gives garbage.
MEANINGLESS = {
    **dict.fromkeys(cases_computing.CASES, UNSCALED),
    **dict.fromkeys(("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "BITWISE_XOR", "RIGHT_SHIFT", "NEG"), ()),
    **dict.fromkeys(
        ("CAST", "BITCAST", "ARG_MAX", "ARG_MIN", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_NEAREST_NEIGHBOR"), ()
    ),
    **dict.fromkeys(("ADD", "MUL", "ABS", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), ("int8", "uint8")),
    **dict.fromkeys(("SUM", "REDUCE_PROD"), (*UNSCALED, "bool")),
    **dict.fromkeys(("MATRIX_DIAG", "MATRIX_SET_DIAG"), UNTYPED),
    **dict.fromkeys(cases_stablehlo.CASES, tuple(QUANTISED)),
    "BATCH_MATMUL": ("int16",),
    "QUANTIZE": (*UNSCALED, "int32"),
    "FAKE_QUANT": FORMATS[1:],
}
# LiteRT approximates these in 16 bits.
APPROXIMATE = {"EXP", "LOG", "RSQRT", "TANH", "LOGISTIC", "GELU", "SOFTMAX", "REDUCE_PROD"}
CORE = """CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED AVERAGE_POOL_2D MAX_POOL_2D MEAN ADD SUB MUL RELU RELU6 LOGISTIC
TANH SOFTMAX QUANTIZE CONCATENATION PAD PADV2 SPLIT SPLIT_V RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE""".split()  # noqa: SIM905


def check(kind, format, op):
    # The reference kernel of this one leaves out the last channel of its window.
    kernels = "BUILTIN_WITHOUT_DEFAULT_DELEGATES" if kind == "LOCAL_RESPONSE_NORMALIZATION" else "BUILTIN_REF"
    assert_agrees(op, steps=8 if format == "qint16" and kind in APPROXIMATE else 1, kernels=kernels)


def litert_runs(op):
    graph = Graph.around(op)
    try:
        litert(write(graph))(*graph.feeds)
    except (RuntimeError, ValueError):
        return False
    return True


@pytest.mark.parametrize("kind", CASES)
def test_every_format_that_litert_takes(kind):
    compared = set()
    for format in (format for format in FORMATS if format not in MEANINGLESS.get(kind, ())):
        for place, op in enumerate(CASES[kind](kind, Maker(format, kind))):
            if litert_runs(op):
                compared.add(place)
                check(kind, format, op)
    assert compared >= {place for place, _ in enumerate(CASES[kind](kind, Maker("float32", kind)))}


@pytest.mark.parametrize("format", ["float32", "qint8", "quint8"])
@pytest.mark.parametrize("kind", CORE)
def test_core_layers_over_seeded_shapes_and_values(kind, format):
    for seed in range(10 if "CONV" in kind or "POOL" in kind else 3):
        for op in CASES[kind](kind, Maker(format, seed)):
            check(kind, format, op)


@pytest.mark.parametrize("backend", ["ref", "cpu"])
@pytest.mark.parametrize(
    ("low", "high", "bits"), [(0, 255, 8), (-63.5, 64, 8), (-1, 1, 8), (-0.3, 5.1, 4), (-7, 3, 16)]
)
def test_fake_quant_at_and_beside_its_ties(low, high, bits, backend):
    scale = np.float32((high - low) / (2**bits - 1))
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    op = Op("FAKE_QUANT", [given(x)], [result()], min=low, max=high, num_bits=bits)
    assert_agrees(op, backend=backend, tolerance=0)


def test_only_the_stated_builtins_are_left_out():
    imported = operators.BUILTIN_RULES.keys() | survey.STRUCTURAL.keys()
    left_out = {kind for kind in schema.BUILTINS.values() if kind not in imported and not kind.startswith("STABLEHLO")}
    hash_tables = {"HASHTABLE", *(f"HASHTABLE_{op}" for op in ("LOOKUP", "FIND", "IMPORT", "SIZE"))}
    text = {"LSH_PROJECTION", "CONCAT_EMBEDDINGS", "SKIP_GRAM", "EMBEDDING_LOOKUP_SPARSE"}
    others = {"CALL", "DELEGATE", "CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    assert left_out == hash_tables | text | others


def test_each_imported_builtin_has_a_case():
    stateful = {kind for kind, rule in operators.BUILTIN_RULES.items() if rule.updates}  # in test_recurrent.py
    elsewhere = {"DENSIFY", *stateful, *schema.CIRCLE_BUILTINS.values()}
    assert operators.BUILTIN_RULES.keys() - elsewhere == CASES.keys()
