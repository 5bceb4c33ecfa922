"""Cases for the layers on packed weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from armlite import layers
from armlite.tensor import Array, Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.draw import CHANNELS, CLAMPS, MANY, ROWS, Draw

_DEPTHS = (1, 7, 16, 32, 40, 64, 96, 130)


def _matrix(draw: Draw, rows: int, depth: int, make: Callable[[TensorInfo, Array], Tensor]) -> tuple[Any, list[Tensor]]:
    """The fields and the inputs for a packed matrix."""
    bits, signed = draw.pick(4, 4, 4, 8, 8, 2), draw.one_in(3)
    block = draw.pick(16, 32, 32, 64, 128, depth, *(() if draw.plain else (5,)))
    shape, low = (rows, -(-depth // block)), -(signed << bits - 1)
    codes = draw.rng.integers(0, 256, (rows, -(-depth * bits // 8) + draw.pick(0, 0, 3)), np.uint8)
    scales = draw.rng.uniform(0.5, 1, shape) * draw.rng.choice(draw.pick((1,), (1, -1)), shape) / 2**bits / depth**0.5
    scales = scales.astype(draw.pick(np.float32, np.float16)).astype(np.float32)
    zeros = draw.rng.integers(low, low + 2**bits, shape).astype(np.int8 if signed else np.uint8)
    middle = np.array(low + 2 ** (bits - 1), zeros.dtype)
    zeros = [middle, np.array(zeros[0, 0]), zeros, zeros + np.float32(0.25)][draw.pick(0, 0, 1, 2, 2, 3)]
    fields = {"bits": bits, "depth": depth, "block": block, "signed": signed}
    return fields, [make(TensorInfo(array.shape, array.dtype), array) for array in (codes, scales, zeros)]


@generates(layers.PackedFullyConnected, breadth=2)
def _product(draw: Draw) -> None:
    sizes = draw.pick(1, 1, 2, 4, 7, 13, 37), draw.pick(*_DEPTHS), draw.pick(*CHANNELS)
    count, depth, rows = draw.enlarged(sizes, (ROWS, MANY, MANY))
    fields, matrix = _matrix(draw, rows, depth, draw.constant)
    info = TensorInfo((draw.batch(), count, depth) if draw.one_in(2) else (count, depth))
    bias = [draw.constant(TensorInfo((rows,)))] if draw.one_in(2) else []
    dynamic = draw.pick(None, None, "block", "block", "symmetric", "asymmetric")
    # What an infinite range gives for a whole row is left open, as it is for FullyConnected.
    x = draw.input(info, edges=None if dynamic in (None, "block") else np.maximum(draw.fill(info), 0))
    draw.add(layers.PackedFullyConnected(**fields, clamp=draw.pick(*CLAMPS), dynamic=dynamic), x, *matrix, *bias)


@generates(layers.PackedGather)
def _gather(draw: Draw) -> None:
    count, depth, rows = draw.enlarged((draw.pick(1, 3, 20), draw.pick(*_DEPTHS), draw.pick(*CHANNELS)), [MANY] * 3)
    fields, matrix = _matrix(draw, rows, depth, draw.constant)
    info = TensorInfo(draw.pick((), (count,), (draw.batch(), count)), draw.pick(np.int32, np.int64))
    indices = np.asarray(draw.rng.integers(-rows, rows, info.sizes), info.dtype)
    draw.add(layers.PackedGather(**fields), *matrix, draw.input(info, indices, np.full_like(indices, rows - 1)))


@generates(layers.Unpack)
def _unpack(draw: Draw) -> None:
    rows, depth = draw.enlarged((draw.pick(*CHANNELS), draw.pick(*_DEPTHS)), (MANY, MANY))
    fields, matrix = _matrix(draw, rows, depth, draw.input)
    draw.add(layers.Unpack(**fields), *matrix)
