"""Enqueuing each stretch of small launches as one. `kernels/relay.py` is the other end."""

from __future__ import annotations

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from armlite.backends import Array
from armlite_cl.building import BuildError, Program
from armlite_cl.device import Device
from armlite_cl.kernels.relay import MOST_BUFFERS, SIZES
from armlite_cl.memory import Allocation
from armlite_cl.running.enqueue import Launch, prepare
from armlite_cl.running.script import Argument, Script

LEAST_LEGS = 3
_MOST_MEAN_LOSS = 2.0
_REMEMBERED_BYTES = 1 << 20
_COUNTERS = 128
"""Two are used, far enough apart to share no line of a cache."""
_ROW_BYTES = 16

_Plan = tuple[Array | None, list[Callable[[], None]]]
"""For some counts of work items: the rows, if any relay runs, and what to enqueue. A leg's row holds where its tickets
end, its teams and number, its work groups, and its first address."""


class Leg(NamedTuple):
    number: int
    """Of its function in the relay."""
    teams: int
    """How many of its work groups fit in one of the relay's."""
    macs: int
    """Of each of its work groups."""


class Stretch(NamedTuple):
    """Neighbouring calls of a script."""

    first: int
    legs: Sequence[Leg]


def loss(groups: Any, teams: Any, macs: Any, compute_units: int) -> Any:
    """The microseconds that a launch, or each in arrays of them, takes longer as a leg. It is fitted to Hopper.

    A relay holds fewer work groups at a time than the device would, so it loses on all but their first wave.
    """
    waves, millions = -(-groups // (teams * compute_units)), groups * macs / 1e6
    return (waves - 1) * (0.8 + millions / 25) + millions / 150


class Relay(NamedTuple):
    kind: str
    program: Program
    stretches: Sequence[Stretch]

    @classmethod
    def built(cls, device: Device, kind: str, source: str, stretches: Sequence[Stretch]) -> Relay | None:
        """`None` if the driver cannot build it. The launches then go one by one."""
        try:
            # Its limits are not asked for: NVIDIA's driver says 256 work items for any kernel, and runs more.
            return cls(kind, Program(device, source), stretches)
        except BuildError:
            return None


class Relays:
    """The launches of one launcher. Each run's sizes decide whether a stretch goes as one."""

    def __init__(self, relay: Relay, script: Script, launches: Sequence[Launch], queue: cl.CommandQueue) -> None:
        device, size, flags = relay.program.device, SIZES[relay.kind], cl.mem_flags
        self._queue, self._units = queue, device.target.compute_units
        members = [first + place for first, legs in relay.stretches for place in range(len(legs))]
        self._lengths = [len(legs) for _, legs in relay.stretches]
        self._starts = np.cumsum([0, *self._lengths[:-1]])
        self._legs = Leg(*np.array([leg for _, legs in relay.stretches for leg in legs]).T)
        self._group_sizes = np.array([launches[index].group_size for index in members])
        # Launches share their counts of work items, so a run has few to look at.
        self._items = list({id(launches[index].items): launches[index].items for index in members}.values())
        self._item_of_leg = [list(map(id, self._items)).index(id(launches[index].items)) for index in members]

        self._first_addresses = np.zeros(len(members), int)
        self._addresses = np.zeros(sum(len(script.calls[index].arguments) for index in members), np.uint64)
        """For each argument of each leg: its offset, and its buffer's number among the relay's parameters."""
        zeros = np.zeros(_COUNTERS, np.uint32)
        self._counters = Allocation(device, zeros.nbytes, flags.READ_WRITE | flags.COPY_HOST_PTR, zeros)
        sizes = _ROW_BYTES * len(members), self._addresses.nbytes
        self._posted = [Allocation(device, nbytes, flags.READ_ONLY) for nbytes in sizes]

        self._uses: defaultdict[Argument, list[tuple[cl.Kernel, int, int]]] = defaultdict(list)
        """For each use of an argument: the kernel, the buffer's number there, and the place among the addresses."""
        self._kernels = [relay.program.instance("relay") for _ in relay.stretches]
        address = 0
        for kernel, stretch, row in zip(self._kernels, relay.stretches, self._starts):
            address += self._bind(kernel, script, stretch, row, address)
        self._relayed = [prepare(queue, [Launch(k, ctypes.c_size_t(self._units * size), size)]) for k in self._kernels]
        edges = [0, *(edge for first, legs in relay.stretches for edge in (first, first + len(legs))), len(launches)]
        self._plain = [prepare(queue, launches[first:stop]) for first, stop in itertools.pairwise(edges)]
        """The launches before the first stretch, that stretch, those before the next, and so on."""
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._rows: Array | None = None
        """Those on the device."""
        self._has_moved = True

    def put(self, argument: Argument, buffer: cl.Buffer, offset: int) -> None:
        for kernel, number, place in self._uses.get(argument, ()):
            self._has_moved = True
            kernel.set_arg(number, buffer)
            self._addresses[place] = offset * MOST_BUFFERS + number

    def enqueue(self) -> None:
        if self._has_moved:
            cl.enqueue_copy(self._queue, self._posted[1].buffer, self._addresses)
            self._has_moved = False
        if (counts := tuple(items.value for items in self._items)) not in self._plans:
            if len(self._plans) * _ROW_BYTES * len(self._item_of_leg) > _REMEMBERED_BYTES:
                self._plans.clear()
            self._plans[counts] = self._plan(counts)
        rows, chosen = self._plans[counts]
        if rows is not None and rows is not self._rows:
            self._rows = None  # in case this is interrupted
            cl.enqueue_copy(self._queue, self._posted[0].buffer, rows)
            self._rows = rows
        for enqueue in chosen:
            enqueue()

    def _bind(self, kernel: cl.Kernel, script: Script, stretch: Stretch, row: int, address: int) -> int:
        """Give a stretch its part of the tables, from this row and address on. It returns the addresses taken."""
        buffers, taken = dict[Argument, int](), 0
        for place, call in enumerate(script.calls[stretch.first : stretch.first + len(stretch.legs)]):
            self._first_addresses[row + place] = taken
            for argument in call.arguments:
                number = buffers.setdefault(script.buffer_of(argument), len(buffers))
                self._uses[argument].append((kernel, number, address + taken))
                taken += 1
        tables = [each.buffer for each in (self._counters, *self._posted)]
        part = map(np.uint32, (row, len(stretch.legs), address, taken))
        for index, value in enumerate([*[None] * MOST_BUFFERS, *tables, *part]):
            kernel.set_arg(index, value)
        return taken

    def _plan(self, counts: Sequence[int]) -> _Plan:
        groups, (numbers, most_teams, macs) = np.array(counts)[self._item_of_leg] // self._group_sizes, self._legs
        losses = loss(groups, most_teams, macs, self._units) * (groups > 0)
        legs, lost = np.add.reduceat([groups > 0, losses], self._starts, axis=1)
        chosen, worthwhile = list(self._plain), np.flatnonzero((legs >= LEAST_LEGS) & (lost <= _MOST_MEAN_LOSS * legs))
        if not worthwhile.size:
            return None, chosen
        for index in worthwhile:
            chosen[2 * index + 1] = self._relayed[index]
        teams = np.clip(-(-groups // self._units), 1, most_teams)  # a leg first spreads over the whole device
        ends = np.cumsum(tickets := -(-groups // teams))
        ends -= np.repeat((ends - tickets)[self._starts], self._lengths)
        return np.stack([ends, teams << 16 | numbers, groups, self._first_addresses], 1).astype(np.uint32), chosen
