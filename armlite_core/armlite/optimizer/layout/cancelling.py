"""Cancelling transposes, by letting the layers between them work on the axes in the order in which they arrive.

Every layer that can follow a transpose is first assumed to. Those for which that saves nothing are then taken back,
last first, and those for which it costs nothing are put forward again, first first: so an activation ends up next to
its convolution, and a transpose stays in front of an enlargement.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from armlite.descriptor import Descriptor
from armlite.graph import Graph, Layer
from armlite.layers import Gather, Transpose
from armlite.optimizer.estimates import typical_count
from armlite.optimizer.layout.permuted_layers import Order, Reordered, reordered
from armlite.optimizer.rewriter import Rewriter, StandIns, rewrite, rule
from armlite.optimizer.simplify.movement import can_be_reshaped, is_per_channel, merge_transposes, moves_data, wide_axes
from armlite.optimizer.simplify.redundancy import merge_repeated_layers
from armlite.tensor import Tensor


def cancel_transposes(graph: Graph) -> Graph:
    if not any(type(layer.descriptor) is Transpose for layer in graph.layers):
        return graph
    moves = {layer.outputs[0]: move for layer, move in _Planner(graph).choose().items()}
    if not moves:
        return graph

    @rule(Descriptor)
    def reorder(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
        move = moves.get(layer.outputs[0])
        return None if move is None else _between_transposes(rewriter, layer, move)

    result = merge_repeated_layers(rewrite(graph, merge_transposes, reorder))
    return result if transposed_bytes(result) <= transposed_bytes(graph) else graph


def transposed_bytes(graph: Graph) -> int:
    """How much data a run moves in transposes, with a guess for unknown sizes."""
    transposes = ((layer.inputs[0], op) for layer in graph.layers if type(op := layer.descriptor) is Transpose)
    return sum(_bytes(x) for x, op in transposes if moves_data(x.shape, op.permutation))


class _View(NamedTuple):
    """A tensor as the transpose of one that no transpose makes."""

    root: Tensor
    permutation: Order


class _Planner:
    """Counts, for each root tensor, the orders that its readers want: each but the one it is made in costs a copy."""

    def __init__(self, graph: Graph) -> None:
        self._views: dict[Tensor, _View] = {}
        self._made: dict[Tensor, Order] = {}
        self._wanted: defaultdict[Tensor, Counter[Order]] = defaultdict(Counter)
        self._moves: dict[Layer, Reordered] = {}
        for layer in graph.layers:
            if type(op := layer.descriptor) is Transpose:
                root, permutation = self._view(layer.inputs[0])
                self._views[layer.outputs[0]] = _View(root, tuple(permutation[axis] for axis in op.permutation))
            elif move := self._follow(layer):
                self._moves[layer] = move
                self._count(layer, move, 1)
            else:
                self._count(layer, None, 1)
        for tensor in graph.results:
            self._want(tensor, None, 1)

    def choose(self) -> dict[Layer, Reordered]:
        taken_back = [layer for layer, move in reversed(self._moves.items()) if self._switch(layer, move, None)]
        staying = {layer for layer in reversed(taken_back) if not self._advance(layer)}
        return {layer: move for layer, move in self._moves.items() if layer not in staying}

    def _advance(self, layer: Layer) -> bool:
        move = self._moves[layer]
        return not move.slower and self._follow(layer) == move and self._switch(layer, None, move)

    def _follow(self, layer: Layer) -> Reordered | None:
        """The layer in the order in which its largest input is stored, if that is not the plain one."""
        data = [tensor for tensor in _data(layer) if tensor.value is None]
        if not any(tensor in self._views or tensor in self._made for tensor in data):
            return None
        if any(is_per_channel(tensor) or not tensor.info.ranked for tensor in layer.inputs + layer.outputs):
            return None
        rank = max(tensor.info.rank for tensor in _data(layer))
        if any(tensor.info.rank < rank and not can_be_reshaped(tensor) for tensor in data):
            return None
        plain = tuple(range(rank))
        orders = [(_bytes(tensor), self._order(tensor)) for tensor in data if tensor.info.rank == rank]
        order = max(orders, key=lambda pair: (pair[0], pair[1] != plain), default=(0, plain))[1]
        return None if order == plain else reordered(layer, order)

    def _switch(self, layer: Layer, old: Reordered | None, new: Reordered | None) -> bool:
        """Change how the layer works, unless more data would then be moved."""
        roots = {self._view(tensor).root for tensor in layer.inputs + layer.outputs}
        before = sum(map(self._cost, roots))
        self._count(layer, old, -1)
        self._count(layer, new, 1)
        if sum(map(self._cost, roots)) <= before:
            return True
        self._count(layer, new, -1)
        self._count(layer, old, 1)
        return False

    def _count(self, layer: Layer, move: Reordered | None, change: int) -> None:
        for tensor, order in _reads(layer, move):
            self._want(tensor, order, change)
        for tensor in layer.outputs if move else ():
            if move and change > 0:
                self._made[tensor] = move.writes
            else:
                del self._made[tensor]

    def _want(self, tensor: Tensor, order: Order | None, change: int) -> None:
        if tensor.value is None:
            root, permutation = self._view(tensor)
            wanted = permutation if order is None else tuple(permutation[axis] for axis in order)
            self._wanted[root][wide_axes(root.shape, wanted)] += change

    def _cost(self, root: Tensor) -> int:
        made = wide_axes(root.shape, self._made.get(root) or tuple(range(root.info.rank)))
        copies = sum(1 for order, count in self._wanted[root].items() if count and order != made)
        return copies and copies * _bytes(root)

    def _view(self, tensor: Tensor) -> _View:
        return self._views.get(tensor) or _View(tensor, tuple(range(tensor.info.rank)))

    def _order(self, tensor: Tensor) -> Order:
        root, permutation = self._view(tensor)
        return tuple(map(permutation.index, self._made.get(root) or range(len(permutation))))


def _data(layer: Layer) -> tuple[Tensor, ...]:
    return layer.inputs[:1] if type(layer.descriptor) is Gather else layer.inputs


def _reads(layer: Layer, move: Reordered | None) -> Iterator[tuple[Tensor, Order | None]]:
    """Each input, with the order in which it is read if the layer is moved. One of lower rank lacks the first axes."""
    for index, tensor in enumerate(layer.inputs):
        if move is None or index >= len(_data(layer)):
            yield tensor, None
        else:
            missing = len(move.reads) - tensor.info.rank
            yield tensor, tuple(axis - missing for axis in move.reads if axis >= missing)


def _between_transposes(rewriter: Rewriter, layer: Layer, move: Reordered) -> list[Tensor]:
    inputs = []
    for tensor, order in _reads(layer, move):
        stored = tensor if order is None else rewriter.transpose(tensor, order)
        if order is not None and len(order) < len(move.reads):
            full = (1,) * (len(move.reads) - len(order)) + tensor.shape
            shape = [full[axis] for axis in move.reads]
            while shape and shape[0] == 1:
                del shape[0]
            stored = rewriter.reshape(stored, shape)
        inputs.append(stored)
    if len(layer.outputs) == 1:
        outputs: tuple[Tensor, ...] = (rewriter.apply(move.descriptor, *inputs, like=layer.outputs[0]),)
    else:
        outputs = rewriter.graph.apply_all(move.descriptor, *inputs)
    back = [move.writes.index(axis) for axis in range(len(move.writes))]
    return [rewriter.transpose(tensor, back) for tensor in outputs]


def _bytes(tensor: Tensor) -> int:
    return tensor.dtype.itemsize * typical_count(tensor.shape)
