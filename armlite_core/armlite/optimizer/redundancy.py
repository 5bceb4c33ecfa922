"""Removing work that need not be done at run time: unused, constant, repeated, or without effect."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from armlite.descriptor import Descriptor
from armlite.graph import Graph, Layer
from armlite.layers import (
    Bitcast,
    Broadcast,
    Cast,
    Concat,
    Elementwise,
    Pad,
    Quantize,
    Reshape,
    Resize,
    Slice,
    Split,
    Tile,
    Transpose,
    Unary,
)
from armlite.layers.checks import broadcast
from armlite.layers.numerics import NO_CLAMP
from armlite.optimizer.matching import clamped, either_way
from armlite.optimizer.movement import can_be_reshaped, moves_data, wide_axes
from armlite.optimizer.rewriter import Rewriter, StandIns, rewrite, rule
from armlite.tensor import Tensor

_SMALL_CONSTANT = 16


def remove_dead_layers(graph: Graph) -> Graph:
    needed, kept = set(graph.results), []
    for layer in reversed(graph.layers):
        if not needed.isdisjoint(layer.outputs):
            needed.update(layer.inputs)
            kept.append(layer)
    return graph if len(kept) == len(graph.layers) else graph.with_layers(reversed(kept))


@rule(Descriptor)
def fold_constants(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    """Quantised weights stay as they are, for the passes that make integer layers."""
    folds = layer.is_foldable and (op.folds_on_import or isinstance(op, Quantize))
    return rewriter.graph.fold(layer) if folds else None


@rule(Descriptor)
def fold_remaining_constants(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    return rewriter.graph.fold(layer) if layer.is_foldable else None


def merge_repeated_layers(graph: Graph) -> Graph:
    seen: dict[Hashable, list[Layer]] = {}

    @rule(Descriptor)
    def reuse(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
        if not op.is_repeatable:
            return None
        try:
            alike = seen.setdefault((op, *map(_identity, layer.inputs)), [])
        except TypeError:  # a plugin's descriptor with a field that cannot be hashed
            return None
        for earlier in alike:
            # A field of 0.0 equals one of -0.0, but does not print the same.
            if earlier.output_infos == layer.output_infos and repr(earlier.descriptor) == repr(op):
                return earlier.outputs
        alike.append(layer)
        return None

    transposed: dict[Hashable, Tensor] = {}

    @rule(Transpose)
    def reuse_transpose(rewriter: Rewriter, layer: Layer, op: Transpose) -> StandIns:
        """Transposes that differ only in where they put unit axes give the same bytes."""
        (x,), (y,) = layer.inputs, layer.outputs
        if not moves_data(x.shape, op.permutation) or not can_be_reshaped(y):
            return None
        earlier = transposed.setdefault((x, wide_axes(x.shape, op.permutation)), y)
        return None if earlier is y else rewriter.reshape(earlier, y.shape)

    return rewrite(graph, reuse_transpose, reuse)


def _identity(tensor: Tensor) -> Hashable:
    if tensor.value is None or tensor.value.size > _SMALL_CONSTANT:
        return tensor
    return tensor.info, tensor.value.tobytes()


@rule(Reshape, Broadcast, Tile, Pad, Slice, Split, Concat, Resize, Cast, Bitcast, Quantize, Unary)
def drop_identity(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    x, y = layer.inputs[0], layer.outputs[0]
    if len(layer.inputs) > 1 or len(layer.outputs) > 1 or x.shape != y.shape or not _changes_nothing(op, x):
        return None
    return x if x.info == y.info else None


def _changes_nothing(op: Descriptor, x: Tensor) -> bool:
    """Whether a layer that keeps the shape and type, as far as they are known, keeps the values too."""
    match op:
        case Slice(slices=cuts):
            whole = zip(cuts, x.shape)
            return all(
                cut[2] > 0 if size is not None else cut in ((0, None, 1), (None, None, 1)) for cut, size in whole
            )
        case Pad(pads=pads):
            return not any(map(any, pads))
        case Tile(repeats=repeats):
            return all(count == 1 for count in repeats)
        case Resize():
            return x.info.is_static and not op.moved_axes(x.info)
        case Unary():
            return op.op == "clamp" and (op.alpha, op.beta) == NO_CLAMP
    return True


@rule(Elementwise)
def drop_neutral_operand(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """`x * 1`, `x / 1`, `x ** 1`, `x - 0` and `x + 0`. The last would turn a float's -0 into 0, so there it stays."""
    y = layer.outputs[0]
    if op.op not in ("add", "sub", "mul", "div", "pow") or y.info.quantization or y.dtype.kind == "c":
        return None
    for x, other in either_way(layer.inputs)[: 2 if op.op in ("add", "mul") else 1]:
        value, neutral = other.value, 0 if op.op in ("add", "sub") else 1
        if value is None or x.shape != y.shape or not value.size or value.flat[0] != neutral:
            continue
        exact = neutral or y.dtype.kind != "f" or (np.signbit(value) == (op.op == "add")).all()
        if exact and (value == neutral).all():
            return clamped(rewriter, x, op.clamp)
    return None


@rule(Elementwise)
def drop_implied_broadcast(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """An elementwise layer broadcasts by itself, so an operand need not be spread out first."""
    y = layer.outputs[0]
    a, b = (_before_broadcast(rewriter, tensor) for tensor in layer.inputs)
    for inputs in ((a, layer.inputs[1]), (layer.inputs[0], b)):
        if inputs != layer.inputs and y.info.is_static and broadcast(inputs[0].shape, inputs[1].shape) == y.shape:
            return rewriter.apply(op, *inputs, like=y)
    return None


def _before_broadcast(rewriter: Rewriter, tensor: Tensor) -> Tensor:
    if (value := tensor.value) is None:
        found = rewriter.source(tensor, Broadcast, sole=False)
        return found[0].inputs[0] if found else tensor
    if all(stride or size < 2 for stride, size in zip(value.strides, value.shape)):
        return tensor
    distinct = value[tuple(slice(None if stride else 1) for stride in value.strides)]
    return rewriter.graph.constant(distinct, tensor.info.quantization, tensor.name)


@rule(Bitcast)
def merge_bitcasts(rewriter: Rewriter, layer: Layer, op: Bitcast) -> StandIns:
    found = rewriter.source(layer.inputs[0], Bitcast, sole=False)
    return rewriter.apply(op, found[0].inputs[0]) if found else None
