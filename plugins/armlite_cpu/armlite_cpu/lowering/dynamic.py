"""A dynamic quantisation that no layer with weights has taken into itself."""

from __future__ import annotations

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.types import U8
from armlite_cpu.kernels.base import floor_power
from armlite_cpu.kernels.dynamic import QuantizeRanges
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.program import Chunk, Operation


def _check(layer: Layer) -> str | None:
    return None if layer.inputs[0].info.size else "its input is empty"


@LAYERS.register(layers.DynamicQuantize, check=_check)
def lower_dynamic_quantize(lowering: Lowering, layer: Layer) -> None:
    length = layer.inputs[0].info.size
    wide_zero_point = lowering.temporary(4)
    source, values, scale, zero_point = map(lowering.address, layer.inputs + layer.outputs)
    kernel = QuantizeRanges(False, U8, min(4 * lowering.target.lanes, floor_power(length)))

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, 0, 1, length, source, values, 1, scale, wide_zero_point, start, stop)

    lowering.add(Operation((layer,), "dynamic range", length, length, emit, 4096, 1))
    lowering.copy(layer, wide_zero_point, zero_point, 1)
