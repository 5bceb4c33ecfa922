"""The table of what writes each layer type, and the walk over a graph's layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from armlite.descriptor import Descriptor
from armlite.exporter.complex_numbers import whole, write_complex
from armlite.exporter.layout import ChannelsFirst
from armlite.exporter.values import Body, NoForm, Value, cast, clamped, constant, dequantized, nodes, quantized
from armlite.graph import Graph, Layer
from armlite.importers.onnx import saved
from armlite.layers import Concat, Fft, numerics
from armlite.tensor import Tensor, TensorInfo

Results = Value | Sequence[Value]
Write = Callable[..., Results]
Function = TypeVar("Function", bound=Write)

WRITERS: dict[type[Descriptor], Write] = {}


@dataclass
class Call:
    """A layer that is being written. A function that writes one takes this, the descriptor, and the inputs."""

    layer: Layer
    problems: list[str] = field(default_factory=list)
    """Every layer so far that has no ONNX form."""

    @property
    def inputs(self) -> list[TensorInfo]:
        return self.layer.input_infos

    @property
    def x(self) -> TensorInfo:
        return self.layer.inputs[0].info

    @property
    def y(self) -> TensorInfo:
        return self.layer.outputs[0].info

    def reals(self, values: Sequence[Value]) -> list[Value]:
        """The real numbers behind the layer's first inputs."""
        return [_widened(dequantized(value, info)) for value, info in zip(values, self.inputs)]

    def stored(self, value: Value, index: int = 0) -> Value:
        """An output, from the real numbers that it has before any `clamp`."""
        info = self.layer.outputs[index].info
        clamp = getattr(self.layer.descriptor, "clamp", numerics.NO_CLAMP)
        if clamp == numerics.NO_CLAMP:
            return quantized(value, info)
        if not info.quantization:
            return clamped(cast(value, info.dtype), clamp)
        is_implied = numerics.output_bounds(info, clamp) == numerics.output_bounds(info)
        return quantized(value if is_implied else clamped(value, clamp), info)

    def kept(self, inputs: Sequence[Value], write: Write) -> Sequence[Value]:
        """For a layer that takes many nodes: a function of them, which armlite loads as the one layer again."""
        body = Body()
        for result in _several(write(*(body.input(value.dtype) for value in inputs))):
            body.output(result)
        types = [tensor.dtype for tensor in self.layer.outputs]
        results = nodes(f"{saved.DOMAIN}.{self.layer.type}", inputs, types, layer=saved.describe_layer(self.layer))
        assert results[0].node
        results[0].node.function = body
        return results


def writes(*kinds: type[Descriptor]) -> Callable[[Function], Function]:
    """Register a function from the inputs as they are stored to the outputs as they are stored."""

    def register(write: Function) -> Function:
        WRITERS.update(dict.fromkeys(kinds, write))
        return write

    return register


def computes(*kinds: type[Descriptor]) -> Callable[[Function], Function]:
    """Register a function of real numbers. Quantised tensors and narrow types are converted around it."""

    def register(write: Function) -> Function:
        @writes(*kinds)
        def around(call: Call, op: Any, *inputs: Value) -> Results:
            return [call.stored(y, index) for index, y in enumerate(_several(write(call, op, *call.reals(inputs))))]

        return write

    return register


def moves(*kinds: type[Descriptor]) -> Callable[[Function], Function]:
    """Register a function that only moves values. Runtimes expect even that between a QDQ pair, which they drop."""

    def register(write: Function) -> Function:
        @writes(*kinds)
        def around(call: Call, op: Any, *inputs: Value) -> Results:
            quantization = call.y.quantization
            if not quantization or quantization.axis is not None or call.y.dtype.itemsize > 2:
                return write(call, op, *inputs)
            if inputs[0].array is not None and not isinstance(op, Concat):  # a table is never dequantised whole
                return write(call, op, *inputs)
            results = write(call, op, *map(dequantized, inputs, call.inputs))
            return [quantized(y, call.y) for y in _several(results)]

        return write

    return register


def write_graph(graph: Graph, sources: Sequence[Value], problems: list[str]) -> list[Value]:
    """The values of its results."""
    values = dict(zip(graph.sources, sources, strict=True))

    def value(tensor: Tensor) -> Value:
        if tensor not in values:
            values[tensor] = constant(tensor.contents, name=tensor.name)
        return values[tensor]

    for layer in graph.layers:
        try:
            results = _write_layer(layer, list(map(value, layer.inputs)), problems)
        except NoForm as reason:
            problems.append(f"{layer.name!r} ({layer.descriptor.label}): {reason}")
            results = [_stand_in(tensor) for tensor in layer.outputs]
        for tensor, result in zip(layer.outputs, results, strict=True):
            values[tensor], result.name = result, result.name or tensor.name
        _name_nodes(results, layer)
    return list(map(value, graph.results))


def _write_layer(layer: Layer, inputs: Sequence[Value], problems: list[str]) -> Sequence[Value]:
    if isinstance(layer.descriptor, ChannelsFirst):
        layer = Layer(layer.name, layer.descriptor.inner, layer.inputs, layer.outputs)
    op = layer.descriptor
    if type(op) not in WRITERS and type(op) is not Fft:
        raise NoForm("ONNX has no operator for this type of layer")

    def write(values: Sequence[Value]) -> Sequence[Value]:
        return _several(WRITERS[type(op)](Call(layer, problems), op, *values))

    is_complex = type(op) is Fft or any(tensor.dtype.kind == "c" for tensor in layer.inputs + layer.outputs)
    return write_complex(layer, inputs, write) if is_complex else write(inputs)


def _stand_in(tensor: Tensor) -> Value:
    """It lets the walk go on, to find the other layers that have no form."""
    part = Value(np.dtype(np.float32))
    return whole(part, part, tensor.dtype) if tensor.dtype.kind == "c" else Value(tensor.dtype)


def _name_nodes(results: Sequence[Value], layer: Layer) -> None:
    """The node that does the work gets the layer's name, and the others that name and their kind."""
    made, pending = [], list(results)
    while pending:
        if (each := pending.pop().node) and not each.name:
            each.name = f"{layer.name}/{each.kind.rpartition('.')[2]}"
            made.append(each)
            pending += filter(None, each.inputs)
    if made:
        max(made, key=lambda each: (_weight(each.kind), each.serial)).name = layer.name


def _weight(kind: str) -> int:
    if kind.endswith(("QuantizeLinear", "DequantizeLinear", "Cast", "Relu", "Clip", "Transpose", "Reshape")):
        return 0
    return 2 if any(word in kind for word in ("Conv", "Gemm", "MatMul", "LSTM", "GRU", "RNN")) else 1


def _several(results: Results) -> Sequence[Value]:
    return [results] if isinstance(results, Value) else results


def _widened(x: Value) -> Value:
    """Few of ONNX's operators take narrow integers, and layers compute float16 in float32."""
    if x.dtype.kind in "iuf" and x.dtype.itemsize < 4:
        return cast(x, np.float32 if x.dtype.kind == "f" else np.int32)
    return cast(x, np.int64) if x.dtype == np.uint32 else x
