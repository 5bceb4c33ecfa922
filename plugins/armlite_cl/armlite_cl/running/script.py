"""All that a run does, as plain data with no trace of the layers that it came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from armlite.backends import Block
from armlite.sizes import Symbol

Argument = tuple[Literal["port", "scratch", "constant", "fault", "block", "table"], int]
"""An offset in the scratch memory, or the number of an input or output, a constant, a fault, a block or a table."""


class Call(NamedTuple):
    name: str
    arguments: Sequence[Argument]
    groups: int
    """It may be an open size. A run in which that is 0 leaves the kernel out."""
    group_size: int


class Find(NamedTuple):
    """A tensor that holds sizes, which the run is told when the kernels are done."""

    place: Argument
    dtype: str
    symbols: Sequence[tuple[int, Symbol]]
    """Each with its index in the tensor."""


class Script(NamedTuple):
    calls: Sequence[Call]
    offset_type: type[np.unsignedinteger[Any]]
    """Of the offset that follows each buffer among a kernel's parameters."""
    scratch_bytes: int
    faults: Sequence[str]
    """The message for each flag that a kernel may raise."""
    blocks: Sequence[Block]
    """The tensors of open size."""
    slots: Sequence[tuple[int, int]]
    """The number of each input or output among those, and of its block."""
    tables: Sequence[tuple[str, Sequence[Any]]]
    """Arrays that follow from a run's sizes: the name of one of `kernels.tables.RECIPES`, and its arguments."""
    finds: Sequence[Find]

    def buffer_of(self, argument: Argument) -> Argument:
        """The same for arguments that are sure to lie in one buffer. An input or an output may have its own."""
        kind, number = argument
        is_apart = kind in ("port", "constant") or (kind == "block" and any(number == n for _, n in self.slots))
        return argument if is_apart else (kind, -1)

    @property
    def is_open(self) -> bool:
        return bool(self.blocks or self.tables or self.finds)
