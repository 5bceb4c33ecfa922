"""Holding to `limits.memory_bytes` where sizes come from data, so that no plan could add them up beforehand."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from armlite._limits import limits

if TYPE_CHECKING:
    from armlite.tensor import Array


class _Tally:
    """Arrays count for as long as they live, so whatever holds one need not say when it lets go."""

    def __init__(self, held: int, subject: str) -> None:
        self.held, self.subject = held, subject
        self.watched: dict[int, weakref.ref[Array]] = {}

    def add(self, array: Array) -> None:
        self.watched[id(array)] = weakref.ref(array, partial(self._remove, id(array), array.nbytes))
        self.held += array.nbytes

    def _remove(self, key: int, nbytes: int, _: object) -> None:
        self.watched.pop(key, None)
        self.held -= nbytes


_current: ContextVar[_Tally | None] = ContextVar("tally", default=None)


@contextlib.contextmanager
def counting(held: int, subject: str) -> Iterator[None]:
    """Count arrays on top of the bytes already held. A block within another goes on with the outer count."""
    if _current.get():
        yield
        return
    tally = _Tally(held, subject)
    try:
        _current.set(tally)
        yield
    finally:
        _current.set(None)
        tally.watched.clear()


def counting_constants() -> contextlib.AbstractContextManager[None]:
    """Around a whole import or pass, so that what a graph and all its bodies fold is counted together."""
    return counting(0, "computing the model's constants")


def expect(nbytes: int) -> None:
    """Refuse an allocation that would take the count over the limit."""
    if tally := _current.get():
        limits.check("memory_bytes", tally.held + nbytes, tally.subject)


def count_arrays(results: Iterable[Array], sources: Iterable[Array] = ()) -> None:
    if tally := _current.get():
        for array in _allocations(results, sources):
            tally.add(array)
        expect(0)


def counted_copy(array: Array) -> Array:
    expect(array.nbytes)
    count_arrays([copy := array.copy()])
    return copy


def _allocations(results: Iterable[Array], sources: Iterable[Array]) -> list[Array]:
    """The arrays that own the memory of the results, but for what they share with the sources."""
    known = {id(_owner(array)) for array in sources}
    return list({id(owner): owner for owner in map(_owner, results) if id(owner) not in known}.values())


def _owner(array: Array) -> Array:
    base: object = array
    while (base := getattr(base, "base", None)) is not None:
        if isinstance(base, np.ndarray):
            array = base
    return array
