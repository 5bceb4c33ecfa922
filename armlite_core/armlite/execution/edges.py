"""What a run sees of a graph: its inputs, outputs and state, and the guards on their sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from armlite.sizes import Guards, Misfit, RunSizes, Symbol
from armlite.tensor import Array, Tensor

CARRIED = "carried to "
"""Starts the name of an output that feeds the next run. It comes as it is, whatever the caller asks for."""
TOKENS = 2
"""The axis along which a carried cache grows."""

Shapes = tuple[tuple[int, ...], ...]


@dataclass(eq=False, repr=False)
class State:
    """A value carried between runs: a run reads `tensor`, and leaves `update` for the next."""

    tensor: Tensor
    initial: Array
    update: Tensor
    patch: tuple[str, int] | None = None
    """For a cache in which a run changes only some tokens: the output that has their position, and their number."""


class Edges:
    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.states: list[State] = []
        self.guards = Guards()
        """What its open sizes must satisfy."""
        self.cuts_caches = False
        """Whether a cache that a run copies may lose tokens on the way, as a sliding window does."""

    @property
    def sources(self) -> list[Tensor]:
        """What a run starts from: the inputs, then the states."""
        return [*self.inputs.values(), *(state.tensor for state in self.states)]

    @property
    def results(self) -> list[Tensor]:
        """What a run must compute: the outputs, then the states' updates."""
        return [*self.outputs.values(), *(state.update for state in self.states)]

    @property
    def has_room(self) -> bool:
        """Whether a cache grows in place. A plan that copies it suits more runs, but is only a second choice."""
        return any(tensor.spare for tensor in self.inputs.values())

    def sizes_for(self, shapes: Iterable[Sequence[int]]) -> RunSizes:
        """The sizes of a run that starts from inputs of these shapes. Its guards are not checked yet."""
        run = RunSizes.current().within(self.guards)
        found: dict[Symbol, int] = {}
        for tensor, shape in zip(self.inputs.values(), shapes):
            own = tensor.info.shape
            if len(shape) != len(own):
                raise Misfit({})
            for size, expected in zip(shape, own):
                if type(expected) is int and size != expected:
                    raise Misfit({})
            for axis, symbol in tensor.finds:
                if found.setdefault(symbol, shape[axis]) != shape[axis] or shape[axis] > symbol.high:
                    raise Misfit({})
        run.values.update(found)
        return run
