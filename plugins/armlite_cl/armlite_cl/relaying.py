"""Choosing the stretches of launches that go as one, and building the relay that runs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from armlite.sizes import Dim, hint
from armlite_cl.device import Device
from armlite_cl.kernels import relay
from armlite_cl.kernels.code import Kernel
from armlite_cl.kernels.relay import MOST_ADDRESSES, MOST_BUFFERS, MOST_LEGS
from armlite_cl.kernels.target import Target
from armlite_cl.running.relays import LEAST_LEGS, Leg, Relay, Stretch, loss
from armlite_cl.running.script import Argument, Script

_MOST_LOSS = 3.0
"""In microseconds: about half of what the host takes to enqueue a launch."""


def build_relay(script: Script, kernels: Sequence[Kernel], device: Device, target: Target) -> Relay | None:
    """`None` where there is nothing to gain."""
    if not target.relay:
        return None
    teams = [relay.most_teams(kernel, target) for kernel in kernels]
    # Each run judges open sizes for itself.
    can_join = [
        most > 0 and (isinstance(k.groups, Dim) or loss(k.groups, most, k.macs, target.compute_units) <= _MOST_LOSS)
        for k, most in zip(kernels, teams)
    ]
    runs = [run for run in _runs(script, can_join) if sum(hint(kernels[n].groups) > 0 for n in run) >= LEAST_LEGS]
    if not runs:
        return None
    keys = [(kernel.name, kernel.group_size) for kernel in kernels]
    legs = {keys[n]: kernels[n] for run in runs for n in run}
    numbers = {key: number for number, key in enumerate(legs)}
    stretches = [Stretch(run[0], [Leg(numbers[keys[n]], teams[n], kernels[n].macs) for n in run]) for run in runs]
    return Relay.built(device, target.relay, relay.source(list(legs.values()), target), stretches)


def _runs(script: Script, can_join: Sequence[bool]) -> Iterator[range]:
    """Neighbouring calls that can join, as many at a time as a relay has room for."""
    first, buffers, addresses = 0, set[Argument](), 0
    for index, call in enumerate(script.calls):
        own = set(map(script.buffer_of, call.arguments))
        fits = can_join[index] and len(own) <= MOST_BUFFERS
        buffers, addresses = buffers | own, addresses + len(call.arguments)
        if not fits or len(buffers) > MOST_BUFFERS or addresses > MOST_ADDRESSES or index - first == MOST_LEGS:
            yield range(first, index)
            first, buffers, addresses = (index, own, len(call.arguments)) if fits else (index + 1, set(), 0)
    yield range(first, len(script.calls))
