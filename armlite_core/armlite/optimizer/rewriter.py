"""Applying rules to every layer of a graph, in time linear in its size."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from msgspec import Struct

from armlite.descriptor import Descriptor
from armlite.errors import ArmliteError
from armlite.graph import Graph, Layer
from armlite.layers import Reshape, Transpose
from armlite.optimizer.rounding import delicate_tensors, is_approximate
from armlite.sizes import no_new_guards
from armlite.tensor import Tensor, TensorInfo

Kind = TypeVar("Kind", bound=Descriptor)
StandIns = Tensor | Sequence[Tensor] | None
"""What should stand in for a layer's outputs, or `None` to keep the layer."""
Attempt = Callable[["Rewriter", Layer, Any], StandIns]


class Rule(Struct, frozen=True):
    """A rewrite that is tried on each layer of these kinds. It must not match its own result for ever."""

    kinds: tuple[type[Descriptor], ...]
    attempt: Attempt
    regroups: bool = False
    """Whether its result may round differently, which `rounding` allows only in places."""

    @property
    def name(self) -> str:
        return self.attempt.__name__


def rule(*kinds: type[Descriptor], regroups: bool = False) -> Callable[[Attempt], Rule]:
    """Make a rule of a function of the rewriter, a layer and that layer's descriptor."""
    return lambda attempt: Rule(kinds, attempt, regroups)


class Rewriter:
    """Builds a new graph in the old one's order. A rule looks back from a layer, and adds layers to replace it.

    The added layers meet the rules in their turn. Layers that are left unused are dropped, and named in `origins`.
    """

    def __init__(self, old: Graph, delicate: set[Tensor]) -> None:
        self.graph = old.with_layers(())
        self.graph.folding = "import"
        self._old = old
        self._delicate = delicate
        self._uses = Counter([*(tensor for layer in old.layers for tensor in layer.inputs), *old.results])
        if old.tracer:  # a size that a layer finds may be in use anywhere
            self._uses.update(tensor for layer in old.layers if layer.finds for tensor in layer.outputs)
        self._replaced: dict[Tensor, Tensor] = {}
        self._dead: set[Layer] = set()
        self._absorbed: dict[Layer, list[str]] = {}

    def uses(self, tensor: Tensor) -> int:
        """How many times the tensor is read, by layers or as a result of the graph."""
        return self._uses[tensor]

    def source(self, tensor: Tensor, kind: type[Kind], *, sole: bool = True) -> tuple[Layer, Kind] | None:
        """The layer that makes the tensor and its descriptor, if it is of this kind and, with `sole`, read once."""
        layer = self.graph.producer(tensor)
        if layer is None or kind not in type(layer.descriptor).__mro__ or (sole and self._uses[tensor] != 1):
            return None
        return layer, layer.descriptor  # type: ignore[return-value]

    def replaced_with(self, layer: Layer, kept: Collection[Tensor]) -> list[Layer]:
        """The layer and all that would be dropped with it, if what took its place read only `kept`."""
        gone, lost = [layer], Counter[Tensor]()
        for dropped in gone:
            for tensor in dropped.inputs:
                lost[tensor] += 1
                producer = None if tensor in kept else self.graph.producer(tensor)
                if producer and all(lost[output] == self._uses[output] for output in producer.outputs):
                    gone.append(producer)
        return gone

    def apply(self, descriptor: Descriptor, *inputs: Tensor, like: Tensor | None = None) -> Tensor:
        """Add a layer with one output, which is quantised as `like` is."""
        if like is None or like.info.quantization is None:
            return self.graph.apply(descriptor, *inputs)
        output = TensorInfo((), like.dtype, like.info.quantization, ranked=False)
        return self.graph.apply(descriptor, *inputs, output=output)

    def reshape(self, x: Tensor, shape: Sequence[int | None]) -> Tensor:
        """`x` in a shape with at most one unknown size."""
        if x.shape == tuple(shape):
            return x
        return self.apply(Reshape(shape=tuple(-1 if size is None else size for size in shape)), x)

    def transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        """`x` transposed, in one step with any transpose that makes it."""
        if found := self.source(x, Transpose, sole=False):
            x = found[0].inputs[0]
            permutation = [found[1].permutation[axis] for axis in permutation]
        return x if list(permutation) == sorted(permutation) else self.apply(_transpose(tuple(permutation)), x)

    def run(self, by_kind: dict[type[Descriptor], list[Rule]], rules: Sequence[Rule]) -> Graph:
        graph, pending = self.graph, self._old.layers[::-1]
        while pending:
            layer = pending.pop()
            if self._replaced and not self._replaced.keys().isdisjoint(layer.inputs):
                inputs = tuple(map(self._current, layer.inputs))
                layer = Layer(layer.name, layer.descriptor, inputs, layer.outputs, layer.origins)
            if (kind := type(layer.descriptor)) not in by_kind:
                by_kind[kind] = _rules_for(kind, rules)
            added = (
                self._rewrite(layer, by_kind[kind]) if by_kind[kind] and not (graph.tracer and layer.finds) else None
            )
            if added is None:
                graph.append(layer)
            else:
                pending += reversed(added)
        if not self._replaced:
            return self._old
        result = graph.with_layers(self._with_absorbed(layer) for layer in graph.layers if layer not in self._dead)
        result.folding = self._old.folding
        result.outputs = {name: self._current(tensor) for name, tensor in graph.outputs.items()}
        for state in result.states:
            state.update = self._current(state.update)
        return result

    def _rewrite(self, layer: Layer, rules: Sequence[Rule]) -> list[Layer] | None:
        """The layers that take this one's place, if a rule matches it."""
        graph = self.graph
        count, graph.scope = len(graph.layers), layer.name
        for each in rules:
            try:
                stand_ins = each.attempt(self, layer, layer.descriptor)
            except ArmliteError:
                if not graph.tracer:
                    raise
                stand_ins = None  # it does not hold for every value of an open size
            added = graph.layers[count:]
            if added:
                graph.truncate(count)
            if stand_ins is None or (graph.tracer and not _look_alike(layer, stand_ins)):
                continue
            stand_ins = [stand_ins] if isinstance(stand_ins, Tensor) else stand_ins
            if not self._delicate.isdisjoint(layer.outputs):
                if each.regroups and not self._replaces_approximate(layer, stand_ins, added):
                    continue
                self._delicate.update(tensor for new in added for tensor in new.outputs)
            return self._replace(layer, stand_ins, added)
        return None

    def _replaces_approximate(self, layer: Layer, stand_ins: Sequence[Tensor], added: Sequence[Layer]) -> bool:
        kept = {*stand_ins, *(tensor for new in added for tensor in new.inputs)}
        return any(is_approximate(self.graph, old) for old in self.replaced_with(layer, kept))

    def _current(self, tensor: Tensor) -> Tensor:
        while tensor in self._replaced:
            tensor = self._replaced[tensor]
        return tensor

    def _replace(self, layer: Layer, stand_ins: Sequence[Tensor], added: Sequence[Layer]) -> list[Layer]:
        fresh = {tensor for new in added for tensor in new.outputs}
        for old, stand_in in zip(layer.outputs, stand_ins, strict=True):
            same_type = (old.dtype, old.info.quantization) == (stand_in.dtype, stand_in.info.quantization)
            assert same_type and old.info.admits(stand_in.shape), f"{stand_in} cannot stand in for {old}"
            self._replaced[old] = stand_in
            self._uses[stand_in] += self._uses[old]
            if stand_in in fresh:
                stand_in.name, stand_in.index = old.name, old.index
        needed = []
        for new in reversed(added):
            if any(self._uses[tensor] for tensor in new.outputs):
                needed.append(new)
                for tensor in new.inputs:
                    self._uses[tensor] += 1
        gone = [self._with_absorbed(dropped) for dropped in reversed(self._release(layer))]
        if not needed and (survivor := self.graph.producer(stand_ins[0])):
            self._absorbed.setdefault(survivor, []).extend(_names(gone))
        return _with_ancestry(needed[::-1], gone)

    def _with_absorbed(self, layer: Layer) -> Layer:
        return (
            _renamed(layer, layer.name, [*layer.origins, *self._absorbed[layer]]) if layer in self._absorbed else layer
        )

    def _release(self, layer: Layer) -> list[Layer]:
        """Drop the layer, and whatever only it was using."""
        gone = [layer]
        for dropped in gone:
            for tensor in dropped.inputs:
                self._uses[tensor] -= 1
                producer = None if self._uses[tensor] else self.graph.producer(tensor)
                if producer and not any(self._uses[output] for output in producer.outputs):
                    self._dead.add(producer)
                    gone.append(producer)
        return gone


