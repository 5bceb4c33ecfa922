"""From a subgraph to a workload: fuse layers, write kernels, choose among their variants, and build one program."""

from __future__ import annotations

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Rejected, Subgraph
from armlite_cl.device import Device
from armlite_cl.fusion import Chain, fuse, is_view
from armlite_cl.kernels import LAYERS
from armlite_cl.kernels.code import Kernel
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.target import Target
from armlite_cl.program import BuildError, Program
from armlite_cl.schedule import Schedule, Step
from armlite_cl.tuner import tuned_kernels
from armlite_cl.workload import ClWorkload


def compile_subgraph(subgraph: Subgraph, device: Device, target: Target, tune: bool) -> ClWorkload:
    schedule = lower(subgraph, target)
    kernels = tuned_kernels(schedule, device) if tune else [step.default for step in schedule.steps]
    untried = [iter(step.variants.values()) for step in schedule.steps]
    while True:
        program = _build(schedule, kernels, device)
        oversized = [index for index, kernel in enumerate(kernels) if not program.can_run(kernel)]
        if not oversized:
            return ClWorkload(schedule, dict(enumerate(kernels)), program)
        for index in oversized:
            variants = (write() for write in untried[index])
            smaller = next((kernel for kernel in variants if kernel.group_size < kernels[index].group_size), None)
            if smaller is None:
                reason = "the device cannot run its kernel with any size of work group"
                raise Rejected(dict.fromkeys(schedule.steps[index].chain, reason))
            kernels[index] = smaller


def lower(subgraph: Subgraph, target: Target) -> Schedule:
    chains = fuse(subgraph)
    aliases: dict[Tensor, Tensor] = {}
    for chain in filter(is_view, chains):
        source, result = chain[0].inputs[0], chain[-1].outputs[0]
        if source.value is None and result not in subgraph.outputs:
            aliases[result] = aliases.get(source, source)
    halves = _half_tensors(subgraph, aliases) if target.half_storage else frozenset()
    steps = [
        Step(chain, variants)
        for chain in chains
        if chain[-1].outputs[0] not in aliases
        for variants in LAYERS.factory(chain[0])(Job(chain[0], chain[1:], target, halves))
    ]
    return Schedule(subgraph, chains, steps, aliases)


def _half_tensors(subgraph: Subgraph, aliases: dict[Tensor, Tensor]) -> frozenset[Tensor]:
    """The float32 tensors that can be kept as half floats: those whose bytes nobody else reads."""
    made = [tensor for layer in subgraph.layers for tensor in layer.outputs]
    recast = [layer.inputs[0] for layer in subgraph.layers if isinstance(layer.descriptor, layers.Bitcast)]
    exact = {aliases.get(tensor, tensor) for tensor in (*subgraph.inputs, *subgraph.outputs, *recast)}
    stored = {tensor: aliases.get(tensor, tensor) for tensor in made}
    return frozenset(t for t, root in stored.items() if root not in exact and root.dtype == np.float32)


def _build(schedule: Schedule, kernels: list[Kernel], device: Device) -> Program:
    try:
        return Program(device, kernels)
    except BuildError as error:
        reasons = _culprits(list(zip((step.chain for step in schedule.steps), kernels)), device, error)
    raise Rejected({layer: reason for chain, reason in reasons.items() for layer in chain})


def _culprits(failed: list[tuple[Chain, Kernel]], device: Device, error: BuildError) -> dict[Chain, str]:
    """Halve a program that does not build, so that only the layers at fault go to another backend."""
    found: dict[Chain, str] = {}
    middle = len(failed) // 2
    for half in (failed[:middle], failed[middle:]) if middle else ():
        try:
            Program(device, [kernel for _, kernel in half])
        except BuildError as closer:
            found |= _culprits(half, device, closer)
    return found or {chain: str(error) for chain, _ in failed}
