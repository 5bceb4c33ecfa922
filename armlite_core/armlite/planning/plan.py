"""A plan: a compiled graph, with the place of each layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from armlite._limits import limits
from armlite.backends.contract import Backend
from armlite.decompositions import decompose
from armlite.execution.routine import Routine
from armlite.graph import Graph, Layer
from armlite.layers.control import ControlFlow
from armlite.planning.assignment import Placement, Stage
from armlite.sizes import at_least
from armlite.tensor import Tensor


class Plan(Routine[Stage]):
    graph: Graph

    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Stage],
        placement: Mapping[Layer, Placement],
        bodies: Mapping[Layer, Sequence[Plan]],
        reached: Mapping[Layer, Placement],
        devices: Mapping[str, str],
    ) -> None:
        """`reached` comes to hold the latest placement of the layers that are planned during a run."""
        self.placement, self.bodies, self.devices = placement, bodies, devices
        self._reached = reached
        # Now, while a backend's questions about open sizes can still be answered.
        self._inlined = {
            layer: list(_inlined_records(layer, stage.backend, ()))
            for stage in stages
            for layer in stage.in_graph(stage.subgraph.layers)
            if layer in bodies and not bodies[layer]
        }
        is_open = graph.tracer is not None and bool(
            any(graph.guards) or graph.finds or any(layer.is_open for layer in graph.layers)
        )
        super().__init__(graph, stages, is_open, all(layer.is_static for layer in graph.layers))
        self.check_limits()

    def records(self, within: tuple[str, ...] = ()) -> Iterator[tuple[Layer, Placement]]:
        """Every layer, with its placement. Those inside an If or a While follow it."""
        for layer, record in self.placement.items():
            latest = self._reached.get(layer, record)
            yield layer, replace(latest, refusals=record.refusals | latest.refusals, within=within)
            for body in self.bodies.get(layer, ()):
                yield from body.records((*within, layer.name))
            for inner, inlined in self._inlined.get(layer, ()):
                yield inner, replace(inlined, refusals={}, within=within + inlined.within)


def _inlined_records(holder: Layer, backend: Backend, within: tuple[str, ...]) -> Iterator[tuple[Layer, Placement]]:
    """The layers in the bodies of a layer whose backend compiled those itself."""
    within = (*within, holder.name)
    for body in holder.descriptor.bodies if isinstance(holder.descriptor, ControlFlow) else ():
        with body.guarding():
            taken = [decompose(layer, backend.refusal) or () for layer in body.layers]
        for layer, own in zip(body.layers, taken):
            parts = tuple(part.descriptor.label for part in own if part is not layer)
            yield layer, Placement(layer.name, layer.type, backend.name, {}, layer.origins, within, parts)
            yield from _inlined_records(layer, backend, within)


def check_sizes(graph: Graph) -> None:
    """Refuse outsized tensors and layers before any backend allocates for them."""
    for tensor in (*graph.sources, *(tensor for layer in graph.layers for tensor in layer.outputs)):
        if not at_least(limits.tensor_bytes, tensor.info.extent):
            limits.check("tensor_bytes", tensor.info.extent, f"tensor {tensor.name!r}, {tensor.info},")
    # What a backend keeps within a subgraph is in no arena, so the arenas alone do not bound a run.
    alive = set(graph.results)
    held = peak = _extent(alive)
    for layer in reversed(graph.layers):
        layer.check_limits()
        fresh = {tensor for tensor in layer.inputs + layer.outputs if tensor.value is None} - alive
        held += _extent(fresh)
        peak = max(peak, held)
        held -= _extent(layer.outputs)
        alive |= fresh
    limits.check("memory_bytes", peak, "one run of the model")


def _extent(tensors: Iterable[Tensor]) -> int:
    """Tensors of open sizes are counted in each run."""
    return sum(tensor.info.extent for tensor in tensors if not tensor.info.is_open)
