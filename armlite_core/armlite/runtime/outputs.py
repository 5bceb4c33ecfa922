"""Handing results to the caller: as real numbers, or into the caller's own arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from armlite.errors import ArmliteError, did_you_mean, require
from armlite.execution import quantised
from armlite.execution.crossings import deliver, require_usable
from armlite.execution.edges import CARRIED
from armlite.execution.in_place import Movable
from armlite.execution.memory import DeviceArray, Slot, Stored
from armlite.execution.routine import Routine, Step
from armlite.runtime.frame import Frame
from armlite.runtime.inputs import as_array, on_device
from armlite.sizes import RunSizes, symbols_in
from armlite.tensor import Array, TensorInfo


class Delivery:
    """Made before the run, so that a wrong `out=` is refused while the model's state is still untouched."""

    def __init__(self, plan: Routine[Step], shapes: Iterable[Sequence[int]], out: Any, floats: bool) -> None:
        graph = plan.graph
        outputs = {name: tensor for name, tensor in graph.outputs.items() if not name.startswith(CARRIED)}
        self._real = {name: tensor.info for name, tensor in outputs.items() if floats and tensor.info.quantization}
        self._given = _by_name(out, list(outputs))
        self._targets: dict[str, Array | DeviceArray] = {}
        self.on_host: dict[str, Array] = {}
        for name, value in self._given.items():
            target = self._targets[name] = _writable(name, value)
            if isinstance(target, np.ndarray):
                self.on_host[name] = target
            else:
                require_usable(plan, name, target)
        run = graph.sizes_for(shapes).checked() if self._targets and plan.is_open else RunSizes()
        for name, target in self._targets.items():
            info = outputs[name].info
            if info.is_open:
                info = info.with_shape([run.of(n) if symbols_in(n) <= run.values.keys() else None for n in info.shape])
            _require_fit(
                name, target, info.replace(dtype=np.float32, quantization=None) if name in self._real else info
            )

    def collect(self, frame: Frame) -> dict[str, Array]:
        # A slot may hold an input, whose array can be among the targets too.
        results: dict[str, Any] = {name: _taken(buffer) for name, buffer in frame.outputs.items()}
        for name, value in results.items():
            if isinstance(value, Stored):
                if name in self._targets and name not in self._real and deliver(value, self._targets[name]):
                    results[name] = self.on_host.get(name, self._given[name])
                    continue
                value = value.copy()
            if name in self._real:
                value = quantised.to_real(value, self._real[name])
            if (target := self._targets.get(name)) is None:
                results[name] = value.copy() if value is frame.outputs[name] else value
                continue
            if target.shape != value.shape:  # only a shape that depends on data can still be wrong
                _require_fit(name, target, TensorInfo(value.shape, value.dtype))
            if isinstance(target, np.ndarray):
                if value is not target:
                    target[...] = value
                results[name] = target
            else:
                target.write(np.asarray(value, order="C"))
                results[name] = self._given[name]
        return results


def _taken(buffer: Array | Slot | Movable | Stored) -> object:
    """An output as an array that no input shares, or as it lies in the frame."""
    if isinstance(buffer, np.ndarray | Stored):
        return buffer
    return buffer.on_device if isinstance(buffer, Slot) and buffer.on_device else buffer.copy()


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


def _writable(name: str, value: Any) -> Array | DeviceArray:
    if isinstance(value, np.ndarray):
        array = value
    elif (held := on_device(value, f"out= for {name!r}")) is not None:
        return held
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


def _require_fit(name: str, target: Array | DeviceArray, info: TensorInfo) -> None:
    if target.dtype != info.dtype or (target.shape != info.shape and not info.admits(target.shape)):
        raise ArmliteError(f"output {name!r} is {info}, but out= gives it {target.dtype}{list(target.shape)}")
