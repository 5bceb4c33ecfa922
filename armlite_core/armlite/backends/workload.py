"""What a backend is given to compile, and what it gives back."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from armlite.backends.memory import HOST
from armlite.errors import ArmliteError
from armlite.graph import Layer
from armlite.tensor import Tensor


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


@dataclass(frozen=True)
class Group:
    """Layers that run, and are timed, as one."""

    layers: tuple[Layer, ...]
    kernel: str = ""
    """How they are run, for people."""


@dataclass(frozen=True)
class Task:
    """A workload with its buffers bound. Only one thread uses a task at a time."""

    run: Callable[[], object]
    profile: Callable[[], Sequence[float]] | None = None
    """Runs once, as `run` does, and gives the seconds that each of the workload's `groups` took."""

    def timed(self) -> Sequence[float]:
        if self.profile:
            return self.profile()
        start = time.perf_counter()
        self.run()
        return [time.perf_counter() - start]


class Workload(ABC):
    """A compiled subgraph. It never changes, so threads share it; whatever a run writes belongs to its task."""

    scratch_bytes: int = 0
    """How much of the backend's memory a run needs for itself. The contents do not last between runs."""
    groups: Sequence[Group] = ()
    """What was fused with what. Left empty, the whole subgraph is one group."""
    housed: Mapping[Tensor, int] = MappingProxyType({})
    """Offsets in scratch for any of the subgraph's `private` tensors, so that their bytes serve others meanwhile."""

    @abstractmethod
    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Task:
        """Fix the buffers, which come from the backend's `Memory.view`. Inputs are left untouched, unless `housed`."""


def check_housing(backend: str, subgraph: Subgraph, workload: Workload) -> None:
    for tensor, offset in workload.housed.items():
        fits = tensor in subgraph.private and 0 <= offset <= workload.scratch_bytes - tensor.info.nbytes
        if not fits or offset % HOST.alignment:
            raise ArmliteError(
                f"backend {backend!r} cannot house {tensor.name!r} at {offset}; "
                "it must be among the subgraph's private tensors, aligned, and inside the scratch memory"
            )
