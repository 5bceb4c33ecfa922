"""A compiled subgraph, and the runs of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from armlite import ArmliteError
from armlite.backends import Group, Task, Workload, derive
from armlite_cl.device import Device, keep_after_fork
from armlite_cl.enqueue import Launch, prepare
from armlite_cl.kernels.code import Constant, IndexFault, Kernel, Source
from armlite_cl.memory import Allocation, View, driver, upload
from armlite_cl.program import Program
from armlite_cl.schedule import Schedule


class ClWorkload(Workload):
    def __init__(self, schedule: Schedule, kernels: Mapping[int, Kernel], program: Program) -> None:
        """`kernels` has the variant chosen for each step, by the step's number."""
        self._subgraph, self._aliases = schedule.subgraph, schedule.aliases
        self._kernels, self._program = list(kernels.values()), program
        self._offsets, self.scratch_bytes = schedule.plan_scratch(program.device.alignment)
        sources = [source for kernel in self._kernels for source in kernel.arguments]
        self._constants = {s: _resident(s, program.device) for s in sources if isinstance(s, Constant)}
        self._faults = [source for source in sources if isinstance(source, IndexFault)]
        place = {chain: index for index, chain in enumerate(schedule.chains)}
        self._group_of_launch = [place[schedule.steps[index].chain] for index in kernels]
        labels: list[dict[str, None]] = [{} for _ in schedule.chains]
        for group, kernel in zip(self._group_of_launch, self._kernels):
            labels[group][kernel.label] = None
        self.groups = [Group(chain, " + ".join(names) or "view") for chain, names in zip(schedule.chains, labels)]

    def bind(self, inputs: Sequence[View], outputs: Sequence[View], scratch: View) -> Task:
        launcher = self.launcher(inputs, outputs, scratch)

        def profile() -> list[float]:
            times = np.bincount(self._group_of_launch, launcher.time(), len(self.groups)).tolist()
            launcher.check_indices()
            return list(times)

        return Task(launcher.run, profile)

    def launcher(self, inputs: Sequence[View], outputs: Sequence[View], scratch: View) -> Launcher:
        views = {tensor: View(scratch.arena, scratch.offset + offset) for tensor, offset in self._offsets.items()}
        views.update(zip(self._subgraph.inputs + self._subgraph.outputs, [*inputs, *outputs]))
        flags = _Flags(self._faults, self._program.device)

        def place(source: Source) -> tuple[Allocation, int]:
            if isinstance(source, Constant):
                return self._constants[source], 0
            return flags.place(source) if isinstance(source, IndexFault) else views[self._aliases.get(source, source)]

        launches: list[Launch] = []
        with driver("prepare its kernels"):
            for kernel in self._kernels:
                instance = self._program.instance(kernel)
                for index, (allocation, offset) in enumerate(map(place, kernel.arguments)):
                    instance.set_arg(2 * index, allocation.buffer)
                    instance.set_arg(2 * index + 1, np.uint64(offset))
                launches.append((instance, (kernel.groups * kernel.group_size,), (kernel.group_size,)))
        return Launcher(launches, scratch.arena.queue, flags, keep=(self, views))


class _Flags:
    """A word on the device for each kernel that may meet a bad index."""

    def __init__(self, faults: Sequence[IndexFault], device: Device) -> None:
        self._faults = faults
        self._raised = np.zeros(len(faults), np.int32)
        if faults:
            access = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            self._words = Allocation(device, self._raised.nbytes, access, self._raised)

    def place(self, fault: IndexFault) -> tuple[Allocation, int]:
        return self._words, self._faults.index(fault) * self._raised.itemsize

    def check(self, queue: cl.CommandQueue) -> None:
        """Raise the earliest fault. Only a subgraph that can have one waits for the device here."""
        if not self._faults:
            return
        with driver("run its kernels"):
            cl.enqueue_copy(queue, self._raised, self._words.buffer)
            if self._raised.any():
                cl.enqueue_copy(queue, self._words.buffer, np.zeros_like(self._raised))
                raise ArmliteError(self._faults[int(self._raised.argmax())].message)


class Launcher:
    """Kernels whose arguments are set once, so that a run only enqueues them."""

    def __init__(self, launches: Sequence[Launch], queue: cl.CommandQueue, flags: _Flags, keep: object) -> None:
        """`keep` holds the buffers, as being a kernel's argument does not keep one alive."""
        self._launches, self._queue, self._flags, self._keep = launches, queue, flags, keep
        self._enqueue = prepare(queue, launches)
        self._timing_queue: cl.CommandQueue | None = None
        keep_after_fork(self)

    def run(self) -> None:
        with driver("run its kernels"):
            self._enqueue()
            self._queue.flush()
        self.check_indices()

    def time(self) -> list[float]:
        """Run once, and give the seconds that the device spent in each kernel."""
        with driver("run its kernels"):
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            queue = self._timing_queue = self._timing_queue or cl.CommandQueue(self._queue.context, None, profiling)
            self._queue.finish()
            try:
                events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self._launches]
            finally:
                queue.finish()
            return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def check_indices(self) -> None:
        self._flags.check(self._queue)


def _resident(constant: Constant, device: Device) -> Allocation:
    """The constant on the device, shared with every other plan that uses it."""
    return derive((device, constant.recipe), constant.sources, lambda: upload(device, constant.make()))
