"""IF, WHILE and variables."""

import pickle

import numpy as np
import pytest

import armlite
from support.tflite.judge import assert_agrees, compiled
from support.tflite.writer import Graph, Op, const, given, result, write

pytestmark = pytest.mark.filterwarnings("error")
BACKENDS = pytest.mark.parametrize("backend", ["ref", "cpu"])


class Steps:
    """Collects the operators of one subgraph."""

    def __init__(self, *inputs):
        self.inputs, self.operators = list(inputs), []

    def __call__(self, kind, *inputs, gives=None, **options):
        gives = [result(inputs[0].dtype, shape=inputs[0].shape)] if gives is None else gives
        self.operators.append(Op(kind, inputs, gives, **options))
        return gives[0] if len(gives) == 1 else gives

    def handle(self, name="total"):
        return self("VAR_HANDLE", gives=[result("resource")], container="", shared_name=name)

    def read(self, handle):
        return self("READ_VARIABLE", handle, gives=[pair()])

    def accumulate(self, handle, x):
        self("ASSIGN_VARIABLE", handle, self("ADD", self.read(handle), x), gives=[])

    def graph(self, *outputs):
        return Graph(self.inputs, list(outputs), self.operators)


def pair():
    return result(shape=(2,))


def counter():
    return result("int32", shape=(1,))


def binary(kind):
    body = Steps(pair(), pair())
    return body.graph(body(kind, *body.inputs))


def initialiser():
    init = Steps()
    init("ASSIGN_VARIABLE", init.handle(), const([5.0, 7.0]), gives=[])
    return init.graph()


def below(limit, *others):
    condition = Steps(counter(), *others)
    return condition.graph(condition("LESS", condition.inputs[0], const([limit]), gives=[result("bool", shape=(1,))]))


def loop(main, *values):
    gives = [result(value.dtype, shape=value.shape) for value in values]
    return main("WHILE", *values, gives=gives, cond_subgraph_index=1, body_subgraph_index=2)


def branch(main, flag, *operands):
    return main("IF", flag, *operands, gives=[pair()], then_subgraph_index=1, else_subgraph_index=2)


X = np.float32([1.5, -2])


@BACKENDS
@pytest.mark.parametrize("flag", [given([True]), given([False]), const(np.array([False]))])
def test_if(flag, backend):
    main = Steps(given(X), *[flag] * (not flag.is_constant))
    y = branch(main, flag, main.inputs[0], const([3.0, 4.0]))
    assert_agrees(main.graph(y), binary("ADD"), binary("MUL"), backend=backend)


@BACKENDS
@pytest.mark.parametrize("start", [0, 9])
def test_while_keeps_shapes_known_and_constants_constant(start, backend):
    main, body = Steps(given(np.int32([start])), given(X)), Steps(counter(), pair(), pair())
    factor = body.inputs[2]
    results = body("ADD", body.inputs[0], const([1])), body("MUL", body.inputs[1], factor), factor
    outer = main.graph(*loop(main, *main.inputs, const([2.0, 3.0]))[:2])
    graphs = outer, below(4, pair(), pair()), body.graph(*results)
    model = assert_agrees(*graphs, backend=backend)
    assert [info.shape for info in model.outputs.values()] == [(1,), (2,)]
    assert armlite.load(write(*graphs)).layers[0].descriptor.body.layers[1].inputs[1].value.tolist() == [2, 3]


def test_while_with_a_value_that_grows():
    main, body = Steps(given(np.int32([1])), given(X)), Steps(counter(), pair())
    results = body("ADD", body.inputs[0], const([1])), body("TILE", body.inputs[1], const([2]))
    graphs = main.graph(*loop(main, *main.inputs)), below(4, pair()), body.graph(*results)
    assert list(assert_agrees(*graphs).outputs.values())[1].shape == (None,)
    copy = armlite.optimize(pickle.loads(pickle.dumps(armlite.load(write(*graphs)))), ["ref"])
    assert list(copy.run(np.int32([2]), X).values())[1].tolist() == X.tolist() * 4


