"""The random operators, which with a seed give LiteRT's own sequence."""

import numpy as np
import pytest

from support.tflite.judge import assert_agrees, assert_close, compiled, litert
from support.tflite.writer import Graph, Op, const, given, result, write

LOGITS = np.float32([[0, np.log(3), -np.inf, np.nan], [np.inf, 500, 500, 0]])


def draw(kind, count, **seeds):
    if kind == "MULTINOMIAL":
        return Op(kind, [given(LOGITS), const(count)], [result("int64")], **seeds)
    return Op(kind, [const([count])], [result(shape=(count,))], **seeds)


@pytest.mark.parametrize("backend", ["ref", "cpu"])
@pytest.mark.parametrize("kind", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"])
def test_a_seed_starts_a_sequence(kind, backend):
    graph = Graph.around(draw(kind, 21, seed=87654321, seed2=-3))
    model = assert_agrees(graph, backend=backend, runs=3)
    model.reset_state()
    assert_close(*model.run(*graph.feeds).values(), *compiled(write(graph)).run(*graph.feeds).values())


def test_each_turn_of_a_loop_draws_anew():
    def ports():
        return [result("int32", shape=(1,)), result(shape=(5,))]

    asked, (turn, total), ends, flag = ports(), ports(), ports(), result("bool", shape=(1,))
    noise = draw("RANDOM_UNIFORM", 5, seed=4)
    condition = Graph(asked, [flag], [Op("LESS", [asked[0], const([3])], [flag])])
    steps = [noise, Op("ADD", [turn, const([1])], ends[:1]), Op("ADD", [total, *noise.outputs], ends[1:])]
    starts = [given(np.int32([0])), given(np.zeros(5, np.float32))]
    loop = Op("WHILE", starts, ports(), cond_subgraph_index=1, body_subgraph_index=2)
    graph = Graph.around(loop)
    model, sequence = (
        compiled(write(graph, condition, Graph([turn, total], ends, steps))),
        litert(write(Graph.around(noise))),
    )
    for _ in range(2):
        _, found = model.run(*graph.feeds).values()
        assert_close(found, sum(sequence()[0] for _ in range(3)))


def test_a_variable_may_start_from_noise():
    noise, inner, outer, y = (
        draw("RANDOM_UNIFORM", 5, seed=4),
        result("resource"),
        result("resource"),
        result(shape=(5,)),
    )
    start = [noise, Op("VAR_HANDLE", [], [inner], shared_name="v"), Op("ASSIGN_VARIABLE", [inner, *noise.outputs], [])]
    read = [Op("VAR_HANDLE", [], [outer], shared_name="v"), Op("READ_VARIABLE", [outer], [y])]
    assert_agrees(Graph([], [y], [Op("CALL_ONCE", [], [], init_subgraph_index=1), *read]), Graph([], [], start), runs=2)


@pytest.mark.parametrize(
    ("kind", "mean", "deviation"),
    [
        ("RANDOM_UNIFORM", 0.5, 12**-0.5),
        ("RANDOM_STANDARD_NORMAL", 0, 1),
        ("MULTINOMIAL", [0.75, 1.5], [3**0.5 / 4, 0.5]),
    ],
)
def test_without_a_seed_nothing_repeats(kind, mean, deviation):
    graph = Graph.around(draw(kind, 40_001))
    one, other = compiled(write(graph)), compiled(write(graph))
    draws = [next(iter(model.run(*graph.feeds).values())) for model in (one, one, other)]
    assert len({values.tobytes() for values in draws}) == 3
    np.testing.assert_allclose([draws[0].mean(axis=-1), draws[0].std(axis=-1)], [mean, deviation], atol=0.04)
