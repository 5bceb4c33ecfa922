"""`IOBinding`, for arrays on the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from armlite.errors import ArmliteError, did_you_mean
from armlite.onnxruntime.errors import CannotRun
from armlite.onnxruntime.ports import NodeArg
from armlite.onnxruntime.values import OrtValue, array_at, require_host
from armlite.tensor import Array


class _Session(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...
    def get_overridable_initializers(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...


class IOBinding:
    """Bound memory is read, and written, by each `run_with_iobinding`."""

    def __init__(self, session: _Session) -> None:
        self._input_names = [port.name for port in session.get_inputs() + session.get_overridable_initializers()]
        self._output_names = [port.name for port in session.get_outputs()]
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | None] = {}
        """For each bound output, the memory that the caller gave for it."""
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_host(device_type)
        self.bind_ortvalue_input(name, OrtValue(array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[_known(name, self._input_names, "input")] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_host(device_type)
        self._bind(name, None if buffer_ptr is None else OrtValue(array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if absent := [name for name in self._targets if name not in self._outputs]:
            raise CannotRun(f"output {absent[0]!r} has no value yet; call run_with_iobinding first")
        return [self._outputs[name] for name in self._targets]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """There is no device to wait for."""

    def _bind(self, name: str, target: OrtValue | None) -> None:
        self._targets[_known(name, self._output_names, "output")] = target
        self._outputs.pop(name, None)
        if target is not None:
            self._outputs[name] = target

    def _run(self, run: Callable[[list[str], Mapping[str, OrtValue]], list[Array]]) -> None:
        """Nothing is written until all is computed, so an output may be bound to an input's memory."""
        if not self._targets:
            raise CannotRun("no output is bound; call bind_output first")
        try:
            results = dict(zip(self._targets, run(list(self._targets), self._inputs)))
        except ArmliteError as error:
            raise CannotRun(str(error)) from None
        memory = {name: target.numpy() for name, target in self._targets.items() if target is not None}
        for name, array in memory.items():
            if (array.dtype, array.shape) != (results[name].dtype, results[name].shape):
                found, given = (f"{each.dtype}{list(each.shape)}" for each in (results[name], array))
                raise CannotRun(f"output {name!r} is {found}, but is bound to {given}; bind it again")
            if not array.flags.writeable:
                raise CannotRun(f"output {name!r} is bound to a read-only array; bind it to a copy")
        for name, result in results.items():
            if name in memory:
                memory[name][...] = result
            else:
                self._outputs[name] = OrtValue(result)


def _known(name: str, names: Sequence[str], what: str) -> str:
    if name not in names:
        raise CannotRun(f"there is no {what} {name!r}{did_you_mean(name, names)}; the model has {list(names)}")
    return name
