"""Resizing: repeats and gathers for the nearest value, and a separable kernel for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from armlite import Tensor, TensorInfo, layers
from armlite.backends import Array, Graph, Layer
from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.base import floor_power, round_up
from armlite_cpu.kernels.resize import Interpolate
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import lower_as
from armlite_cpu.lowering.strided import add_copies, byte_strides, rearranged
from armlite_cpu.program import Chunk, Operation, constant

_MAX_TAPS = 32
_MAX_INDEX = 2**31 - 1


def _check(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.Resize)
    axes = descriptor.moved_axes(source)
    if descriptor.op == "nearest" or not axes or not layer.outputs[0].info.size:
        return None
    is_wide = source.dtype == np.int16 and source.quantization is not None
    if source.dtype != np.float32 and not ((is_wide or descriptor.is_fixed_point(source)) and _fit_one_pass(axes)):
        return f"no kernel for this interpolation of {source.dtype}"
    if source.size > _MAX_INDEX or any(
        descriptor.taps(axis, source.sizes[axis])[0].shape[1] > _MAX_TAPS for axis in axes
    ):
        return "its input or its filter is too large"
    return None


def _fit_one_pass(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] <= 1


@LAYERS.register(layers.Resize, check=_check)
def lower_resize(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Resize)
    axes = descriptor.moved_axes(x.info)
    if all(_repeats(descriptor, axis, x.info.sizes[axis]) for axis in axes):
        sizes = [size for old, new in zip(x.info.sizes, result.info.sizes) for size in (old, new // old)]
        strides = [each for stride in byte_strides(x) for each in (stride, 0)]
        add_copies(lowering, layer, "repeat", rearranged(lowering, result, lowering.address(x), sizes, strides))
    elif descriptor.op != "nearest" and _fit_one_pass(axes):
        _interpolate(lowering, layer, descriptor, axes)
    else:
        axes.sort(key=lambda axis: (result.info.sizes[axis] / x.info.sizes[axis], -axis))
        lower_as(lowering, layer, partial(_axis_by_axis, descriptor, axes))


def _repeats(descriptor: layers.Resize, axis: int, size: int) -> bool:
    """Whether each value along the axis simply comes several times."""
    if descriptor.op != "nearest":
        return False
    sources = descriptor.taps(axis, size)[0].ravel()
    return np.array_equal(sources, np.repeat(np.arange(size), len(sources) // size))


def _axis_by_axis(descriptor: layers.Resize, axes: Sequence[int], graph: Graph, x: Tensor) -> Tensor:
    for axis in axes:
        if descriptor.op == "nearest":
            sources = graph.constant(descriptor.taps(axis, x.info.sizes[axis])[0].ravel())
            x = graph.apply(layers.Gather(axis=axis), x, sources)
        else:
            sizes = tuple(size if other == axis else None for other, size in enumerate(descriptor.sizes))
            x = graph.apply(descriptor.replace(sizes=sizes), x)
    return x


def _taps(descriptor: layers.Resize, source: TensorInfo, axis: int | None) -> tuple[Array, Array]:
    """The indices and weights along an axis, or along an imagined one of size 1."""
    if descriptor.is_fixed_point(source):
        return (np.zeros((1, 2), np.int32),) * 2 if axis is None else descriptor.integer_taps(axis, source.sizes[axis])
    indices, weights = (
        (np.zeros((1, 1)), np.ones((1, 1))) if axis is None else descriptor.taps(axis, source.sizes[axis])
    )
    return indices, weights.astype(np.float32)


def _run_ends(rows: Array) -> Array:
    """For each row of the table, the next one that differs."""
    starts = np.append(1 + np.flatnonzero(np.diff(rows, axis=0).any(axis=1)), len(rows))
    return np.repeat(starts, np.diff(starts, prepend=0)).astype(np.int32)


def _interpolate(lowering: Lowering, layer: Layer, descriptor: layers.Resize, axes: Sequence[int]) -> None:
    (x,), (result,), lanes = layer.inputs, layer.outputs, lowering.target.lanes
    sizes = x.info.sizes
    vertical = axes[0] if len(axes) == 2 else None
    rows, row_weights = _taps(descriptor, x.info, vertical)
    columns, column_weights = _taps(descriptor, x.info, axes[-1])
    pictures = math.prod(sizes[: axes[0]])
    height = 1 if vertical is None else sizes[vertical]
    rows = rows + height * np.arange(pictures)[:, None, None]
    row_weights = np.tile(row_weights, (pictures, 1))
    rows, columns = rows.reshape(row_weights.shape).astype(np.int32), columns.astype(np.int32)
    tables = list(map(constant, (rows, row_weights, columns, column_weights, _run_ends(rows))))
    channels = math.prod(sizes[axes[-1] + 1 :])
    count, row_taps = row_weights.shape
    length = len(columns) * channels
    addresses = (lowering.address(x), lowering.address(result))
    kernel = Interpolate(Type.of(x.dtype), channels, row_taps, columns.shape[1], min(4 * lanes, floor_power(length)))
    pitch = round_up(length + lanes, 16)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        (local,) = chunk.local(4 * row_taps * pitch)
        chunk.call(kernel, start, stop, len(columns), sizes[axes[-1]] * channels, *addresses, local, pitch, *tables)

    cycles = count * (length * 3 / lanes + len(columns))
    lowering.add(Operation((layer,), "interpolate", count, cycles, emit, shares_per_thread=2))
