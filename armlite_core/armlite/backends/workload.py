"""What a backend is given to compile, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from armlite.backends.fingerprint import fingerprint
from armlite.errors import ArmliteError
from armlite.execution.memory import HOST
from armlite.execution.routine import Runnable
from armlite.graph import Graph, Layer
from armlite.layers.control import Runner
from armlite.sizes import Guards, Symbol
from armlite.tensor import Tensor


def _on_ref(body: Graph) -> Runner:
    return body.evaluate


@dataclass(frozen=True)
class Subgraph:
    """Layers that one backend runs in one go, in an order in which they can run."""

    layers: tuple[Layer, ...]
    inputs: tuple[Tensor, ...]
    """What they read from outside. Constants are not among these: their values are on the tensors."""
    outputs: tuple[Tensor, ...]
    """What is needed of them afterwards."""
    private: frozenset[Tensor] = frozenset()
    """The inputs and outputs, in host memory, that only it and the model's caller touch. See `Workload.housed`."""
    runner: Callable[[Graph], Runner] = field(default=_on_ref, compare=False, repr=False)
    """Gives a function that runs a body of one of these layers, on host arrays and on the model's backends."""

    guards: Guards = field(default_factory=Guards, compare=False, repr=False)
    """What the open sizes of its graph must satisfy. Core checks that, unless the workload `checks_guards`."""
    given: frozenset[Symbol] = field(default=frozenset(), compare=False, repr=False)
    """The symbols that a run has found by the time it gets here."""

    @property
    def is_open(self) -> bool:
        return any(layer.is_open for layer in self.layers)

    @cached_property
    def fingerprint(self) -> str:
        """64 hexadecimal digits that stand for all of it but its names, and are the same in every process."""
        private = [tensor for tensor in self.inputs + self.outputs if tensor in self.private]
        return fingerprint(self.layers, self.inputs, self.outputs, private)


@dataclass(frozen=True)
class Group:
    """Layers that run, and are timed, as one."""

    layers: tuple[Layer, ...]
    kernel: str = ""
    """How they are run, for people."""


class Workload(Runnable):
    """A compiled subgraph. It never changes, so threads share it; whatever a run writes belongs to its task."""

    groups: Sequence[Group] = ()
    """What was fused with what. Left empty, the whole subgraph is one group."""

    def save(self) -> Any:
        """What `Backend.restore` needs, for a compiled file; `None` if it cannot be saved.

        That is made of numbers, text, bytes, arrays, open sizes and symbols, in lists and in dicts with text for keys.
        """
        return None


def check_housing(backend: str, subgraph: Subgraph, workload: Workload) -> None:
    for tensor, offset in workload.housed.items():
        fits = tensor in subgraph.private and 0 <= offset <= workload.scratch_bytes - tensor.info.nbytes
        if not fits or offset % HOST.alignment:
            raise ArmliteError(
                f"backend {backend!r} cannot house {tensor.name!r} at {offset}; "
                "it must be among the subgraph's private tensors, aligned, and inside the scratch memory"
            )
