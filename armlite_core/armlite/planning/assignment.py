"""Giving each layer to the first backend that takes it, whole or in parts, and compiling the resulting subgraphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from armlite.backends.contract import Backend, Rejected
from armlite.backends.registry import open_refusal
from armlite.backends.workload import Group, Subgraph, Workload, check_housing
from armlite.decompositions import decompose
from armlite.errors import ArmliteError, require
from armlite.execution.memory import Memory
from armlite.graph import Graph, Layer
from armlite.planning.known_sizes import follows_from_shapes, with_numbers
from armlite.planning.partition import partition
from armlite.sizes import Symbol
from armlite.tensor import Tensor

Bars = Mapping[Layer, Mapping[str, str]]
"""For some layers, the backends that are not to be asked, each with the reason."""
Parts = Mapping[Layer, Sequence[Layer]]
"""What its backend is given for each layer: the layer itself, or simpler ones that it comes down to."""
PINNED = "the layer is pinned to"


@dataclass(frozen=True)
class Placement:
    """Where one layer runs, and why not on a backend that was preferred."""

    layer: str
    type: str
    backend: str
    refusals: dict[str, str]
    origins: tuple[str, ...] = ()
    """The layers of the original network that were folded into this one."""
    within: tuple[str, ...] = ()
    """The If and While layers whose bodies hold this one, outermost first."""
    parts: tuple[str, ...] = ()
    """The types of the simpler layers that the backend runs in its place, if it does not take it whole."""


@dataclass(frozen=True)
class Stage:
    """A subgraph, compiled."""

    backend: Backend
    subgraph: Subgraph
    workload: Workload
    wholes: Mapping[Layer, Layer] = field(default_factory=dict)
    """For each of the subgraph's layers that is only a part, the layer of the graph that it is a part of."""

    @property
    def memory(self) -> Memory:
        return self.backend.memory

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.subgraph.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.subgraph.outputs

    @property
    def groups(self) -> Sequence[Group]:
        return self.workload.groups or [Group(self.subgraph.layers)]

    def in_graph(self, layers: Iterable[Layer]) -> tuple[Layer, ...]:
        """The layers of the graph that these layers of the subgraph are, or are parts of."""
        return tuple(dict.fromkeys(self.wholes.get(layer, layer) for layer in layers))


def assign(
    graph: Graph,
    backends: Sequence[Backend],
    compile_on: Callable[[Backend, Subgraph], Workload],
    specialiser: Callable[[Backend], Backend],
    bars: Bars | None = None,
    outer: frozenset[Symbol] = frozenset(),
) -> tuple[list[Stage], dict[Layer, Placement]]:
    """`specialiser` gives what stands for a backend, for the open layers that it takes only at known sizes."""
    homes = _Homes(backends, specialiser, bars or {})
    homes.find(graph.layers)
    compiled: dict[tuple[Backend, Subgraph], Stage] = {}
    while True:
        stretches = partition(graph, homes.backend, outer)
        rejected: list[Layer] = []
        for backend, whole in stretches:
            try:
                if (backend, whole) not in compiled:
                    compiled[backend, whole] = _compile(backend, whole, homes.parts, compile_on)
            except Rejected as rejection:
                # A rejection that names none of these layers would otherwise be met again for ever.
                reasons = blamed(rejection, whole, homes.parts) or dict.fromkeys(whole.layers, "")
                for layer, reason in reasons.items():
                    homes.rejections[layer, backend.name] = reason or "its subgraph was rejected"
                rejected += reasons
        if not rejected:
            return [compiled[key] for key in stretches], {layer: homes.placement(layer) for layer in graph.layers}
        homes.find(rejected)


def in_parts(subgraph: Subgraph, parts: Parts) -> Subgraph:
    """The subgraph as its backend gets it."""
    return replace(subgraph, layers=tuple(part for layer in subgraph.layers for part in parts[layer]))


def blamed(rejection: Rejected, subgraph: Subgraph, parts: Parts) -> dict[Layer, str]:
    """The layers that a rejection hands back, with the reasons. A layer goes back whole if any part of it does."""
    return {
        layer: rejection.reasons[part] if part is layer else f"its part {part.type}: {rejection.reasons[part]}"
        for layer in subgraph.layers
        for part in parts[layer]
        if part in rejection.reasons
    }


