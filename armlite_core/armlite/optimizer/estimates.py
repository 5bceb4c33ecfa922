"""Numbers to weigh choices by, where sizes are not numbers. They leave no guard, so any choice must be right."""

from __future__ import annotations

import math
from collections.abc import Iterable

from armlite.sizes import Dim, evaluate

_UNKNOWN_SIZE = 32
_LEAST_TYPICAL = 16
"""A graph may be traced at a size of 0 or 1, which says little about the runs to come."""


def typical(size: int | None) -> int:
    if isinstance(size, Dim):
        return max(evaluate(size, lambda symbol: max(symbol.hint, _LEAST_TYPICAL)), 1)
    return _UNKNOWN_SIZE if size is None else size


def typical_count(shape: Iterable[int | None]) -> int:
    return math.prod(map(typical, shape))
