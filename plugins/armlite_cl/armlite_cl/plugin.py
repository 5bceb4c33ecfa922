"""The entry point. Every use of armlite may load it, so the driver and the kernels wait until they are asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from armlite.backends import Backend, Layer, Subgraph, Workload, hookimpl
from armlite_cl.options import ClOptions


class ClBackend(Backend):
    name = "cl"
    contract = 1
    options_model = ClOptions

    def __init__(self, options: ClOptions, threads: int) -> None:
        from armlite_cl.device import open_device
        from armlite_cl.kernels import LAYERS
        from armlite_cl.memory import DeviceMemory

        super().__init__(options, threads)
        self._device = open_device(options.device)
        self._target = dataclasses.replace(
            self._device.target, family=options.kernels, half_storage=options.precision == "fp16"
        )
        self.layers = LAYERS
        self.device = self._device.name
        self.memory = DeviceMemory(self._device)

    @classmethod
    def devices(cls) -> Sequence[str]:
        from armlite_cl.device import device_names

        return device_names()

    def refusal(self, layer: Layer) -> str | None:
        from armlite_cl.kernels.support import device_refusal

        return self.layers.refusal(layer) or device_refusal(layer, self._target)

    def compile(self, subgraph: Subgraph) -> Workload:
        from armlite_cl.compiler import compile_subgraph

        return compile_subgraph(subgraph, self._device, self._target, self.options.tune)


@hookimpl
def armlite_backends(register: Callable[[type[Backend]], None]) -> None:
    register(ClBackend)
