"""Open sizes compute as integers do, and every answer about one is proved or guarded."""

import contextlib
import itertools
import operator
import random

import numpy as np
import pytest

from armlite.errors import NotYetKnown
from armlite.sizes import Assumptions, Dim, Guards, Symbol, agree, evaluate, greatest, least, surely_at_least


def symbols(assumptions=None, **hints):
    return [Symbol(name, value, 0, assumptions) for name, value in hints.items()]


@pytest.fixture
def assumptions():
    """With a graph's `guards` open."""
    with collecting(Assumptions()) as made:
        yield made


@contextlib.contextmanager
def collecting(assumptions):
    assumptions.guards = Guards()
    with assumptions.within(assumptions.guards):
        yield assumptions


def holds(guards, values):
    return all(evaluate(size, values.__getitem__) >= 0 for size in guards)


def random_formula(rng, depth):
    """A function of three sizes, to be given numbers or symbols."""
    if not depth:
        index, number = rng.randrange(4), rng.randint(-6, 9)
        return lambda sizes: sizes[index] if index < 3 else number
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    if rng.random() < 0.4:
        op, divisor = rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, 4, 6, 32, -2, -3])
        if rng.random() < 0.2:
            return lambda sizes: op(a(sizes), greatest(b(sizes), 1))
        return lambda sizes: op(a(sizes), divisor)
    op = rng.choice([operator.add, operator.sub, operator.sub, operator.mul, least, greatest])
    return lambda sizes: op(a(sizes), b(sizes))


@pytest.mark.parametrize("seed", range(4))
def test_expressions_proofs_and_guards_agree_with_integers(seed):
    rng, proofs = random.Random(seed), 0
    for _ in range(120):
        assumptions = Assumptions()
        own = symbols(assumptions, a=5, b=2, c=9)
        formula, other = random_formula(rng, 4), random_formula(rng, 2)
        size, bound = (each([symbol.size for symbol in own]) for each in (formula, other))
        with collecting(assumptions):
            proved, answer = surely_at_least(size, bound), size < bound
        proofs += proved and isinstance(size - bound, Dim)
        assert holds(assumptions.guards, {symbol: symbol.hint for symbol in own})
        for numbers in [(0, 0, 0), (1, 1, 1), *([rng.randrange(70) for _ in own] for _ in range(20))]:
            values = dict(zip(own, numbers))
            assert evaluate(size, values.__getitem__) == formula(numbers), size
            assert not proved or formula(numbers) >= other(numbers), (size, bound)
            assert not holds(assumptions.guards, values) or (formula(numbers) < other(numbers)) == answer
    assert proofs > 3


def test_equal_sizes_compare_equal_however_they_were_computed():
    h, w, n = (symbol.size for symbol in symbols(h=0, w=0, n=0))
    halved = (h + 2 - 3) // 2 + 1
    assert halved == -(-h // 2) == (h + 1) // 2
    assert (halved + 1) // 2 == (h + 3) // 4
    assert n * (h + w) * 576 // (n * 9 * (w + h)) == 64
    assert (2 * h + 1) % 2 == 1
    assert least(h // 2, h) == h // 2
    assert {least(h, w), least(w, h)} == {least(h, w)}
    assert h != w and h != 0 and h
    assert str(2 * halved + n * w - 1) == "w*n + 2*((h + 1)//2) - 1"


@pytest.mark.parametrize("use", [int, float, range, np.zeros, lambda n: n * 0.5, lambda n: np.ones(2) * n, np.int64])
def test_taking_a_size_as_a_number_leaves_a_guard(use, assumptions):
    (symbol,) = symbols(assumptions, n=6)
    assert np.array_equal(use(symbol.size), use(6))
    assert [n for n in range(12) if holds(assumptions.guards, {symbol: n})] == [6]


def test_a_size_from_data_is_never_taken_as_a_number():
    with pytest.raises(NotYetKnown, match="depends on data"):
        int(Assumptions().from_data("count").size)


def test_sizes_that_agree_are_the_same_when_traced_again():
    assumptions = Assumptions()
    own = symbols(assumptions, mask=7, past=5, new=2)
    mask, past, new = (symbol.size for symbol in own)
    with collecting(assumptions):
        assert agree(mask, past + new) and not assumptions.is_settled
    assumptions.restart()
    with collecting(assumptions):
        assert assumptions.resolve(own[0]) == past + new
    for numbers in itertools.product(range(4), repeat=3):
        assert holds(assumptions.guards, dict(zip(own, numbers))) == (numbers[0] == numbers[1] + numbers[2])


def test_a_body_keeps_its_own_guards(assumptions):
    (symbol,), inner = symbols(assumptions, n=6), Guards()
    with assumptions.within(inner):
        assert agree(symbol.size, 6)
    assert not list(assumptions.guards) and assumptions.is_settled
    assert not holds(inner, {symbol: 5})
