"""`ref`: the NumPy reference. It takes every layer, and its answer is the one that other backends are held to."""

from __future__ import annotations

from collections.abc import Callable

from armlite.backends.contract import Backend
from armlite.backends.hooks import hookimpl
from armlite.backends.layerwise import LayerwiseWorkload
from armlite.backends.registry import LayerRegistry
from armlite.backends.workload import Subgraph, Workload
from armlite.graph import Layer
from armlite.layers.control import ControlFlow, Runner


class RefBackend(Backend):
    name = "ref"
    contract = 1
    device = "NumPy"
    layers = LayerRegistry()
    open_sizes = True

    def refusal(self, layer: Layer) -> str | None:
        return None

    def compile(self, subgraph: Subgraph) -> Workload:
        def function(layer: Layer) -> Runner:
            descriptor = layer.descriptor
            if not isinstance(descriptor, ControlFlow):
                return layer.evaluate
            runners = [subgraph.runner(body) for body in descriptor.bodies]
            return lambda *arrays: list(descriptor.execute(runners, arrays))

        return LayerwiseWorkload(self.name, subgraph, [function(layer) for layer in subgraph.layers])


@hookimpl
def armlite_backends(register: Callable[[type[Backend]], None]) -> None:
    register(RefBackend)
