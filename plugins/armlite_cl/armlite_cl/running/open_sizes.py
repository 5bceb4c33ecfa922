"""Runs whose sizes differ: the same kernels, with other tables, numbers of work items and memory."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import pyopencl as cl

from armlite import ArmliteError, Tensor, TensorInfo, limits
from armlite.backends import HOST, Block, Slot, Stored, plan_arena
from armlite.sizes import Dim, RunSizes, symbols_in
from armlite_cl.building import Program
from armlite_cl.kernels.tables import RECIPES
from armlite_cl.memory import Allocation, Arena, View, driver
from armlite_cl.memory.copies import copy_within
from armlite_cl.running.launcher import Launcher
from armlite_cl.running.relays import Relay
from armlite_cl.running.script import Script

Result = TypeVar("Result")
Numbers = Mapping[Any, int]
"""What each open size is in one run."""


class _Blocks:
    """The memory of the tensors of open size. Each has room to spare, so that few runs move anything."""

    def __init__(self, launcher: Launcher, blocks: Mapping[int, Block]) -> None:
        self._launcher, self._blocks = launcher, blocks
        self._sizes = list(dict.fromkeys(block.size for block in blocks.values()))
        self._room: Numbers | None = None
        self.nbytes = 0

    def fit(self, numbers: Numbers) -> None:
        needs, old = {size: numbers.get(size, size) for size in self._sizes}, self._room
        if old is not None and all(need <= old[size] for size, need in needs.items()):
            return
        room = {size: max(old[size], need + need // 4) if old else need for size, need in needs.items()}
        offsets, nbytes = self._layout(room)
        if nbytes > min(limits.memory_bytes, self._launcher.device.target.allocation_bytes):
            offsets, nbytes = self._layout(room := needs)
        limits.check("memory_bytes", nbytes, "one run of the model")
        self._room, self.nbytes = None, nbytes
        for number in offsets:  # so that the old memory goes before the new comes
            self._launcher.places.pop(("block", number), None)
        arena = Arena(self._launcher.device, nbytes, self._launcher.queue)
        arena.has_kernels = True
        for number, offset in offsets.items():
            self._launcher.put(("block", number), View(arena, offset))
        self._room = room

    def _layout(self, room: Numbers) -> tuple[dict[int, int], int]:
        blocks = {number: block._replace(size=room[block.size]) for number, block in self._blocks.items()}
        return plan_arena(blocks, self._launcher.device.alignment)


class _Tables:
    """The arrays that follow from the sizes. They lie end to end, and go up in one copy."""

    def __init__(self, launcher: Launcher, tables: Sequence[tuple[str, Sequence[Any]]]) -> None:
        self._launcher, self._tables = launcher, tables
        self._made: dict[int, tuple[list[Any], bytes]] = {}
        self._memory, self.nbytes = Allocation(launcher.device, 0, cl.mem_flags.READ_ONLY), 0

    def fit(self, numbers: Numbers) -> None:
        pieces = [self._bytes(number, numbers) for number in range(len(self._tables))]
        if not (whole := b"".join(pieces)):
            return
        if len(whole) > self.nbytes:
            self._memory = Allocation(self._launcher.device, 2 * len(whole), cl.mem_flags.READ_ONLY)
            self.nbytes = 2 * len(whole)
        offset = 0
        for number, piece in enumerate(pieces):
            self._launcher.put(("table", number), (self._memory, offset))
            offset += len(piece)
        cl.enqueue_copy(self._launcher.queue, self._memory.buffer, whole)

    def _bytes(self, number: int, numbers: Numbers) -> bytes:
        recipe, given = self._tables[number]
        arguments = list(map(numbers.get, given, given))
        if number not in self._made or self._made[number][0] != arguments:
            made = RECIPES[recipe](*arguments).tobytes()
            self._made[number] = arguments, made + bytes(-len(made) % 32)  # aligned for the widest vector
        return self._made[number][1]


class OpenLauncher(Launcher):
    def __init__(
        self,
        script: Script,
        program: Program,
        constants: Sequence[Allocation],
        ports: Sequence[View | Slot],
        scratch: View,
        relay: Relay | None,
        outputs: Sequence[Tensor],
    ) -> None:
        """The last of the ports are those of the `outputs`."""
        super().__init__(script, program, constants, ports, scratch, relay)
        self._finds, first = script.finds, len(ports) - len(outputs)
        slots = [(port, slot, block) for port, block in script.slots if isinstance(slot := ports[port], Slot)]
        inputs = {block: slot for port, slot, block in slots if port < first}
        results = [(slot, block, outputs[port - first].info) for port, slot, block in slots if port >= first]
        self._caches = {n: slot for slot, n, _ in results if slot is inputs.get(n) and slot.memory is not HOST}
        """Those that grow in place on the device, in memory that is the model's."""
        self._cache_places: dict[int, tuple[weakref.ref[Arena], int]] = {}
        self._inputs = [(slot, block) for block, slot in inputs.items() if block not in self._caches]
        self._outputs = [(slot, block, info) for slot, block, info in results if block not in self._caches]
        blocks = {number: block for number, block in enumerate(script.blocks) if number not in self._caches}
        self._blocks, self._tables = _Blocks(self, blocks), _Tables(self, script.tables)
        sizes = [
            *self.items,
            *(block.size for block in blocks.values()),
            *(argument for _, arguments in script.tables for argument in arguments),
            *(size for *_, info in self._outputs for size in info.shape),
        ]
        self._sizes = tuple({size: None for size in sizes if isinstance(size, Dim)})
        self._symbols = list(symbols_in(self._sizes))
        self._fitted: list[int] | None = None
        self._numbers: Numbers = {}

    def held_bytes(self) -> int:
        return self._blocks.nbytes + self._tables.nbytes

    def start(self) -> None:
        self._around(super().start)

    def time(self) -> list[float]:
        return self._around(super().time)

    def _around(self, work: Callable[[], Result]) -> Result:
        run = RunSizes.current()
        with driver("run the model"):
            try:
                self._fit(run)
                self._take_caches()
                uploads = self._take_inputs()
                result = work()
                self._find(run)
                self._give_outputs()
                if uploads:  # the caller may change its arrays once the run returns
                    uploads[-1].wait()
            except BaseException:
                with contextlib.suppress(ArmliteError, cl.Error):  # the next run may have another queue
                    self.queue.finish()
                raise
        return result

    def _fit(self, run: RunSizes) -> None:
        if (values := list(map(run.values.__getitem__, self._symbols))) == self._fitted:
            return
        self._fitted, self._numbers = None, dict(zip(self._sizes, run.of(self._sizes)))
        self._blocks.fit(self._numbers)
        self._tables.fit(self._numbers)
        for count, items in self.items.items():
            items.value = self._numbers.get(count, count)
        self._fitted = values

    def _take_caches(self) -> None:
        """Only their slots hold them, so that a reset frees them. No kernel runs before it is given the next."""
        for block, slot in self._caches.items():
            assert isinstance(slot.on_device, Stored)
            view: View = slot.on_device.buffer
            if self._cache_places.get(block) != (place := (weakref.ref(view.arena), view.offset)):
                self._cache_places.pop(block, None)  # in case this is interrupted
                self.put(("block", block), view)
                del self.places["block", block]
                self._cache_places[block] = place

    def _take_inputs(self) -> list[cl.Event]:
        uploads = []
        for slot, block in self._inputs:
            (arena, offset), source = self._view(block), slot.on_device
            if 0 in (source or slot.array).shape:
                continue
            if isinstance(source, Stored):
                origin = source.buffer.arena.buffer, source.buffer.offset
                copy_within(self.queue, (arena.buffer, offset), origin, source.info.nbytes, [])
            elif source:
                slot.memory.copy_in(self._view(block), TensorInfo(source.shape, source.dtype), source)
            else:
                uploads.append(
                    cl.enqueue_copy(self.queue, arena.buffer, slot.array, dst_offset=offset, is_blocking=False)
                )
        return uploads

    def _give_outputs(self) -> None:
        for slot, block, info in self._outputs:
            (arena, offset), shape = self._view(block), list(map(self._numbers.get, info.sizes, info.sizes))
            if 0 in shape:
                self.queue.finish()  # as no copy will wait, and the kernels' memory may be freed next
                slot.give(np.empty(shape, info.dtype))
            elif slot.memory is HOST:
                cl.enqueue_copy(self.queue, array := np.empty(shape, info.dtype), arena.buffer, src_offset=offset)
                slot.give(array)
            else:
                slot.keep(Stored(slot.memory, self._view(block), TensorInfo(shape, info.dtype)))

    def _view(self, block: int) -> View:
        return cast("View", self.places["block", block])

    def _find(self, run: RunSizes) -> None:
        for place, dtype, symbols in self._finds:
            (memory, offset), values = self.places[place], np.empty(max(symbols)[0] + 1, dtype)
            cl.enqueue_copy(self.queue, values, memory.buffer, src_offset=offset)
            run.find((symbol, int(values[index])) for index, symbol in symbols)
