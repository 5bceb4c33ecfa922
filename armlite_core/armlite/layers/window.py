"""The geometry of a kernel that slides over the spatial axes of a channels-last tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from armlite._limits import limits
from armlite.descriptor import Descriptor
from armlite.errors import require
from armlite.frozen.fields import Length, Within
from armlite.sizes import at_least, greatest, least
from armlite.tensor import Array

Positive = Annotated[int, Within(gt=0, lt=1 << 31)]
Padding = Literal["valid", "same", "same_lower"] | tuple[tuple[Length, Length], ...]


def reach(kernel: int, dilation: int, count: int = 1, stride: int = 1) -> int:
    """How many positions lie from the first tap to the last, over `count` neighbouring windows."""
    return (count - 1) * stride + (kernel - 1) * dilation + 1


@dataclass(frozen=True)
class Window:
    """A sliding window with every size known. Each field has an entry for each spatial axis."""

    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    def reach(self, axis: int, count: int = 1) -> int:
        """How many positions `count` neighbouring windows span along an axis, with any padding."""
        return reach(self.kernel[axis], self.dilations[axis], count, self.strides[axis])

    @property
    def dwarfs_input(self) -> bool:
        """Whether the kernel is so much larger than the input that visiting each tap would be mostly waste."""
        taps = math.prod(self.kernel)
        return taps > 4096 and taps > 16 * math.prod(map(least, self.kernel, self.input))

    def taps(self, x: Array, fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each position in the kernel, with the input value that every output sees there."""
        spans = [self.reach(axis, count) for axis, count in enumerate(self.output)]
        pads = [(before, max(span - before - size, 0)) for span, (before, _), size in zip(spans, self.pads, self.input)]
        shape = [len(x), *(size + sum(pad) for size, pad in zip(self.input, pads)), x.shape[-1]]
        limits.check("tensor_bytes", math.prod(size or 1 for size in shape) * x.itemsize, "the padded input")
        padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
        for tap in itertools.product(*map(range, self.kernel)):
            region = [
                slice(t * d, t * d + o * s, s) for t, o, s, d in zip(tap, self.output, self.strides, self.dilations)
            ]
            yield tap, padded[(slice(None), *region)]

    def coverage(self, axis: int, padding_counts: bool = False) -> Array:
        """For each output position along an axis, how many of its taps fall on the input."""
        return self._inside(axis, padding_counts)[1]

    def positions(self, axis: int) -> Iterator[Array]:
        """Along an axis, the first input position in each window, then the second and so on; -1 where there is none.

        Padding is skipped, so a window far larger than the input takes no more steps than the input is long.
        """
        first, counts = self._inside(axis)
        for step in range(counts.max(initial=1)):
            yield np.where(step < counts, first + step * self.dilations[axis], -1)

    def _inside(self, axis: int, padding_counts: bool = False) -> tuple[Array, Array]:
        """For each window, the position of its first tap on the input, and how many are on it."""
        before, after = self.pads[axis]
        low, high = (-before, self.input[axis] + after) if padding_counts else (0, self.input[axis])
        starts = np.arange(self.output[axis]) * self.strides[axis] - before
        dilation = self.dilations[axis]
        first, last = (np.clip(-((starts - edge) // dilation), 0, self.kernel[axis]) for edge in (low, high))
        return starts + first * dilation, last - first


class Sliding(Descriptor):
    """A layer with a window. "same" puts an odd amount of padding after the input, "same_lower" before it."""

    dimensions: ClassVar[int]

    strides: tuple[Positive, ...] = ()
    """Left empty, 1 on each axis; `dilations` likewise."""
    dilations: tuple[Positive, ...] = ()
    padding: Padding = "valid"
    """A rule, or `(before, after)` for each spatial axis. `window` gives the numbers."""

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
        span = reach(kernel, dilation)
        if self.padding in ("same", "same_lower"):
            output = -(-size // stride)
            total = greatest(reach(kernel, dilation, output, stride) - size, 0)
            before = total // 2 if self.padding == "same" else total - total // 2
            return output, (before, total - before)
        before, after = (0, 0) if isinstance(self.padding, str) else self.padding[axis]
        room = size + before + after - span
        output = (-(-room // stride) if ceil else room // stride) + 1
        if ceil:  # a window must start on the input or the padding before it
            output = greatest(output - 1, least(output, -(-(size + before) // stride)))
        require(at_least(output, 1), f"a window of {span} does not fit a padded size of {size + before + after}")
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
