"""The simple level of the contract: a workload made of one NumPy function for each layer."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from armlite._deadline import check_deadline
from armlite.backends.workload import Group, Subgraph, Workload
from armlite.errors import ArmliteError
from armlite.execution.memory import Slot, contents
from armlite.execution.routine import Task
from armlite.graph import Layer
from armlite.tensor import Array, Tensor


class LayerwiseWorkload(Workload):
    def __init__(self, backend: str, subgraph: Subgraph, functions: Sequence[Callable[..., Any]]) -> None:
        self.groups = [Group((layer,)) for layer in subgraph.layers]
        self._backend, self._subgraph = backend, subgraph
        self._open = {layer for layer in subgraph.layers if layer.is_open}
        last_use = {tensor: layer for layer in subgraph.layers for tensor in layer.inputs + layer.outputs}
        finished: dict[Layer, list[Tensor]] = {layer: [] for layer in subgraph.layers}
        for tensor in last_use.keys() - set(subgraph.outputs):
            finished[last_use[tensor]].append(tensor)
        self._steps = list(zip(subgraph.layers, functions, finished.values()))

    def bind(self, inputs: Sequence[Array | Slot], outputs: Sequence[Array | Slot], scratch: Any) -> Task:
        def run(times: list[float] | None = None) -> Sequence[float]:
            values = {tensor: _read_only(contents(buffer)) for tensor, buffer in zip(self._subgraph.inputs, inputs)}
            for layer, function, finished in self._steps:
                check_deadline()
                start = 0.0 if times is None else time.perf_counter()
                arrays = [values[tensor] if tensor.value is None else tensor.value for tensor in layer.inputs]
                values.update(zip(layer.outputs, self._call(layer, function, arrays)))
                for tensor in finished:
                    values.pop(tensor, None)
                if times is not None:
                    times.append(time.perf_counter() - start)
            for tensor, buffer in zip(self._subgraph.outputs, outputs):
                buffer[...] = values[tensor]
            return times or ()

        return Task(run, lambda: run([]))

    def _call(self, layer: Layer, function: Callable[..., Any], arrays: Sequence[Array]) -> list[Array]:
        culprit = f"backend {self._backend!r}, in layer {layer.name!r},"
        try:
            returned = function(*arrays)
        except ArmliteError:
            raise
        except Exception as error:
            raise ArmliteError(f"{culprit} failed with {type(error).__name__}: {error}") from error
        results = [_read_only(result) for result in (returned if isinstance(returned, list | tuple) else [returned])]
        if len(results) != len(layer.outputs):
            raise ArmliteError(f"{culprit} gave {len(results)} arrays for {len(layer.outputs)} outputs")
        for result, info in zip(results, layer.settle(results) if layer in self._open else layer.output_infos):
            if result.dtype != info.dtype or not info.admits(result.shape):
                raise ArmliteError(f"{culprit} gave {result.dtype}{list(result.shape)} in place of {info}")
        return results


def _read_only(array: Any) -> Array:
    """A view that a later layer's function cannot write through, as others may still need the values."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
