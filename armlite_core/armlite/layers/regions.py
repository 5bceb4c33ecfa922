"""Pooling over boxes in a picture."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from armlite._limits import limits
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import Size
from armlite.layers.checks import common_size, is_empty, require_alike, require_indices, require_rank
from armlite.layers.gather import checked_indices
from armlite.layers.window import Positive
from armlite.tensor import Array

_SAMPLE_OPERATIONS = 256
"""What it counts for to work out where one sample lies."""


class RoiAlign(Descriptor):
    """Takes pictures `[batch, height, width, channels]`, boxes `[count, 4]` and the picture that each box is in.

    A box is left, top, right and bottom, times `scale`. It is cut into `size` cells, and each cell pools a square of
    bilinear samples. "max" takes the greatest of the samples' weighted corners.
    """

    arity = (3, 3)

    op: Literal["average", "max"] = "average"
    size: tuple[Positive, Positive]
    samples: Size = 0
    """Along each side of a cell; 0 takes one for each pixel."""
    scale: float = 1.0
    half_pixel: bool = True

    def infer(self, inputs: Infos) -> Infos:
        x, boxes, pictures = inputs
        require_rank(x, 4)
        require_alike(x, boxes)
        require_indices(pictures)
        require(
            x.dtype.kind == "f" and not is_empty(*x.shape[1:3]), f"the pictures must be float and not empty, unlike {x}"
        )
        require(boxes.admits((None, 4)) and pictures.rank == 1, f"{boxes} and {pictures} are not boxes and pictures")
        count = common_size(boxes.shape[0], pictures.shape[0], "the numbers of boxes and of their pictures")
        return [x.with_shape((count, *self.size, x.shape[3]))]

    def operations(self, inputs: Infos, outputs: Infos) -> int:
        *cells, channels = outputs[0].sizes
        return math.prod(cells) * self.samples**2 * (_SAMPLE_OPERATIONS + 4 * channels)

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, boxes, pictures = arrays
        require(np.isfinite(boxes := boxes.astype(np.float64) * self.scale).all(), "a box is not finite")
        result = np.zeros(outputs[0].sizes, x.dtype)
        for pooled, box, picture in zip(result, boxes - 0.5 * self.half_pixel, checked_indices(pictures, len(x))):
            rows, row_weights = self._taps(box[1], box[3], self.size[0], x.shape[1])
            columns, column_weights = self._taps(box[0], box[2], self.size[1], x.shape[2])
            limits.check("tensor_bytes", rows.size * columns.size * x.shape[3] * 8, "the samples of a box")
            weights = np.multiply.outer(row_weights, column_weights)[..., None]
            corners = x[picture][rows[:, :, None, None], columns] * weights
            if corners.size:
                pooled[:] = corners.max((1, 3)) if self.op == "max" else corners.mean((1, 3)) * 4
        return [result]

    def _taps(self, start: float, end: float, cells: int, size: int) -> tuple[Array, Array]:
        """Pixels and their weights along one axis, as `[cells, 2 * samples]`."""
        step = (end - start if self.half_pixel else max(end - start, 1)) / cells
        samples = self.samples or max(math.ceil(np.float32(min(step, 2.0**60))), 0)
        limits.check("tensor_bytes", cells * samples * 16, "the samples of a box")
        positions = start + step * (np.arange(cells)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1))
        near = (positions >= -1) & (positions <= size)
        inside = np.clip(positions, 0, size - 1)
        pixels = np.concatenate([np.floor(inside), np.ceil(inside)], axis=1).astype(np.int64)
        return pixels, np.concatenate([(1 - inside % 1) * near, inside % 1 * near], axis=1)
