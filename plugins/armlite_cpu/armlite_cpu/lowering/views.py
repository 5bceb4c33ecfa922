"""Tensors that lie among the channels of wider ones, so that slicing and joining channels copies nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from armlite import Tensor, layers
from armlite.backends import Layer
from armlite.sizes import Dim
from armlite_cpu.ir.types import Type
from armlite_cpu.scheduling.addresses import Address

_LEAST_CHANNELS = 8
"""Kernels go through narrower tensors much faster if they are dense."""
_READ_VIEWS = (
    *(layers.Conv2d, layers.DepthwiseConv2d, layers.Pool2d, layers.FullyConnected, layers.Elementwise, layers.Unary),
    *(layers.Concat, layers.Slice, layers.Split, layers.Transpose, layers.Resize, layers.Pad),
)


class View(NamedTuple):
    """How a tensor lies in memory, as rows of channels."""

    address: Address
    type: Type
    """float16 for a float32 tensor that is kept in half precision, and otherwise the tensor's own."""
    pitch: int
    """The elements from one row to the next."""

    @classmethod
    def dense(cls, tensor: Tensor, address: Address, type: Type | None = None) -> View:
        return cls(address, type or Type.of(tensor.dtype), channels_of(tensor))

    def moved(self, elements: int) -> View:
        return self._replace(address=self.address + elements * self.type.itemsize)

    def strides(self, sizes: Sequence[int]) -> list[int]:
        """In bytes, for a tensor of these sizes."""
        spaced = [*sizes[:-1], self.pitch]
        return [math.prod(spaced[axis + 1 :]) * self.type.itemsize for axis in range(len(sizes))]


class Home(NamedTuple):
    """A stretch of a tensor's channels."""

    tensor: Tensor
    first: int


def channels_of(tensor: Tensor) -> int:
    return math.prod(tensor.info.sizes[-1:])


class Homes:
    """Which slices can stay where they are, and in which concatenation each tensor is best written.

    A producer that cannot write there is copied, and so is a view for a reader that needs it dense.
    """

    def __init__(
        self, order: Sequence[Layer], readers: Mapping[Tensor, Sequence[Layer]], results: Set[Tensor], half: Set[Tensor]
    ) -> None:
        self._readers, self._results, self._half = readers, results, half
        self.slices: dict[Tensor, Home] = {}
        self.joined: dict[Tensor, Home] = {}
        for layer in order:
            for part, first in _channel_slices(layer):
                if self._can_be_spaced(part) and not isinstance(channels_of(layer.inputs[0]), Dim):
                    self.slices[part] = Home(layer.inputs[0], first)
        # Of concatenations that repeat each other's parts, as a dense block's do, the last is the widest.
        for layer in reversed(order):
            if _joins_channels(layer):
                self._house(layer)

    def _house(self, join: Layer) -> None:
        (result,), widths = join.outputs, list(map(channels_of, join.inputs))
        firsts = list(itertools.accumulate(widths, initial=0))
        places = [self._outermost(part) for part in join.inputs]
        # Neighbours that lie side by side in one tensor already all have that tensor start at the same channel.
        origins = [Home(place.tensor, first - place.first) for place, first in zip(places, firsts)]
        for (tensor, origin), run in itertools.groupby(zip(origins, widths), key=lambda pair: pair[0]):
            width = sum(width for _, width in run)
            if tensor is self._outermost(result).tensor or (tensor in self._half) != (result in self._half):
                continue
            if width == channels_of(tensor):
                is_private = len(self._readers[tensor]) == 1 and tensor not in self._results
                if is_private or (self._can_be_spaced(tensor) and not isinstance(firsts[-1], Dim)):
                    self.joined[tensor] = Home(result, origin)
            elif width == firsts[-1] and not self.slices.keys() & join.inputs and self._can_be_spaced(result):
                self.joined.setdefault(result, Home(tensor, -origin))

    def _outermost(self, tensor: Tensor) -> Home:
        first = 0
        while home := self.slices.get(tensor) or self.joined.get(tensor):
            tensor, first = home.tensor, first + home.first
        return Home(tensor, first)

    def _can_be_spaced(self, tensor: Tensor) -> bool:
        channels = channels_of(tensor)
        if isinstance(channels, Dim) or channels < _LEAST_CHANNELS or tensor in self._results:
            return False
        return all(isinstance(layer.descriptor, _READ_VIEWS) for layer in self._readers.get(tensor, ()))


def _has_rows(tensor: Tensor) -> bool:
    return math.prod(tensor.info.sizes[:-1]) != 1


def _joins_channels(layer: Layer) -> bool:
    join = layer.descriptor
    if not isinstance(join, layers.Concat):
        return False
    return join.axis in (-1, layer.outputs[0].info.rank - 1) and _has_rows(layer.outputs[0])


def _channel_slices(layer: Layer) -> list[tuple[Tensor, int]]:
    """The outputs that are a stretch of the input's channels, each with its first."""
    descriptor = layer.descriptor
    if not isinstance(descriptor, layers.Slice | layers.Split) or not _has_rows(source := layer.inputs[0]):
        return []
    if isinstance(descriptor, layers.Split):
        firsts = itertools.accumulate(map(channels_of, layer.outputs), initial=0)
        return list(zip(layer.outputs, firsts)) if descriptor.axis in (-1, source.info.rank - 1) else []
    (result,), cuts = layer.outputs, descriptor.cuts(source.info.sizes)
    keeps_rows = result.shape[:-1] == source.shape[:-1] and all(cut.start == 0 for cut in cuts[:-1])
    return [(result, cuts[-1].start)] if keeps_rows and all(cut.step == 1 for cut in cuts) else []
