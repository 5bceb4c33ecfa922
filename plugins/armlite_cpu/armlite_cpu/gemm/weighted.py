"""What layers with weights share: their number formats, and the steps from a sum to a result."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from armlite import TensorInfo
from armlite.backends import Array, Layer
from armlite.layers import Weighted, is_dynamic_range, numerics
from armlite_cpu.fusion.expression import Expression
from armlite_cpu.gemm.range_kernels import QuantizeRanges
from armlite_cpu.ir.kernel import floor_power
from armlite_cpu.ir.types import F16, F32, I16, I32, U8, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation
from armlite_cpu.targets.dots import Dot

WEIGHTED_TYPES = ("float32", "int8", "uint8", "int16", "int32")


def check_weighted(layer: Layer) -> str | None:
    x, weights, *_ = layer.inputs
    output = layer.outputs[0].info
    if any(tensor.value is None for tensor in layer.inputs[1:]):
        return "its weights or bias are not constant"
    if not weights.info.size or not x.info.size:
        return "it has nothing to sum"
    if x.dtype.kind != "f" and weights.dtype.itemsize != 1:
        return f"no kernel for weights of {weights.dtype}"
    if x.dtype == np.int16 and (x.info.zero_point or not output.quantization):
        return "16-bit activations must be symmetric and requantised"
    if output.quantization and output.dtype.itemsize > 2:
        return f"no kernel for a quantised {output.dtype} output"
    assert isinstance(layer.descriptor, Weighted)
    return "its sums need 64 bits" if dynamic_sums_overflow(layer, layer.descriptor.channel_axis) else None


def dynamic_sums_overflow(layer: Layer, channel_axis: int = 0) -> bool:
    """Whether some input, quantised over its own range to 255 steps around zero, gives a sum beyond int32."""
    weights = layer.inputs[1].info
    if not is_dynamic_range(layer.input_infos) or 255 * 255 * weights.size < weights.sizes[channel_axis] << 31:
        return False
    by_channel = np.moveaxis(centred_weights(layer), channel_axis, 0)
    return any(255 * (int(np.abs(own).sum()) + abs(int(own.sum()))) // 2 >= 2**31 for own in by_channel)


class Activations(Struct, frozen=True):
    """What a layer's kernel multiplies: its input, or that input quantised a moment before."""

    address: Address
    type: Type
    pitch: int
    """The elements from one pixel to the next."""
    zero_point: int
    """The stored value that means 0, if it is known before the run."""
    ranges: tuple[Address, Address] | None = None
    """The float32 scale and the int32 zero point of a dynamic range, for each output row or for them all."""
    shared_range: bool = False

    @property
    def magnitude(self) -> int:
        """A bound on a value less its zero point."""
        return 32768 if self.type == I16 and not self.ranges else 255


def activations(lowering: Lowering, layer: Layer, as_bytes: bool = False) -> Activations:
    """A dynamic range gives uint8 with a zero point if `as_bytes`, and otherwise int16 with none."""
    descriptor, x = layer.descriptor, layer.inputs[0]
    assert isinstance(descriptor, Weighted)
    if not is_dynamic_range(layer.input_infos):
        return Activations(*lowering.view(x), x.info.zero_point)
    axes = range(x.info.rank) if descriptor.dynamic == "tensor" else descriptor.range_axes(x.info.rank)
    length = math.prod(x.info.sizes[axis] for axis in axes)
    type = U8 if as_bytes else I16
    count = x.info.size // length
    rows = math.prod(layer.outputs[0].info.sizes[:-1])
    repeats = 1 if count == 1 else rows // count
    is_symmetric = descriptor.dynamic == "symmetric"
    if (key := (x, is_symmetric, type, length, repeats)) not in lowering.shared:  # as by query, key and value
        quantised, scales, zeros = map(lowering.temporary, (x.info.size * type.itemsize, *[4 * count * repeats] * 2))
        source = lowering.address(x)

        def emit(chunk: Chunk, start: int, stop: int) -> None:
            # Threads that share one stretch each find its range, which is the quick part.
            stretches, part = ((0, 1), (start, stop)) if count == 1 else ((start, stop), (0, length))
            for width in range_widths(chunk, lowering, part[1] - part[0]):
                kernel = QuantizeRanges(is_symmetric, type, width)
                chunk.call(kernel, *stretches, length, source, quantised, repeats, scales, zeros, *part)

        items, grain = (length, 4096) if count == 1 else (count, 1)
        lowering.operations.append(Operation((layer,), "dynamic range", items, x.info.size, emit, grain, 1))
        lowering.shared[key] = Activations(quantised, type, x.info.sizes[-1], 0, (scales, zeros), count == 1)
    shared: Activations = lowering.shared[key]
    return shared


