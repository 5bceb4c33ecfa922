"""The entry point. Every use of armlite may load it, so the driver and the kernels wait until they are asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from armlite import ArmliteError, Tensor
from armlite.backends import Backend, Layer, Subgraph, Workload, hookimpl
from armlite.native import Cpu, host
from armlite_cl.options import ClOptions


class ClBackend(Backend):
    name = "cl"
    contract = 1
    load_options = "device", "queue", "command_buffers", "relay"
    options_model = ClOptions

    def __init__(self, options: ClOptions, threads: int) -> None:
        from armlite_cl.device import open_device
        from armlite_cl.kernels import LAYERS
        from armlite_cl.memory import DeviceMemory
        from armlite_cl.memory.queues import device_of
        from armlite_cl.startup import start_drivers

        super().__init__(options, threads)
        start_drivers()
        self._device = open_device(options.device) if options.queue is None else device_of(options.queue)
        self._target = dataclasses.replace(
            self._device.target, family=options.kernels, half_storage=options.precision == "fp16"
        )
        if not options.relay:
            self._target = dataclasses.replace(self._target, relay=None)
        self.layers = LAYERS
        self.device = self._device.name
        self.memory = DeviceMemory(self._device, options.queue)

    @classmethod
    def for_cpu(cls, options: ClOptions, threads: int, cpu: Cpu) -> ClBackend:
        from armlite_cl.saving.needs import portable

        if options.queue is not None:
            raise ArmliteError("a queue cannot go in a compiled file; give that option to load_compiled")
        backend = cls(options, threads)
        if cpu.machine != host.machine():  # so this machine's GPU says nothing of the board's
            backend._target = portable(backend._target)
        return backend

    @classmethod
    def devices(cls) -> Sequence[str]:
        from armlite_cl.device import device_names
        from armlite_cl.startup import start_drivers

        start_drivers()
        return device_names()

    def refusal(self, layer: Layer) -> str | None:
        from armlite_cl.kernels.support import device_refusal, size_refusal

        return self.layers.refusal(layer) or size_refusal(layer, self._target) or device_refusal(layer, self._target)

    def compile(self, subgraph: Subgraph) -> Workload:
        from armlite_cl.compiler import compile_subgraph

        workload = compile_subgraph(subgraph, self._device, self._target, self.options.tune)
        workload.add_relay(self._target)
        if self.options.tune:
            workload.tune_relay()
        workload.replays = self._replays()
        if workload.replays and self.options.tune and self.options.command_buffers is None:
            workload.tune_replay()
        return workload

    def restore(self, saved: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Workload:
        from armlite_cl.saving.stored import restored, restored_relay
        from armlite_cl.workload import ScriptedWorkload

        workload = ScriptedWorkload(*restored(saved, self._device, self._target), outputs)
        workload.relay = restored_relay(saved, self._device, self._target)
        workload.replays = self._replays(found_slower=saved["replays_slowly"])
        return workload

    def _replays(self, found_slower: bool = False) -> bool:
        from armlite_cl.running.recording import is_promising

        wanted: bool | None = self.options.command_buffers
        return is_promising(self._device.handle) and not found_slower if wanted is None else wanted


@hookimpl
def armlite_backends(register: Callable[[type[Backend]], None]) -> None:
    register(ClBackend)
