"""Convolutions and matrix products, in every number format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.tflite.lowering import Call, lowers
from armlite.layers.checks import common_size, require_rank
from armlite.layers.convolution import TransposeConvolution
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.window import reach
from armlite.sizes import at_least, greatest
from armlite.tensor import Tensor

_PADDINGS: dict[int, Literal["same", "valid"]] = {0: "same", 1: "valid"}
_SHUFFLED_4X16 = 1


def padding(options: dict[str, Any]) -> Literal["same", "valid"]:
    require(options["padding"] in _PADDINGS, f"there is no padding number {options['padding']}")
    return _PADDINGS[options["padding"]]


def dynamic_range(call: Call) -> Literal["symmetric", "asymmetric"]:
    return "asymmetric" if call.options["asymmetric_quantize_inputs"] else "symmetric"


def weights_for(call: Call, x: Tensor, weights: Tensor) -> Tensor:
    """The weights in a type that can meet the input."""
    quantization = weights.info.quantization
    if x.dtype.kind != "f":
        return weights
    if quantization is None:
        return call.cast(weights, x.dtype) if weights.dtype.kind == "f" else weights
    if weights.dtype == np.uint8 and not any(quantization.zero_point):
        # The first dynamic-range files call their signed weights uint8.
        return call.apply(layers.Bitcast(dtype=np.dtype(np.int8), quantization=quantization), weights)
    return weights if weights.dtype.itemsize == 1 else call.real(weights)


def _bias(call: Call, x: Tensor, index: int) -> Tensor | None:
    bias = call.optional(index)
    if bias is None or 0 in bias.shape:
        return None
    if x.dtype.kind == "f":
        bias = call.cast(call.real(bias), x.dtype)
    return bias if bias.info.rank == 1 else call.reshape(bias, (-1,))


def _geometry(call: Call, axes: str) -> dict[str, Any]:
    options = call.options
    return {
        "strides": tuple(options[f"stride_{axis}"] for axis in axes),
        "dilations": tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes),
        "padding": options.get("pads") or padding(options),
        "clamp": call.clamp,
    }


@lowers("CONV_2D", options="Conv2D")
def conv_2d(call: Call) -> Tensor:
    x, weights = call[0], weights_for(call, call[0], call[1])
    require_rank(x.info, 4)
    require_rank(weights.info, 4, "the weights")
    each = weights.info.sizes[3]
    groups = max((x.shape[3] or x.info.sizes[3]) // (each or 1), 1)
    quantization = weights.info.quantization
    one_scale = x.dtype.kind == "f" and quantization and len(set(quantization.scale)) == 1
    descriptor = layers.Conv2d(
        groups=groups, dynamic="symmetric" if one_scale else "asymmetric", **_geometry(call, "hw")
    )
    return call.finish(descriptor, x, weights, _bias(call, x, 2))


@lowers("DEPTHWISE_CONV_2D", options="DepthwiseConv2D")
def depthwise_conv_2d(call: Call) -> Tensor:
    x = call[0]
    return call.finish(
        layers.DepthwiseConv2d(**_geometry(call, "hw")), x, weights_for(call, x, call[1]), _bias(call, x, 2)
    )


@lowers("CONV_3D", options="Conv3D")
def conv_3d(call: Call) -> Tensor:
    x, weights = call[0], call.transpose(call[1], 4, 0, 1, 2, 3)
    return call.finish(layers.Conv3d(**_geometry(call, "dhw")), x, weights, _bias(call, x, 2))


@lowers("TRANSPOSE_CONV", options="TransposeConv")
def transpose_conv(call: Call) -> Tensor:
    weights = weights_for(call, call[2], call[1])
    return _transposed(call, layers.TransposeConv2d, weights, _geometry(call, "hw"))


@lowers("CONV_3D_TRANSPOSE", options="Conv3D")
def conv_3d_transpose(call: Call) -> Tensor:
    return _transposed(call, layers.TransposeConv3d, call.transpose(call[1], 3, 0, 1, 2, 4), _geometry(call, "dhw"))


def _transposed(call: Call, kind: type[TransposeConvolution], weights: Tensor, geometry: dict[str, Any]) -> Tensor:
    """The file gives the output's size. The padding is that of the convolution from there back to the input."""
    x, rank = call[2], kind.dimensions + 2
    require_rank(x.info, rank)
    require_rank(weights.info, rank, "the weights")
    batch, *wanted, channels = call.sizes(0, rank)
    common_size(channels, weights.shape[0], "the channels of the output and of the weights")
    common_size(batch, x.info.sizes[0], "the batch sizes of the output and of the input")
    forward, pads, extra = kind(**geometry), [], []
    axes = zip(wanted, x.info.sizes[1:], weights.info.sizes[1:], *forward.steps())
    for axis, (size, given, kernel, stride, dilation) in enumerate(axes):
        before = forward.slide(axis, size, kernel)[1][0] if geometry["padding"] == "same" else 0
        spare = reach(kernel, dilation, given, stride) - before - size
        crops = at_least(spare, 0)
        pads.append((before, spare if crops else 0))
        extra.append(0 if crops else -spare)
    descriptor = forward.replace(padding=tuple(pads), output_padding=tuple(extra) if any(extra) else ())
    return call.finish(descriptor, x, weights, _bias(call, x, 3))


