"""A constant matrix that stays on the device as codes of a few bits, with a scale for each block of a row.

It lies transposed, so that neighbouring rows are one load. A word holds four neighbouring codes of a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Array, Layer
from armlite_cl.kernels.code import Code, Constant, c_type, ceil_div, real, vector_type

Form = layers.PackedFullyConnected | layers.PackedGather


def matrix_refusal(layer: Layer) -> str | None:
    matrix = layer.inputs[:3] if isinstance(layer.descriptor, layers.PackedGather) else layer.inputs[1:4]
    return "its packed weights must be constant" if any(tensor.value is None for tensor in matrix) else None


class BlockMatrix:
    def __init__(self, form: Form, matrix: Sequence[Tensor]) -> None:
        codes, scales, self._zero_points = (tensor.contents for tensor in matrix)
        self._form, self.rows = form, len(codes)
        self._word, self._pitch = np.dtype(f"u{form.bits // 2}"), 4 * ceil_div(self.rows, 4)
        words = partial(_words, codes, self._word, ceil_div(form.depth, 4))
        self._codes = Constant(("codes", form.bits, form.depth), (codes,), words)
        self._scales, self._zeros = (
            Constant("by block", (each,), partial(_transposed, each)) for each in (scales, self._zero_points)
        )

    def load(self, code: Code, row: str, depth: str, width: int = 1) -> str:
        """The real values of `width` neighbouring rows. `depth` may be past the last by up to three."""
        form, floats = self._form, vector_type("float", width)
        word = code.argument(self._codes, c_type(self._word)).load(f"{depth} / 4 * {self._pitch} + {row}", width)
        steps = f"(convert_{vector_type('uint', width)}({word}) >> {depth} % 4 * {form.bits} & {(1 << form.bits) - 1})"
        half = form.signed << form.bits - 1
        steps = f"convert_{floats}({steps} ^ {half}) - {half}" if half else f"convert_{floats}({steps})"
        block = f"min({depth}, {form.depth - 1}u)" if form.depth % 4 else depth
        place = f"{block} / {form.block} * {self._pitch} + {row}"
        if self._zero_points.ndim:
            zero = f"convert_{floats}({code.argument(self._zeros, c_type(self._zero_points.dtype)).load(place, width)})"
        else:
            zero = real(self._zero_points)
        return f"(({steps} - {zero}) * {code.argument(self._scales, 'float').load(place, width)})"


def _words(codes: Array, word: np.dtype[np.generic], quads: int) -> Array:
    if (lacking := quads * word.itemsize - codes.shape[1]) > 0:
        codes = np.pad(codes, [(0, 0), (0, lacking)])
    return _transposed(np.ascontiguousarray(codes[:, : quads * word.itemsize]).view(word))


def _transposed(matrix: Array) -> Array:
    """With its rows padded to fours."""
    result = np.zeros((matrix.shape[1], 4 * ceil_div(len(matrix), 4)), matrix.dtype)
    result[:, : len(matrix)] = matrix.T
    return result
