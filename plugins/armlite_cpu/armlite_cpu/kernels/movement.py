"""Copying between strided layouts: a nest of loops around one tile, which is rearranged in registers."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.shuffles import load_columns, pick
from armlite_cpu.ir.types import U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.kernels.base import Kernel, floor_power
from armlite_cpu.targets.base import Target


class Axis(NamedTuple):
    """A size, and how far a step along it goes in the source and in the output."""

    size: int
    source: int
    output: int


@dataclass(frozen=True)
class Move(Kernel):
    """Its arguments are the source, the output, and an `Axis` in bytes for each loop, outermost first."""

    element: Type
    tile: tuple[Axis, ...]
    """In elements."""
    blocks: tuple[int, ...]
    """How much of each loop's axis the tile covers. The last tile steps back over the one before it."""

    def emit(self, b: Builder, target: Target) -> None:
        source, output = b.pointer(U8), b.pointer(U8)
        loops = [(b.integer(), b.integer(), b.integer()) for _ in self.blocks]
        with ExitStack() as nest:
            for block, (size, source_stride, output_stride) in zip(self.blocks, loops):
                index = nest.enter_context(b.loop(0, size, block))
                at = index.min(size - block) if block > 1 else index
                source, output = source + at * source_stride, output + at * output_stride
            self.move_tile(b, source.cast(self.element), output.cast(self.element))

    def move_tile(self, b: Builder, source: Pointer, output: Pointer) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class TransposeTiles(Move):
    """The tile's first axis is dense in the output, and its second in the source. All sizes are powers of two."""

    part: tuple[int, int]
    """How much of the tile is in registers at once."""

    def move_tile(self, b: Builder, source: Pointer, output: Pointer) -> None:
        (rows, columns), (height, width) = self.tile, self.part
        with b.loop(0, rows.size, height) as top, b.loop(0, columns.size, width) as left:
            source, output = source + (top * rows.source + left), output + (left * columns.output + top)
            for index, column in enumerate(load_columns([source + n * rows.source for n in range(height)], width)):
                (output + index * columns.output).store(column)


@dataclass(frozen=True)
class CopyTiles(Move):
    """Any tile. Each stretch of output is loaded whole if it can be, and otherwise shuffled from vectors of source."""

    lanes: int
    shuffles: bool
    """Without this, a stretch ends wherever the source has a gap."""

    def move_tile(self, b: Builder, source: Pointer, output: Pointer) -> None:
        places = [(0, 0)]
        for axis in self.tile:
            places = [(to + n * axis.output, at + n * axis.source) for to, at in places for n in range(axis.size)]
        starts, found = _windows([at for _, at in places], self.lanes)
        windows: list[Value] = []
        for to, offsets in self._stretches(sorted(places)):
            if offsets == list(range(offsets[0], offsets[0] + len(offsets))):
                value = (source + offsets[0]).load(len(offsets))
            elif len(set(offsets)) == 1:
                value = (source + offsets[0]).broadcast(len(offsets))
            else:
                windows = windows or [(source + start).load(self.lanes) for start in starts]
                value = pick(windows, [found[offset] for offset in offsets])
            (output + to).store(value)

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


def _windows(offsets: list[int], lanes: int) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """The starts of the fewest vectors that cover the offsets, and each offset's vector and lane."""
    starts: list[int] = []
    found = {}
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + lanes:
            starts.append(offset)
        found[offset] = len(starts) - 1, offset - starts[-1]
    return starts, found
