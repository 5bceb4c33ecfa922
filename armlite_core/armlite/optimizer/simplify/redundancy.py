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
from armlite.layers.numerics import NO_CLAMP
from armlite.optimizer.matching import clamped, either_way
from armlite.optimizer.rewriter import Rewriter, StandIns, rewrite, rule
from armlite.optimizer.simplify.movement import can_be_reshaped, moves_data, wide_axes
from armlite.tensor import Tensor

_SMALL_CONSTANT = 16
_NEUTRAL_NUMBERS = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
_NEUTRAL_TRUTHS = {"and": 1, "or": 0}


def remove_dead_layers(graph: Graph) -> Graph:
    needed, kept = set(graph.results), []
    for layer in reversed(graph.layers):
        if not needed.isdisjoint(layer.outputs) or layer.finds:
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
    if tensor.value is None:
        return tensor
    if tensor.value.size > _SMALL_CONSTANT:  # each reader of a float16 table has its own tensor of the widened one
        return tensor if tensor.info.quantization else (tensor.info, tensor.value.ctypes.data, tensor.value.strides)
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


@rule(Concat)
def drop_empty_parts(rewriter: Rewriter, layer: Layer, op: Concat) -> StandIns:
    filled = [part for part in layer.inputs if part.shape[op.axis] != 0] or layer.inputs[:1]
    return rewriter.apply(op, *filled) if len(filled) < len(layer.inputs) else None


@rule(Elementwise)
def drop_neutral_operand(rewriter: Rewriter, layer: Layer, op: Elementwise) -> StandIns:
    """Such as `x * 1` and `x + 0`. The last would turn a float's -0 into 0, so there it stays."""
    y = layer.outputs[0]
    neutrals = _NEUTRAL_TRUTHS if y.dtype == bool else _NEUTRAL_NUMBERS
    if op.op not in neutrals or y.info.quantization or y.dtype.kind == "c":
        return None
    for x, other in either_way(layer.inputs)[: 1 if op.op in ("sub", "div", "pow") else 2]:
        value, neutral = other.value, neutrals[op.op]
        if value is None or x.shape != y.shape or not value.size or value.flat[0] != neutral:
            continue
        exact = neutral or y.dtype.kind != "f" or (np.signbit(value) == (op.op == "add")).all()
        if exact and (value == neutral).all():
            return clamped(rewriter, x, op.clamp)
    return None


@rule(Bitcast)
def merge_bitcasts(rewriter: Rewriter, layer: Layer, op: Bitcast) -> StandIns:
    found = rewriter.source(layer.inputs[0], Bitcast, sole=False)
    return rewriter.apply(op, found[0].inputs[0]) if found else None
