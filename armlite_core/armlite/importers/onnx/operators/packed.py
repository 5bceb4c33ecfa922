"""The steps on a sequence whose length is not known on import. Each is an operator, so that it can wait alone.

Such a sequence is two tensors: `values`, which has the items flattened and end to end, and `table`, which has a row
for each item's shape. Once the inputs' shapes are known the table is a constant as a rule, and so are all sizes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from armlite import layers
from armlite._limits import limits
from armlite.errors import require
from armlite.graph import Graph
from armlite.importers.onnx.builder import Builder, integers, known, one_size
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.checks import axis_index
from armlite.layers.shapes import indices_below
from armlite.sizes import Dim, agree, at_least, greatest, symbols_in
from armlite.tensor import MAX_RANK, Array, Tensor

SHAPES = (None,), (None, MAX_RANK)
"""Of the values and the table. Rows are filled up with -1."""
_BOTH = (0, "int64")
Rows = set[tuple[int | None, ...]] | None


def _row(shape: Sequence[int]) -> list[int]:
    return [*shape, *[-1] * (MAX_RANK - len(shape))]


def _table(b: Builder, *items: Tensor) -> Tensor:
    return b.from_sizes([size for item in items for size in _row(item.info.sizes)], (len(items), MAX_RANK))


def _shape(row: Sequence[int]) -> list[int]:
    return [size for size in row if size != -1]


def _start(table: Array, index: int) -> int:
    """Where an item begins among the values."""
    return int(np.abs(table[:index]).prod(axis=1).sum())


def _common_shape(b: Builder, table: Tensor) -> list[int | None] | None:
    """The shape of every item, if all are sure to have one rank. It has `None` where they may differ."""
    rows = _rows(b.graph, table, {}) or ()
    shapes = [[size for size in row if size != -1] for row in rows]
    if len(set(map(len, shapes))) != 1:
        return None
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)]


def _rows(graph: Graph, table: Tensor, outside: Mapping[Tensor, Rows], depth: int = 8) -> Rows:
    """All that can be in a table, even one that a loop has added to. `outside` has those of a body's inputs."""
    if table.shape[1:] != SHAPES[1][1:]:
        return None
    if (values := table.entries if table.value is None else table.value) is not None:
        return set(map(tuple, values.tolist()))
    if not (depth and (layer := graph.producer(table))):
        return outside.get(table)
    op, index = layer.descriptor, layer.outputs.index(table)
    if isinstance(op, layers.Broadcast | layers.Slice):
        return _rows(graph, layer.inputs[0], outside, depth - 1)
    if not isinstance(op, layers.Concat | layers.If | layers.While):
        return None
    given = [_rows(graph, tensor, outside, depth - 1) for tensor in layer.inputs]

    def from_body(body: Graph, passed: Sequence[Rows]) -> Rows:
        rows, own = _rows(body, body.results[index], dict(zip(body.sources, passed)), depth - 1), body.finds
        return rows and {tuple(size if own.isdisjoint(symbols_in(size)) else None for size in row) for row in rows}

    parts = given
    if isinstance(op, layers.If):
        parts = [from_body(body, given[1:]) for body in op.bodies]
    elif isinstance(op, layers.While):  # another table that it carries may have gained rows since the start
        passed = [rows if place == index or place >= op.carried else None for place, rows in enumerate(given)]
        parts = [given[index], from_body(op.body, passed)]
    return None if None in parts else {row for part in parts for row in part or ()}


