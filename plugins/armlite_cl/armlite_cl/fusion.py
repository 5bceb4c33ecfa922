"""Grouping a subgraph's layers into jobs: a layer, and the element-by-element layers that follow it."""

from __future__ import annotations

from collections import defaultdict

from armlite import Tensor, layers
from armlite.backends import Layer, Subgraph
from armlite_cl.kernels.pointwise import POINTWISE, VIEWS

MAX_CHAIN = 12
"""Keeps a kernel's arguments within the 1024 bytes that every device allows."""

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
        return same_size and len(chain) < MAX_CHAIN and not isinstance(chain[0].descriptor, layers.Split)

    for layer in subgraph.layers:
        hosts = [t for t in layer.inputs if isinstance(layer.descriptor, POINTWISE) and can_extend(t, layer)]
        # A chain of views needs no kernel, so joining it would save nothing.
        host = max(hosts, key=lambda t: (not is_view(chains[t]), place[chains[t][-1]]), default=None)
        chains[layer.outputs[0]] = (*chains.pop(host), layer) if host else (layer,)
    return list(chains.values())


def is_view(chain: Chain) -> bool:
    """Whether its output is the very bytes of its input."""
    return all(isinstance(layer.descriptor, VIEWS) for layer in chain)
