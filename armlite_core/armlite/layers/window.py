"""The geometry of a kernel that slides over the spatial axes of a channels-last tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from armlite._limits import limits
from armlite.descriptor import Descriptor
from armlite.errors import require
from armlite.tensor import Array, Size

Positive = Annotated[int, Field(gt=0, lt=1 << 31)]
Padding = Literal["valid", "same", "same_lower"] | tuple[tuple[Size, Size], ...]


@dataclass(frozen=True)
class Window:
    """A sliding window with every size known. Each field has an entry for each spatial axis."""

    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    def taps(self, x: Array, fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each position in the kernel, with the input value that every output sees there."""
        spans = [(o - 1) * s + (k - 1) * d + 1 for o, s, k, d in self._axes()]
        pads = [(before, max(span - before - size, 0)) for span, (before, _), size in zip(spans, self.pads, self.input)]
        shape = [len(x), *(size + sum(pad) for size, pad in zip(self.input, pads)), x.shape[-1]]
        limits.check("tensor_bytes", math.prod(size or 1 for size in shape) * x.itemsize, "the padded input")
        padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
        for tap in itertools.product(*map(range, self.kernel)):
            region = [slice(t * d, t * d + o * s, s) for t, (o, s, _, d) in zip(tap, self._axes())]
            yield tap, padded[(slice(None), *region)]

    def coverage(self, axis: int, padding_counts: bool = False) -> Array:
        """For each output position along an axis, how many of its taps fall on the input."""
        before, after = self.pads[axis]
        low, high = (-before, self.input[axis] + after) if padding_counts else (0, self.input[axis])
        starts = np.arange(self.output[axis]) * self.strides[axis] - before
        dilation = self.dilations[axis]
        first, last = (np.clip(-((starts - edge) // dilation), 0, self.kernel[axis]) for edge in (low, high))
        return np.asarray(last - first)

    def _axes(self) -> Iterator[tuple[int, int, int, int]]:
        return zip(self.output, self.strides, self.kernel, self.dilations)


class Sliding(Descriptor):
    """A layer with a window. "same" puts an odd amount of padding after the input, "same_lower" before it."""

    dimensions: ClassVar[int]

    strides: tuple[Positive, ...] = ()
    """Left empty, 1 on each axis; `dilations` likewise."""
    dilations: tuple[Positive, ...] = ()
    padding: Padding = "valid"

    def steps(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The strides and the dilations, one for each spatial axis."""
        strides = self.strides or (1,) * self.dimensions
        dilations = self.dilations or (1,) * self.dimensions
        lengths = {
            len(strides),
            len(dilations),
            self.dimensions if isinstance(self.padding, str) else len(self.padding),
        }
        require(lengths == {self.dimensions}, f"strides, dilations and padding need {self.dimensions} entries each")
        return strides, dilations

    def slide(self, axis: int, size: int, kernel: int, ceil: bool = False) -> tuple[int, tuple[int, int]]:
        """The output size and the padding along one spatial axis."""
        stride, dilation = (steps[axis] for steps in self.steps())
        require(kernel > 0, "the kernel is empty")
        reach = (kernel - 1) * dilation + 1
        if self.padding in ("same", "same_lower"):
            output = -(-size // stride)
            total = max((output - 1) * stride + reach - size, 0)
            before = total // 2 if self.padding == "same" else total - total // 2
            return output, (before, total - before)
        before, after = (0, 0) if isinstance(self.padding, str) else self.padding[axis]
        room = size + before + after - reach
        output = (-(-room // stride) if ceil else room // stride) + 1
        if ceil and (output - 1) * stride >= size + before:
            output -= 1  # a window must start on the input or the padding before it
        require(output > 0, f"a window of {reach} does not fit a padded size of {size + before + after}")
        return output, (before, after)

    def output_sizes(
        self, sizes: Sequence[int | None], kernel: Sequence[int | None], ceil: bool = False
    ) -> list[int | None]:
        self.steps()
        return [
            None if size is None or extent is None else self.slide(axis, size, extent, ceil)[0]
            for axis, (size, extent) in enumerate(zip(sizes, kernel))
        ]

    def window_over(self, sizes: Sequence[int], kernel: Sequence[int], ceil: bool = False) -> Window:
        output, pads = zip(*(self.slide(axis, *pair, ceil) for axis, pair in enumerate(zip(sizes, kernel))))
        return Window(tuple(sizes), output, tuple(kernel), *self.steps(), pads)
