"""What a model does, whether it was compiled here or read from a file."""

from __future__ import annotations

import contextlib
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Generic, NoReturn, Protocol, Self, TypeVar

from armlite._deadline import holding, within
from armlite._locks import fork_safe
from armlite.errors import ArmliteError, OutOfMemory
from armlite.execution.lease import Lease
from armlite.runtime.carry import CANNOT_REWIND, Carry
from armlite.runtime.executor import Executor
from armlite.runtime.inputs import checked_inputs
from armlite.tensor import Array, TensorInfo

Kind = TypeVar("Kind", bound=Executor[Any])
SavedState = tuple[Sequence[Array], tuple[list[Array] | None, bool]]


class _Optional(Protocol):
    def among(self, inputs: Sequence[Any]) -> tuple[str, ...]: ...


class Running(ABC, Generic[Kind]):
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    carried: dict[str, TensorInfo]
    """The inputs that `carry` feeds. Neither they nor their outputs are among `inputs` and `outputs`."""
    metadata: dict[str, str]
    _opener: ClassVar[str]
    """The function of armlite that gives such a model."""

    def __init__(self) -> None:
        self._lease = Lease()
        weakref.finalize(self, self._lease.close).atexit = False  # a daemon thread may still be running it then
        self._executor: Kind | None = None
        self._optional: _Optional | None = None

    def _open(self, executor: Kind, carry: Carry | None) -> None:
        self._executor, self._carry, self.carried = executor, carry, dict(carry.infos) if carry else {}
        self._state_lock = fork_safe(threading.Lock()) if executor.graph.states or carry else None

    @abstractmethod
    def _tap(self, tensors: str | Sequence[str], given: tuple[str, ...]) -> Kind:
        """An executor that gives these tensors too, and takes the `given` inputs in place of their defaults."""

    def run(
        self,
        *inputs: Any,
        out: Any = None,
        tensors: str | Sequence[str] | None = None,
        floats: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Run on arrays in input order, or on one dict by name, and give the outputs by name.

        `out` takes arrays to write the outputs into: one for each, or a dict of some. `tensors` names tensors from
        inside the network to give as well. `floats=True` takes and gives real numbers where the model is quantised.
        A run that lasts longer than `timeout` seconds ends in an `ArmliteError`, and leaves the state as it was.
        """
        # `with self._lease`, without its calls: tiny models feel them, and an interrupt could fall between them.
        users = self._lease.users
        users += (None,)
        try:
            carry, executor, lock = self._carry, self._executor, self._state_lock
            optional = self._optional
            given = optional.among(inputs) if optional else ()
            if timeout is not None:
                return within(timeout, partial(self._run, inputs, out, tensors, floats, given))
            if executor is None or out is not None or tensors is not None or floats or given:
                return self._run(inputs, out, tensors, floats, given)
            if lock is None:
                return executor.run(inputs)
            with lock:
                if carry is not None and carry.takes_part(inputs):
                    return carry.run(executor, inputs, None, False)
                return executor.run(inputs)
        except OutOfMemory:
            raise
        except MemoryError as error:
            raise OutOfMemory.trying_to("run the model") from error
        finally:
            del users[-1]
            if self._executor is None:
                self._lease.close()

    def _run(
        self, inputs: Sequence[Any], out: Any, tensors: str | Sequence[str] | None, floats: bool, given: tuple[str, ...]
    ) -> dict[str, Array]:
        carry = self._carry  # read first, as `close` lets go of it last
        executor = (
            self._live() if tensors is None and not given else self._tap(() if tensors is None else tensors, given)
        )
        if carry and carry.takes_part(inputs):
            work = partial(carry.run, executor, inputs, out, floats)
        else:
            work = partial(executor.run_arrays, checked_inputs(inputs, executor.inputs, floats), out, floats)
        return holding(self._state_lock, work) if self._state_lock else work()

    def reset_state(self) -> None:
        """Put recurrent state back to its initial values, and start what is carried afresh."""
        with self._state_lock or contextlib.nullcontext():
            self._live().state.reset()
            if carry := self._carry:
                carry.reset()

    def rewind(self, length: int) -> None:
        """Cut every carried cache back to its first `length` tokens, which lie along its last axis but one."""
        with self._state_lock or contextlib.nullcontext():
            carry, executor = self._carry, self._live()
            if carry is None or executor.graph.states:
                raise ArmliteError(CANNOT_REWIND)
            carry.rewind(length)

    def close(self) -> None:
        """Free code, weights, memory and devices. A run that is under way finishes first; a later one is an error."""
        self._executor, self._carry = None, None
        self._lease.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {info}" for name, info in ports.items()) for ports in (self.inputs, self.outputs)
        )
        return f"<{'' if self._executor else 'closed '}{type(self).__name__} {inputs} -> {outputs}>"

    def _saved_state(self) -> SavedState:
        with self._state_lock or contextlib.nullcontext():
            carry = self._carry
            arrays = carry.arrays() if carry else None
            held = arrays and [array.copy() for array in arrays], carry.has_grown if carry else True
            return [buffer.copy() for buffer in self._live().state.current], held

    def __setstate__(self, saved: SavedState) -> None:
        state, held = saved
        for buffer, value in zip(self._live().state.changed(), state, strict=True):
            buffer[...] = value
        if self._carry:
            self._carry.held, self._carry.has_grown = held

    def _live(self) -> Kind:
        if (executor := self._executor) is None:
            self._refuse_closed()
        return executor

    def _refuse_closed(self) -> NoReturn:
        raise ArmliteError(f"the model is closed; make another with armlite.{self._opener}")
