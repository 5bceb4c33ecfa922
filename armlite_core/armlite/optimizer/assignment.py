"""Giving each layer to the first backend that takes it, and compiling the resulting subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from armlite.backends.contract import Backend, Rejected
from armlite.backends.workload import Group, Subgraph, Workload, check_housing
from armlite.errors import ArmliteError, require
from armlite.graph import Graph, Layer
from armlite.optimizer.partition import partition

Bars = Mapping[Layer, Mapping[str, str]]
"""For some layers, the backends that are not to be asked, each with the reason."""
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


@dataclass(frozen=True)
class Stage:
    """A subgraph, compiled."""

    backend: Backend
    subgraph: Subgraph
    workload: Workload

    @property
    def groups(self) -> Sequence[Group]:
        return self.workload.groups or [Group(self.subgraph.layers)]


def assign(
    graph: Graph,
    backends: Sequence[Backend],
    compile_on: Callable[[Backend, Subgraph], Workload],
    bars: Bars | None = None,
) -> tuple[list[Stage], dict[Layer, Placement]]:
    refusals: dict[Layer, dict[str, str]] = {layer: {} for layer in graph.layers}
    bars = bars or {}
    homes = _find_homes(graph.layers, backends, bars, refusals)
    compiled: dict[tuple[Backend, Subgraph], Workload] = {}
    while True:
        parts = partition(graph, homes)
        rejected: list[Layer] = []
        for backend, subgraph in parts:
            try:
                if (backend, subgraph) not in compiled:
                    compiled[backend, subgraph] = workload = compile_on(backend, subgraph)
                    require(isinstance(workload, Workload), f"backend {backend.name!r} must compile to a Workload")
                    check_housing(backend.name, subgraph, workload)
            except Rejected as rejection:
                # A rejection that names none of these layers would otherwise be met again for ever.
                named = [layer for layer in subgraph.layers if layer in rejection.reasons] or subgraph.layers
                for layer in named:
                    refusals[layer][backend.name] = rejection.reasons.get(layer) or "its subgraph was rejected"
                rejected += named
            except ArmliteError:
                raise
            except Exception as error:
                raise _plugin_fault(backend, "compile", subgraph.layers[0], error) from error
        if not rejected:
            break
        homes |= _find_homes(rejected, backends, bars, refusals)
    placement = {
        layer: Placement(layer.name, layer.type, homes[layer].name, refusals[layer], layer.origins)
        for layer in graph.layers
    }
    return [Stage(*part, compiled[part]) for part in parts], placement


def _find_homes(
    layers: Sequence[Layer], backends: Sequence[Backend], bars: Bars, refusals: dict[Layer, dict[str, str]]
) -> dict[Layer, Backend]:
    homes = {}
    for layer in layers:
        barred = bars.get(layer, {})
        for backend in backends:
            reason = refusals[layer].get(backend.name) or barred.get(backend.name) or _refusal(backend, layer)
            if reason is None:
                homes[layer] = backend
                break
            refusals[layer][backend.name] = reason
    if homeless := [layer for layer in layers if layer not in homes]:
        details = "; ".join(
            f"{layer.name!r} ({layer.descriptor.label}) [{', '.join(map(': '.join, refusals[layer].items()))}]"
            for layer in homeless[:10]
        )
        more = f" and {len(homeless) - 10} more" if len(homeless) > 10 else ""
        pinned = any(PINNED in reason for layer in homeless for reason in bars.get(layer, {}).values())
        remedy = "change the pin" if pinned else "add a backend that does, or allow fallback to ref"
        raise ArmliteError(f"no backend takes {details}{more}; {remedy}")
    return homes


def _refusal(backend: Backend, layer: Layer) -> str | None:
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