def rewrite(graph: Graph, *rules: Rule, is_body: bool = False) -> Graph:
    """The graph after each layer has met the rules, of which the first to match wins. The same object if none does.

    The results of a body may reach anything outside it or in its next turn, so they count as delicate.
    """
    by_kind = {kind: _rules_for(kind, rules) for kind in {type(layer.descriptor) for layer in graph.layers}}
    if not any(by_kind.values()):
        return graph
    regroups = any(each.regroups for each in rules)
    delicate = delicate_tensors(graph, graph.results if is_body else ()) if regroups else set()
    with no_new_guards():
        return Rewriter(graph, delicate).run(by_kind, rules)


def _rules_for(kind: type[Descriptor], rules: Sequence[Rule]) -> list[Rule]:
    ancestors = set(kind.__mro__)  # much quicker than issubclass on pydantic's classes
    return [each for each in rules if not ancestors.isdisjoint(each.kinds)]


def _look_alike(layer: Layer, stand_ins: Tensor | Sequence[Tensor]) -> bool:
    """Later layers were inferred from the old sizes, so open ones that merely agree with them will not do."""
    tensors = [stand_ins] if isinstance(stand_ins, Tensor) else stand_ins
    return all(old.shape == new.shape for old, new in zip(layer.outputs, tensors))


def _with_ancestry(added: Sequence[Layer], gone: list[Layer]) -> list[Layer]:
    """Name each new layer after a dropped one of its type. The last that computes lists the others in `origins`."""
    unclaimed = defaultdict(list)
    for old in reversed(gone):
        unclaimed[old.descriptor.label].append(old)
    forebears = {new: alike.pop() for new in added if (alike := unclaimed.get(new.descriptor.label))}
    claimed = set(forebears.values())
    gone = [old for old in gone if old not in claimed]
    computing = [new for new in added if type(new.descriptor) not in (Reshape, Transpose)] or added
    named = []
    for new in added:
        forebear = forebears.get(new, new)
        named.append(_renamed(new, forebear.name, [*forebear.origins, *_names(gone if new is computing[-1] else ())]))
    return named


def _names(layers: Sequence[Layer]) -> list[str]:
    return [name for layer in layers for name in (*layer.origins, layer.name)]


def _renamed(layer: Layer, name: str, origins: Sequence[str]) -> Layer:
    others = dict.fromkeys(origins)
    others.pop(name, None)
    return Layer(name, layer.descriptor, layer.inputs, layer.outputs, tuple(others))


@lru_cache(maxsize=256)
def _transpose(permutation: tuple[int, ...]) -> Transpose:
    return Transpose(permutation=permutation)
