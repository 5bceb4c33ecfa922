"""Fourier transforms, an axis at a time."""

from __future__ import annotations

import math

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Graph, Layer
from armlite.sizes import Dim, least
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import lower_as
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, scaled
from armlite_cpu.sequences.fft_kernel import FftLines

_LONGEST = 1 << 18
_LONGEST_PRODUCT = 2048


def _by_halving(descriptor: layers.Fft) -> bool:
    return all(length.bit_count() == 1 and length <= _LONGEST for length in descriptor.lengths)


def _check_fft(layer: Layer) -> str | None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.Fft)
    if not layer.inputs[0].info.size or (descriptor.real and descriptor.inverse):
        return "no kernel for an empty input, or for the inverse of a real transform"
    if any(isinstance(length, Dim) for length in descriptor.lengths):
        return "its table of angles needs a known length"
    as_product = descriptor.real and len(descriptor.lengths) == 1 and descriptor.lengths[0] <= _LONGEST_PRODUCT
    return None if _by_halving(descriptor) or as_product else "no kernel for these lengths, which are no powers of two"


@LAYERS.register(layers.Fft, dtypes=("float32", "complex64"), check=_check_fft, open_sizes=True)
def lower_fft(lowering: Lowering, layer: Layer) -> None:
    descriptor, (x,), (y,) = layer.descriptor, layer.inputs, layer.outputs
    assert isinstance(descriptor, layers.Fft)
    if not _by_halving(descriptor):
        lower_as(lowering, layer, lambda graph, signal: _as_product(graph, signal, descriptor.lengths[0]))
        return
    source = lowering.address(x)
    sizes = x.info.sizes
    kept = y.info.sizes
    for back, length in enumerate(reversed(descriptor.lengths), 1):
        if back == 1 or (length, sizes[-back]) != (1, 1):
            real = back == 1 and x.dtype == np.float32
            inner = math.prod(kept[len(kept) - back + 1 :])
            kernel = FftLines(length, sizes[-back], kept[-back], inner, real, descriptor.inverse)
            source = _add_pass(lowering, layer, kernel, math.prod(sizes[:-back]) * inner, source)
    lowering.alias(y, source)


def _add_pass(lowering: Lowering, layer: Layer, kernel: FftLines, lines: int, source: Address) -> Address:
    output = lowering.temporary(8 * lines * kernel.kept)
    twiddles = constant(kernel.twiddles())

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, source, output, twiddles, *chunk.local(kernel.work_bytes))

    cycles = scaled(lines, kernel.length * (3 + 4 * len(kernel.strides)) / lowering.target.lanes)
    lowering.add(Operation((layer,), "fft", lines, cycles, emit))
    return output


def _as_product(graph: Graph, x: Tensor, length: int) -> Tensor:
    """Rows of cosines and of sines, in turn, give the bytes of complex numbers."""
    *leading, size = x.info.sizes
    if isinstance(size, Dim):
        x = graph.apply(layers.Pad(pads=((0, 0),) * len(leading) + ((0, length - least(size, length)),)), x)
    used = length if isinstance(size, Dim) else min(size, length)
    angles = np.outer(np.arange(length // 2 + 1), np.arange(used)) * (-2 * np.pi / length)
    weights = np.stack([np.cos(angles), np.sin(angles)], axis=1).reshape(-1, used).astype(np.float32)
    cut = layers.Slice(slices=((None, None, 1),) * (x.info.rank - 1) + ((0, used, 1),))
    return graph.apply(layers.FullyConnected(), graph.apply(cut, x), graph.constant(weights))
