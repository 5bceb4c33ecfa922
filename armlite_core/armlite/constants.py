"""Sharing what is computed from weights, so that a plan for a new input shape needs no second copy of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from armlite.tensor import Array

Result = TypeVar("Result")

_SMALL_BYTES = 1 << 14
_results: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def derive(recipe: Hashable, sources: Sequence[Array], make: Callable[[], Result]) -> Result:
    """`make()`, or the result that it gave for the same recipe and read-only sources, while that is still in use.

    The result must allow weak references, as arrays and most objects do; tuples do not.
    """
    # The text tells apart what only compares equal: 0.0 and -0.0, or two kinds of named tuple.
    key = (recipe, repr(recipe), *map(_identity, sources))
    try:
        result: Result | None = _results.get(key)
    except TypeError:  # a plugin's descriptor with a field that cannot be hashed
        return make()
    if result is None:
        result = make()
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
            if any(np.may_share_memory(result, source) for source in sources):
                return result  # a view costs nothing to make again
        _results[key] = result
        # Large sources are known by address, so they must outlive the entry.
        weakref.finalize(result, len, tuple(sources)).atexit = False
    return result


def _identity(array: Array) -> Hashable:
    if array.nbytes <= _SMALL_BYTES:
        return array.dtype, array.shape, array.tobytes()
    return array.dtype, array.shape, array.strides, array.ctypes.data
