"""Reductions, in which a team of work items shares each row of values.

A few long rows would leave most of a large GPU idle, so each is then cut into parts, with a team for each. Teams in
different work groups can meet only between launches. So the same body is written once for each of its folds, and once
more: each launch adds up what the earlier ones left, and stops at the next fold.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from armlite import Tensor, TensorInfo
from armlite.sizes import Dim, hint, least, surely_at_least
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Kernel, Variants, ceil_div, only_when, power_of_two
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.sizes import usual

SUM = "{a} + {b}"
_ITEMS_PER_UNIT = 512
_LOCAL_BYTES_PER_ITEM = 32
_MOST_TOTAL_BYTES = 16
_TURNS_WORTH_A_LAUNCH = 56
_UNROLLED = 9


def extreme(op: str, is_float: bool) -> str:
    """How to combine two values, or vectors of them, for "max" or "min". NaN wins, as in NumPy."""
    if is_float:
        return f"({{a}} {'>' if op == 'max' else '<'} {{b}} || isnan({{a}})) ? {{a}} : {{b}}"
    return op + "({a}, {b})"


@dataclass(frozen=True)
class _Cut:
    rows: int
    length: int
    along_memory: bool
    parts: int = 1
    totals: list[Tensor] = field(default_factory=list)
    """For each fold, the total of each part."""


class _LaunchEnds(Exception):
    pass


class Team:
    """`size` work items that reduce one row, or one part of it. A work group holds several teams."""

    def __init__(self, code: Code, cut: _Cut, size: int, group_size: int, launch: int = 0) -> None:
        self.code, self._cut, self._size, self._group_size, self._launch = code, cut, size, group_size, launch
        self.folds, self.spreads = 0, False
        """What the body has asked for: how many folds, and whether anything for each position."""
        teams, count = group_size // size, cut.rows * cut.parts
        item = code.let("uint", "get_local_id(0)", "item")
        # Neighbouring work items should read neighbouring memory.
        member, team = (f"% {size}", f"/ {size}") if cut.along_memory else (f"/ {teams}", f"% {teams}")
        self._item, self._spacing = item, 1 if cut.along_memory else teams
        self._member = code.let("uint", f"{item} {member}", "member")
        number = code.let("uint", f"get_group_id(0) * {teams} + {item} {team}", "team")
        # Spare teams repeat the last row and write nothing: leaving early would strand the others at a barrier.
        self._active = f"{number} < {count}"
        self._number = code.let("uint", f"min({number}, {count - 1}u)", "team")
        self._part, self.row = indexing.coordinates(self._number, (cut.parts, cut.rows))

    def fold(self, ctype: str, start: str, combine: str, value: Callable[[str], str]) -> str:
        """Combine `value(position)` over the row. Every member gets the result."""
        code, cut, number = self.code, self._cut, self.folds
        self.folds += 1
        total = code.let(ctype, start, "total")
        if number < self._launch:
            with self._positions(cut.parts) as part:
                left = code.argument(cut.totals[number], ctype).load(f"{part} * {cut.rows} + {self.row}")
                code.line(f"{total} = {combine.format(a=total, b=code.let(ctype, left))};")
            return self._share(ctype, combine, total)
        with self._positions(cut.length, cut.parts) as position:
            code.line(f"{total} = {combine.format(a=total, b=code.let(ctype, value(position)))};")
        total = self._share(ctype, combine, total)
        if cut.parts == 1:
            return total
        with code.block(f"if ({self._active} && {self._member} == 0)"):
            code.line(code.argument(cut.totals[number], ctype, writable=True).store(self._number, total))
        raise _LaunchEnds

    @contextlib.contextmanager
    def once(self) -> Iterator[None]:
        """Code that one member runs for the row."""
        with self.code.block(f"if ({self._active} && {self._member} == 0 && {self._part} == 0)"):
            yield

    @contextlib.contextmanager
    def each(self) -> Iterator[str]:
        """Code that runs for each position in the row."""
        self.spreads = True
        with self.code.block(f"if ({self._active})"), self._positions(self._cut.length, self._cut.parts) as position:
            yield position

    def _share(self, ctype: str, combine: str, total: str) -> str:
        if self._size == 1:
            return total
        code = self.code
        shared = code.local_array(ctype, self._group_size, "shared")
        mine = f"{shared}[{self._item}]"
        code.line(f"{mine} = {total};")
        code.barrier()
        for level in reversed(range(self._size.bit_length() - 1)):
            other = f"{shared}[{self._item} + {self._spacing << level}]"
            code.line(f"if ({self._member} < {1 << level}) {mine} = {combine.format(a=mine, b=other)};")
            code.barrier()
        return code.let(ctype, f"{shared}[{self._item} - {self._member} * {self._spacing}]", "total")

    @contextlib.contextmanager
    def _positions(self, length: int, parts: int = 1) -> Iterator[str]:
        """The parts interleave. Unrolling keeps several loads in flight."""
        code, step = self.code, self._size * parts
        turns = ceil_div(length, step)
        first = self._member if parts == 1 else f"{self._part} * {self._size} + {self._member}"
        is_short = not isinstance(turns, Dim) and turns <= _UNROLLED
        unroll = (is_short or 8) if code.target.large else self._size == 1 and is_short
        with code.loop("turn", turns, unroll=unroll) as turn:
            position = code.let("uint", f"{turn} * {step} + {first}", "at")
            with code.block(f"if ({position} < {length})" if length % step else ""):
                yield position


Body = Callable[[Team], None]


def of_size(job: Job, label: str, rows: int, length: int, sizes: Sequence[int], body: Body) -> Variants:
    """One launch, with teams of any of these sizes, for rows that lie side by side."""
    largest = _largest_group(job)
    shapes = [(size, largest) for size in sizes if size <= largest]
    return _variants(job, label, body, _Cut(rows, length, False), 0, rows, shapes)


def in_teams(job: Job, label: str, rows: int, length: int, along_memory: bool, body: Body) -> list[Variants]:
    """`along_memory` says that the values of a row lie side by side, rather than the rows."""
    launches = _launches(job, label, rows, length, along_memory, body)
    # Teams with empty rows would divide by zero.
    return launches if surely_at_least(length, 1) else only_when(least(length, 1), launches)


def _launches(job: Job, label: str, rows: int, length: int, along_memory: bool, body: Body) -> list[Variants]:
    target, largest = job.target, _largest_group(job)
    enough, variants = target.compute_units * _ITEMS_PER_UNIT, functools.partial(_variants, job, label, body)
    whole = _Cut(rows, length, along_memory)
    body(survey := Team(job.code(), whole, 1, 1))
    usual_rows, usual_length = max(hint(rows), 1), usual(length)
    turns = usual_length * (survey.folds + survey.spreads) // largest
    if target.large and usual_rows * largest * 2 <= enough and turns > _TURNS_WORTH_A_LAUNCH * max(survey.folds, 1):
        size = max(largest // (1 if along_memory else min(power_of_two(usual_rows), 8)), 1)
        parts = min(2 * enough // (usual_rows * size), usual_length // (4 * size), 8 * size)
        info = TensorInfo((parts * rows * _MOST_TOTAL_BYTES,), "uint8")
        cut = _Cut(rows, length, along_memory, parts, [Tensor("totals", info) for _ in range(survey.folds)])
        teams = [rows * parts] * survey.folds + [rows * parts if survey.spreads else rows]
        return [variants(cut, launch, count, [(size, largest)]) for launch, count in enumerate(teams)]

    # Teams grow until they fill the device, or at least read whole cache lines, but never beyond their work.
    filling = max(enough // usual_rows, 32 if along_memory and target.large else 1)
    work = usual_length // (2 if target.large else 4) if usual_length > _UNROLLED else 1
    ideal = min(filling, work, largest).bit_length()
    sizes = sorted((1 << level for level in range(largest.bit_length())), key=lambda n: abs(n.bit_length() - ideal))
    group = min(128 if target.large else 64, largest)
    return [variants(whole, 0, rows, [(size, max(size, group)) for size in sizes[:4] if size <= usual_length])]


def _largest_group(job: Job) -> int:
    return min(job.target.largest_group, power_of_two(job.target.local_bytes // _LOCAL_BYTES_PER_ITEM))


def _variants(
    job: Job, label: str, body: Body, cut: _Cut, launch: int, teams: int, shapes: list[tuple[int, int]]
) -> Variants:
    """For each size of team and of work group, and for small ones that any device can run."""

    def write(size: int, group_size: int) -> Kernel:
        code = job.code()
        with contextlib.suppress(_LaunchEnds):
            body(Team(code, cut, size, group_size, launch))
        return code.kernel(label + " in parts" * (cut.parts > 1), ceil_div(teams, group_size // size), group_size)

    shapes = [*shapes, (1, min(8, _largest_group(job))), (1, 1)]
    return {f"teams of {size} in {group}": functools.partial(write, size, group) for size, group in shapes}
