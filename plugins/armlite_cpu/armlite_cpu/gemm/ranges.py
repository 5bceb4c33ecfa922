"""A dynamic quantisation that no layer with weights has taken into itself."""

from __future__ import annotations

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.gemm.range_kernels import QuantizeRanges
from armlite_cpu.gemm.weighted import range_widths
from armlite_cpu.ir.types import U8
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation


def _check(layer: Layer) -> str | None:
    return None if layer.inputs[0].info.size else "its input is empty"


@LAYERS.register(layers.DynamicQuantize, check=_check, open_sizes=True)
def lower_dynamic_quantize(lowering: Lowering, layer: Layer) -> None:
    length = layer.inputs[0].info.size
    wide_zero_point = lowering.temporary(4)
    source, values, scale, zero_point = map(lowering.address, layer.inputs + layer.outputs)

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        for width in range_widths(chunk, lowering, stop - start):
            chunk.call(
                QuantizeRanges(False, U8, width), 0, 1, length, source, values, 1, scale, wide_zero_point, start, stop
            )

    lowering.add(Operation((layer,), "dynamic range", length, length, emit, 4096, 1))
    lowering.copy(layer, wide_zero_point, zero_point, 1)