def float_dot(lowering: Lowering, layer: Layer) -> Dot:
    return lowering.target.layer_dot() if layer in lowering.precision.layers else lowering.target.float_dot()


def range_widths(chunk: Chunk, lowering: Lowering, length: int) -> Iterator[int]:
    """For `QuantizeRanges` on this many values."""
    return map(floor_power, chunk.fitting(length, 4 * lowering.target.lanes, 1))


def centred_weights(layer: Layer) -> Array:
    """Integer weights less their zero points, as int16; float weights as they are."""
    weights = layer.inputs[1]
    if weights.dtype.kind == "f":
        return weights.contents
    return np.asarray(
        np.subtract(weights.contents, numerics.parameters(weights.info)[1].astype(np.int16), dtype=np.int16)
    )


def largest_sum(weights: Array, axes: tuple[int, ...], bias: Array, magnitude: int) -> float:
    """How far from zero an integer sum over these axes can get, for inputs up to `magnitude`."""
    return float((np.abs(weights).sum(axis=axes, dtype=np.int64) * magnitude + np.abs(bias.astype(np.float64))).max())


def initial_sums(layer: Layer) -> Array:
    """The bias, where it is added to the sums themselves; zeros otherwise."""
    floats = layer.inputs[1].dtype.kind == "f"
    if len(layer.inputs) == 2 or is_dynamic_range(layer.input_infos):
        return np.zeros(layer.outputs[0].info.sizes[-1], np.float32 if floats else np.int64)
    return layer.inputs[2].contents.astype(np.float32 if floats else np.int64)


def finish_sums(
    draft: Expression, layer: Layer, x: Activations, sums: int, largest: float, totals: Array | None = None
) -> None:
    """Record the layer's result, from a node with its sums, which are at most `largest` if they are integers.

    `totals` is each channel's sum of weights, which is needed when the input's zero point is found at run time.
    """
    descriptor, output = layer.descriptor, layer.outputs[0].info
    assert isinstance(descriptor, Weighted)
    if x.ranges:
        sums = _scale_dynamically(draft, layer, x, sums, totals, output)
    elif output.quantization:
        factors = descriptor.multipliers(layer.input_infos, output)
        sums = draft.apply("mul", draft.convert(sums, F32), draft.table(factors))
        largest = largest * float(factors.max())
    elif draft.nodes[sums].type != F16:
        sums = draft.convert(sums, Type.of(output.dtype))
    draft.terms[layer.outputs[0]] = draft.result(sums, output, descriptor.clamp, largest)


def _scale_dynamically(
    draft: Expression, layer: Layer, x: Activations, sums: int, totals: Array | None, output: TensorInfo
) -> int:
    assert x.ranges
    shape = (1,) if x.shared_range else (*output.sizes[:-1], 1)
    if x.type == U8:
        assert totals is not None
        zero_point = draft.read(x.ranges[1], I32, shape)
        sums = draft.apply("sub", sums, draft.apply("mul", zero_point, draft.table(totals.astype(np.int32))))
    weight_scales = draft.table(numerics.parameters(layer.inputs[1].info)[0].ravel())
    scales = draft.apply("mul", draft.read(x.ranges[0], F32, shape), weight_scales)
    values = draft.apply("mul", draft.convert(sums, F32), scales)
    return draft.apply("add", values, draft.table(layer.inputs[2].contents)) if len(layer.inputs) == 3 else values
