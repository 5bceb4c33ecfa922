"""Reductions, in which a team of work items shares each row of values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from armlite_cl.kernels.code import Code, Kernel, Variants, ceil_div, power_of_two
from armlite_cl.kernels.job import Job

SUM = "{a} + {b}"
_ITEMS_PER_UNIT = 512
_LOCAL_BYTES_PER_ITEM = 32


def extreme(op: str, is_float: bool) -> str:
    """How to combine two values, or vectors of them, for "max" or "min". NaN wins, as in NumPy."""
    if is_float:
        return f"({{a}} {'>' if op == 'max' else '<'} {{b}} || isnan({{a}})) ? {{a}} : {{b}}"
    return op + "({a}, {b})"


class Team:
    """`size` work items that reduce one row of `length` values. A work group holds several teams."""

    def __init__(self, code: Code, rows: int, length: int, size: int, group_size: int, along_memory: bool) -> None:
        self.code, self.length, self.size, self._group_size = code, length, size, group_size
        teams = group_size // size
        item = code.let("uint", "get_local_id(0)", "item")
        # Neighbouring work items should read neighbouring memory.
        member, team = (f"% {size}", f"/ {size}") if along_memory else (f"/ {teams}", f"% {teams}")
        self._item, self._spacing = item, 1 if along_memory else teams
        self.member = code.let("uint", f"{item} {member}", "member")
        row = code.let("uint", f"get_group_id(0) * {teams} + {item} {team}", "row")
        # Spare teams repeat the last row and write nothing: leaving early would strand the others at a barrier.
        self._active = f"{row} < {rows}"
        self.row = code.let("uint", f"min({row}, {rows - 1}u)", "row")

    def fold(self, ctype: str, start: str, combine: str, value: Callable[[str], str]) -> str:
        """Combine `value(position)` over the row. Every member gets the result."""
        code = self.code
        total = code.let(ctype, start, "total")
        with self._positions() as position:
            code.line(f"{total} = {combine.format(a=total, b=code.let(ctype, value(position)))};")
        if self.size == 1:
            return total
        shared = code.local_array(ctype, self._group_size, "shared")
        mine = f"{shared}[{self._item}]"
        code.line(f"{mine} = {total};")
        code.barrier()
        for level in reversed(range(self.size.bit_length() - 1)):
            other = f"{shared}[{self._item} + {self._spacing << level}]"
            code.line(f"if ({self.member} < {1 << level}) {mine} = {combine.format(a=mine, b=other)};")
            code.barrier()
        return code.let(ctype, f"{shared}[{self._item} - {self.member} * {self._spacing}]", "total")

    @contextmanager
    def once(self) -> Iterator[None]:
        """Code that one member runs for the row."""
        with self.code.block(f"if ({self._active} && {self.member} == 0)"):
            yield

    @contextmanager
    def each(self) -> Iterator[str]:
        """Code that runs for each position in the row."""
        with self.code.block(f"if ({self._active})"), self._positions() as position:
            yield position

    @contextmanager
    def _positions(self) -> Iterator[str]:
        short = self.size == 1 and self.length <= 9
        with self.code.loop("at", self.length, self.member if self.size > 1 else "0", self.size, short) as position:
            yield position


def in_teams(
    job: Job, label: str, rows: int, length: int, along_memory: bool, body: Callable[[Team], None]
) -> Variants:
    """`along_memory` says that the values of a row lie side by side, rather than the rows."""
    target = job.target

    def write(size: int, group_size: int) -> Kernel:
        code = job.code()
        body(Team(code, rows, length, size, group_size, along_memory))
        return code.kernel(label, ceil_div(rows, group_size // size), group_size)

    # Teams grow until they fill the device, or at least read whole cache lines, but never beyond their work.
    filling = max(target.compute_units * _ITEMS_PER_UNIT // rows, 32 if along_memory and target.large else 1)
    largest = min(target.largest_group, power_of_two(target.local_bytes // _LOCAL_BYTES_PER_ITEM))
    ideal = min(filling, length // 4 if length > 16 else 1, largest).bit_length()
    sizes = sorted((1 << level for level in range(largest.bit_length())), key=lambda n: abs(n.bit_length() - ideal))
    usual = min(128 if target.large else 64, largest)
    shapes = [(size, max(size, usual)) for size in sizes[:4] if size <= length] + [(1, min(8, largest)), (1, 1)]
    return {f"teams of {size} in {group}": functools.partial(write, size, group) for size, group in shapes}
