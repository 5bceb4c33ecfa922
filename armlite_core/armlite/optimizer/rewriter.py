"""Applying a rule to every layer of a graph, in time linear in its size."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from armlite.descriptor import Descriptor
from armlite.graph import Graph, Layer
from armlite.tensor import Tensor

Kind = TypeVar("Kind", bound=Descriptor)
Rule = Callable[["Rewriter", Layer], Tensor | Sequence[Tensor] | None]
"""Returns what should stand in for the layer's outputs, or `None` to keep the layer."""


class Rewriter:
    """Builds a new graph in the old one's order. A rule looks back from a layer, and adds layers to `graph`.

    Layers that a replacement leaves unused are dropped, and named in its `origins`.
    """

    def __init__(self, old: Graph) -> None:
        self.graph = old.with_layers(())
        self._old = old
        self._uses = Counter([*(tensor for layer in old.layers for tensor in layer.inputs), *old.results])
        self._replaced: dict[Tensor, Tensor] = {}
        self._dead: set[Layer] = set()
        self._origins: dict[Layer, list[str]] = {}

    def uses(self, tensor: Tensor) -> int:
        """How many times the tensor is read, by layers or as a result of the graph."""
        return self._uses[tensor]

    def source(self, tensor: Tensor, kind: type[Kind], *, sole: bool = True) -> tuple[Layer, Kind] | None:
        """The layer that makes the tensor and its descriptor, if it is of this kind and, with `sole`, read once."""
        layer = self.graph.producer(tensor)
        if layer is None or not isinstance(layer.descriptor, kind) or (sole and self._uses[tensor] != 1):
            return None
        return layer, layer.descriptor

    def run(self, rule: Rule) -> Graph:
        graph, changed = self.graph, False
        for layer in self._old.layers:
            if changed and any(tensor in self._replaced for tensor in layer.inputs):
                layer = dataclasses.replace(layer, inputs=tuple(map(self._current, layer.inputs)))
            count, graph.scope = len(graph.layers), layer.name
            stand_ins = rule(self, layer)
            if stand_ins is None:
                if len(graph.layers) > count:
                    graph.truncate(count)
                graph.append(layer)
            else:
                self._replace(layer, [stand_ins] if isinstance(stand_ins, Tensor) else stand_ins, graph.layers[count:])
                changed = True
        if not changed:
            return self._old
        result = graph.with_layers(self._with_origins(layer) for layer in graph.layers if layer not in self._dead)
        result.outputs = {name: self._current(tensor) for name, tensor in graph.outputs.items()}
        for state in result.states:
            state.update = self._current(state.update)
        return result

    def _current(self, tensor: Tensor) -> Tensor:
        return self._replaced.get(tensor, tensor)

    def _replace(self, layer: Layer, stand_ins: Sequence[Tensor], added: Sequence[Layer]) -> None:
        fresh = {tensor for new in added for tensor in new.outputs}
        for new in added:
            self._uses.update(new.inputs)
        for old, stand_in in zip(layer.outputs, stand_ins, strict=True):
            same_type = (old.dtype, old.info.quantization) == (stand_in.dtype, stand_in.info.quantization)
            assert same_type and old.info.admits(stand_in.shape), f"{stand_in} cannot stand in for {old}"
            self._replaced[old] = stand_in
            self._uses[stand_in] += self._uses[old]
            if stand_in in fresh:
                stand_in.name, stand_in.index = old.name, old.index
        absorbed = self._release(layer)
        if added:
            names = [name for gone in reversed(absorbed) for name in self._names(gone)]
            self._origins[added[-1]] = list(dict.fromkeys(names))

    def _release(self, layer: Layer) -> list[Layer]:
        """Drop the layer, and whatever only it was using."""
        gone = [layer]
        for dropped in gone:
            for tensor in dropped.inputs:
                self._uses[tensor] -= 1
                producer = self.graph.producer(tensor)
                if producer and producer not in self._dead and not any(self._uses[t] for t in producer.outputs):
                    self._dead.add(producer)
                    gone.append(producer)
        return gone

    def _names(self, layer: Layer) -> list[str]:
        return [*self._origins.get(layer, layer.origins), layer.name]

    def _with_origins(self, layer: Layer) -> Layer:
        if layer not in self._origins:
            return layer
        return dataclasses.replace(layer, origins=tuple(name for name in self._origins[layer] if name != layer.name))


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """The graph with the rule applied once to each layer; the same object if nothing changed."""
    return Rewriter(graph).run(rule)