class _Homes:
    """Which backend has each layer and in what parts, and why those before it do not."""

    def __init__(self, backends: Sequence[Backend], specialiser: Callable[[Backend], Backend], bars: Bars) -> None:
        self._backends, self._specialiser, self._bars = backends, specialiser, bars
        self._specialisers: dict[str, Backend] = {}
        self.rejections: dict[tuple[Layer, str], str] = {}
        self.backend: dict[Layer, Backend] = {}
        self.parts: dict[Layer, tuple[Layer, ...]] = {}
        self.refusals: defaultdict[Layer, dict[str, str]] = defaultdict(dict)

    def find(self, layers: Sequence[Layer]) -> None:
        homeless = [layer for layer in layers if not any(self._offer(backend, layer) for backend in self._backends)]
        if homeless:
            details = "; ".join(
                f"{layer.name!r} ({layer.descriptor.label}) [{', '.join(map(': '.join, self.refusals[layer].items()))}]"
                for layer in homeless[:10]
            )
            more = f" and {len(homeless) - 10} more" if len(homeless) > 10 else ""
            pinned = any(PINNED in reason for layer in homeless for reason in self._bars.get(layer, {}).values())
            remedy = "change the pin" if pinned else "add a backend that does, or allow fallback to ref"
            raise ArmliteError(f"no backend takes {details}{more}; {remedy}")

    def placement(self, layer: Layer) -> Placement:
        parts = tuple(part.descriptor.label for part in self.parts[layer] if part is not layer)
        home = self.backend[layer].name
        return Placement(layer.name, layer.type, home, self.refusals[layer], layer.origins, parts=parts)

    def _offer(self, backend: Backend, layer: Layer) -> bool:
        refusals = self.refusals[layer]
        if reason := refusals.get(backend.name) or self._bars.get(layer, {}).get(backend.name):
            refusals[backend.name] = reason
            return False
        if not (reason := self.rejections.get((layer, backend.name))):
            parts, reason = _taken(backend, layer)
            if parts:
                self.backend[layer], self.parts[layer] = backend, parts
                return True
        if follows_from_shapes(layer):
            parts, reason = _taken(backend, with_numbers(layer))
            if parts:
                self.backend[layer] = self._specialisers.setdefault(backend.name, self._specialiser(backend))
                self.parts[layer] = (layer,)
                return True
        refusals[backend.name] = reason
        return False


def _taken(backend: Backend, layer: Layer) -> tuple[tuple[Layer, ...] | None, str]:
    """The parts in which the backend takes the layer, if it does, and why it does not take it whole."""
    reason = _refusal(backend, layer)
    return decompose(layer, lambda part: reason if part is layer else _refusal(backend, part)), reason or ""


def _compile(
    backend: Backend, whole: Subgraph, parts: Parts, compile_on: Callable[[Backend, Subgraph], Workload]
) -> Stage:
    subgraph = in_parts(whole, parts)
    try:
        workload = compile_on(backend, subgraph)
        require(isinstance(workload, Workload), f"backend {backend.name!r} must compile to a Workload")
        check_housing(backend.name, subgraph, workload)
    except (ArmliteError, MemoryError):
        raise
    except Exception as error:
        raise _plugin_fault(backend, "compile", subgraph.layers[0], error) from error
    wholes = {part: layer for layer in whole.layers for part in parts[layer] if part is not layer}
    return Stage(backend, subgraph, workload, wholes)


def _refusal(backend: Backend, layer: Layer) -> str | None:
    if not backend.open_sizes and layer.is_open:
        return open_refusal(layer)
    try:
        reason = backend.refusal(layer)
    except ArmliteError:
        raise
    except Exception as error:
        raise _plugin_fault(backend, "check", layer, error) from error
    if reason is not None and not (isinstance(reason, str) and reason):
        raise ArmliteError(f"backend {backend.name!r} answered {reason!r} for a layer; it must give a reason or None")
    return reason


def _plugin_fault(backend: Backend, action: str, layer: Layer, error: Exception) -> ArmliteError:
    return ArmliteError(
        f"backend {backend.name!r} failed to {action} the layers from {layer.name!r} on "
        f"({type(error).__name__}: {error}); leave it out of backends=, and report this to its authors"
    )
