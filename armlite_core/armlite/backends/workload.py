"""What a backend is given to compile, and what it gives back."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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

    @abstractmethod
    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Task:
        """Fix the buffers, which come from the backend's `Memory.view`. The inputs must be left untouched."""
