"""Checking what the caller passes to `run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite.errors import ArmliteError, did_you_mean
from armlite.tensor import Array, TensorInfo


def checked_inputs(given: Sequence[Any], wanted: Mapping[str, TensorInfo]) -> list[Array]:
    """The arrays in input order, from positional arguments or from one mapping by name."""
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
    return [_checked(name, info, value) for (name, info), value in zip(wanted.items(), given)]


def _checked(name: str, info: TensorInfo, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArmliteError(f"input {name!r} wants an array of {info}: {error}") from None
    if array.dtype.newbyteorder("=") != info.dtype:
        raise ArmliteError(f"input {name!r} wants {info}, but got {array.dtype}; convert it to {info.dtype}")
    if not info.admits(array.shape):
        raise ArmliteError(f"input {name!r} wants {info}, but got the shape {array.shape}")
    return array


def _summary(wanted: Mapping[str, TensorInfo]) -> str:
    return "the model takes " + (", ".join(f"{name!r}: {info}" for name, info in wanted.items()) or "none")
