"""Finding room for a program's temporary buffers."""

from __future__ import annotations

from collections.abc import Sequence

from armlite.backends import Block, plan_arena
from armlite_cpu.program import Address, Buffer, Step


def plan_buffers(steps: Sequence[Step]) -> tuple[dict[Buffer, Address], int]:
    """Where each temporary buffer goes, and the size of the arena.

    A large output is idle until it is first written, and takes in the buffers that are finished with by then.
    """
    blocks = _lifetimes(steps)
    temporary = {buffer: block for buffer, block in blocks.items() if buffer.is_free}
    homes: dict[Buffer, Address] = {}
    output = max((buffer for buffer in blocks if buffer.is_output), key=lambda buffer: buffer.size, default=None)
    if output is not None:
        born = blocks[output].first
        early = {key: block for key, block in temporary.items() if block.last < born and block.size <= output.size}
        offsets, _ = plan_arena(early)
        homes = {key: Address(output, at) for key, at in offsets.items() if at + key.size <= output.size}
    offsets, size = plan_arena({buffer: block for buffer, block in temporary.items() if buffer not in homes})
    arena = Buffer(size)
    return homes | {buffer: Address(arena, offset) for buffer, offset in offsets.items()}, size


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, Block]:
    """A buffer lives from the first step that names it to the last, and all through a loop that it enters or leaves."""
    blocks: dict[Buffer, Block] = {}
    positions, loops = {}, []
    for time, step in enumerate(steps):
        positions[step.operation] = time
        calls = (arguments for chunk in step.chunks for _, arguments in chunk.calls)
        for named in {a.buffer: None for arguments in calls for a in arguments if isinstance(a, Address)}:
            buffer = Address(named).resolved().buffer
            if buffer.is_free or buffer.is_output:
                blocks[buffer] = Block(buffer.size, blocks[buffer].first if buffer in blocks else time, time)
        if step.operation.jump in positions:
            loops.append((positions[step.operation.jump], time))
    for start, end in loops:
        for buffer, (size, first, last) in blocks.items():
            if first < start <= last or (start <= first <= end and (last > end or buffer.is_output)):
                blocks[buffer] = Block(size, min(first, start), max(last, end))
    return blocks
