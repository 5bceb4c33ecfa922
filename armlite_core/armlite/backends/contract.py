"""The class that every backend derives from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from armlite.backends.layerwise import LayerwiseWorkload
from armlite.backends.registry import LayerRegistry
from armlite.backends.workload import Subgraph, Workload
from armlite.errors import ArmliteError
from armlite.execution.memory import HOST, Memory
from armlite.frozen import Frozen
from armlite.graph import Layer
from armlite.native import Cpu
from armlite.tensor import Tensor

if TYPE_CHECKING:
    from pydantic import BaseModel

CONTRACT = 1
"""The newest version of the plugin contract. Plugins written for an older one keep working."""


class Unavailable(ArmliteError):
    """Raised by a backend's constructor when it cannot run here. Say why, and what would help."""


class Rejected(ArmliteError):
    """Raised by `Backend.compile` to hand layers back, each with a reason. The optimizer assigns them again."""

    def __init__(self, reasons: Mapping[Layer, str]) -> None:
        super().__init__("; ".join(f"{layer.name}: {reason}" for layer, reason in reasons.items()))
        self.reasons = dict(reasons)


class PlainOptions(Frozen):
    """Subclass this for options that are just annotated fields. Unlike `Options`, it does not import pydantic."""


class Backend:
    """One instance serves one model. Set `name`, `contract` and `layers`; override `compile` to fuse layers."""

    name: ClassVar[str]
    contract: ClassVar[int]
    """The version of the contract that the backend was written for, as a literal number."""
    layers: LayerRegistry
    rank: ClassVar[int | None] = None
    """CPU backends declare a rank, and are used by default, highest first. Others are used only when named."""
    options_model: ClassVar[type[BaseModel | PlainOptions]] = PlainOptions
    load_options: ClassVar[Sequence[str]] = ()
    """The options that may be given to `load_compiled`, as they change nothing that was saved."""

    device: str = "CPU"
    """What it runs on, for people."""
    memory: Memory = HOST
    within_one_step: bool = False
    """True for hardware that requantises in its own way: such a result may be one step from the reference's."""

    def __init__(self, options: Any, threads: int) -> None:
        self.options, self.threads = options, threads

    @classmethod
    def for_cpu(cls, options: Any, threads: int, cpu: Cpu) -> Backend:
        """An instance whose workloads are only saved, to run beside that CPU. Override it if the code depends on it."""
        return cls(options, threads)

    @classmethod
    def devices(cls) -> Sequence[str]:
        """Every device that the options could choose, where there can be several."""
        return ()

    @property
    def open_sizes(self) -> bool:
        """Whether `refusal` is asked about layers with open sizes. Otherwise the backend only ever meets numbers."""
        return hasattr(self, "layers") and self.layers.has_open_sizes

    def refusal(self, layer: Layer) -> str | None:
        """Why the backend does not take this layer, or `None` if it does."""
        return self.layers.refusal(layer)

    def compile(self, subgraph: Subgraph) -> Workload:
        """By default each layer's factory is called with the layer, and returns a function over NumPy arrays."""
        return LayerwiseWorkload(self.name, subgraph, [self.layers.factory(layer)(layer) for layer in subgraph.layers])

    def plan_key(self) -> str | None:
        """Text for all that its refusals and workloads depend on but the graph and threads, if those may be pickled."""
        return None

    def restore(self, saved: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Workload:
        """The workload whose `save` gave this, in any release up to now. Raise `Unavailable` if it cannot run here."""
        raise Unavailable("it cannot restore what was saved; upgrade its plugin")

    def close(self) -> None:
        """Release the device. It is called once, with no run under way, and nothing of the backend's is used after."""
