"""Resizing: repeats and gathers for the nearest value, and a separable kernel for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from armlite import TensorInfo, layers
from armlite.backends import Array, Layer
from armlite.sizes import Dim, greatest
from armlite_cpu.ir.kernel import ceil_div, floor_power, round_up
from armlite_cpu.ir.types import I64, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.movement.gather import gathering
from armlite_cpu.movement.gather_kernels import GatherRuns
from armlite_cpu.movement.resize_kernels import Interpolate, WeighRuns
from armlite_cpu.movement.strided import add_copies, rearranged
from armlite_cpu.movement.taps_kernel import FindTaps
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, typical

_MAX_TAPS = 32
"""`Interpolate` has code for each."""
_MAX_REACH = 1 << 20


class _Taps(NamedTuple):
    """Tables for one axis, `[outputs, each]`."""

    each: int
    indices: Address
    weights: Address


class _Pass(NamedTuple):
    """Resizes one axis, or two that are neighbours."""

    axes: Sequence[int]
    sizes: Sequence[int]
    """Those of its source."""
    source: Address
    output: Address
    type: Type


def _check(layer: Layer) -> str | None:
    descriptor, source = layer.descriptor, layer.inputs[0].info
    assert isinstance(descriptor, layers.Resize)
    axes = descriptor.moved_axes(source)
    if descriptor.op == "nearest" or not axes or not layer.outputs[0].info.size:
        return None
    counts = [_tap_count(descriptor, axis, source.sizes[axis]) for axis in axes]
    is_wide = source.dtype == np.int16 and source.quantization is not None
    if source.dtype != np.float32 and not (
        (is_wide or descriptor.is_fixed_point(source)) and _fit_one_pass(axes, counts)
    ):
        return f"no kernel for this interpolation of {source.dtype}"
    return "its filter is too wide" if any(not isinstance(n, Dim) and n >= 2 * _MAX_REACH for n in counts) else None


def _fit_one_pass(axes: Sequence[int], tap_counts: Sequence[int]) -> bool:
    return axes[-1] - axes[0] <= 1 and all(not isinstance(count, Dim) and count <= _MAX_TAPS for count in tap_counts)


@LAYERS.register(layers.Resize, check=_check, open_sizes=True)
def lower_resize(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), (result,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Resize)
    axes, old, new = descriptor.moved_axes(x.info), list(x.info.sizes), result.info.sizes
    if all(_repeats(descriptor, axis, old[axis], new[axis]) for axis in axes):
        sizes = [size for before, after in zip(old, new) for size in (before, after // before)]
        view = lowering.exact_view(x)
        strides = [each for stride in view.strides(old) for each in (stride, 0)]
        add_copies(lowering, layer, "repeat", rearranged(lowering, result, view, sizes, strides))
        return
    source, type, _ = lowering.dense(x) if descriptor.op == "nearest" else lowering.readable(lowering.dense(x))
    last = lowering.destination(result, type, spaced=False).address
    taps = {axis: _taps(lowering, layer, descriptor, axis) for axis in axes}
    if descriptor.op != "nearest" and _fit_one_pass(axes, [table.each for table in taps.values()]):
        _interpolate(lowering, layer, _Pass(axes, old, source, last, type), taps)
        return
    axes.sort(key=lambda axis: (typical(new[axis]) / max(typical(old[axis]), 1), -axis))
    for axis in axes:
        sizes = [*old[:axis], new[axis], *old[axis + 1 :]]
        is_last = axis == axes[-1]
        output = last if is_last else lowering.temporary(math.prod(sizes) * type.itemsize)
        step = _Pass([axis], old, source, output, type)
        if descriptor.op == "nearest":
            _pick(lowering, layer, step, taps[axis])
        elif _fit_one_pass([axis], [taps[axis].each]):
            _interpolate(lowering, layer, step, taps)
        else:
            _weigh(lowering, layer, step, taps[axis])
        source, old = output, sizes


def _scale(descriptor: layers.Resize, axis: int) -> float | None:
    return descriptor.scales[axis] if descriptor.scales else None


def _with_size(descriptor: layers.Resize, axis: int, size: int) -> layers.Resize:
    return descriptor.replace(sizes=tuple(size if other == axis else None for other in range(len(descriptor.sizes))))


def _repeats(descriptor: layers.Resize, axis: int, old: int, new: int) -> bool:
    """Whether each value along the axis simply comes several times."""
    factor = new // old
    if descriptor.op != "nearest" or isinstance(factor, Dim) or factor * old != new:
        return False
    if isinstance(old, Dim):
        if descriptor.coordinates == "align_corners" or _scale(descriptor, axis) not in (None, factor):
            return False
        old = 3  # the pattern is then the same for every value, and one that is at no edge shows it
    sources = _with_size(descriptor, axis, old * factor).taps(axis, old)[0].ravel()
    return np.array_equal(sources, np.repeat(np.arange(old), factor))


def _tap_count(descriptor: layers.Resize, axis: int, old: int) -> int:
    if descriptor.op == "nearest":
        return 1
    reach, scale, new = 1 if descriptor.op == "linear" else 2, _scale(descriptor, axis), descriptor.sizes[axis]
    if not descriptor.antialias or new is None:
        return 2 * reach
    if scale is None and (isinstance(old, Dim) or isinstance(new, Dim)):
        return 2 * greatest(ceil_div(reach * old, greatest(new, 1)), reach)
    return 2 * math.ceil(min(reach / min(scale or new / old, 1.0), _MAX_REACH))


def _taps(lowering: Lowering, layer: Layer, descriptor: layers.Resize, axis: int) -> _Taps:
    """Constants, or for open sizes tables that a step of their own fills."""
    source = layer.inputs[0].info
    old, new, is_fixed_point = source.sizes[axis], layer.outputs[0].info.sizes[axis], descriptor.is_fixed_point(source)
    if not isinstance(old, Dim) and not isinstance(new, Dim):
        return _constant_taps(source, *(descriptor.integer_taps if is_fixed_point else descriptor.taps)(axis, old))
    count = _tap_count(descriptor, axis, old)
    taps = _Taps(count, lowering.temporary(8 * new * count), lowering.temporary(4 * new * count))
    settings = descriptor.coordinates, descriptor.rounding, descriptor.cubic_a, descriptor.exclude_outside
    kernel = FindTaps(descriptor.op, *settings, descriptor.antialias, _scale(descriptor, axis), count, is_fixed_point)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, old, new, taps.indices, taps.weights)

    lowering.operations.append(Operation((layer,), "taps", new, 20 * new * count, emit, grain=16))
    return taps


def _constant_taps(source: TensorInfo, indices: Array, weights: Array) -> _Taps:
    weights = weights.astype(np.int32 if source.dtype.itemsize == 1 else np.float32)
    return _Taps(indices.shape[1], constant(indices.astype(np.int64)), constant(weights))


def _pick(lowering: Lowering, layer: Layer, step: _Pass, taps: _Taps) -> None:
    (axis,), sizes, source, output, type = step
    result, lines = layer.outputs[0].info, math.prod(sizes[:axis])
    kernel = GatherRuns(I64, 1, math.prod(sizes[axis + 1 :]) * type.itemsize)
    lowering.add(
        gathering(layer, kernel, lines, result.sizes[axis], lines, [sizes[axis]], source, taps.indices, output)
    )


def _weigh(lowering: Lowering, layer: Layer, step: _Pass, taps: _Taps) -> None:
    (axis,), sizes, source, output, type = step
    new, run = layer.outputs[0].info.sizes[axis], math.prod(sizes[axis + 1 :])

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(WeighRuns(type, run), start, stop, sizes[axis], new, taps.each, source, output, *taps[1:])

    count = math.prod(sizes[:axis]) * new
    lowering.add(
        Operation((layer,), "interpolate", count, count * taps.each * (4 + run // lowering.target.lanes), emit)
    )


def _interpolate(lowering: Lowering, layer: Layer, step: _Pass, taps: dict[int, _Taps]) -> None:
    (*vertical, across), sizes, source, output, type = step
    result, lanes = layer.outputs[0].info, lowering.target.lanes
    if vertical:
        rows, heights = taps[vertical[0]], (sizes[vertical[0]], result.sizes[vertical[0]])
    else:  # each row is a picture of its own
        only = np.zeros((1, 2)) if result.dtype.itemsize == 1 else np.ones((1, 1))
        rows, heights = _constant_taps(result, np.zeros_like(only), only), (1, 1)
    columns, pixels, channels = taps[across], result.sizes[across], math.prod(sizes[across + 1 :])
    count, length = math.prod(sizes[: step.axes[0]]) * heights[1], pixels * channels
    pitch, tables = round_up(length + lanes, 16), (*rows[1:], *columns[1:])

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        (local,) = chunk.local(4 * rows.each * pitch)
        for width in chunk.fitting(greatest(pixels, 1) * channels, 4 * lanes, 1):
            kernel = Interpolate(type, channels, rows.each, columns.each, floor_power(width))
            chunk.call(
                kernel, start, stop, *heights, pixels, sizes[across] * channels, source, output, local, pitch, *tables
            )

    cycles = count * (length * 3 // lanes + pixels)
    lowering.add(Operation((layer,), "interpolate", count, cycles, emit, shares_per_thread=2))
