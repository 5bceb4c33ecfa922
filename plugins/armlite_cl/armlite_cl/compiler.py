"""From a subgraph to a workload: fuse layers, write kernels, choose among their variants, and build one program."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Layer, Rejected, Subgraph
from armlite.sizes import NotYetKnown, no_new_guards, spelled_by
from armlite_cl.building import BuildError, Program
from armlite_cl.device import Device
from armlite_cl.fusion import Chain, find_siblings, fuse, is_view
from armlite_cl.inlining import inline
from armlite_cl.kernels import LAYERS, convolution
from armlite_cl.kernels.attention.decoding import is_in_place
from armlite_cl.kernels.code import Kernel, Storage
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.sizes import Spelling
from armlite_cl.kernels.support import MAX_ELEMENTS
from armlite_cl.kernels.target import Target
from armlite_cl.launches import Launch, Schedule
from armlite_cl.tuner import tuned_kernels
from armlite_cl.workload import ClWorkload


def compile_subgraph(subgraph: Subgraph, device: Device, target: Target, tune: bool) -> ClWorkload:
    found = {symbol: layer for layer in subgraph.layers for symbol in layer.finds}
    if early := [found[symbol] for layer in subgraph.layers for symbol in layer.symbols & found.keys()]:
        raise Rejected(dict.fromkeys(early, "the kernels after it would have to wait for its sizes"))
    with spelled_by(spelling := Spelling()):
        if target != target.plain:  # a driver may report a feature, and yet fail to build what uses it
            with contextlib.suppress(Rejected):
                return _compile(lower(subgraph, target, spelling), device, tune)
        return _compile(lower(subgraph, target.plain, spelling), device, tune)


def _compile(schedule: Schedule, device: Device, tune: bool) -> ClWorkload:
    kernels = tuned_kernels(schedule, device) if tune else [launch.default for launch in schedule.launches]
    untried = [iter(launch.variants.values()) for launch in schedule.launches]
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
                raise Rejected(dict.fromkeys(schedule.launches[index].chain, reason))
            kernels[index] = smaller


def lower(subgraph: Subgraph, target: Target, spelling: Spelling | None = None) -> Schedule:
    chains = fuse(subgraph)
    aliases: dict[Tensor, Tensor] = {}
    for chain in filter(is_view, chains):
        source, result = chain[0].inputs[0], chain[-1].outputs[0]
        if source.value is None and result not in subgraph.outputs:
            aliases[result] = aliases.get(source, source)
    halves = _half_tensors(subgraph, aliases) if target.half_storage else frozenset()
    storage = Storage(halves, inline(subgraph, chains, aliases, target), spelling or Spelling())
    siblings = find_siblings(chains) if target.large else {}
    later = {chain for group in siblings.values() for chain in group[1:]}
    launches: list[Launch] = []
    groups: list[Chain] = []
    unfit: list[Layer] = []
    for chain in (chain for chain in chains if chain not in later):
        members = siblings.get(chain, [chain])
        groups.append(sum(members, ()))
        if (result := chain[-1].outputs[0]) not in aliases and result not in storage.inlined:
            try:
                launches += _launches([Job(member[0], member[1:], target, storage) for member in members], groups[-1])
            except NotYetKnown:
                unfit += (member[0] for member in members)
    if unfit:
        raise Rejected(dict.fromkeys(unfit, "its kernel needs a number for a size that is open"))
    aliases |= {layer.outputs[0]: layer.inputs[0] for layer in subgraph.layers if is_in_place(layer)}
    return Schedule(subgraph, groups, launches, aliases)


def _launches(jobs: Sequence[Job], chain: Chain) -> list[Launch]:
    """No kernel may leave a guard, as the sizes that break it would cost a build."""
    with no_new_guards():
        steps = convolution.siblings(jobs) if jobs[1:] else LAYERS.factory(chain[0])(jobs[0])
        launches = [Launch(chain, variants) for variants in steps]
        tensors = [each for launch in launches for each in launch.default.arguments if isinstance(each, Tensor)]
    if any(tensor.info.size > MAX_ELEMENTS for tensor in tensors):
        raise Rejected(dict.fromkeys(chain, "what it keeps between its kernels is too large to index"))
    return launches


def _half_tensors(subgraph: Subgraph, aliases: dict[Tensor, Tensor]) -> frozenset[Tensor]:
    """The float32 tensors that can be kept as half floats: those whose bytes nobody else reads."""
    made = [tensor for layer in subgraph.layers for tensor in layer.outputs]
    recast = [layer.inputs[0] for layer in subgraph.layers if isinstance(layer.descriptor, layers.Bitcast)]
    exact = {aliases.get(tensor, tensor) for tensor in (*subgraph.inputs, *subgraph.outputs, *recast, *_wide(subgraph))}
    stored = {tensor: aliases.get(tensor, tensor) for tensor in made}
    return frozenset(t for t, root in stored.items() if root not in exact and root.dtype == np.float32)


def _wide(subgraph: Subgraph) -> set[Tensor]:
    """What halves would spoil, and what it is made of.

    Masks and masked scores hold float32's least value, which must stay finite. Angles grow with a token's position.
    """
    found = {layer.outputs[0] for layer in subgraph.layers if isinstance(layer.descriptor, layers.SizeList)}
    for layer in reversed(subgraph.layers):
        op, sums = layer.descriptor, layer.macs not in (0, layer.outputs[0].info.size)
        is_wave = isinstance(op, layers.Unary) and op.op in ("sin", "cos")
        if isinstance(op, layers.Attention):
            found.update(op.masks(layer.inputs))
        elif is_wave or isinstance(op, layers.Softmax) or not (sums or found.isdisjoint(layer.outputs)):
            found.update(layer.inputs)
    return found


def _build(schedule: Schedule, kernels: list[Kernel], device: Device) -> Program:
    try:
        return Program(device, kernels)
    except BuildError as error:
        reasons = _culprits(list(zip((launch.chain for launch in schedule.launches), kernels)), device, error)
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
