"""Putting layers in an order that lets more of them fuse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from armlite import layers
from armlite.backends import Layer

_HOSTS = (layers.Conv2d, layers.DepthwiseConv2d, layers.FullyConnected)
_LONGEST_BRANCH = 4


def fusing_order(given: Sequence[Layer]) -> list[Layer]:
    """A convolution can take in the layer that combines it with another tensor only if that tensor is ready first.

    So a short private branch of convolutions moves down, to just before that layer.
    """
    producers = {tensor: layer for layer in given for tensor in layer.outputs}
    reads = Counter(tensor for layer in given for tensor in layer.inputs)
    keys = {layer: (index, 0) for index, layer in enumerate(given)}
    for index, layer in enumerate(given):
        if not isinstance(layer.descriptor, layers.Elementwise) or not all(t in producers for t in layer.inputs):
            continue
        early, late = sorted(layer.inputs, key=lambda tensor: keys[producers[tensor]])
        if early.shape != layer.outputs[0].shape or isinstance(producers[late].descriptor, _HOSTS):
            continue
        for depth in range(1, _LONGEST_BRANCH + 1):
            host = producers.get(early)
            if host is None or reads[early] > 1 or not isinstance(host.descriptor, _HOSTS):
                break
            keys[host], early = (index, -depth), host.inputs[0]
    return sorted(given, key=keys.__getitem__)