@BACKENDS
@pytest.mark.parametrize("skip", [1, 2])
def test_a_keras_loop_that_fills_a_list_keeps_its_shape(skip, backend):
    main = Steps(given(np.int32([0])), given(np.arange(16, dtype=np.float32).reshape(8, 2)))
    body = Steps(counter(), result(shape=(8, 2)))
    index, rows = body.inputs

    def vector(first, filler):
        return body(
            "CONCATENATION", body("RESHAPE", first, const([1])), const([filler]), gives=[result("int32")], axis=0
        )

    item = body("NEG", body("GATHER", rows, index, gives=[result(shape=(1, 2))], axis=0))
    varying = [result(shape=(1, 2), signature=(-1, 2)) for _ in range(2)]
    head = body("SLICE", rows, const([0, 0]), vector(index, -1), gives=varying[:1])
    tail = body("SLICE", rows, vector(body("ADD", index, const(skip)), 0), const([-1, -1]), gives=varying[1:])
    results = body("ADD", index, const([1])), body("CONCATENATION", head, item, tail, axis=0)
    graphs = main.graph(loop(main, *main.inputs)[1]), below(3, result(shape=(8, 2))), body.graph(*results)
    model = assert_agrees(*graphs, backend=backend)
    assert [info.shape for info in model.outputs.values()] == [(8, 2) if skip == 1 else (None, 2)]
    assert skip != 1 or {place.backend for place in model.placement} == {backend}


@BACKENDS
def test_a_variable_starts_from_call_once_and_resets_to_it(backend):
    main = Steps(given(X))
    main("CALL_ONCE", gives=[], init_subgraph_index=1)
    before = main.read(handle := main.handle())
    main.accumulate(handle, main.inputs[0])
    model = assert_agrees(main.graph(before, main.read(main.handle())), initialiser(), backend=backend, runs=3)
    model.reset_state()
    assert [array.tolist() for array in model.run(X).values()] == [[5, 7], [6.5, 5]]


def test_a_variable_that_no_run_assigns_is_a_constant():
    main = Steps(given(X))
    main("CALL_ONCE", gives=[], init_subgraph_index=1)
    graphs = main.graph(main("MUL", main.inputs[0], main.read(main.handle()))), initialiser()
    assert_agrees(*graphs)
    assert not armlite.load(write(*graphs)).states


@BACKENDS
def test_variables_in_one_branch(backend):
    main = Steps(given([True, False, True]), given(X))
    main("CALL_ONCE", gives=[], init_subgraph_index=3)
    flag = main("SLICE", main.inputs[0], const([0]), const([1]), gives=[result("bool", shape=(1,))])
    y = branch(main, flag, main.inputs[1])
    taken, other = Steps(pair()), Steps(pair())
    taken.accumulate(taken.handle(), taken.inputs[0])
    branches = taken.graph(taken("NEG", taken.inputs[0])), other.graph(other("ABS", other.inputs[0]))
    assert_agrees(main.graph(y, main.read(main.handle())), *branches, initialiser(), backend=backend, runs=4)


@BACKENDS
def test_a_handle_passed_through_a_loop(backend):
    main, body = Steps(given(np.int32([0])), given(X)), Steps(counter(), result("resource"), pair())
    main("CALL_ONCE", gives=[], init_subgraph_index=3)
    body.accumulate(*body.inputs[1:])
    results = body("ADD", body.inputs[0], const([1])), *body.inputs[1:]
    handle = loop(main, main.inputs[0], main.handle(), main.inputs[1])[1]
    graphs = main.graph(main.read(handle)), below(3, result("resource"), pair()), body.graph(*results), initialiser()
    model = compiled(write(*graphs), backend)
    assert [[y.tolist() for y in model.run(np.int32([0]), X).values()] for _ in range(2)] == [[[9.5, 1]], [[14, -5]]]


def nested(depth, last):
    """Subgraphs in which both branches of each run the next."""
    graphs = []
    for index in range(depth):
        steps = Steps(given([True]))
        options = {"then_subgraph_index": index + 1, "else_subgraph_index": index + 1}
        graphs.append(steps.graph(steps("IF", steps.inputs[0], steps.inputs[0], **options)))
    flag = given([True])
    graphs[-1].operators[0].options = dict.fromkeys(options, last)
    return write(*graphs, Graph([flag], [flag], []))


@pytest.mark.parametrize(
    ("depth", "last", "message"),
    [
        (3, 1, "subgraph 1 runs itself"),
        (3, 9, "refers to subgraph 9"),
        (40, 40, "limits.subgraph_depth"),
        (30, 30, "limits.layers"),
    ],
)
def test_runaway_nesting_is_refused_before_it_is_built(depth, last, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        armlite.load(nested(depth, last))


def test_the_depth_limit_can_be_changed(monkeypatch):
    assert [y.tolist() for y in compiled(nested(3, 3)).run(np.array([True])).values()] == [[True]]
    monkeypatch.setattr(armlite.limits, "subgraph_depth", 2)
    with pytest.raises(armlite.ArmliteError, match="subgraph_depth"):
        armlite.load(nested(3, 3))
