"""Taking the element-by-element layers that follow a layer into its kernel."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Layer
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering import expression
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.expression import BoundFormula, Expression
from armlite_cpu.program import Address

_MAX_LAYERS = 8
FUSIBLE = (layers.Elementwise, layers.Unary, layers.Select, layers.Cast, layers.Quantize, layers.Dequantize)
_CHEAP_UNARY = ("clamp", "leaky_relu", "hard_sigmoid", "hard_swish", "abs", "neg", "square")


def followers(lowering: Lowering, head: Layer, accepts: Callable[[Layer], bool]) -> list[Layer]:
    """The most layers after `head` that need nothing which is not ready, and leave only their last result to store."""
    shape, made = head.outputs[0].shape, [head.outputs[0]]
    taken: list[Layer] = []
    best = 0

    def fits(layer: Layer) -> bool:
        return (
            isinstance(layer.descriptor, FUSIBLE)
            and layer not in taken
            and layer not in lowering.claimed
            and layer.outputs[0].shape == shape
            and all(tensor in made or lowering.is_ready(tensor) for tensor in layer.inputs)
            and accepts(layer)
        )

    while len(taken) < _MAX_LAYERS and made[-1] not in lowering.results:
        candidates = [layer for tensor in made for layer in lowering.readers[tensor][:_MAX_LAYERS] if fits(layer)]
        if not candidates:
            break
        taken.append(min(candidates, key=lowering.positions.__getitem__))
        made.append(taken[-1].outputs[0])
        if all(lowering.readers[t] and all(r in taken for r in lowering.readers[t]) for t in made[:-1]):
            best = len(taken)
    return taken[:best]


def write_layers(lowering: Lowering, draft: Expression, chain: Sequence[Layer]) -> None:
    """Add layers to an expression, with whatever they read from outside it."""
    for layer in chain:
        for tensor in layer.inputs:
            if tensor in draft.terms:
                continue
            if tensor.value is not None and tensor.value.size == 1:
                draft.terms[tensor] = draft.number(tensor.value.flat[0], Type.of(tensor.dtype))
            else:
                draft.terms[tensor] = draft.read(lowering.address(tensor), Type.of(tensor.dtype), tensor.info.sizes)
        draft.add_layer(layer)


def matrix_strides(shape: Sequence[int], full: Sequence[int]) -> tuple[int, int] | None:
    """The strides by which a tensor broadcasts to `full`, seen as rows by channels; `None` if there are none."""
    *leading, channels = (1,) * (len(full) - len(shape)) + tuple(shape)
    if math.prod(leading) == 1:
        return 0, int(channels > 1)
    return (channels, int(channels > 1)) if tuple(leading) == tuple(full[:-1]) else None


def destination(lowering: Lowering, result: Tensor) -> tuple[Address, int]:
    """Where to write a result, and the elements from one row of channels to the next.

    That is straight into a concatenation of channels, if nothing else reads it.
    """
    shape, join = result.info.sizes, lowering.sole_reader(result)
    if join and isinstance(join.descriptor, layers.Concat) and join.descriptor.axis in (-1, len(shape) - 1):
        before = sum(part.info.sizes[-1] for part in join.inputs[: join.inputs.index(result)])
        if math.prod(shape[:-1]) > 1:
            lowering.delivered.add(result)
            return lowering.address(join.outputs[0]) + before * result.dtype.itemsize, join.outputs[0].info.sizes[-1]
    return lowering.address(result), shape[-1]


class Epilogue:
    """What a kernel over rows by channels does with its sums: the layer's own last steps, then the layers after it.

    Put the layer's result in `draft.terms`, and then call `finish`.
    """

    def __init__(self, lowering: Lowering, layer: Layer) -> None:
        self._lowering = lowering
        self._shape = layer.outputs[0].info.sizes
        self.draft = Expression()
        self.layers = (layer, *followers(lowering, layer, self._accepts))
        self.result = self.layers[-1].outputs[0]

    def afresh(self) -> Epilogue:
        """The same layers with an empty draft, for a second kernel that gives the same result."""
        other = copy.copy(self)
        other.draft = Expression()
        return other

    def finish(self) -> BoundFormula:
        lowering, chain = self._lowering, self.layers[1:]
        for tensor in (tensor for layer in chain for tensor in layer.inputs if tensor in lowering.put_off):
            self._read_unpadded(lowering.put_off[tensor])
        write_layers(lowering, self.draft, chain)
        strides = [matrix_strides(source.shape, self._shape) or (0, 0) for source in self.draft.sources]
        address, pitch = destination(lowering, self.result)
        return self.draft.bind(self.result, address, (pitch, 1), strides)

    def _read_unpadded(self, pad: Layer) -> None:
        """Read a tensor that is padded with more channels from its source, and mask what lies past each pixel."""
        draft, (source,), (padded,) = self.draft, pad.inputs, pad.outputs
        type, channels = Type.of(source.dtype), source.info.sizes[-1]
        assert isinstance(pad.descriptor, layers.Pad)
        values = draft.read(self._lowering.address(source), type, source.info.sizes)
        exists = draft.table((np.arange(self._shape[-1]) < channels).astype(np.int32))
        draft.terms[padded] = draft.apply(
            "select", exists, values, draft.number(pad.descriptor.fill(source.info), type)
        )

    def _accepts(self, layer: Layer) -> bool:
        # A long function would be copied for each vector of a tile, and crowd its registers.
        if isinstance(layer.descriptor, layers.Unary) and layer.descriptor.op not in _CHEAP_UNARY:
            return False
        return not expression.refusal(layer) and all(self._is_addressable(tensor) for tensor in layer.inputs)

    def _is_addressable(self, tensor: Tensor) -> bool:
        return matrix_strides(tensor.info.sizes, self._shape) is not None
