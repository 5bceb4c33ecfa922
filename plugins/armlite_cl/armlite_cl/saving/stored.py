"""A workload as plain data, and back. Later releases must read every version that has been written.

It holds the kernels' source and no binary: a binary suits one driver alone, and may differ from build to build.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from armlite.backends import Array, Block, Layer, Unavailable, derive
from armlite_cl.building import BuildError, Program
from armlite_cl.device import Device
from armlite_cl.kernels.code import Constant
from armlite_cl.kernels.target import Target
from armlite_cl.memory import Allocation, Image, upload
from armlite_cl.running.relays import Leg, Relay, Stretch
from armlite_cl.running.script import Call, Find, Script
from armlite_cl.saving.needs import KHRONOS_DOT, lacking, needs_of

VERSION = 1


def saved(
    script: Script, program: Program, constants: Sequence[Constant], layers: Sequence[Layer], replays_slowly: bool
) -> dict[str, Any]:
    packed = [(derive(("cl packed", c.recipe, c.image), c.sources, c.make), c.image) for c in constants]
    images = [array for array, is_image in packed if is_image]
    return {
        "version": VERSION,
        "device": program.device.name,
        "needs": needs_of(program.source, layers, images, program.device.target),
        "source": program.source.encode(),
        "constants": [{"array": array, "image": is_image} for array, is_image in packed],
        "calls": [call._asdict() for call in script.calls],
        "offset_type": np.dtype(script.offset_type).name,
        "scratch_bytes": script.scratch_bytes,
        "faults": script.faults,
        "blocks": [list(block) for block in script.blocks],
        "slots": script.slots,
        "tables": script.tables,
        "finds": [list(find) for find in script.finds],
        "replays_slowly": replays_slowly,
    }


def saved_relay(relay: Relay | None) -> dict[str, Any]:
    """A reader may pass over it, as the calls give the same answers one by one."""
    if relay is None:
        return {}
    stretches = [[first, list(map(list, legs))] for first, legs in relay.stretches]
    return {"relay": {"kind": relay.kind, "source": relay.program.source.encode(), "stretches": stretches}}


def restored_relay(record: Mapping[str, Any], device: Device, target: Target) -> Relay | None:
    if (relay := record.get("relay")) is None or relay["kind"] != target.relay:
        return None
    stretches = [Stretch(first, list(map(Leg._make, legs))) for first, legs in relay["stretches"]]
    return Relay.built(device, relay["kind"], relay["source"].decode(), stretches)


def restored(record: Mapping[str, Any], device: Device, target: Target) -> tuple[Script, Program, list[Allocation]]:
    if record["version"] > VERSION:
        raise Unavailable(
            f"its part of the file has version {record['version']}, and this armlite-cl reads up to {VERSION}; "
            "upgrade armlite-cl"
        )
    calls = [Call(**call | {"arguments": list(map(tuple, call["arguments"]))}) for call in record["calls"]]
    script = Script(
        calls,
        np.dtype(record["offset_type"]).type,
        record["scratch_bytes"],
        record["faults"],
        blocks=list(map(Block._make, record["blocks"])),
        slots=record["slots"],
        tables=record["tables"],
        finds=[Find((kind, number), *rest) for (kind, number), *rest in record["finds"]],
    )
    constants = record["constants"]
    return script, _program(record, calls, device, target), [_resident(device, **each) for each in constants]


def _program(record: Mapping[str, Any], calls: Sequence[Call], device: Device, target: Target) -> Program:
    def refusal(problem: str) -> Unavailable:
        return Unavailable(
            f"{device.name} {problem}; the kernels were written on {record['device']}, so compile the model on a "
            "machine with this device, or without cl, or choose another device with options="
        )

    needs = record["needs"]
    if lacks := lacking(needs, max((call.group_size for call in calls), default=1), device, target):
        raise refusal(f"lacks what its kernels need: {', '.join(lacks)}")
    try:
        program = Program(device, record["source"].decode(), "3.0" if KHRONOS_DOT in needs["extensions"] else None)
    except BuildError as error:
        raise refusal(f"cannot run them, as {error}") from None
    # Only the driver's compiler knows how many registers and how much local memory a kernel takes.
    for name, group_size in dict.fromkeys((call.name, call.group_size) for call in calls):
        most, local_bytes = program.limits(name)
        if group_size > most:
            raise refusal(f"allows a kernel work groups of {most}, and it needs {group_size}")
        # A driver may count bytes of its own, so its figure is no reason to refuse what has run in as little.
        if target.local_bytes < min(local_bytes, needs["local_bytes"]):
            raise refusal(f"has {target.local_bytes:,} bytes of local memory, and a kernel needs {local_bytes:,}")
    return program


def _resident(device: Device, array: Array, image: bool) -> Allocation:
    """Shared by the file's plans for different shapes."""
    return derive((device, "restored", image), [array], partial(Image if image else upload, device, array))
