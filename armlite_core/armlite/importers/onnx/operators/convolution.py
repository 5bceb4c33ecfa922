"""Convolutions. ONNX has the channels first and layers have them last, so each is bracketed by transposes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, known
from armlite.importers.onnx.dtypes import Unsupported
from armlite.importers.onnx.operators.weights import arranged
from armlite.importers.onnx.registry import Count, Group, Ints, operator
from armlite.layers.checks import require_rank
from armlite.layers.window import reach
from armlite.sizes import agree
from armlite.tensor import Tensor, TensorInfo

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


@dataclass(frozen=True, kw_only=True)
class Sliding(Group):
    """The attributes that every operator with a window has."""

    auto_pad: AutoPad = "NOTSET"
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def fields(self, x: Tensor) -> dict[str, Any]:
        """The same for a layer, in which one spatial axis has become two."""
        count = x.info.rank - 2
        if not 1 <= count <= 3:
            raise Unsupported(f"{count} spatial axes")
        lengths = {len(self.strides), len(self.dilations), len(self.kernel_shape), len(self.pads) / 2}
        require(lengths <= {0, count}, f"the kernel, strides, dilations and pads must suit {count} spatial axes")
        padding: Any = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}.get(self.auto_pad)
        require(not (padding and any(self.pads)), "pads and auto_pad cannot both be given")
        if padding is None:
            padding = lifted(list(zip(self.pads[:count], self.pads[count:])), (0, 0)) or "valid"
        return {"strides": lifted(self.strides, 1), "dilations": lifted(self.dilations, 1), "padding": padding}

    def check_kernel(self, x: Tensor, weights: Tensor) -> None:
        require_rank(weights.info, x.info.rank, "the weights")
        fits = all(agree(known(size), stated) for size, stated in zip(weights.shape[2:], self.kernel_shape))
        require(fits, f"kernel_shape is {self.kernel_shape}, but the weights are {weights.info}")


def lifted(values: Sequence[Any], filler: Any) -> tuple[Any, ...]:
    """An entry for each spatial axis of a layer, which has at least two."""
    return (filler, *values) if len(values) == 1 else tuple(values)


def channels_last(b: Builder, x: Tensor) -> Tensor:
    moved = b.move_axis(x, 1, -1)
    return b.unsqueeze(moved, 1) if x.info.rank == 3 else moved


def channels_first(b: Builder, y: Tensor, rank: int) -> Tensor:
    return b.move_axis(b.squeeze(y, 1) if rank == 3 else y, -1, 1)


def convolve(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Sliding,
    group: int,
    output: TensorInfo | None = None,
) -> Tensor:
    """A convolution in any number format, from channels first to channels first."""
    fields, rank = window.fields(x), x.info.rank
    b.expect((x.shape[0], *weights.shape[:1], *[None] * (rank - 2)))
    window.check_kernel(x, weights)
    kernel = lifted(range(2, rank), None)
    layer: layers.Descriptor
    if rank < 5 and group > 1 and weights.shape[1] == 1 and x.shape[1] in (group, None):
        layer = layers.DepthwiseConv2d(**fields)
        weights = arranged(b, weights, (1, *kernel, 0))
    else:
        layer = (layers.Conv3d if rank == 5 else layers.Conv2d)(groups=group, **fields)
        weights = arranged(b, weights, (0, *kernel, 1))
    return channels_first(b, b.apply(layer, channels_last(b, x), weights, bias, output=output), rank)


@operator("Conv")
def conv(
    b: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: Count = 1, window: Sliding
) -> Tensor:
    return convolve(b, x, weights, bias, window, group)


@operator("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: Count = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    window: Sliding,
) -> Tensor:
    fields, rank = window.fields(x), x.info.rank
    require_rank(weights.info, rank, "the weights")
    b.expect((x.shape[0], weights.shape[1] and weights.shape[1] * group, *[None] * (rank - 2)))
    window.check_kernel(x, weights)
    require(len(output_padding) in (0, rank - 2), f"output_padding needs {rank - 2} entries")
    if output_shape:
        require(len(output_shape) in (rank - 2, rank), f"output_shape needs {rank - 2} entries")
        pads, output_padding = _pads_for(x, weights, window, output_padding, output_shape[2 - rank :])
        fields["padding"] = lifted(pads, (0, 0))
    elif window.auto_pad.startswith("SAME"):
        fields["padding"] = lifted(_same_pads(weights, window, output_padding), (0, 0))
    if group == 1:
        filters = arranged(b, weights, (1, *lifted(range(2, rank), None), 0))
    else:
        given, made, *kernel = weights.info.sizes
        grouped = b.move_axis(b.reshape(weights, (group, given // group, made, *kernel)), 1, -1)
        filters = b.reshape(grouped, (group * made, *lifted(kernel, 1), given // group))
    kind = layers.TransposeConv3d if rank == 5 else layers.TransposeConv2d
    layer = kind(groups=group, output_padding=lifted(output_padding, 0), **fields)
    return channels_first(b, b.apply(layer, channels_last(b, x), filters, bias), rank)


def _pads_for(
    x: Tensor, weights: Tensor, window: Sliding, extra: Ints, wanted: Ints
) -> tuple[list[tuple[int, int]], Ints]:
    """The padding and the output padding that give a transposed convolution these spatial sizes."""
    ones, pads, extras = (1,) * len(wanted), [], []
    settings = (window.strides or ones, window.dilations or ones, extra or (0,) * len(wanted), wanted)
    for size, kernel, stride, dilation, more, target in zip(x.shape[2:], weights.shape[2:], *settings, strict=True):
        surplus = reach(known(kernel), dilation, known(size), stride) + more - target
        pads.append(_halves(surplus, window))
        extras.append(more + max(-surplus, 0))
    return pads, tuple(extras)


def _same_pads(weights: Tensor, window: Sliding, extra: Ints) -> list[tuple[int, int]]:
    """A kernel that reaches less far than the stride leaves the output short, as in ONNX's own shape inference."""
    ones = (1,) * (weights.info.rank - 2)
    settings = (window.strides or ones, window.dilations or ones, extra or (0,) * len(ones))
    return [
        _halves(reach(known(kernel), dilation) + more - stride, window)
        for kernel, stride, dilation, more in zip(weights.shape[2:], *settings, strict=True)
    ]


def _halves(surplus: int, window: Sliding) -> tuple[int, int]:
    half, rest = max(surplus, 0) // 2, -(-max(surplus, 0) // 2)
    return (half, rest) if window.auto_pad == "SAME_UPPER" else (rest, half)
