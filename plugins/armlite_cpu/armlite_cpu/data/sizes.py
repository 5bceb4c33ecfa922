"""Layers that turn sizes into values, and values into sizes."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.backends import Graph, Layer
from armlite_cpu.control.kernels import WriteNumbers
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.scheduling.operations import single_call

_TYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float32", "float64")


@LAYERS.register(layers.SizeList, dtypes=_TYPES, open_sizes=True, takes_empty=True)
def lower_size_list(lowering: Lowering, layer: Layer) -> None:
    descriptor, output = layer.descriptor, lowering.address(layer.outputs[0])
    assert isinstance(descriptor, layers.SizeList)
    kernel = WriteNumbers(Type.of(descriptor.dtype), len(descriptor.values))
    lowering.add(single_call(layer, "sizes", kernel, output, *descriptor.values))


@LAYERS.register(layers.ReadSizes, dtypes=_TYPES, open_sizes=True, takes_empty=True)
def lower_read_sizes(lowering: Lowering, layer: Layer) -> None:
    (x,), graph = layer.inputs, Graph()
    source = values = lowering.address(x)
    if x.dtype != np.int64:
        graph.output(graph.apply(layers.Cast(dtype=np.dtype(np.int64)), graph.input("x", x.info)))
        (values,) = lowering.inline(layer, graph, [source])
    lowering.alias(layer.outputs[0], source)
    lowering.find(layer, layer.finds, values)
