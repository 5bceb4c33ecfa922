"""Copying between strided layouts: a nest of loops around one tile, which is rearranged in registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from armlite.sizes import Dim
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel, floor_power
from armlite_cpu.ir.shuffles import load_columns, pick
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.movement.byte_kernel import copy_bytes
from armlite_cpu.targets.base import Target

PARTS = 256
"""A share of a copy is a range of this many parts."""
_ENOUGH_TO_SHARE = 16


class Axis(NamedTuple):
    """A size, and how far a step along it goes in the source and in the output."""

    size: int
    source: int
    output: int


class Move(Kernel, frozen=True):
    """Its arguments are the ends of a share, the source, the output, and an `Axis` in bytes for each loop.

    The loops come outermost first. If any has the size 0, nothing is done.
    """

    element: Type
    tile: tuple[Axis, ...]
    """In elements. The strides may be open."""
    blocks: tuple[int, ...]
    """How much of each loop's axis the tile covers. The last tile steps back over the one before it."""

    def emit(self, b: Builder, target: Target) -> None:
        source, output, loops = self.share(b)
        with ExitStack() as nest:
            for block, (size, source_stride, output_stride) in zip(self.blocks, loops):
                index = nest.enter_context(b.loop(0, size, block))
                at = index.min(size - block) if block > 1 else index
                source, output = source + at * source_stride, output + at * output_stride
            self.move_tile(b, source.cast(self.element), output.cast(self.element))

    def share(self, b: Builder) -> tuple[Pointer, Pointer, list[tuple[Value, Value, Value]]]:
        """Take the arguments, and cut the outermost loop that has enough tiles, or else the one that has the most."""
        start, stop, source, output = b.integer(), b.integer(), b.pointer(U8), b.pointer(U8)
        loops = [(b.integer(), b.integer(), b.integer()) for _ in self.blocks]
        tiles = [size // block for (size, _, _), block in zip(loops, self.blocks)]
        wanted = functools.reduce(Value.max, tiles).min(_ENOUGH_TO_SHARE)
        for index, ((size, source_stride, output_stride), block) in enumerate(zip(loops, self.blocks)):
            is_cut = tiles[index] >= wanted
            first = is_cut.select(tiles[index] * start // PARTS * block, 0)
            end = (is_cut & (stop < PARTS)).select(tiles[index] * stop // PARTS * block, size)
            with b.when(end <= first):
                b.finish(0)
            source, output = source + first * source_stride, output + first * output_stride
            loops[index], wanted = (end - first, source_stride, output_stride), is_cut.select(1 << 62, wanted)
        return source, output, loops

    def move_tile(self, b: Builder, source: Pointer, output: Pointer) -> None:
        raise NotImplementedError


class CopyRuns(Move, frozen=True):
    """The innermost loop is a run of bytes, of any length. Its block only says where it may be cut."""

    def emit(self, b: Builder, target: Target) -> None:
        source, output, (*loops, (length, _, _)) = self.share(b)
        with ExitStack() as nest:
            for size, source_stride, output_stride in loops:
                index = nest.enter_context(b.loop(0, size))
                source, output = source + index * source_stride, output + index * output_stride
            copy_bytes(b, target, source, output, length)


class TransposeTiles(Move, frozen=True):
    """The tile's first axis is dense in the output, and its second in the source. All sizes are powers of two."""

    part: tuple[int, int]
    """How much of the tile is in registers at once."""

    def move_tile(self, b: Builder, source: Pointer, output: Pointer) -> None:
        (rows, columns), (height, width) = self.tile, self.part
        with b.loop(0, rows.size, height) as top, b.loop(0, columns.size, width) as left:
            source, output = source + (top * rows.source + left), output + (left * columns.output + top)
            for index, column in enumerate(load_columns([source + n * rows.source for n in range(height)], width)):
                (output + index * columns.output).store(column)


class CopyTiles(Move, frozen=True):
    """Any tile. Each stretch of output is loaded whole if it can be, and otherwise shuffled from vectors of source."""

    lanes: int
    shuffles: bool
    """Without this, a stretch ends wherever the source has a gap."""
    exact: bool
    """Whether the vectors that are shuffled must end where the tile does."""

    def move_tile(self, b: Builder, source: Pointer, output: Pointer) -> None:
        places = [(0, 0)]
        for axis in self.tile:
            places = [(to + n * axis.output, at + n * axis.source) for n in range(axis.size) for to, at in places]
        spans, found = self._windows([at for _, at in places])
        windows: list[Value] = []
        for to, offsets in self._stretches(places):
            if all(offset == offsets[0] + lane for lane, offset in enumerate(offsets)):
                value = (source + offsets[0]).load(len(offsets))
            elif len(set(offsets)) == 1:
                value = (source + offsets[0]).broadcast(len(offsets))
            else:
                windows = windows or [
                    (source + start).load(count).shuffle(lane if lane < count else None for lane in range(self.lanes))
                    for start, count in spans
                ]
                value = pick(windows, [found[offset] for offset in offsets])
            (output + to).store(value)

    def _windows(self, offsets: Sequence[int]) -> tuple[list[tuple[int, int]], dict[int, tuple[int, int]]]:
        """The start and the length of the fewest vectors that cover the offsets, and each offset's vector and lane."""
        planes: dict[int, list[int]] = {}  # how far apart these lie, only a run knows
        for offset in offsets:
            number = offset.terms.get((), 0) if isinstance(offset, Dim) else offset
            planes.setdefault(offset - number, []).append(number)
        spans, found = [], {}
        for plane, numbers in planes.items():
            lowest, end, start = min(numbers), max(numbers) + 1, None
            for number in sorted(numbers):
                if start is None or number >= start + self.lanes:
                    start = max(min(number, end - self.lanes), lowest) if self.exact else number
                    spans.append((plane + start, min(self.lanes, end - start) if self.exact else self.lanes))
                found[plane + number] = len(spans) - 1, number - start
        return spans, found

    def _stretches(self, places: list[tuple[int, int]]) -> list[tuple[int, list[int]]]:
        """The position of each store, and where its lanes come from."""
        runs: list[tuple[int, list[int]]] = []
        for to, at in places:
            if runs and runs[-1][0] + len(runs[-1][1]) == to and (self.shuffles or runs[-1][1][-1] + 1 == at):
                runs[-1][1].append(at)
            else:
                runs.append((to, [at]))
        stores = []
        for to, offsets in runs:
            width = min(self.lanes, floor_power(len(offsets)))
            for start in range(0, len(offsets), width):
                at = min(start, len(offsets) - width)
                stores.append((to + at, offsets[at : at + width]))
        return stores
