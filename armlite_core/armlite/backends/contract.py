"""The class that every backend derives from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from armlite.backends.layerwise import LayerwiseWorkload
from armlite.backends.memory import HOST, Memory
from armlite.backends.registry import LayerRegistry
from armlite.backends.workload import Subgraph, Workload
from armlite.errors import ArmliteError
from armlite.graph import Layer

CONTRACT = 1
"""The newest version of the plugin contract. Plugins written for an older one keep working."""


class Unavailable(ArmliteError):
    """Raised by a backend's constructor when it cannot run here. Say why, and what would help."""


class Rejected(ArmliteError):
    """Raised by `Backend.compile` to hand layers back, each with a reason. The optimizer assigns them again."""

    def __init__(self, reasons: Mapping[Layer, str]) -> None:
        super().__init__("; ".join(f"{layer.name}: {reason}" for layer, reason in reasons.items()))
        self.reasons = dict(reasons)


class Options(BaseModel):
    """Subclass this to give a backend options."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Backend:
    """One instance serves one model. Set `name`, `contract` and `layers`; override `compile` to fuse layers."""

    name: ClassVar[str]
    contract: ClassVar[int]
    """The version of the contract that the backend was written for, as a literal number."""
    layers: LayerRegistry
    rank: ClassVar[int | None] = None
    """CPU backends declare a rank, and are used by default, highest first. Others are used only when named."""
    options_model: ClassVar[type[BaseModel]] = Options

    device: str = "CPU"
    """What it runs on, for people."""
    memory: Memory = HOST

    def __init__(self, options: Any, threads: int) -> None:
        self.options, self.threads = options, threads

    @classmethod
    def devices(cls) -> Sequence[str]:
        """Every device that the options could choose, where there can be several."""
        return ()

    def refusal(self, layer: Layer) -> str | None:
        """Why the backend does not take this layer, or `None` if it does."""
        return self.layers.refusal(layer)

    def compile(self, subgraph: Subgraph) -> Workload:
        """By default each layer's factory is called with the layer, and returns a function over NumPy arrays."""
        return LayerwiseWorkload(self.name, subgraph, [self.layers.factory(layer)(layer) for layer in subgraph.layers])
