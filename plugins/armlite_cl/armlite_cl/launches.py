"""A subgraph as a list of kernel launches, before anything is on the device."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from armlite import Tensor
from armlite.backends import Block, Subgraph, plan_arena
from armlite_cl.device import Device
from armlite_cl.fusion import Chain
from armlite_cl.kernels.code import Computed, Constant, IndexFault, Kernel, Source, Variants
from armlite_cl.running.script import Argument, Call, Find, Script


@dataclass(frozen=True)
class Launch:
    """One launch. Any of its variants reads and writes the same tensors."""

    chain: Chain
    variants: Variants

    @functools.cached_property
    def default(self) -> Kernel:
        return next(iter(self.variants.values()))()


@dataclass(frozen=True)
class Schedule:
    subgraph: Subgraph
    chains: Sequence[Chain]
    launches: Sequence[Launch]
    aliases: Mapping[Tensor, Tensor]
    """Each tensor that has no bytes of its own, with the one whose bytes it shares."""

    def script(self, kernels: Mapping[int, Kernel], device: Device) -> tuple[Script, list[Constant]]:
        """For a choice of kernels, by the numbers of their launches. With it come its constants."""
        ports, lives = self.subgraph.inputs + self.subgraph.outputs, self._lives()
        fixed = {tensor: block for tensor, block in lives.items() if tensor.info.is_fixed and tensor not in ports}
        offsets, scratch_bytes = plan_arena(fixed, device.alignment)
        growing = [tensor for tensor in lives if not tensor.info.is_fixed]
        sources = dict.fromkeys(source for kernel in kernels.values() for source in kernel.arguments)
        constants = [source for source in sources if isinstance(source, Constant)]
        faults = [source for source in sources if isinstance(source, IndexFault)]
        tables = [source for source in sources if isinstance(source, Computed)]
        finders = [tensor for tensor in self._finders() if tensor in sources]  # the tuner leaves kernels out

        places: dict[Source, Argument] = {tensor: ("scratch", offset) for tensor, offset in offsets.items()}
        places.update((tensor, ("port", number)) for number, tensor in enumerate(ports))
        places.update((tensor, ("block", number)) for number, tensor in enumerate(growing))
        places.update((constant, ("constant", number)) for number, constant in enumerate(constants))
        places.update((fault, ("fault", number)) for number, fault in enumerate(faults))
        places.update((table, ("table", number)) for number, table in enumerate(tables))
        places.update((alias, places[root]) for alias, root in self.aliases.items() if root in places)
        script = Script(
            [
                Call(k.name, [places[source] for source in k.arguments], k.groups, k.group_size)
                for k in kernels.values()
            ],
            device.offset_type,
            scratch_bytes,
            [fault.message for fault in faults],
            [lives[tensor] for tensor in growing],
            [(number, places[tensor][1]) for number, tensor in enumerate(ports) if not tensor.info.is_fixed],
            [(table.recipe, table.arguments) for table in tables],
            [Find(places[tensor], tensor.dtype.name, tensor.finds) for tensor in finders],
        )
        return script, constants

    def _lives(self) -> dict[Tensor, Block]:
        """The bytes of each tensor that has its own, and the first and the last launch that need them."""
        blocks = {tensor: Block(tensor.info.nbytes, 0, 0) for tensor in self.subgraph.inputs}
        for time, launch in enumerate(self.launches):
            for source, pointer in launch.default.arguments.items():
                if isinstance(source, Tensor):
                    tensor = self.aliases.get(source, source)
                    size = tensor.info.nbytes // (2 if pointer.half else 1)
                    blocks[tensor] = blocks.get(tensor, Block(size, time, time))._replace(last=time)
        for result in (*self.subgraph.outputs, *self._finders()):
            tensor = self.aliases.get(result, result)
            blocks[tensor] = blocks[tensor]._replace(last=len(self.launches))
        return blocks

    def _finders(self) -> list[Tensor]:
        return [tensor for layer in self.subgraph.layers for tensor in layer.outputs if tensor.finds]
