"""Tracing: a copy of a graph in which every size is a number, or an expression over the symbols of a run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from armlite import layers
from armlite.descriptor import Descriptor, Infos
from armlite.errors import ArmliteError, NotYetKnown, SizesWanted, require
from armlite.execution.edges import Shapes
from armlite.graph import Graph, Layer
from armlite.layers.control import inner_graphs
from armlite.planning.size_arithmetic import MOVERS, computed_sizes, is_small, range_length
from armlite.sizes import Assumptions, Dim, Guards, Symbol, hint
from armlite.sizes.algebra import guess_filled
from armlite.tensor import Array, Tensor

Axis = tuple[int, int]
"""The place of an input among the others, and one of its axes."""

_LONGEST_AXIS = (1 << 31) - 1
_MOST_ROUNDS = 6
_MOST_ANCESTORS = 32
_DEEPEST = 8


def traced(
    graph: Graph, shapes: Shapes, groups: Mapping[Axis, Hashable], observed: Mapping[str, int], is_guess: bool = False
) -> Graph:
    """The graph for inputs like these. The axes in `groups` are left open, with a symbol for each group.

    If the shapes are only a guess, sizes that ought to agree are taken to, so the result's inputs show how they relate.
    """
    tracer, inputs = _Tracer(observed), list(graph.inputs.items())
    symbols: dict[Hashable, Symbol] = {}
    for (index, axis), group in groups.items():
        if group not in symbols:
            name, tensor = inputs[index]
            own = tensor.axis_names[axis] if axis < len(tensor.axis_names) else None
            taken = not own or not own.isidentifier() or any(symbol.name == own for symbol in symbols.values())
            label = f"{name}[{axis}]" if taken else str(own)
            symbols[group] = Symbol(label, shapes[index][axis], 0, tracer, high=_LONGEST_AXIS, is_guess=is_guess)
    finds = [
        tuple((axis, symbols[groups[index, axis]]) for axis in range(len(shape)) if (index, axis) in groups)
        for index, shape in enumerate(shapes)
    ]
    for _ in range(_MOST_ROUNDS):
        tracer.restart()
        known = {}
        with tracer.within(Guards()):  # no input has a negative size, whatever has come to stand for it
            for (name, tensor), shape, own_finds in zip(inputs, shapes, finds):
                opened = {axis: tracer.resolve(symbol) for axis, symbol in own_finds}
                known[name] = tensor.info.with_shape([opened.get(axis, size) for axis, size in enumerate(shape)])
        result = graph.specialise(known, tracer=tracer)
        if tracer.is_settled:
            break
    tracer.replaces = False
    require_sound(result)
    is_ranked = all(layer.is_static for each in (result, *inner_graphs(result)) for layer in each.layers)
    require(is_ranked, "the rank of a tensor depends on data")
    for tensor, own_finds in zip(result.inputs.values(), finds):
        tensor.finds = own_finds
    return result


def require_sound(graph: Graph) -> None:
    """All that has been done with a traced graph must hold wherever its guards do."""
    require(not isinstance(graph.tracer, _Tracer) or graph.tracer.is_sound, "an open size is broadcast as 1")


class _Tracer(Assumptions):
    def restart(self) -> None:
        super().restart()
        self._revealed: dict[Tensor, Tensor] = {}

    def shown(self, descriptor: Descriptor, inputs: Infos) -> Infos:
        """A plugin's own layer type knows only numbers and `None`."""
        if type(descriptor).__module__.startswith("armlite.layers."):
            return inputs
        return [info.with_shape(list(map(_plain, info.shape))) if info.is_open else info for info in inputs]

    def name_sizes(self, tensor: Tensor) -> None:
        if tensor.info.ranked and not tensor.info.is_static:
            tensor.finds = tuple(
                (axis, self.from_data(f"{tensor.name}[{axis}]", 0, _LONGEST_AXIS))
                for axis, n in enumerate(tensor.shape)
                if n is None
            )
            found = {axis: self.resolve(symbol) for axis, symbol in tensor.finds}
            tensor.info = tensor.info.with_shape([found.get(axis, size) for axis, size in enumerate(tensor.shape)])

    def add(self, graph: Graph, layer: Layer) -> tuple[Tensor, ...]:
        if computed := computed_sizes(graph, layer):
            return computed
        if isinstance(layer.descriptor, layers.Range) and (length := range_length(layer)) is not None:
            layer.outputs[0].info = layer.outputs[0].info.with_shape((length,))
        for tensor in layer.outputs:
            self.name_sizes(tensor)
            for size in tensor.shape:
                guess_filled(size or 0)
        graph.append(layer)
        return layer.outputs

    def revealed(self, graph: Graph, inputs: Sequence[Tensor], lack: NotYetKnown) -> Sequence[Tensor] | None:
        folded = [_folded(graph, tensor) for tensor in inputs]
        if folded != list(inputs):
            return folded
        wanted = next((t for t in inputs if isinstance(lack, SizesWanted) and t is lack.tensor), None)
        if wanted is None or not is_small(wanted):
            return None
        read = self._as_sizes(graph, wanted, _DEEPEST)
        return [read if tensor is wanted else tensor for tensor in inputs]

    def decided(self, graph: Graph, flag: Tensor, likely: bool) -> bool:
        number = graph.apply(layers.Reshape(shape=(1,)), graph.apply(layers.Cast(dtype=np.dtype(np.int64)), flag))
        symbol = self.from_data(flag.name, known=int(likely))
        graph.apply(layers.ReadSizes(), number).finds = ((0, symbol),)
        return symbol.size >= 1

    def _as_sizes(self, graph: Graph, tensor: Tensor, depth: int) -> Tensor:
        """The same values, known as sizes. Each is read once, and only those that come from data are."""
        if tensor.value is not None or tensor.entries is not None:
            return tensor
        known = self._revealed.get(tensor)
        if known is None or (known.value is None and graph.producer(known) is None):  # it may have been taken back
            known = self._revealed[tensor] = self._recomputed(graph, tensor, depth) or self._read(graph, tensor)
        return known

    def _recomputed(self, graph: Graph, tensor: Tensor, depth: int) -> Tensor | None:
        layer = graph.producer(tensor)
        if not (layer and depth and layer.inputs and all(is_small(t) and t.dtype.kind in "bi" for t in layer.inputs)):
            return None
        if not isinstance(layer.descriptor, (*MOVERS, layers.Gather, layers.Cast, layers.Select, layers.Elementwise)):
            return None
        inputs = []
        for source in layer.inputs:
            is_flags = source.dtype == bool and source.value is None
            if not (known := (self._recomputed if is_flags else self._as_sizes)(graph, source, depth - 1)):
                return None
            inputs.append(known)
        outputs = computed_sizes(graph, Layer(layer.name, layer.descriptor, tuple(inputs), layer.outputs), True)
        return outputs[layer.outputs.index(tensor)] if outputs else None

    def _read(self, graph: Graph, tensor: Tensor) -> Tensor:
        at_hand = _at_hand(graph, tensor, _MOST_ANCESTORS)
        values = [None] * tensor.info.size if at_hand is None else at_hand.ravel().tolist()
        read = graph.apply(layers.ReadSizes(), tensor)
        read.finds = tuple(
            (index, self.from_data(f"{tensor.name}[{index}]", -np.inf, known=value))
            for index, value in enumerate(values)
        )
        read.entries = np.array([self.resolve(symbol) for _, symbol in read.finds], object).reshape(tensor.info.sizes)
        return read


