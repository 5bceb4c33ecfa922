"""Letting a network take a camera's frames, with their conversion as its first layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from armlite import layers
from armlite._tally import counting_constants
from armlite.errors import require
from armlite.graph import Graph, OptionalInputs
from armlite.importers import metadata
from armlite.network import Network
from armlite.tensor import Quantization, Tensor, TensorInfo
from armlite.tools.images.scaling import Numbers, Scaling, scaling_of
from armlite.tools.ports import FRAMES, Layout, Ports

Item = TypeVar("Item")

_FLOAT, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def with_frames(
    network: Graph,
    order: str = "rgb",
    mean: Numbers = None,
    std: Numbers = None,
    *,
    bgr: bool = False,
    input: str | None = None,
) -> Network:
    """A copy whose picture input takes uint8 frames of three channels, which come last and in this `order`.

    It gives the answers that `PictureReader` with the same `mean`, `std` and `bgr` would lead to. So `bgr` says that
    the model was trained on blue, green, red, whatever the order of the frames. Sizes that were open stay open.
    """
    require(isinstance(network, Graph), "give the network that armlite.load returns, before it is optimised")
    require(order in ("rgb", "bgr"), f"the order of a frame's channels is 'rgb' or 'bgr', not {order!r}")
    ports = Ports(network)
    name = ports.picture_input(input)
    require(FRAMES + name not in network.metadata, f"input {name!r} takes frames already")
    old, layout = network.inputs[name], Layout.fitting(ports.likely.inputs[name])
    require(layout and layout.channels != 4, f"input {name!r} is {old.info}, which is no grey or colour picture")
    assert layout
    if scaling := scaling_of(ports, name, mean, std):
        scaling.check(old.info, layout.channels)

    framed = Network(network.folding)
    stale = (metadata.MEAN + name, metadata.STD + name)
    framed.metadata = {key: text for key, text in network.metadata.items() if key not in stale} | {FRAMES + name: order}
    sources = []
    for key, tensor in network.inputs.items():
        is_frame = key == name
        new = framed.input(key, TensorInfo(_framed(old.shape, layout, 3), np.uint8) if is_frame else tensor.info)
        new.stored_shape, new.axis_names = tensor.stored_shape, tensor.axis_names
        if is_frame:
            new.stored_shape = new.stored_shape and _framed(new.stored_shape, layout, 3)
            new.axis_names = new.axis_names and _framed(new.axis_names, layout, None)
            new = _converted(
                framed, new, old.info, layout, scaling, swap=(order == "bgr") != (bgr and layout.channels > 1)
            )
        sources.append(new)
    states = [framed.state(s.tensor.name, s.initial, s.tensor.info.quantization) for s in network.states]
    with counting_constants():
        results = framed.inline(network, sources + states)
    framed.outputs = dict(zip(network.outputs, results))
    for old_output, output in zip(network.outputs.values(), results):
        output.axis_names = output.axis_names or old_output.axis_names
    for state, update in zip(states, results[len(network.outputs) :]):
        framed.update(state, update)
    if optional := network.optional_inputs:
        again = partial(with_frames, order=order, mean=mean, std=std, bgr=bgr, input=name)
        framed.optional_inputs = OptionalInputs(optional.names, partial(_then, optional.graph_taking, again))
    return framed


def frame_shape(info: TensorInfo, shape: Sequence[int]) -> tuple[int, ...]:
    """That of the frames which give a picture input this shape."""
    return _framed(shape, Layout.of(info.with_shape(shape)), 3)


def _then(first: Callable[[tuple[str, ...]], Graph], second: Callable[[Graph], Graph], names: tuple[str, ...]) -> Graph:
    return second(first(names))


def _framed(axes: Sequence[Item], layout: Layout, channels: Item) -> tuple[Item, ...]:
    """Sizes or names, from the input's order of axes to a frame's."""
    if len(axes) == 2:
        return *axes, channels
    return *axes[:-3], *(axes[-2:] if layout.planar else axes[-3:-1]), channels


def _converted(
    network: Network, x: Tensor, info: TensorInfo, layout: Layout, scaling: Scaling | None, swap: bool
) -> Tensor:
    rank = x.info.rank

    def add(step: str, descriptor: layers.Descriptor, *inputs: Tensor) -> Tensor:
        return network.apply(descriptor, *inputs, name=f"frames/{step}")

    if layout.channels == 1:
        weighted = network.mul(
            add("float", layers.Cast(dtype=_FLOAT), x), _LUMA[:: -1 if swap else 1], name="frames/luma"
        )
        grey = add("grey", layers.Reduce(op="sum", axes=(rank - 1,), keep_dims=info.rank > 2), weighted)
        x = add("bytes", layers.Cast(dtype=_BYTE), network.add(grey, 0.5, name="frames/round"))
    elif swap:
        x = add("swap", layers.Slice(slices=(*[(None, None, 1)] * (rank - 1), (None, None, -1))), x)

    if scaling:
        x = add("cast", layers.Cast(dtype=_FLOAT), x)
        x = network.sub(x, scaling.mean, name="frames/mean") if scaling.mean.any() else x
        x = add("std", layers.Elementwise(op="div"), x, network.constant(scaling.std))
        if info.quantization:
            x = network.quantize(x, info.dtype, info.quantization, name="frames/quantise")
        elif info.dtype != np.float32:
            x = x if info.dtype.kind == "f" else add("whole", layers.Unary(op="round"), x)
            x = add("type", layers.Cast(dtype=info.dtype), x)
    elif info.dtype.itemsize > 1:
        x = add("type", layers.Cast(dtype=info.dtype), x)
    else:
        if info.dtype == np.int8:
            x = add("levels", layers.Bitcast(dtype=_BYTE, quantization=Quantization(1)), x)
            x = network.quantize(x, np.int8, Quantization(1, -128), name="frames/signed")
        x = add("label", layers.Bitcast(dtype=info.dtype, quantization=info.quantization), x)

    if layout.planar:
        x = network.transpose(x, (*range(rank - 3), -1, -3, -2), name="frames/planes")
    return x
