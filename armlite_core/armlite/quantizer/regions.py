"""Which layers compute in bytes beside those with weights, and the range that each tensor of bytes gets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from armlite import layers
from armlite.graph import Graph, Layer
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.layers.pooling import Pooling
from armlite.quantizer.calibration import Seen
from armlite.quantizer.ranges import Range, headroom, input_range
from armlite.tensor import Tensor

_ACTIVATIONS = frozenset({
    "clamp", "leaky_relu", "elu", "selu", "celu", "logistic", "hard_sigmoid", "hard_swish", "silu", "gelu", "gelu_tanh",
    "softplus", "softsign", "mish", "tanh",
})  # fmt: skip
_BOUNDS = {"logistic": (0, 1), "hard_sigmoid": (0, 1), "tanh": (-1, 1), "softsign": (-1, 1)}
_WAITING_MOVES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Resize", "Upsample", "Slice"})
_MOST_LOST = 3
"""How many times wider a range may grow to spare a concatenation its rescaling."""
_LAST_HEADROOM = 1.25
"""More for what no integer layer reads: there, a clipped value is often the very score that wins."""


def operands(layer: Layer) -> tuple[Tensor, ...]:
    """The inputs that an integer layer takes as bytes."""
    return layer.inputs if isinstance(layer.descriptor, layers.Concat | layers.Elementwise) else layer.inputs[:1]


def keeps_range(layer: Layer) -> bool:
    """Whether it only moves, picks or blends the values of its first input."""
    match op := layer.descriptor:
        case layers.Reshape() | layers.Transpose() | layers.Slice() | layers.Split() | layers.Gather():
            return True
        case layers.Pad():
            return not op.value
        case layers.Resize():
            return op.op == "nearest" or (op.op == "linear" and not op.antialias)
        case layers.Deferred():
            return op.label in _WAITING_MOVES and len(layer.outputs) == 1
    return isinstance(op, Pooling) and op.op == "max" and op.clamp == NO_CLAMP


def integer_layers(graph: Graph, weighted: Collection[Layer]) -> list[Layer]:
    """These layers with weights, and those on the way from one of them to another that have an integer form.

    So whatever follows the last weights stays float. There a detector joins pixels and scores, which no range suits.
    """
    in_bytes: set[Tensor] = set()
    able = set()
    for layer in graph.layers:
        if layer in weighted or (_has_integer_form(layer) and in_bytes.issuperset(operands(layer))):
            able.add(layer)
            in_bytes.update(layer.outputs)
    wanted: set[Tensor] = set()
    before_weights: set[Tensor] = set()
    chosen = []
    for layer in reversed(graph.layers):
        leads_on = not before_weights.isdisjoint(layer.outputs)
        if (leads_on or layer in weighted) and not isinstance(layer.descriptor, layers.ShapeOf):
            before_weights.update(layer.inputs)
        is_join = leads_on and isinstance(layer.descriptor, layers.Concat)  # a quarter of the bytes to copy
        if layer in weighted or (layer in able and (is_join or not wanted.isdisjoint(layer.outputs))):
            chosen.append(layer)
            wanted.update(operands(layer))
    return chosen[::-1]


def byte_tensors(integer: Collection[Layer]) -> dict[Tensor, Tensor]:
    """Each tensor that these layers read or write, with the one whose range it keeps; that may be itself."""
    sources: dict[Tensor, Tensor] = {}
    for layer in integer:
        for tensor in operands(layer):
            sources.setdefault(tensor, tensor)
        for tensor in layer.outputs:
            sources[tensor] = sources[layer.inputs[0]] if keeps_range(layer) else tensor
    return sources


def measured_tensors(integer: Collection[Layer]) -> list[Tensor]:
    """Those whose own ranges may be needed, with these integer layers or with fewer."""
    summed = [layer.inputs[0] for layer in integer if isinstance(layer.descriptor, layers.Weighted)]
    return [*byte_tensors(integer).values(), *summed]


def choose_ranges(graph: Graph, integer: Collection[Layer], seen: Mapping[Tensor, Seen]) -> dict[Tensor, Range]:
    """A range for each of `byte_tensors`."""
    sources, readers = byte_tensors(integer), readers_in(graph)
    read_as_bytes = {sources[tensor] for layer in integer for tensor in operands(layer) if not keeps_range(layer)}
    joins = {layer.outputs[0]: layer for layer in integer if isinstance(layer.descriptor, layers.Concat)}
    groups: dict[Tensor, _Group] = {}
    for tensor in dict.fromkeys(sources.values()):
        if tensor in joins:
            groups[tensor] = _joined([groups[sources[part]] for part in joins[tensor].inputs])
            continue
        whole = own_range(graph, tensor, seen[tensor], tensor not in read_as_bytes, _sole_activation(readers[tensor]))
        groups[tensor] = _Group(whole, whole.span)
    return {tensor: groups[source].head.range for tensor, source in sources.items()}


def own_range(graph: Graph, tensor: Tensor, seen: Seen, is_last: bool, activation: layers.Unary | None = None) -> Range:
    if not seen.spreads:
        return Range(0, 0)
    spreads = np.array(seen.spreads)
    if origin(graph, tensor) in graph.inputs.values():
        return input_range(spreads, seen.range())
    room = headroom(spreads) * (_LAST_HEADROOM if is_last else 1)
    return seen.range(room, activation).within(_bounds(graph, tensor))


def _sole_activation(readers: list[Layer | None]) -> layers.Unary | None:
    match readers:
        case [Layer(descriptor=layers.Unary() as activation)] if activation.op in _ACTIVATIONS:
            return activation
    return None


def readers_in(graph: Graph) -> dict[Tensor, list[Layer | None]]:
    """The layers that read each tensor's values. `None` stands for the caller."""
    readers: dict[Tensor, list[Layer | None]] = defaultdict(list)
    for layer in graph.layers:
        for tensor in () if isinstance(layer.descriptor, layers.ShapeOf) else layer.inputs:
            readers[tensor].append(layer)
    for tensor in graph.results:
        readers[tensor].append(None)
    return readers


