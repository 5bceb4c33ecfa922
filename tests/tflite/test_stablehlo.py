"""Composites, cases and regions. test_operators.py has the plain cases of the family."""

import pickle

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import armlite
from armlite.importers.tflite import operators, schema, survey
from support.tflite.cases_stablehlo import CASES, region
from support.tflite.formats import Maker
from support.tflite.judge import assert_agrees, assert_close, compiled, litert, outputs
from support.tflite.writer import Graph, Op, const, given, like, result, write

BACKENDS = pytest.mark.parametrize("backend", ["ref", "cpu"])
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


def row():
    return result(shape=(2, 3))


def composite(subgraph, inputs, gives):
    return Op(
        "STABLEHLO_COMPOSITE",
        inputs,
        gives,
        name="odml.example",
        decomposition_subgraph_index=subgraph,
        composite_attributes=[0],
    )


def scaling(factor):
    x, y = row(), row()
    return Graph([x], [y], [Op("MUL", [x, const(float(factor))], [y])])


def test_all_that_litert_has_a_kernel_for_is_imported():
    imported = operators.BUILTIN_RULES.keys() | survey.STRUCTURAL.keys()
    for kind in (kind for kind in schema.BUILTINS.values() if "STABLEHLO" in kind and kind not in imported):
        with pytest.raises(ValueError, match="Didn't find op"):
            Interpreter(model_content=write(Graph.around(Op(kind, [given(ROWS)], [row()]))))


@pytest.mark.parametrize("kind", ["STABLEHLO_GATHER", "STABLEHLO_SCATTER", "STABLEHLO_PAD", "STABLEHLO_REDUCE_WINDOW"])
def test_on_cpu(kind):
    *_, last = CASES[kind](kind, Maker("float32", kind))
    assert_agrees(last, backend="cpu")


@BACKENDS
def test_composites_nest_and_share_a_decomposition(backend):
    a, b, total, doubled = (row() for _ in range(4))
    inner = Graph([a, b], [total, doubled], [Op("ADD", [a, b], [total]), composite(2, [total], [doubled])])
    x, first, second, y, z = given(ROWS), *(row() for _ in range(4))
    calls = [composite(1, [x, const(ROWS + 5)], [first, second]), composite(1, [second, first], [y, z])]
    model = assert_agrees(Graph([x], [y, z], calls), inner, scaling(2), backend=backend)
    assert {place.type for place in model.placement} == {"Elementwise"}


def test_a_composite_follows_its_input_and_keeps_the_outer_names():
    x, middle, y = given(ROWS, signature=(-1, 3)), result(name="middle"), result(name="y")
    data = write(Graph([x], [y], [composite(1, [x], [middle]), composite(1, [middle], [y])]), scaling(3))
    found = compiled(data).run(np.ones((5, 3), np.float32), tensors=["middle"])
    assert (found["middle"].tolist(), found["y"].tolist()) == ([[3] * 3] * 5, [[9] * 3] * 5)


def test_a_quantised_composite():
    m = Maker("qint8", 0)
    x, y = m.x(2, 8), m.y(-9, 9)
    port, inner = like(x, shape=x.shape), like(y, shape=(2, 4))
    body = Graph([port], [inner], [Op("FULLY_CONNECTED", [port, *m.weights(x, 4, 8)], [inner], keep_num_dims=False)])
    assert_agrees(Graph.around(composite(1, [x], [y])), body)


def test_a_composite_updates_a_variable_of_its_caller():
    x, handle, old, new, y, port, outer = (
        given(ROWS),
        result("resource"),
        row(),
        row(),
        row(),
        row(),
        result("resource"),
    )
    steps = [
        Op("READ_VARIABLE", [handle], [old]),
        Op("ADD", [old, port], [new]),
        Op("ASSIGN_VARIABLE", [handle, new], []),
    ]
    body = Graph([port], [new], [Op("VAR_HANDLE", [], [handle], shared_name="v"), *steps])
    calls = [
        composite(1, [x], [row()]),
        Op("VAR_HANDLE", [], [outer], shared_name="v"),
        Op("READ_VARIABLE", [outer], [y]),
    ]
    model = compiled(write(Graph([x], [y], calls), body))
    for run in 1, 2:
        assert_close(*model.run(ROWS).values(), run * ROWS)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (Graph.around(Op("STABLEHLO_SORT", [given(ROWS)], [row()])), "unsupported operators: STABLEHLO_SORT"),
        (Graph.around(composite(1, [given(ROWS)], [row()])), "runs itself"),
        (region("ADD", "float32"), "takes 2 inputs, not 1"),
    ],
)
def test_a_composite_with_a_bad_decomposition(body, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        armlite.load(write(Graph.around(composite(1, [given(ROWS)], [row()])), body))


@BACKENDS
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_case_picks_its_branch_or_else_the_last(count, backend):
    op = Op("STABLEHLO_CASE", [given(np.int32(0)), given(ROWS)], [row()], branch_subgraph_indices=range(1, count + 1))
    data = write(Graph.around(op), *(scaling(factor + 2) for factor in range(count)))
    model, theirs = compiled(data, backend), litert(data)
    for index in np.arange(-2, count + 2, dtype=np.int32):
        assert_close(*model.run(np.asarray(index), ROWS).values(), *theirs(np.asarray(index), ROWS))


def scatter(body, indices, signature=None):
    options = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    inputs = [given(ROWS, signature=signature), given(indices), given(np.ones((len(indices), 3), np.float32))]
    op = Op(
        "STABLEHLO_SCATTER", inputs, [result()], index_vector_dim=1, update_computation_subgraph_index=body, **options
    )
    return Graph.around(op)


def test_a_scatter_with_scalar_indices_drops_those_far_outside():
    graph = scatter(region("ADD", "float32"), np.int64([1, 2**63 - 1, -(2**63), 1]), (-1, 3))
    network = pickle.loads(pickle.dumps(armlite.load(write(graph))))
    assert_close(*armlite.optimize(network, "ref").run(*graph.feeds).values(), ROWS + np.float32([[0], [2]]))


def test_a_region_that_is_no_plain_combination_is_refused():
    with pytest.raises(armlite.ArmliteError, match="subgraph 1 must be one sum"):
        outputs(scatter(region("SUB", "float32"), np.int32([0])))
