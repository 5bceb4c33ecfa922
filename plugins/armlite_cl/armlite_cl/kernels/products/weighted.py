"""What layers that multiply by weights have in common: their number formats, their weights and their last steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from armlite import Tensor
from armlite.backends import Array, Layer
from armlite.layers import PackedFullyConnected, Weighted, numerics
from armlite_cl.kernels import rounding
from armlite_cl.kernels.code import Code, Constant, Pointer, Reader, c_type, real, vector_type
from armlite_cl.kernels.job import Job
from armlite_cl.kernels.target import Target

WEIGHTED_TYPES = ("float32", "int8", "uint8", "int32")
"""Integers that are not requantised give their int32 sum."""


def format_refusal(layer: Layer) -> str | None:
    x, weights, output = layer.inputs[0].info, layer.inputs[1].info, layer.outputs[0].info
    if x.dtype == np.float32:
        return None if weights.dtype == np.float32 else "no kernel for float inputs with integer weights"
    if x.dtype.itemsize > 1 or weights.dtype.itemsize > 1:
        return "integer inputs and weights must have 8 bits"
    if output.quantization and output.dtype.itemsize > 1:
        return "a quantised output must have 8 bits"
    if weights.quantization and len(set(weights.quantization.zero_point)) > 1 and layer.inputs[1].value is None:
        return "weights with a zero point for each channel must be constant"
    return None


def sum_type(layer: Layer) -> str:
    return "float" if layer.inputs[0].dtype.kind == "f" else "int"


def multiply_add(scalar: str, total: str, a: str, b: str) -> str:
    """`a`, `b` and `total` have one type. 8-bit values fit the 24 bits that GPUs multiply fastest."""
    return f"{total} = {'mad24' if scalar == 'int' else 'mad'}({a}, {b}, {total});"


def widened(reader: Reader, index: str, width: int, scalar: str, zero_point: int = 0) -> str:
    """Stored values as floats or halves, or as integers less their zero point."""
    if scalar == "half":
        return reader.load_halves(index, width)
    loaded = reader.load(index, width)
    if scalar == reader.ctype and not zero_point:
        return loaded
    return f"(convert_{vector_type('int', width)}({loaded}) - {zero_point})"


@dataclass(frozen=True)
class Table:
    """Weights on the device, as lines of `length` vectors of four."""

    constant: Constant
    ctype: str
    length: int

    def reader(self, code: Code) -> Pointer:
        half = self.ctype == "half"
        return code.argument(self.constant, "float" if half else self.ctype, half=half)

    def load(self, code: Code, line: str, vector: str, scalar: str) -> str:
        if not self.constant.image:
            return widened(self.reader(code), f"(({line}) * {self.length} + {vector}) * 4", 4, scalar)
        suffix = {"float": "f", "half": "h", "uint": "ui"}[scalar]
        return f"read_image{suffix}({self.reader(code).name}, (int2)({vector}, {line}))"


class Weights:
    """Constant weights. `order` gives them the axes that a problem sees, and each kernel lays them out from there."""

    def __init__(self, tensors: Sequence[Tensor], layout: Hashable, order: Callable[[Array], Array]) -> None:
        """Several tensors, which must be floats, are stacked."""
        self._sources, self._layout, self._order = tuple(tensor.contents for tensor in tensors), layout, order
        self._info = tensors[0].info
        self._zero_points = numerics.parameters(self._info)[1]
        self._tables: dict[Hashable, Table] = {}

    def zero_points(self) -> Array:
        """By the first two axes of the order, if they differ."""
        if not np.ptp(self._zero_points):
            return np.asarray(self._zero_points.flat[0])
        return self._order(np.broadcast_to(self._zero_points, self._info.sizes))[:, :, 0, 0]

    def table(
        self,
        name: Hashable,
        arrange: Callable[[Array, Array], Array],
        ctype: str,
        shape: tuple[int, int],
        image: bool = False,
    ) -> Table:
        """`arrange` is given the ordered weights and their `zero_points`. `shape` counts lines and vectors."""
        # `make` must not hold `self`, which holds it: the cycle would keep the weights after a model is closed.
        sources, order, zero_points = self._sources, self._order, self.zero_points()

        def make() -> Array:
            whole = np.concatenate(sources) if sources[1:] else sources[0]
            with np.errstate(over="ignore"):
                arranged = arrange(order(whole), zero_points)
            return arranged.reshape(*shape, 4) if image else arranged

        recipe = (self._layout, name, ctype, self._zero_points.shape, self._zero_points.tobytes())
        return self._tables.setdefault(
            (name, ctype, image), Table(Constant(recipe, self._sources, make, image), ctype, shape[1])
        )

    def centred(
        self, target: Target, name: str, arrange: Callable[[Array], Array], shape: tuple[int, int], image: bool = False
    ) -> Table:
        """The weights less their zero points, in the narrowest type that the target allows."""
        half = self._info.dtype.kind == "f" and target.half_storage
        dtype = np.dtype(np.float16 if half else np.int16 if self._zero_points.any() else self._info.dtype)

        def subtract(weights: Array, zero_points: Array) -> Array:
            return arrange(weights.astype(dtype) - zero_points.astype(dtype)[..., None, None])

        return self.table(name, subtract, "half" if half else c_type(dtype), shape, image)


def finish(job: Job, code: Code, index: str, channel: str, sums: Sequence[str]) -> None:
    """Add the bias to the sums of neighbouring channels, requantise or clamp them, and store them."""
    layer, width = job.layer, len(sums)
    descriptor = layer.descriptor
    output = layer.outputs[0].info
    scalar = sum_type(layer)
    assert isinstance(descriptor, Weighted | PackedFullyConnected)
    for bias in layer.inputs[2 if isinstance(descriptor, Weighted) else 4 :]:  # a packed matrix is three inputs
        offsets = code.lanes(c_type(bias.dtype), code.read(bias).load(channel, width), width)
        add = "{} + {}" if scalar == "float" else "(int)((uint){} + (uint){})"
        sums = [code.let(scalar, add.format(*pair)) for pair in zip(sums, offsets)]
    if not output.quantization:
        job.store(code, index, [rounding.clamped(total, output, descriptor.clamp) for total in sums])
        return
    assert isinstance(descriptor, Weighted)
    multipliers = descriptor.multipliers(layer.input_infos, output)
    factors = [real(multipliers[0])] * width
    if multipliers.size > 1:
        factors = code.lanes("float", code.table("multipliers", lambda: multipliers).load(channel, width), width)
    job.store(code, index, [rounding.requantize(*pair, output, descriptor.clamp) for pair in zip(sums, factors)])
