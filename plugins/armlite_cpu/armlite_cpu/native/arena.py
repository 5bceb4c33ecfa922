"""Finding room for a program's buffers, and for its threads' local memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from armlite.backends import HOST, Block, plan_arena
from armlite_cpu.kernels.base import round_up
from armlite_cpu.program import Address, Buffer, Step


class Local(NamedTuple):
    """Where in the arena the first thread's local memory is, and how far on each next thread's."""

    offset: int
    stride: int


class Layout(NamedTuple):
    size: int
    homes: dict[Buffer, Address]
    """Where each temporary buffer is: in the arena, or in an output."""
    housed: dict[int, int]
    """The offset in the arena of each port that has its place there."""
    locals: list[Local]
    """One for each step."""


def plan_buffers(steps: Sequence[Step], private_ports: Collection[int], threads: int) -> Layout:
    blocks = _lifetimes(steps)
    ports = {buffer: buffer.port for buffer in blocks if buffer.port is not None and buffer.port in private_ports}
    lodgers = _lodgers({buffer: block for buffer, block in blocks.items() if buffer not in ports})
    temporary = [buffer for buffer in blocks if buffer.is_free and buffer not in lodgers]
    # Several threads keep their local memory all through, or its cache lines would pass from core to core.
    spans = [range(len(steps))] if threads > 1 else [range(time, time + 1) for time in range(len(steps))]
    strides = {span: max((_stride(steps[time]) for time in span), default=0) for span in spans}
    needs: dict[Buffer | range, Block] = {buffer: blocks[buffer] for buffer in (*temporary, *ports)}
    needs.update({span: Block(threads * stride, span.start, span.stop - 1) for span, stride in strides.items()})
    offsets, size = plan_arena(needs)
    arena = Buffer(size)
    return Layout(
        size,
        lodgers | {buffer: Address(arena, offsets[buffer]) for buffer in temporary},
        {port: offsets[buffer] for buffer, port in ports.items()},
        [Local(offsets[span], stride) for span, stride in strides.items() for _ in span],
    )


def _stride(step: Step) -> int:
    """Threads keep out of each other's cache lines, even when they read past the end."""
    needed = max((chunk.local_bytes for chunk in step.chunks), default=0)
    return needed and round_up(needed + HOST.slack, 128)


def _lodgers(blocks: dict[Buffer, Block]) -> dict[Buffer, Address]:
    """A large output is idle until it is first written, and takes in the buffers that are finished with by then."""
    output = max((buffer for buffer in blocks if buffer.is_output), key=lambda buffer: buffer.size, default=None)
    if output is None:
        return {}
    born = blocks[output].first
    early = {
        buffer: block
        for buffer, block in blocks.items()
        if buffer.is_free and block.last < born and block.size <= output.size
    }
    offsets, _ = plan_arena(early)
    return {buffer: Address(output, at) for buffer, at in offsets.items() if at + buffer.size <= output.size}


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, Block]:
    """A buffer lives from the first step that names it to the last, and all through a loop that it enters or leaves.

    An input is there before the first step, and an output stays after the last.
    """
    blocks: dict[Buffer, Block] = {}
    positions, loops = {}, []
    for time, step in enumerate(steps):
        positions[step.operation] = time
        calls = (arguments for chunk in step.chunks for _, arguments in chunk.calls)
        for named in {a.buffer: None for arguments in calls for a in arguments if isinstance(a, Address)}:
            buffer = Address(named).resolved().buffer
            if buffer.is_free or buffer.port is not None:
                born = time if buffer.is_free or buffer.is_output else -1
                first = blocks[buffer].first if buffer in blocks else born
                blocks[buffer] = Block(buffer.size, first, len(steps) if buffer.is_output else time)
        if step.operation.jump in positions:
            loops.append((positions[step.operation.jump], time))
    for start, end in loops:
        for buffer, (size, first, last) in blocks.items():
            if first < start <= last or start <= first <= end < last:
                blocks[buffer] = Block(size, min(first, start), max(last, end))
    return blocks
