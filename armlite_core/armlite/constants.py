"""Sharing what is computed from weights, so that a plan for a new input shape needs no second copy of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from armlite.storage import release, set_aside
from armlite.tensor import Array

Result = TypeVar("Result")

_SMALL_BYTES = 1 << 14
_results: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def derive(recipe: Hashable, arrays: Sequence[Array], make: Callable[[], Result], *, interim: bool = False) -> Result:
    """`make()`, or the result that it gave for the same recipe and read-only arrays, while that is still in use.

    The result must allow weak references, as arrays and most objects do; tuples do not. An `interim` one is an array
    that will be packed in its turn, so it may wait on disk.
    """
    # The text tells apart what only compares equal: 0.0 and -0.0, or two kinds of named tuple.
    key = (recipe, repr(recipe), *map(_identity, arrays))
    try:
        result: Result | None = _results.get(key)
    except TypeError:  # a plugin's descriptor with a field that cannot be hashed
        return make()
    if result is None:
        result = make()
        release(*arrays)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
            if any(np.may_share_memory(result, array) for array in arrays):
                return result  # a view costs nothing to make again
            if interim:
                result = cast("Result", set_aside(result, arrays))
        _results[key] = result
        # Large arrays are known by address, so they must outlive the entry.
        weakref.finalize(result, len, tuple(arrays)).atexit = False
    return result


def _identity(array: Array) -> Hashable:
    if array.nbytes <= _SMALL_BYTES:
        return array.dtype, array.shape, array.tobytes()
    return array.dtype, array.shape, array.strides, array.ctypes.data
