"""Checking what the caller passes to `run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite.errors import ArmliteError, did_you_mean
from armlite.layers import numerics
from armlite.tensor import Array, TensorInfo


def checked_inputs(given: Sequence[Any], wanted: Mapping[str, TensorInfo], floats: bool = False) -> list[Array]:
    """The arrays in input order, from positional arguments or from one mapping by name.

    With `floats`, floating-point values for a quantised input are quantised.
    """
    if len(given) == 1 and isinstance(given[0], Mapping):
        by_name = given[0]
        for name in by_name:
            if name not in wanted:
                raise ArmliteError(f"there is no input {name!r}{did_you_mean(name, wanted)}; {_summary(wanted)}")
        if absent := [repr(name) for name in wanted if name not in by_name]:
            raise ArmliteError(f"no array is given for {', '.join(absent)}; {_summary(wanted)}")
        given = [by_name[name] for name in wanted]
    if len(given) != len(wanted):
        raise ArmliteError(f"got {len(given)} inputs; {_summary(wanted)}")
    return [_checked(name, info, value, floats) for (name, info), value in zip(wanted.items(), given)]


def as_array(value: Any) -> Array:
    """A view, where one is possible, of anything with the array interface, a buffer or DLPack."""
    if hasattr(value, "__dlpack__") and not (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        return np.from_dlpack(value)
    return np.asarray(value)


def _checked(name: str, info: TensorInfo, value: Any, floats: bool) -> Array:
    try:
        array = value if type(value) is np.ndarray else _from_python(as_array(value), value, info)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArmliteError(f"input {name!r} wants an array of {info}: {error}") from None
    if array.shape != info.shape and not info.admits(array.shape):
        raise ArmliteError(f"input {name!r} wants {info}, but got the shape {array.shape}")
    if array.dtype == info.dtype or array.dtype.newbyteorder("=") == info.dtype:
        return array
    quantisable = info.quantization is not None and array.dtype.kind == "f"
    if not (floats and quantisable):
        remedy = f"convert it to {info.dtype}" + (", or have that done with floats=True (--floats)" * quantisable)
        raise ArmliteError(f"input {name!r} wants {info}, but got {array.dtype}; {remedy}")
    with np.errstate(all="ignore"):
        return numerics.from_real(array.astype(np.float32), info)


def _from_python(array: Array, value: Any, info: TensorInfo) -> Array:
    """Python's own numbers have no width, so they take the input's, unless that would change an integer."""
    if type(value) not in (list, tuple, int, float) or array.dtype.kind not in "iuf":
        return array
    if info.dtype.kind == "f" or (array.dtype.kind != "f" and np.array_equal(array.astype(info.dtype), array)):
        return array.astype(info.dtype)
    return array


def _summary(wanted: Mapping[str, TensorInfo]) -> str:
    return "the model takes " + (", ".join(f"{name!r}: {info}" for name, info in wanted.items()) or "none")
