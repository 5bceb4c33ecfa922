"""Operators that read or write at indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, integers, known, number, one_size, unknown
from armlite.importers.onnx.operators.shapes import entries
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.checks import axis_index, require_rank
from armlite.layers.scatter import Scatter
from armlite.tensor import Tensor

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@operator("Gather")
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, source = axis_index(axis, x.info.rank), b.graph.producer(x)
    if source and isinstance(source.descriptor, layers.ShapeOf) and indices.value is not None and indices.info.rank < 2:
        # One size of a shape may be known though the others are not.
        sizes = entries(b.graph, x)
        picked = [sizes[axis_index(index, len(sizes))] for index in integers(indices)]
        if None not in picked:
            return b.reshape(b.constant(list(map(known, picked))), indices.shape)
    return b.gather(x, indices, axis)


@operator("GatherND")
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return b.apply(layers.GatherNd(batch_dims=batch_dims), x, indices)


@operator("GatherElements")
def gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return b.apply(layers.GatherElements(axis=axis_index(axis, x.info.rank)), x, indices)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(b, layers.ScatterElements(axis=axis_index(axis, x.info.rank)), reduction, x, indices, updates)


@operator("ScatterND")
def scatter_nd(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    return _scatter(b, layers.ScatterNd(), reduction, x, indices, updates)


def _scatter(b: Builder, layer: Scatter, reduction: Reduction, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    layer = layer.replace(op={"none": "set", "mean": "add"}.get(reduction, reduction))
    if reduction != "mean":
        return b.apply(layer, x, indices, updates)
    b.expect(x.shape)
    wide = np.float64 if x.dtype.kind == "f" else np.int64
    own, added = (b.broadcast(b.constant(1, wide), tensor.info.sizes) for tensor in (x, updates))
    sums = b.apply(layer, b.cast(x, wide), indices, b.cast(updates, wide))
    counts = b.apply(layer, own, indices, added)
    return b.cast(b.binary("div" if x.dtype.kind == "f" else "floor_div", sums, counts), x.dtype)


@operator("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    b.expect(cache.shape)
    axis = axis_index(axis, cache.info.rank)
    indices = b.add(b.positions(update, axis), starts and b.along(starts, 0, cache.info.rank))
    if mode == "circular":
        indices = b.binary("floor_mod", indices, known(cache.shape[axis]))
    return b.apply(layers.ScatterElements(axis=axis), cache, b.broadcast(indices, update.info.sizes), update)


@operator("ReverseSequence")
def reverse_sequence(b: Builder, x: Tensor, lengths: Tensor, *, batch_axis: Flag = 1, time_axis: Flag = 0) -> Tensor:
    require(batch_axis != time_axis, "the batch and the time need an axis each")
    batches = b.move_axis(x, batch_axis, 0)
    times = b.count_to(b.onnx("Gather", b.onnx("Shape", x), b.constant(time_axis)))
    mirrored = b.sub(b.along(b.sub(b.cast(lengths, np.int64), 1), 0, 2), times)
    sources = b.select(b.binary("less", mirrored, 0), times, mirrored)
    return b.move_axis(b.apply(layers.Gather(axis=1, batch_dims=1), batches, sources), 0, batch_axis)


@operator("OneHot", gives=(2,))
def one_hot(b: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    b.expect(unknown(indices.info.rank + 1))
    require(values.info.admits((2,)), f"the values must be a pair, not {values.info}")
    require(depth.value is None or np.isfinite(number(depth)), f"the depth cannot be {depth.value}")
    count, indices = b.size_in(b.cast(depth, np.int64)), b.cast(indices, np.int64)
    if b.opset >= 11:
        indices = b.select(b.binary("less", indices, 0), b.add(indices, count), indices)
    return b.apply(layers.OneHot(depth=count, axis=axis), indices, b.gather(values, 1), b.gather(values, 0))


@operator("NonZero", gives=("int64",))
def non_zero(b: Builder, x: Tensor) -> Tensor:
    return b.transpose(b.apply(layers.NonZero(), x), (1, 0))


@operator("Compress")
def compress(b: Builder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_rank(condition.info, 1, "the condition")
    kept = b.reshape(b.apply(layers.NonZero(), condition), [-1])
    return b.gather(b.reshape(x, [-1]), kept) if axis is None else b.gather(x, kept, axis)


@operator("TopK", gives=(0, "int64"), moved=("k",))
def top_k(b: Builder, x: Tensor, k: Tensor, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Sequence[Tensor]:
    """Without `sorted` any order will do, the sorted one included."""
    axis = axis_index(axis, x.info.rank)
    b.expect(*[(*x.shape[:axis], None, *x.shape[axis + 1 :])] * 2)
    return b.graph.apply_all(layers.TopK(k=one_size(k), axis=axis, largest=bool(largest)), x)


@operator("Unique", gives=(0, "int64"))
def unique(b: Builder, x: Tensor, *, axis: int | None = None, sorted: Flag = 1) -> Sequence[Tensor]:
    return b.graph.apply_all(
        layers.Unique(axis=axis or 0, sort=bool(sorted)), b.reshape(x, [-1]) if axis is None else x
    )