def _plain(size: int | None) -> int | None:
    if not isinstance(size, Dim):
        return size
    return None if any(symbol.from_data for symbol in size.symbols) else int(size)


def _folded(graph: Graph, tensor: Tensor) -> Tensor:
    """A constant in place of the tensor, if it is quantised weights that have been made floats."""
    layer = graph.producer(tensor)
    if layer is None or not layer.is_foldable:
        return tensor
    return graph.fold(layer)[layer.outputs.index(tensor)]


def _at_hand(graph: Graph, tensor: Tensor, depth: int) -> Array | None:
    """The values for the sizes at hand, of a small tensor that follows from sizes alone, as by float arithmetic."""
    if tensor.value is not None:
        return tensor.value
    if tensor.entries is not None:
        return np.array([hint(size) for size in tensor.entries.flat]).astype(tensor.dtype).reshape(tensor.info.sizes)
    layer = graph.producer(tensor)
    if layer is None or layer.is_open or not layer.descriptor.is_repeatable or depth < len(layer.inputs) + 1:
        return None
    arrays = []
    for source in layer.inputs:
        if not is_small(source) or (array := _at_hand(graph, source, depth - len(layer.inputs))) is None:
            return None
        arrays.append(array)
    try:
        return layer.evaluate(*arrays)[layer.outputs.index(tensor)]
    except ArmliteError:
        return None
