"""Choosing the tensors that need no launch and no memory, because their readers can work each value out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Layer, Subgraph
from armlite.layers.numerics import NO_CLAMP
from armlite.sizes import hint
from armlite_cl.fusion import Chain
from armlite_cl.kernels import indexing, views
from armlite_cl.kernels.attention.decoding import Rotated
from armlite_cl.kernels.code import Code, Reader
from armlite_cl.kernels.pointwise import POINTWISE
from armlite_cl.kernels.products import normalised
from armlite_cl.kernels.sizes import common_factor
from armlite_cl.kernels.target import Target

_REARRANGING = (layers.Transpose, layers.Slice, layers.Split)
_READ_ONCE = (*_REARRANGING, *POINTWISE, layers.Concat, layers.Pad, layers.Rotary, layers.Append)
_MOST_NESTED = 3
_MOST_JOINED = 4
_COLUMNS_PER_LOAD = 128
_MOST_LOADS = 1 << 23
"""Beyond so many, the arithmetic at each load costs a large GPU more than a launch would."""

Inlined = dict[Tensor, Callable[[Code], Reader]]


def inline(subgraph: Subgraph, chains: Sequence[Chain], aliases: Mapping[Tensor, Tensor], target: Target) -> Inlined:
    readers: defaultdict[Tensor, list[Layer]] = defaultdict(list)
    for layer in subgraph.layers:
        if layer.outputs[0] not in aliases or isinstance(layer.descriptor, layers.Bitcast):
            for tensor in layer.inputs:
                readers[aliases.get(tensor, tensor)].append(layer)
    found: Inlined = {}
    nesting: dict[Tensor, int] = {}
    scattered: set[Tensor] = set()
    for chain in chains:
        head, results = chain[0], chain[-1].outputs
        sources = [aliases.get(tensor, tensor) for tensor in head.inputs]
        depth = 1 + max((nesting.get(source, 0) for source in sources), default=0)
        if depth > _MOST_NESTED or any(result in subgraph.outputs for result in results):
            continue
        if not all(isinstance(layer.descriptor, layers.Reshape) for layer in chain[1:]):
            continue
        uses = [(result, layer) for result in results for layer in readers[result]]
        apart = not scattered.isdisjoint(sources)
        if isinstance(head.descriptor, _REARRANGING):
            walks = views.walks(head)
            apart = apart or not all(map(_keeps_runs, walks))
            if not all(_reads_once(*use) or (target.large and _can_reread(use[1], apart)) for use in uses):
                continue
            found |= {result: partial(views.Strided, head.inputs[0], walk) for result, walk in zip(results, walks)}
        elif isinstance(head.descriptor, layers.Cast) and head.inputs[0].dtype == np.float16:
            # A cache of halves would otherwise be widened whole for each token.
            if apart or not all(isinstance(layer.descriptor, layers.Attention) for _, layer in uses):
                continue
            found[results[0]] = partial(views.Widened, head.inputs[0])
        elif isinstance(head.descriptor, layers.Rotary):
            if not target.large or not all(_takes_rotated(*use, aliases) for use in uses):
                continue
            found[results[0]] = partial(Rotated, head)
        elif target.large and not apart and (reader := _combination(head)):
            # Each has several arguments, of which a kernel can take only so many.
            if not all(_is_product(layer) and _can_reread(layer, apart) for _, layer in uses):
                continue
            found[results[0]] = reader
        elif target.large and not apart and normalised.is_simple(head):
            if not all(_is_product(layer) for _, layer in uses) or not normalised.pays(
                head, readers[results[0]], target
            ):
                continue
            found[results[0]] = partial(normalised.Normalised, head)
        else:
            continue
        nesting |= dict.fromkeys(results, depth)
        scattered.update(results if apart else ())
    return found | {alias: found[root] for alias, root in aliases.items() if root in found}


def _combination(layer: Layer) -> Callable[[Code], Reader] | None:
    match layer.descriptor:
        case layers.Concat() if len(layer.inputs) <= _MOST_JOINED:
            return partial(views.Joined, layer)
        case layers.Elementwise(op="mul", clamp=clamp) if clamp == NO_CLAMP and layer.outputs[0].dtype == np.float32:
            return partial(views.Multiplied, layer)
    return None


def _takes_rotated(tensor: Tensor, layer: Layer, aliases: Mapping[Tensor, Tensor]) -> bool:
    """Whether it is what a cache gains, or the queries of an attention. Keys are read too often."""
    places = [place for place, each in enumerate(layer.inputs) if aliases.get(each, each) is tensor]
    return (type(layer.descriptor), places) in ((layers.Append, [1]), (layers.Attention, [0]))


def _keeps_runs(walk: views.Walk) -> bool:
    size = (indexing.merged(walk.sizes, walk.strides) or [(1, 1)])[-1][0]
    return hint(size) >= 8 and indexing.runs_in(common_factor(size, 8), *walk)


def _is_product(layer: Layer) -> bool:
    is_weighted = isinstance(layer.descriptor, layers.Conv2d | layers.FullyConnected)
    return is_weighted and all(tensor.value is not None for tensor in layer.inputs[1:])


def _reads_once(tensor: Tensor, layer: Layer) -> bool:
    if isinstance(layer.descriptor, layers.Bitcast):  # it would share the bytes
        return False
    broadcasts = isinstance(layer.descriptor, POINTWISE) and tensor.info.size != layer.outputs[0].info.size
    return isinstance(layer.descriptor, _READ_ONCE) and not broadcasts


def _can_reread(layer: Layer, scattered: bool) -> bool:
    if not _is_product(layer):
        return not scattered and isinstance(layer.descriptor, layers.Attention | layers.Normalize | layers.Reduce)
    filters, *_, depth = layer.inputs[1].info.sizes
    loads = hint(layer.macs) // min(filters, _COLUMNS_PER_LOAD)
    # A picture's few channels are loaded one by one wherever they lie.
    return loads <= _MOST_LOADS and (not scattered or depth < 4)
