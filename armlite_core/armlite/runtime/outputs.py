"""Handing results to the caller: as real numbers, or into the caller's own arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from armlite.backends.memory import contents
from armlite.errors import ArmliteError, did_you_mean, require
from armlite.layers import numerics
from armlite.runtime.frame import Frame
from armlite.runtime.inputs import as_array
from armlite.tensor import Array, Tensor, TensorInfo


class Delivery:
    """Made before the run, so that a wrong `out=` is refused while the model's state is still untouched."""

    def __init__(self, outputs: Mapping[str, Tensor], out: Any, floats: bool) -> None:
        self._real = {name: tensor.info for name, tensor in outputs.items() if floats and tensor.info.quantization}
        self._targets = {name: _writable(name, value) for name, value in _by_name(out, list(outputs)).items()}
        for name, target in self._targets.items():
            info = outputs[name].info
            _require_fit(
                name, target, info.replace(dtype=np.float32, quantization=None) if name in self._real else info
            )

    def collect(self, frame: Frame) -> dict[str, Array]:
        results = {}
        for name, buffer in frame.outputs.items():
            value = contents(buffer)
            if name in self._real:
                value = numerics.to_real(value, self._real[name])
            if (target := self._targets.get(name)) is None:
                results[name] = value if name in self._real else value.copy()
                continue
            if target.shape != value.shape:  # only a shape that depends on data can still be wrong
                _require_fit(name, target, TensorInfo(value.shape, value.dtype))
            target[...] = value
            results[name] = target
        return results


def _by_name(out: Any, names: list[str]) -> Mapping[str, Any]:
    if out is None:
        return {}
    if isinstance(out, Mapping):
        for name in out:
            if name not in names:
                raise ArmliteError(f"out= names no output: {name!r}{did_you_mean(name, names)}; there are {names}")
        return out
    arrays = out if isinstance(out, list | tuple) else [out]
    if len(arrays) != len(names):
        raise ArmliteError(f"out= has {len(arrays)} arrays for the outputs {names}; give all, or a dict of some")
    return dict(zip(names, arrays))


def _writable(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        array = value
    else:
        try:
            array = as_array(value)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise ArmliteError(f"out= for {name!r} is not an array in host memory: {error}") from None
        # A conversion that copies would take the results away with it.
        shared = not array.size or np.may_share_memory(array, as_array(value))
        require(shared, f"out= for {name!r} is a {type(value).__name__}, which cannot be written into; use an array")
    if not array.flags.writeable:
        raise ArmliteError(f"out= for {name!r} is read-only; pass an array that can be written to")
    return array


def _require_fit(name: str, target: Array, info: TensorInfo) -> None:
    if target.dtype != info.dtype or (target.shape != info.shape and not info.admits(target.shape)):
        raise ArmliteError(f"output {name!r} is {info}, but out= gives it {target.dtype}{list(target.shape)}")