@lowers("Convolution2DTransposeBias", custom=True)
def transpose_conv_with_bias(call: Call) -> Tensor:
    """MediaPipe's operator. Its options are a C struct, in which padding 1 is SAME and 2 is VALID."""
    options = call.node.custom_options
    require(len(options) >= 12, "its options are missing")
    mode, across, down = np.frombuffer(options, "<i4", 3).tolist()
    x, weights = call[0], weights_for(call, call[0], call[1])
    require_rank(x.info, 4)
    require_rank(weights.info, 4, "the weights")
    require(across > 0 and down > 0, "a stride is not positive")
    pads = []
    for size, kernel, stride in zip(x.info.sizes[1:], weights.info.sizes[1:], (down, across)):
        total = greatest(kernel - (size - 1) % stride - 1, 0) if mode == 1 else 0
        pads.append((total // 2, total - total // 2))
    return call.finish(
        layers.TransposeConv2d(strides=(down, across), padding=tuple(pads)), x, weights, _bias(call, x, 2)
    )


@lowers("FULLY_CONNECTED", options="FullyConnected")
def fully_connected(call: Call) -> Sequence[Tensor]:
    x, weights, layout = call[0], call[1], call.options["weights_format"]
    require_rank(weights.info, 2, "the weights")
    require(layout in (0, _SHUFFLED_4X16), f"the weights format number {layout} is not supported")
    require(not call.options["quant_spec"].size, "its quant_spec is not supported; quantise the model without one")
    # Weights with a scale for each block are floats by now.
    as_floats = x.info.quantization and weights.dtype.kind == "f"
    x = call.real(x) if as_floats else x
    weights = _unshuffled(call, weights) if layout else weights_for(call, x, weights)
    if not call.options["keep_num_dims"] and x.shape[1:] != weights.shape[1:]:
        x = call.reshape(x, (-1, weights.info.sizes[1]))
    tanh = call.options["fused_activation_function"] == 4 and x.dtype.kind == "f"
    descriptor = layers.FullyConnected(
        clamp=NO_CLAMP if tanh else call.clamp, dynamic=dynamic_range(call) if x.dtype.kind == "f" else "asymmetric"
    )
    operands = x, weights, _bias(call, x, 2)
    source = call.graph.producer(weights)
    if as_floats:
        y = call.stored(call.apply(descriptor, *operands))
    elif source and isinstance(form := source.descriptor, layers.Unpack):
        product = form.format_as(layers.PackedFullyConnected, clamp=descriptor.clamp, dynamic=descriptor.dynamic)
        y = call.finish(product, x, *source.inputs, operands[2])
    else:
        y = call.finish(descriptor, *operands)
    workspaces = [call.constant([], info.dtype) for info in call.node.outputs[1:] if layout]
    return [call.activate(y) if tanh else y, *workspaces]


def _unshuffled(call: Call, weights: Tensor) -> Tensor:
    """Undo a layout of 4 by 16 blocks with the sign bit flipped."""
    rows, columns = weights.info.sizes
    require(weights.dtype == np.uint8 and rows % 4 == 0 and columns % 16 == 0, "the weights cannot be shuffled ones")
    blocks = weights.contents.reshape(rows // 4, columns // 16, 4, 16) ^ np.uint8(0x80)
    return call.graph.constant(blocks.transpose(0, 2, 1, 3).reshape(rows, columns), weights.info.quantization)


@lowers("BATCH_MATMUL", options="BatchMatMul")
def batch_matmul(call: Call) -> Tensor:
    a, b, flip_a, flip_b = call[0], call[1], call.options["adj_x"], call.options["adj_y"]
    require(min(a.info.rank, b.info.rank) >= 2, "both inputs need at least two axes")
    hybrid = a.dtype.kind == "f" and b.info.quantization is not None
    one_matrix = b.value is not None and set(b.shape[:-2]) <= {1} and b.info.rank <= a.info.rank
    per_channel = b.info.quantization is not None and b.info.quantization.axis is not None
    if not one_matrix or (per_channel and b.info.rank > 2) or (a.info.quantization and not call.output.quantization):
        b = call.real(b) if hybrid else b
        product = layers.MatMul(transpose_a=flip_a, transpose_b=flip_b)
        return call.finish(product, a, b)
    # One constant matrix is the weights of a fully connected layer, which backends pack ahead of time.
    weights = call.reshape(b, b.shape[-2:])
    if flip_a:
        rank = a.info.rank
        a = call.transpose(a, *range(rank - 2), rank - 1, rank - 2)
    descriptor = layers.FullyConnected(dynamic=dynamic_range(call) if hybrid else "asymmetric")
    return call.finish(descriptor, a, weights if flip_b else call.transpose(weights, 1, 0))
