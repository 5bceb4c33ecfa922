"""Running the float network on the samples, and noting what its tensors hold."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from armlite.errors import ArmliteError
from armlite.graph import Graph, Layer
from armlite.layers import Unary
from armlite.quantizer.moments import Moments
from armlite.quantizer.ranges import Range, best_range, quantiles
from armlite.quantizer.running import Runner, giving
from armlite.quantizer.samples import Feeds
from armlite.tensor import Array, Tensor

_MOST_MEANS = 32


@dataclass
class Seen:
    """What one tensor held, with an entry for each sample in which it was not empty."""

    spreads: list[Array] = field(default_factory=list)
    means: list[Array] = field(default_factory=list)
    _ranges: dict[Hashable, Range] = field(default_factory=dict)

    def range(self, room: float = 1, activation: Unary | None = None) -> Range:
        """For values that are `room` times as large as those that were seen."""
        if (room, activation) not in self._ranges:
            spreads = np.array(self.spreads, np.float64) * room
            self._ranges[room, activation] = best_range(spreads, activation)
        return self._ranges[room, activation]

    @cached_property
    def mean(self) -> Array | None:
        """Of each channel, in a typical sample."""
        return np.median(self.means, axis=0) if self.means else None


@dataclass
class Calibration:
    tensors: dict[Tensor, Seen] = field(default_factory=dict)
    moments: dict[Layer, Moments] = field(default_factory=dict)


def calibrate(
    graph: Graph,
    tensors: Collection[Tensor],
    weighted: Collection[Layer],
    feeds: Feeds,
    runner: Runner,
) -> Calibration:
    """The spread of each of `tensors`, and what rounding the weights of these layers needs to know of their inputs."""
    seen = {tensor: Seen() for tensor in tensors}
    by_input: dict[Hashable, Moments] = {}  # a transformer's queries, keys and values share theirs
    moments = {
        layer: by_input.setdefault((layer.inputs[0], layer.descriptor, layer.inputs[1].shape[1:]), Moments(layer))
        for layer in weighted
        if Moments.suit(layer)
    }
    summed = {layer.inputs[0] for layer in weighted}
    tapped = dict.fromkeys([*seen, *(layer.inputs[0] for layer in moments)])
    if not tapped:
        return Calibration()
    every = -(-len(feeds) // _MOST_MEANS)
    with runner.optimize(giving(graph, tapped)) as model:
        for index, feed in enumerate(runner.progress(feeds, "Calibrating")):
            values = dict(zip(tapped, runner.run(model, feed)))
            for tensor, its in seen.items():
                if (array := values[tensor]).size:
                    its.spreads.append(_finite(tensor, quantiles(array)))
                    if tensor in summed and index % every == 0:
                        its.means.append(array.reshape(-1, array.shape[-1]).mean(axis=0, dtype=np.float64))
            for each in by_input.values():
                each.add(values[each.input])
            del values
    return Calibration(seen, moments)


def _finite(tensor: Tensor, spread: Array) -> Array:
    if not np.isfinite(spread).all():
        raise ArmliteError(
            f"the float model gives NaN or infinity in {tensor.name!r} on a sample; check how the samples are scaled, "
            "or quantise the weights alone with weights=8 (--weights 8)"
        )
    return spread
