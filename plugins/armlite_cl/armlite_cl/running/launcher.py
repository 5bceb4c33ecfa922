"""A script's kernels with their arguments set, so that a run only enqueues them."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from armlite import ArmliteError
from armlite.backends import Slot, check_deadline, time_left
from armlite.sizes import hint
from armlite_cl.building import Program
from armlite_cl.device import Device, keep_after_fork
from armlite_cl.memory import Allocation, View, driver
from armlite_cl.running.enqueue import Launch, prepare
from armlite_cl.running.recording import Recording
from armlite_cl.running.relays import Relay, Relays
from armlite_cl.running.script import Argument, Script

_MOST_AHEAD = 4
"""How many kernels a run with a timeout keeps in the queue. They cannot be taken back."""

Place = tuple[Allocation, int]


class _Flags:
    """A word on the device for each kernel that may meet a bad index."""

    def __init__(self, faults: Sequence[str], device: Device) -> None:
        self._faults = faults
        self._raised = np.zeros(len(faults), np.int32)
        if faults:
            access = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            self._words = Allocation(device, self._raised.nbytes, access, self._raised)

    def place(self, number: int) -> Place:
        return self._words, number * self._raised.itemsize

    def check(self, queue: cl.CommandQueue) -> None:
        """Raise the earliest fault. Only a subgraph that can have one waits for the device here."""
        if not self._faults:
            return
        with driver("run its kernels"):
            cl.enqueue_copy(queue, self._raised, self._words.buffer)
            if self._raised.any():
                cl.enqueue_copy(queue, self._words.buffer, np.zeros_like(self._raised))
                raise ArmliteError(self._faults[int(self._raised.argmax())])


class Launcher:
    def __init__(
        self,
        script: Script,
        program: Program,
        constants: Sequence[Allocation],
        ports: Sequence[View | Slot],
        scratch: View,
        relay: Relay | None,
    ) -> None:
        self.queue, self.device, self._offset_type = scratch.arena.queue, program.device, script.offset_type
        self._flags, self._keep = _Flags(script.faults, program.device), (scratch, program)
        scratch.arena.has_kernels = True
        self.places: dict[Argument, Place] = {}
        """It holds the buffers, as being a kernel's argument does not keep one alive."""
        self.items: dict[int, ctypes.c_size_t] = {}
        """For each number of work items, the value that its launches read."""
        self._uses: defaultdict[Argument, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._launches: list[Launch] = []
        with driver("prepare its kernels"):
            for call in script.calls:
                instance, count = program.instance(call.name), call.groups * call.group_size
                for index, argument in enumerate(call.arguments):
                    self._uses[argument].append((instance, 2 * index))
                items = self.items.setdefault(count, ctypes.c_size_t(hint(count)))
                self._launches.append(Launch(instance, items, call.group_size))
            self._relays = Relays(relay, script, self._launches, self.queue) if relay else None
            for number, port in enumerate(ports):
                if isinstance(port, View):
                    self.put(("port", number), port)
            for kind, number in list(self._uses):
                if kind == "scratch":
                    self.put((kind, number), (scratch.arena, scratch.offset + number))
                elif kind == "constant":
                    self.put((kind, number), (constants[number], 0))
                elif kind == "fault":
                    self.put((kind, number), self._flags.place(number))
        self._enqueue = self._relays.enqueue if self._relays else prepare(self.queue, self._launches)
        self._recording: Recording | None = None
        self._timing_queue: cl.CommandQueue | None = None
        keep_after_fork(self)

    def put(self, argument: Argument, place: Place) -> None:
        """Tell the kernels where an argument lies from now on."""
        if self.places.get(argument) != place:
            self.places.pop(argument, None)  # in case this is interrupted
            buffer, offset = place[0].buffer, self._offset_type(place[1])
            for kernel, index in self._uses.get(argument, ()):
                kernel.set_arg(index, buffer)
                kernel.set_arg(index + 1, offset)
            if self._relays:
                self._relays.put(argument, buffer, place[1])
            self.places[argument] = place

    def record(self) -> None:
        """Use a command buffer, if the device has them. Nothing can change afterwards."""
        with driver("record its kernels"):
            self._recording = Recording.of(self.queue, self._launches)

    def held_bytes(self) -> int:
        return 0

    def run(self) -> None:
        try:
            self.start()
        except BaseException:
            with contextlib.suppress(ArmliteError):  # or the next run would be blamed for this one's bad index
                self.check_indices()
            raise
        self.check_indices()

    def start(self) -> None:
        with driver("run its kernels"):
            if time_left() is not None:
                self._start_in_time()
            elif self._recording is None or not self._recording.replay():
                self._enqueue()
            self.queue.flush()

    def _start_in_time(self) -> None:
        events: deque[cl.Event] = deque()
        for launch in self._launches:
            if launch.items:
                events.append(launch.enqueue(self.queue))
                self.queue.flush()
                if len(events) == _MOST_AHEAD:
                    events.popleft().wait()
                check_deadline()

    def time(self) -> list[float]:
        """Run once, and give the seconds that the device spent in each kernel."""
        with driver("run its kernels"):
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            queue = self._timing_queue = self._timing_queue or cl.CommandQueue(
                self.queue.context, self.queue.device, profiling
            )
            self.queue.finish()
            try:
                events = [launch.enqueue(queue) if launch.items else None for launch in self._launches]
            finally:
                queue.finish()
            return [(event.profile.end - event.profile.start) * 1e-9 if event else 0.0 for event in events]

    def time_whole(self) -> float:
        """The seconds of a run as the host sees them."""
        with driver("run its kernels"):
            start = time.perf_counter()
            self.start()
            self.queue.finish()
            return time.perf_counter() - start

    def check_indices(self) -> None:
        self._flags.check(self.queue)
