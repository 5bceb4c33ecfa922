"""Random values. The generators count, so any thread can draw any part of a tensor."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.data.random_kernels import BATCH, Advance, DrawBits, DrawFloats
from armlite_cpu.ir.kernel import ceil_div
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.addresses import ENTROPY, Address, constant
from armlite_cpu.scheduling.operations import Operation, calling, single_call


@LAYERS.register(layers.Random, open_sizes=True, takes_empty=True)
def lower_random(lowering: Lowering, layer: Layer) -> None:
    descriptor, (result,) = layer.descriptor, layer.outputs
    assert isinstance(descriptor, layers.Random)
    if descriptor.seed is None:
        key = Address(ENTROPY)
        lowering.add(single_call(layer, "random", Advance(2, 0), key, key, 1))  # each draw of a run has its own key
    else:
        key = constant(np.array(divmod(descriptor.seed, 1 << 64)[::-1], np.uint64))
    draw = lowering.address(layer.inputs[1]) if layer.inputs[1:] else constant(np.zeros(1, np.int64))
    count, is_normal = result.info.size, descriptor.op == "normal"
    emit = calling(DrawFloats(Type.of(result.dtype), is_normal), count, lowering.address(result), key, draw)
    lowering.add(Operation((layer,), "random", ceil_div(count, BATCH), count * (12 if is_normal else 5), emit))


@LAYERS.register(layers.RandomBits, open_sizes=True, takes_empty=True)
def lower_random_bits(lowering: Lowering, layer: Layer) -> None:
    descriptor, length = layer.descriptor, layer.inputs[0].info.size
    assert isinstance(descriptor, layers.RandomBits)
    generator, following, output = map(lowering.address, layer.inputs + layer.outputs)
    count, kernel = descriptor.count, DrawBits(descriptor.algorithm)
    emit = calling(kernel, count, output, generator, generator + 8 * (2 % length))
    lowering.add(Operation((layer,), "random", ceil_div(count, BATCH), 4 * count, emit))
    blocks = ceil_div(count, kernel.block)
    lowering.add(single_call(layer, "random", Advance(int(length), 1), generator, following, blocks))
