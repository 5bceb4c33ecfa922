"""Operators that read or write at indices, or that make them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.tflite.lowering import Call, lowers
from armlite.layers.checks import axis_index, require_indices, require_rank, same_sizes
from armlite.layers.shapes import indices_below
from armlite.sizes import at_least
from armlite.tensor import Array, Tensor

_SEGMENT_OPS: dict[str, Any] = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}


@lowers("GATHER", options="Gather")
def gather(call: Call) -> Tensor:
    indices = call.plain(call[1])
    batch_dims = call.options["batch_dims"]
    batch_dims += indices.info.rank if batch_dims < 0 else 0
    return call.apply(layers.Gather(axis=call.options["axis"], batch_dims=batch_dims), call[0], indices)


@lowers("GATHER_ND")
def gather_nd(call: Call) -> Tensor:
    return call.apply(layers.GatherNd(), call[0], call.plain(call[1]))


@lowers("EMBEDDING_LOOKUP")
def embedding_lookup(call: Call) -> Tensor:
    """A quantised table stays so, and only the rows that are read become floats."""
    indices, table = call.plain(call[0]), call[1]
    quantization = table.info.quantization
    if quantization is None or call.output.dtype.kind != "f":
        return call.apply(layers.Gather(), table, indices)
    require(not quantization.axis, "the table's scales must run along its rows")
    signed = table if any(quantization.zero_point) else call.apply(layers.Bitcast(dtype=np.dtype(np.int8)), table)
    rows = call.cast(call.apply(layers.Gather(), call.plain(signed), indices), np.float32)

    def of_each_row(values: Array) -> Tensor:
        constant = call.constant(values, np.float32)
        return call.apply(layers.Gather(), constant, indices) if values.ndim else constant

    scales, zero_points = layers.numerics.parameters(table.info)
    rows = call.binary("sub", rows, of_each_row(zero_points)) if zero_points.any() else rows
    return call.cast(call.binary("mul", rows, of_each_row(scales)), call.output.dtype)


def _filled(call: Call, shape: Sequence[int], value: Tensor) -> Tensor:
    return call.apply(layers.Broadcast(shape=tuple(shape)), value)


@lowers("SCATTER_ND")
def scatter_nd(call: Call) -> Tensor:
    updates = call.plain(call[1])
    zeros = _filled(call, call.sizes(2), call.constant(0, updates.dtype))
    return call.apply(layers.ScatterNd(op="add"), zeros, call[0], updates)


@lowers("SPARSE_TO_DENSE")
def sparse_to_dense(call: Call) -> Tensor:
    indices = call[0] if call[0].info.rank == 2 else call.reshape(call[0], (-1, 1))
    values = _filled(call, indices.info.sizes[:1], call.plain(call[2]))
    return call.apply(layers.ScatterNd(), _filled(call, call.sizes(1), call.plain(call.scalar(3))), indices, values)


@lowers("SEGMENT_SUM")
def segment_sum(call: Call) -> Tensor:
    require_indices(call[1].info)
    ids = call.apply(layers.Pad(pads=((0, 1),), value=-1), call.reshape(call.cast(call[1], np.int64), (-1,)))
    return _segments(call, "add", call.size_in(call.apply(layers.Reduce(op="max", axes=(0,)), ids)) + 1)


@lowers(*(f"UNSORTED_SEGMENT_{name}" for name in _SEGMENT_OPS))
def unsorted_segment(call: Call) -> Tensor:
    return _segments(call, _SEGMENT_OPS[call.kind.rpartition("_")[2]], call.sizes(2, 1)[0])


def _segments(call: Call, op: Any, count: int) -> Tensor:
    """Values with a negative segment are dropped, by way of an extra segment in front."""
    x, ids = call.plain(call[0]), call.cast(call[1], np.int64)
    require(x.dtype.kind in "iuf", f"is not defined for {x.dtype}")
    bounds: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    identity = call.constant({"add": 0, "mul": 1, "max": bounds.min, "min": bounds.max}[op], x.dtype)
    rows = call.reshape(call.binary("add", call.binary("maximum", ids, -1), 1), (*ids.shape, 1))
    start = _filled(call, (count + 1, *x.info.sizes[ids.info.rank :]), identity)
    return call.cut(call.apply(layers.ScatterNd(op=op), start, rows, x), 0, 1, None)


def _positions(call: Call, x: Tensor, axis: int, dtype: Any = np.int64) -> Tensor:
    """The indices along one axis, shaped to broadcast against the tensor."""
    size = x.info.sizes[axis]
    return call.reshape(indices_below(call.graph, size, dtype), (size, *[1] * (x.info.rank - axis - 1)))


@lowers("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: Call) -> Tensor:
    """The start moves as far as it must for the update to fit."""
    x = call[0]
    update = call.like(call[1], call[0])
    rank = call[0].info.rank
    require_rank(update.info, rank, "the update")
    starts = call.reshape(call[2], (rank,))
    inside = call.constant(True, bool)
    require_indices(starts.info)
    pairs = list(zip(x.info.sizes, update.info.sizes))
    require(all(at_least(size, count) for size, count in pairs), f"an update of {update.info} does not fit {x.info}")
    if any(count != size and count < 1 for size, count in pairs):
        return x
    axes = [axis for axis, (size, count) in enumerate(pairs) if count != size]
    if len(axes) == 1 and x.dtype in (np.float32, np.float16) and update.info.size:  # as a decoder's cache is
        (size, count), sizes = pairs[axes[0]], x.info.sizes
        start = call.cast(call.within(call.cut(starts, 0, axes[0], axes[0] + 1), 0, size - count), np.int32)
        outer, inner = math.prod(sizes[: axes[0]]), math.prod(sizes[axes[0] + 1 :])
        cache, new = call.reshape(x, (1, outer, size, inner)), call.reshape(update, (1, outer, count, inner))
        return call.reshape(call.apply(layers.Append(length=size), cache, new, start), sizes)
    for axis, (size, count) in enumerate(pairs):
        if count != size:
            start = call.within(call.cut(starts, 0, axis, axis + 1), 0, size - count)
            offsets = call.binary("sub", _positions(call, x, axis, np.int32), call.cast(start, np.int32))
            nearest = call.within(offsets, 0, count - 1)
            here = call.binary("equal", offsets, nearest)
            inside = call.binary("and", inside, here) if inside.info.rank else here
            if count != 1:
                update = call.apply(layers.Gather(axis=axis), update, call.reshape(nearest, (size,)))
    return call.apply(layers.Select(), inside, update, x) if update.info.size else x


@lowers("REVERSE_SEQUENCE", options="ReverseSequence")
def reverse_sequence(call: Call) -> Tensor:
    x, rank = call[0], call[0].info.rank
    axis, batch = (axis_index(call.options[name], rank) for name in ("seq_dim", "batch_dim"))
    require(axis != batch, "the sequence and the batch are on one axis")
    lengths = call.reshape(call.cast(call[1], np.int64), (x.info.sizes[batch], *[1] * (rank - batch - 1)))
    places = _positions(call, x, axis)
    mirrored = call.binary("sub", call.binary("sub", lengths, 1), places)
    sources = call.apply(layers.Select(), call.binary("less", places, lengths), mirrored, places)
    return call.apply(layers.GatherElements(axis=axis), x, _filled(call, x.info.sizes, sources))


def _with_diagonal(call: Call, matrices: Tensor, diagonals: Tensor) -> Tensor:
    rank = matrices.info.rank
    require(rank >= 2, "a matrix needs two axes")
    *batch, rows, columns = matrices.info.sizes
    fits = same_sizes(diagonals.info.sizes, (*batch, min(rows, columns)))
    require(fits, f"{diagonals.info} is no diagonal of {matrices.info}")
    on_diagonal = call.binary("equal", _positions(call, matrices, rank - 2), _positions(call, matrices, rank - 1))
    spread = call.reshape(diagonals, (*batch, rows, 1) if rows <= columns else (*batch, 1, columns))
    return call.apply(layers.Select(), on_diagonal, call.like(spread, matrices), matrices)


def diagonal_matrices(call: Call, x: Tensor) -> Tensor:
    zero = call.like(call.constant(0, x.dtype), x)
    return _with_diagonal(call, _filled(call, x.info.sizes + x.info.sizes[-1:], zero), x)


@lowers("MATRIX_DIAG")
def matrix_diag(call: Call) -> Tensor:
    return diagonal_matrices(call, call[0])


@lowers("MATRIX_SET_DIAG")
def matrix_set_diag(call: Call) -> Tensor:
    return _with_diagonal(call, call[0], call[1])


@lowers("ONE_HOT", options="OneHot")
def one_hot(call: Call) -> Tensor:
    descriptor = layers.OneHot(depth=call.sizes(1, 1)[0], axis=call.options["axis"])
    return call.apply(descriptor, call[0], call.plain(call.scalar(2)), call.plain(call.scalar(3)))


@lowers("RANGE")
def range_(call: Call) -> Tensor:
    return call.apply(layers.Range(), call[0], call[1], call[2])


@lowers("WHERE")
def where(call: Call) -> Tensor:
    return call.apply(layers.NonZero(), call.plain(call[0]))


@lowers("TOPK_V2")
def top_k(call: Call) -> Sequence[Tensor]:
    values, indices = call.graph.apply_all(layers.TopK(k=call.sizes(1, 1)[0], dtype=np.dtype(np.int32)), call[0])
    return values, call.cast(indices, call.node.outputs[-1].dtype)


@lowers("UNIQUE")
def unique(call: Call) -> Sequence[Tensor]:
    require_rank(call[0].info, 1)
    values, _, indices, _ = call.graph.apply_all(layers.Unique(dtype=call.node.outputs[-1].dtype), call[0])
    return values, indices


@lowers("CUMSUM", options="Cumsum")
def cumsum(call: Call) -> Tensor:
    return call.stored(call.apply(layers.Cumulative(axis=call.integers(1, 1)[0], **call.options), call.real(call[0])))
