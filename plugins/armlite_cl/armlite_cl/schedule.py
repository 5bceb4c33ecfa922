"""A subgraph as a list of kernel launches, before anything is on the device."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from armlite import Tensor
from armlite.backends import Block, Subgraph, plan_arena
from armlite_cl.fusion import Chain
from armlite_cl.kernels.code import Kernel, Variants


@dataclass(frozen=True)
class Step:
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
    steps: Sequence[Step]
    aliases: Mapping[Tensor, Tensor]
    """Each tensor that has no bytes of its own, with the one whose bytes it shares."""

    def plan_scratch(self, alignment: int) -> tuple[dict[Tensor, int], int]:
        """The offset of each intermediate tensor in the scratch memory, and the size of that."""
        outside = {*self.subgraph.inputs, *self.subgraph.outputs}
        blocks: dict[Tensor, Block] = {}
        for time, step in enumerate(self.steps):
            for source, pointer in step.default.arguments.items():
                if isinstance(source, Tensor) and (tensor := self.aliases.get(source, source)) not in outside:
                    size = tensor.info.nbytes // (2 if pointer.half else 1)
                    blocks[tensor] = blocks.get(tensor, Block(size, time, time))._replace(last=time)
        return plan_arena(blocks, alignment)
