"""Checking what the caller passes to `run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from armlite.errors import ArmliteError, did_you_mean
from armlite.execution import quantised
from armlite.execution.memory import DeviceArray
from armlite.tensor import Array, Shape, TensorInfo

_HOST_INTERFACES = ("__array__", "__array_interface__", "__array_struct__")


def checked_inputs(given: Sequence[Any], wanted: Mapping[str, TensorInfo], floats: bool = False) -> list[Array]:
    """The arrays in input order, from positional arguments or from one mapping by name.

    With `floats`, floating-point values for a quantised input are quantised. One on a device stays there, as a
    `DeviceArray`, which NumPy can read.
    """
    if len(given) == 1 and isinstance(given[0], Mapping):
        by_name = given[0]
        if by_name.keys() != wanted.keys():
            for name in by_name:
                if name not in wanted:
                    raise ArmliteError(f"there is no input {name!r}{did_you_mean(name, wanted)}; {_summary(wanted)}")
            if absent := [repr(name) for name in wanted if name not in by_name]:
                raise ArmliteError(f"no array is given for {', '.join(absent)}; {_summary(wanted)}")
        given = [by_name[name] for name in wanted]
    if len(given) != len(wanted):
        raise ArmliteError(f"got {len(given)} inputs; {_summary(wanted)}")
    return [
        value
        if type(value) is np.ndarray and value.dtype == info.dtype and _has_shape(info.shape, value.shape)
        else _checked(name, info, value, floats)
        for (name, info), value in zip(wanted.items(), given)
    ]


@lru_cache(256)
def _has_shape(declared: Shape, shape: tuple[int, ...]) -> bool:
    """Remembered, as the dozens of tensors in a cache have the same shape."""
    return len(declared) == len(shape) and all(size in (None, given) for size, given in zip(declared, shape))


def as_array(value: Any) -> Array:
    """A view, where one is possible, of anything with the array interface, a buffer or DLPack."""
    if hasattr(value, "__dlpack__") and not (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        return np.from_dlpack(value)
    if hasattr(value, "dtype") and not any(hasattr(value, name) for name in _HOST_INTERFACES):
        try:
            value = memoryview(value)
        except TypeError:  # NumPy would pick it apart, an element at a time
            kind = f"{type(value).__module__}.{type(value).__name__}"
            raise TypeError(f"no backend in use takes a {kind}; copy it to the host, or name its backend") from None
    return np.asarray(value)


def on_device(value: Any, title: str) -> DeviceArray | None:
    if isinstance(value, np.ndarray) or not DeviceArray.kinds:
        return None
    if isinstance(value, DeviceArray):
        return value
    try:
        return next((found for kind in DeviceArray.kinds if (found := kind.adopt(value)) is not None), None)
    except ArmliteError as error:
        raise ArmliteError(f"{title} cannot be used: {error}") from None


def _checked(name: str, info: TensorInfo, value: Any, floats: bool) -> Array:
    held = cast("Array | None", on_device(value, f"input {name!r}"))
    try:
        array = _from_python(as_array(value), value, info) if held is None else held
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArmliteError(f"input {name!r} wants an array of {info}: {error}") from None
    if array.shape != info.shape and not info.admits(array.shape):
        raise ArmliteError(f"input {name!r} wants {info}, but got the shape {array.shape}")
    if array.dtype == info.dtype:
        return array
    if array.dtype.newbyteorder("=") == info.dtype:
        return np.asarray(array)
    quantisable = info.quantization is not None and array.dtype.kind == "f"
    if not (floats and quantisable):
        remedy = f"convert it to {info.dtype}" + (", or have that done with floats=True (--floats)" * quantisable)
        raise ArmliteError(f"input {name!r} wants {info}, but got {array.dtype}; {remedy}")
    with np.errstate(all="ignore"):
        return quantised.from_real(np.asarray(array, np.float32), info)


def _from_python(array: Array, value: Any, info: TensorInfo) -> Array:
    """Python's own numbers have no width, so they take the input's, unless that would change an integer."""
    if type(value) not in (list, tuple, int, float) or array.dtype.kind not in "iuf":
        return array
    if info.dtype.kind == "f" or (array.dtype.kind != "f" and np.array_equal(array.astype(info.dtype), array)):
        return array.astype(info.dtype)
    return array


def _summary(wanted: Mapping[str, TensorInfo]) -> str:
    return "the model takes " + (", ".join(f"{name!r}: {info}" for name, info in wanted.items()) or "none")
