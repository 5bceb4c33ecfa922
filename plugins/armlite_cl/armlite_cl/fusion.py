"""Grouping a subgraph's layers into jobs: a layer, and the element-by-element layers that follow it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from armlite import Tensor, layers
from armlite.backends import Layer, Subgraph
from armlite_cl.kernels.pointwise import POINTWISE, VIEWS

MAX_CHAIN = 12
"""Keeps a kernel's arguments within the 1024 bytes that every device allows."""
_MOST_SIBLINGS = 3
_STORED_AS_THEY_ARE = (layers.Split, layers.ReadSizes)

Chain = tuple[Layer, ...]


def fuse(subgraph: Subgraph) -> list[Chain]:
    """Chains in an order in which they can run: each takes the place of its last layer."""
    readers: defaultdict[Tensor, set[Layer]] = defaultdict(set)
    for layer in subgraph.layers:
        for tensor in layer.inputs:
            readers[tensor].add(layer)
    leaving = set(subgraph.outputs)
    place = {layer: index for index, layer in enumerate(subgraph.layers)}
    chains: dict[Tensor, Chain] = {}

    def can_extend(tensor: Tensor, layer: Layer) -> bool:
        if tensor not in chains or tensor in leaving or len(readers[tensor]) > 1:
            return False
        chain = chains[tensor]
        same_size = tensor.info.size == layer.outputs[0].info.size
        return same_size and len(chain) < MAX_CHAIN and not isinstance(chain[0].descriptor, _STORED_AS_THEY_ARE)

    for layer in subgraph.layers:
        hosts = [t for t in layer.inputs if isinstance(layer.descriptor, POINTWISE) and can_extend(t, layer)]
        # A chain of views needs no kernel, so joining it would save nothing.
        host = max(hosts, key=lambda t: (not is_view(chains[t]), place[chains[t][-1]]), default=None)
        chains[layer.outputs[0]] = (*chains.pop(host), layer) if host else (layer,)
    return list(chains.values())


def is_view(chain: Chain) -> bool:
    """Whether its output is the very bytes of its input."""
    return all(isinstance(layer.descriptor, VIEWS) for layer in chain)


def find_siblings(chains: Sequence[Chain]) -> dict[Chain, list[Chain]]:
    """Fully connected layers that can share a launch, by the first of them. They wait for nothing but one input."""
    alike: defaultdict[Hashable, list[Chain]] = defaultdict(list)
    for chain in chains:
        if not isinstance(chain[0].descriptor, layers.FullyConnected):
            continue
        made = {tensor for layer in chain for tensor in layer.outputs}
        x, *others = (tensor for layer in chain for tensor in layer.inputs if tensor not in made)
        if x.dtype.kind == "f" and len(others) <= MAX_CHAIN // 2 and all(tensor.value is not None for tensor in others):
            alike[x, others[0].shape].append(chain)
    runs = [
        group[first : first + _MOST_SIBLINGS]
        for group in alike.values()
        for first in range(0, len(group), _MOST_SIBLINGS)
    ]
    return {run[0]: run for run in runs if len(run) > 1}
