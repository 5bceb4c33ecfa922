"""Finding room for a program's buffers, and for its threads' local memory.

Buffers of fixed size get offsets in the workload's scratch. Those of open size share slots by their lifetimes, and each
run makes a slot as large as the largest of its buffers. Slots whose sizes become known together form one region.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from armlite.backends import HOST, Block, plan_arena
from armlite.sizes import Dim, Symbol, symbols_in
from armlite_cpu.ir.kernel import round_up
from armlite_cpu.scheduling.addresses import Address, Buffer
from armlite_cpu.scheduling.operations import typical
from armlite_cpu.scheduling.shares import Step

SCRATCH = Buffer(0)
THREADS = Symbol("threads", 2, 1)
"""How many a program runs on, which a compiled file leaves to its loader."""

Slots = dict[Buffer, dict[int, None]]
"""Each slot of a region, with the sizes of the buffers that use it."""


class Local(NamedTuple):
    """Where the first thread's local memory is, and how far on each next thread's."""

    address: Address
    stride: int


class Layout(NamedTuple):
    size: int
    thread_bytes: int
    """What each thread adds to that, at its end."""
    homes: dict[Buffer, Address]
    """Where each temporary buffer is: in the scratch, in an output, or in a slot."""
    housed: dict[int, int]
    """The offset in the scratch of each port that has its place there."""
    locals: list[Local]
    """One for each step."""
    ports: Sequence[Buffer]
    regions: list[list[tuple[Slots, Buffer]]]
    """Those whose sizes are known from the start, and then after each step that finds sizes. An output is its own."""


def plan_buffers(steps: Sequence[Step], ports: Sequence[Buffer], private: Collection[int], threads: int) -> Layout:
    lifetimes = _lifetimes(steps)
    blocks = {buffer: block for buffer, block in lifetimes.items() if not isinstance(buffer.size, Dim)}
    housed = {buffer: buffer.port for buffer in blocks if buffer.port is not None and buffer.port in private}
    lodgers = _lodgers({buffer: block for buffer, block in blocks.items() if buffer not in housed})
    temporary = [buffer for buffer in blocks if buffer.is_free and buffer not in lodgers]
    strides = [_stride(step) for step in steps]
    fixed = [0 if isinstance(stride, Dim) else stride for stride in strides]
    needs: dict[Buffer | int, Block] = {buffer: blocks[buffer] for buffer in (*temporary, *housed)}
    # Several threads keep their local memory all through, or its cache lines would pass from core to core.
    thread_bytes = max(fixed, default=0) if threads > 1 else 0
    needs.update({time: Block(stride, time, time) for time, stride in enumerate(fixed) if threads == 1})
    offsets, size = plan_arena(needs)
    homes = lodgers | {buffer: Address(SCRATCH, offsets[buffer]) for buffer in temporary}
    locals = [Local(Address(SCRATCH, offsets.get(time, size)), thread_bytes) for time in range(len(steps))]
    varying = {buffer: block for buffer, block in lifetimes.items() if buffer not in blocks and buffer.is_free}
    for time, stride in enumerate(strides):
        if isinstance(stride, Dim):
            locals[time] = Local(Address(own := Buffer(stride * (THREADS.size if threads > 1 else 1))), stride)
            varying[own] = Block(own.size, time, time)
    outputs = [buffer for buffer in ports if buffer.is_output and isinstance(buffer.size, Dim) and not buffer.grows]
    regions = _plan_regions(steps, varying, outputs, homes)
    offset_of_port = {port: offsets[buffer] for buffer, port in housed.items()}
    return Layout(size, thread_bytes, homes, offset_of_port, locals, ports, regions)


def _stride(step: Step) -> int:
    """Threads keep out of each other's cache lines, even when they read past the end."""
    needed = step.chunk.local_bytes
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


def _plan_regions(
    steps: Sequence[Step], blocks: dict[Buffer, Block], outputs: Sequence[Buffer], homes: dict[Buffer, Address]
) -> list[list[tuple[Slots, Buffer]]]:
    finders = [step.operation.finds[0] for step in steps if step.operation.finds]
    epochs = {symbol: epoch for epoch, symbols in enumerate(finders, 1) for symbol in symbols}

    def epoch_of(buffer: Buffer) -> int:
        return max(epochs.get(symbol, 0) for symbol in symbols_in(buffer.size))

    groups: list[dict[Buffer, Block]] = [{} for _ in range(len(finders) + 1)]
    for buffer, block in blocks.items():
        groups[epoch_of(buffer)][buffer] = block
    regions = [[(_share_slots(group, homes), Buffer(0))] if group else [] for group in groups]
    for output in outputs:
        regions[epoch_of(output)].append(({output: {output.size: None}}, output))
    return regions


def _share_slots(blocks: dict[Buffer, Block], homes: dict[Buffer, Address]) -> Slots:
    """A buffer takes an idle slot that has held its very size, or else the one that is nearest at typical sizes."""
    slots: Slots = {}
    busy_until: dict[Buffer, int] = {}
    usual = {size: typical(size) for size in {block.size for block in blocks.values()}}
    for buffer, (size, first, last) in sorted(blocks.items(), key=lambda item: item[1].first):
        idle = [slot for slot, until in busy_until.items() if until < first]
        distances = [(size not in slots[slot], abs(slot.size - usual[size]), -busy_until[slot]) for slot in idle]
        slot = idle[distances.index(min(distances))] if idle else Buffer(0)
        slots.setdefault(slot, {})[size] = None
        slot.size, busy_until[slot], homes[buffer] = max(slot.size, usual[size]), last, Address(slot)
    return slots


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, Block]:
    """A buffer lives from the first step that names it to the last, and all through a loop that it enters or leaves.

    An input is there before the first step, and an output stays after the last.
    """
    blocks: dict[Buffer, Block] = {}
    positions, loops = {}, []
    for time, (operation, chunk, _) in enumerate(steps):
        positions[operation] = time
        lists = [*(call.arguments for call in chunk.calls), operation.finds or ()]
        for named in {a.buffer: None for arguments in lists for a in arguments if isinstance(a, Address)}:
            buffer = Address(named).resolved().buffer
            if buffer.is_free or (buffer.port is not None and not buffer.grows):
                born = time if buffer.is_free or buffer.is_output else -1
                first = blocks[buffer].first if buffer in blocks else born
                blocks[buffer] = Block(buffer.size, first, len(steps) if buffer.is_output else time)
        if operation.jump in positions:
            loops.append((positions[operation.jump], time))
    for start, end in loops:
        for buffer, (size, first, last) in blocks.items():
            if first < start <= last or start <= first <= end < last:
                blocks[buffer] = Block(size, min(first, start), max(last, end))
    return blocks