def _flat(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(x, [x.info.size])


def position_in(position: Tensor, count: int, inserting: bool = False) -> int:
    """A position in a sequence, counted from the front."""
    index = one_size(position)
    is_inside = at_least(index, -count) and at_least(count + inserting, index + 1)
    require(is_inside, f"there is no position {index} in a sequence of {count}")
    return index + count if index < 0 else index


def piece_sizes(total: int, split: Tensor | None) -> list[int]:
    """How long each item of SplitToSequence is along the axis."""
    sizes = integers(split) if split else [1]
    if split and split.shape:
        require(min(sizes, default=0) >= 0 and agree(sum(sizes), total), f"cannot split {total} into {sizes}")
        return sizes
    require(sizes[0] > 0, f"cannot split into pieces of {sizes[0]}")
    whole, rest = divmod(int(total), sizes[0])
    limits.check("tensor_bytes", whole * MAX_RANK * 8, "the sequence")
    return sizes * whole + [rest] * (rest > 0)


@operator("armlite.Pack", gives=_BOTH)
def pack(b: Builder, *items: Tensor) -> Sequence[Tensor]:
    b.expect(SHAPES[0], (len(items), MAX_RANK))
    return b.concat([_flat(b, item) for item in items], 0), _table(b, *items)


@operator("armlite.PackPieces", gives=_BOTH)
def pack_pieces(b: Builder, x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> Sequence[Tensor]:
    b.expect(*SHAPES)
    axis, shape = axis_index(axis, x.info.rank), x.info.sizes
    before, after = shape[:axis], shape[axis + 1 :]
    if not split and b.graph.tracer and any(isinstance(size, Dim) for size in shape):
        row = b.from_sizes(_row((*before, *[1] * bool(keepdims), *after)), (1, MAX_RANK))
        return _flat(b, b.move_axis(x, axis, 0)), b.broadcast(row, (shape[axis], MAX_RANK))
    sizes, kept = piece_sizes(shape[axis], split), bool(split or keepdims)
    table = np.array([_row(shape if kept else before + after)], np.int64).repeat(len(sizes), axis=0)
    if kept:
        table[:, axis] = sizes
    if not sizes:
        return _flat(b, x), b.constant(table)
    # All but the last are of one size as a rule, and one transpose then puts those in order.
    count = len(sizes) - (sizes[-1] != sizes[0])
    if sizes[:count] != sizes[:1] * count:
        return pack(b, *b.split(x, sizes, axis))
    even, rest = b.slice(x, axis, 0, count * sizes[0]), b.slice(x, axis, count * sizes[0], None)
    even = b.move_axis(b.reshape(even, (math.prod(before), count, sizes[0] * math.prod(after))), 1, 0)
    return b.onnx("Concat", _flat(b, even), _flat(b, rest), axis=0), b.constant(table)


@operator("armlite.Piece", gives=(1,))
def piece(b: Builder, position: Tensor, x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> Tensor:
    """An item of SplitToSequence, straight from the tensor that is split."""
    axis = axis_index(axis, x.info.rank)
    if not split:
        return b.gather(x, b.reshape(position, (1,) if keepdims else ()), axis)
    b.expect([None if each == axis else size for each, size in enumerate(x.shape)])
    total = known(x.shape[axis])
    if b.graph.tracer and not _are_sizes_known(total, split):
        return _uneven_piece(b, position, x, _piece_lengths(b, total, split), axis)
    sizes = piece_sizes(total, split)
    if position.value is None and len(set(sizes)) == 1:
        shape = x.info.sizes
        pieces = b.reshape(x, (*shape[:axis], len(sizes), sizes[0], *shape[axis + 1 :]))
        return b.gather(pieces, b.reshape(position, ()), axis)
    if position.value is None and b.graph.tracer:
        return _uneven_piece(b, position, x, b.constant(sizes), axis)
    index = position_in(position, len(sizes))
    return b.slice(x, axis, sum(sizes[:index]), sum(sizes[: index + 1]))


def _are_sizes_known(total: int, split: Tensor) -> bool:
    return split.value is not None and (bool(split.shape) or not isinstance(total, Dim))


def _piece_lengths(b: Builder, total: int, split: Tensor) -> Tensor:
    """As `piece_sizes`, where their number or their values may differ from run to run."""
    split = b.cast(split, np.int64)
    if split.shape:
        lowest, whole = (b.size_in(b.reduce(op, b.concat([split, b.constant([0])], 0), [0])) for op in ("min", "sum"))
        require(at_least(lowest, 0) and agree(whole, total), f"cannot split {total} into these sizes")
        return split
    each = b.size_in(split)
    require(at_least(each, 1), f"cannot split into pieces of {each}")
    starts = b.mul(indices_below(b.graph, -(-total // each)), split)
    return b.binary("minimum", b.binary("sub", b.constant(total), starts), split)


def _uneven_piece(b: Builder, position: Tensor, x: Tensor, lengths: Tensor, axis: int) -> Tensor:
    position = b.reshape(position, ())
    start = b.gather(b.apply(layers.Cumulative(axis=0, exclusive=True), lengths), position)
    length = greatest(b.size_in(b.gather(lengths, position)), 0)
    return b.gather(x, b.add(indices_below(b.graph, length), start), axis)


@operator("armlite.PieceCount", gives=("int64",))
def piece_count(b: Builder, x: Tensor, split: Tensor | None = None, *, axis: int) -> Tensor:
    b.expect(())
    total = known(x.shape[axis_index(axis, x.info.rank)])
    if split and b.graph.tracer and not _are_sizes_known(total, split):
        return b.constant(_piece_lengths(b, total, split).info.size)
    return b.constant(len(piece_sizes(total, split)) if split else total)


@operator("armlite.Item")
def item(b: Builder, values: Tensor, table: Tensor, position: Tensor, *, rank: int = -1) -> Tensor:
    """`rank` is that which the items are likely to have, if any. A loop's body cannot see it in the table."""
    shape = _common_shape(b, table)
    if shape is None and rank >= 0 and b.graph.tracer and table.value is None:
        filled = b.binary("not_equal", b.gather(table, b.reshape(position, ())), b.constant(-1))
        if agree(b.size_in(b.reduce("sum", b.cast(filled, np.int64), [0])), rank):
            return _uneven_item(b, values, table, b.reshape(position, ()), [None] * rank)
    if (position.value is None or table.value is None) and shape is not None:
        if None not in shape:
            return b.gather(b.reshape(values, (known(table.shape[0]), *shape)), b.reshape(position, ()))
        if b.graph.tracer:
            return _uneven_item(b, values, table, b.reshape(position, ()), shape)
    rows = table.contents
    index = position_in(position, len(rows))
    return b.reshape(b.slice(values, 0, _start(rows, index), _start(rows, index + 1)), _shape(rows[index].tolist()))


def _uneven_item(b: Builder, values: Tensor, table: Tensor, position: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Where it starts, and those of its sizes that are `None`, are read from the table in each run."""
    lengths = b.reduce("prod", b.unary("abs", table), [1], keep=False)
    start = b.gather(b.apply(layers.Cumulative(axis=0, exclusive=True), lengths), position)
    row = b.gather(table, position)
    sizes = [greatest(b.size_in(b.gather(row, axis)), 0) if n is None else n for axis, n in enumerate(shape)]
    return b.reshape(b.gather(values, b.add(indices_below(b.graph, math.prod(sizes)), start)), sizes)


@operator("armlite.Insert", gives=_BOTH)
def insert(b: Builder, values: Tensor, table: Tensor, new: Tensor, position: Tensor | None = None) -> Sequence[Tensor]:
    b.expect(*SHAPES)
    flat, row = _flat(b, new), _table(b, new)
    if not position:
        return b.concat([values, flat], 0), b.concat([table, row], 0)
    index = position_in(position, known(table.shape[0]), inserting=True)
    start = _start_in(b, table, index)
    return _spliced(b, values, start, start, flat), _spliced(b, table, index, index, row)


@operator("armlite.Erase", gives=_BOTH)
def erase(b: Builder, values: Tensor, table: Tensor, position: Tensor) -> Sequence[Tensor]:
    b.expect(*SHAPES)
    index = position_in(position, known(table.shape[0]))
    start, stop = _start_in(b, table, index), _start_in(b, table, index + 1)
    return _spliced(b, values, start, stop), _spliced(b, table, index, index + 1)


def _start_in(b: Builder, table: Tensor, index: int) -> int:
    """As `_start`, where the table may differ from run to run."""
    if not b.graph.tracer or (table.value is not None and not isinstance(index, Dim)):
        return _start(table.contents, index)
    lengths = b.reduce("prod", b.unary("abs", b.slice(table, 0, 0, index)), [1], keep=False)
    return index and greatest(b.size_in(b.reduce("sum", lengths, [0])), 0)


def _spliced(b: Builder, x: Tensor, start: int, stop: int, *new: Tensor) -> Tensor:
    return b.concat([b.slice(x, 0, 0, start), *new, b.slice(x, 0, stop, None)], 0)


@operator("armlite.Join")
def join(b: Builder, values: Tensor, table: Tensor, *, axis: int, new_axis: Flag) -> Tensor:
    count = known(table.shape[0])
    require(count > 0, "the sequence is empty")
    common = _common_shape(b, table)
    if common and not new_axis and table.value is None and b.graph.tracer:
        axis = axis_index(axis, len(common))
        before, length, after = common[:axis], common[axis], common[axis + 1 :]
        if length is None and None not in before + after:
            return _uneven_join(b, values, b.gather(table, axis, 1), list(map(known, before)), list(map(known, after)))
    if common and new_axis and table.value is None and b.graph.tracer:
        common = [_shared_size(b, table, place) if size is None else size for place, size in enumerate(common)]
    if common is None or None in common:
        shapes = list(map(_shape, table.contents.tolist()))
        if len(set(map(tuple, shapes))) == 1:  # open sizes that differ only in name
            return join(b, values, b.constant(table.contents), axis=axis, new_axis=new_axis)
        require(not new_axis, "the items differ in shape, so they cannot be stacked")
        items = map(b.reshape, b.split(values, list(map(math.prod, shapes)), 0), shapes)
        return b.onnx("Concat", *items, axis=axis)
    shape, axis = list(map(known, common)), axis_index(axis, len(common) + new_axis)
    stack = b.move_axis(b.reshape(values, (count, *shape)), 0, axis)
    return stack if new_axis else b.reshape(stack, (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))


def _shared_size(b: Builder, table: Tensor, axis: int) -> int:
    lowest, highest = (b.size_in(b.reduce(op, b.gather(table, axis, 1), [0])) for op in ("min", "max"))
    require(agree(lowest, highest), "the items differ in shape, so they cannot be stacked")
    return greatest(lowest, 0)


def _uneven_join(b: Builder, values: Tensor, lengths: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Join items of the shapes `(*before, length, *after)`."""
    rows, total = math.prod(before), greatest(b.size_in(b.reduce("sum", lengths, [0])), 0)
    if rows != 1:  # else the values are in order as they are
        starts = b.apply(layers.Cumulative(axis=0, exclusive=True), lengths)
        zeros, ones = b.broadcast(b.constant(0), [total + 1]), b.broadcast(b.constant(1), lengths.info.sizes)
        ending = b.apply(layers.ScatterElements(op="add"), zeros, b.add(starts, lengths), ones)
        owner = b.apply(layers.Cumulative(axis=0), b.slice(ending, 0, 0, total))  # the item at each place of the result
        first_row = b.add(indices_below(b.graph, total), b.mul(b.gather(starts, owner), b.constant(rows - 1)))
        row = b.reshape(indices_below(b.graph, rows), (rows, 1))
        places = b.add(b.mul(row, b.gather(lengths, owner)), first_row)
        values = b.gather(b.reshape(values, (rows * total, *after)), places)
    return b.reshape(values, (*before, total, *after))


@operator("armlite.OneForEach")
def one_for_each(b: Builder, x: Tensor, ones: Tensor, *, axis: int) -> Tensor:
    """`x`, once it is sure that a list of ones splits it along the axis."""
    b.expect(x.shape)
    total = known(x.shape[axis_index(axis, x.info.rank)])
    require(ones.info.rank == 1 and agree(ones.info.size, total), f"cannot split {total} into {ones.info.size} ones")
    return x


@operator("armlite.SameLength")
def same_length(b: Builder, *lengths: Tensor) -> Tensor:
    b.expect(())
    found = list(map(one_size, lengths))
    require(all(agree(length, found[0]) for length in found), f"the sequences must be equally long, not {found}")
    return lengths[0]