class _Group:
    """Tensors that share one range."""

    def __init__(self, whole: Range, narrowest: float) -> None:
        self.range, self.narrowest = whole, narrowest
        self.merged_into: _Group | None = None

    @property
    def head(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def _joined(parts: list[_Group]) -> _Group:
    """The group of a concatenation. A part that is much narrower keeps its own range, and is rescaled."""
    heads = [part.head for part in parts]
    whole = Range(min(head.range.low for head in heads), max(head.range.high for head in heads))
    group = _Group(whole, whole.span)
    for head in heads:
        if head.narrowest * _MOST_LOST >= whole.span:
            head.merged_into, group.narrowest = group, min(group.narrowest, head.narrowest)
    return group


def _has_integer_form(layer: Layer) -> bool:
    if any(tensor.dtype != np.float32 for tensor in layer.outputs) or not layer.inputs:
        return False
    match op := layer.descriptor:
        case layers.Unary():
            return op.op in _ACTIVATIONS
        case layers.Elementwise():
            return op.op in ("add", "sub", "mul")
        case layers.Concat() | layers.Reduce(op="mean") | Pooling(op="average" | "max"):
            return True
    return keeps_range(layer)


def origin(graph: Graph, tensor: Tensor) -> Tensor:
    """Where its values were, before they were moved."""
    while (layer := graph.producer(tensor)) and keeps_range(layer):
        tensor = layer.inputs[0]
    return tensor


def _bounds(graph: Graph, tensor: Tensor) -> Clamp:
    """What the layer that makes a tensor can give."""
    layer = graph.producer(origin(graph, tensor))
    match op := layer and layer.descriptor:
        case layers.Weighted() | layers.Elementwise() | Pooling():
            return op.clamp
        case layers.Unary(op="clamp"):
            return op.alpha, op.beta
        case layers.Unary():
            return _BOUNDS.get(op.op, NO_CLAMP)
        case layers.Softmax(log=False):
            return 0, 1
    return NO_CLAMP
