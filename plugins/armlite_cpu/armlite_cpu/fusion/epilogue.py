"""Taking the element-by-element layers that follow a layer into its kernel."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Layer, derive
from armlite_cpu.fusion import expression
from armlite_cpu.fusion.expression import BoundFormula, Expression
from armlite_cpu.ir.types import F16, F32, Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.views import View, channels_of
from armlite_cpu.scheduling.addresses import constant, padded_copy

_MAX_LAYERS = 8
FUSIBLE = (layers.Elementwise, layers.Unary, layers.Select, layers.Cast, layers.Quantize, layers.Dequantize)
_CHEAP_UNARY = ("clamp", "leaky_relu", "hard_sigmoid", "hard_swish", "abs", "neg", "square")
_SHORT_UNARY = ("silu", "logistic")
"""Between 8-bit tensors these are quicker as a table."""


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


def write_layers(lowering: Lowering, draft: Expression, chain: Sequence[Layer], view: Callable[[Tensor], View]) -> None:
    """Add layers to an expression, with whatever they read from outside it."""
    for layer in chain:
        is_half = layer in lowering.precision.layers
        if draft.floats != (floats := F16 if is_half else F32):
            draft.floats, draft.terms = floats, {t: term for t, term in draft.terms.items() if t.value is None}
        for tensor in layer.inputs:
            if tensor not in draft.terms:
                draft.terms[tensor] = _read(draft, tensor, is_half, view)
        draft.add_layer(layer)


def _read(draft: Expression, tensor: Tensor, is_half: bool, view: Callable[[Tensor], View]) -> int:
    if (values := tensor.value) is not None and values.size == 1:
        return draft.number(values.flat[0], F16 if is_half else Type.of(tensor.dtype))
    if values is not None and is_half:
        halves = derive("padded halves", [values], lambda: padded_copy(values.astype(np.float16)))
        return draft.read(constant(halves, copy=False), F16, tensor.info.sizes)
    address, type, pitch = view(tensor)
    return draft.read(address, type, tensor.info.sizes, None if pitch == channels_of(tensor) else pitch)


def matrix_strides(shape: Sequence[int], full: Sequence[int], pitch: int | None = None) -> tuple[int, int] | None:
    """The strides by which a tensor broadcasts to `full`, seen as rows by channels; `None` if there are none."""
    *leading, channels = (1,) * (len(full) - len(shape)) + tuple(shape)
    if math.prod(leading) == 1:
        return 0, int(channels != 1)
    return (channels if pitch is None else pitch, int(channels != 1)) if tuple(leading) == tuple(full[:-1]) else None


class Epilogue:
    """What a kernel over rows by channels does with its sums: the layer's own last steps, then the layers after it.

    Put the layer's result in `draft.terms`, and then call `finish`.
    """

    def __init__(self, lowering: Lowering, layer: Layer) -> None:
        self._lowering = lowering
        self._shape = layer.outputs[0].info.sizes
        self._unary = (*_CHEAP_UNARY, *(_SHORT_UNARY if layer.outputs[0].dtype == np.float32 else ()))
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
        write_layers(lowering, self.draft, chain, lowering.view)
        strides = [matrix_strides(source.shape, self._shape, source.pitch) or (0, 0) for source in self.draft.sources]
        output = lowering.destination(self.result)
        return self.draft.bind(self.result, output, (output.pitch, 1), strides)

    def _read_unpadded(self, pad: Layer) -> None:
        """Read a tensor that is padded with more channels from its source, and mask what lies past each pixel."""
        draft, (source,), (padded,) = self.draft, pad.inputs, pad.outputs
        (address, type, pitch), channels = self._lowering.view(source), source.info.sizes[-1]
        assert isinstance(pad.descriptor, layers.Pad)
        values = draft.read(address, type, source.info.sizes, pitch)
        exists = draft.table((np.arange(self._shape[-1]) < channels).astype(np.int32))
        draft.terms[padded] = draft.apply(
            "select", exists, values, draft.number(pad.descriptor.fill(source.info), type)
        )

    def _accepts(self, layer: Layer) -> bool:
        # A long function would be copied for each vector of a tile, and crowd its registers.
        if isinstance(layer.descriptor, layers.Unary) and layer.descriptor.op not in self._unary:
            return False
        return not expression.refusal(layer) and all(self._is_addressable(tensor) for tensor in layer.inputs)

    def _is_addressable(self, tensor: Tensor) -> bool:
        return matrix_strides(tensor.info.sizes, self._shape) is not None
