"""Writes small TFLite and Circle models, through the object API of the published schemas.

x, y = given(np.ones((1, 4), np.float32)), result("float32")
data = write(Graph([x], [y], [Op("ADD", [x, const(np.float32(2))], [y], fused_activation_function=1)]))
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite

SAME, VALID = 0, 1
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)

# The operators whose table of options is not simply named after them.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", *(f"REDUCE_{op}" for op in ("MAX", "MIN", "PROD", "ANY", "ALL"))), "Reducer"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), "Random"),
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}


@dataclass(eq=False)
class Tensor:
    dtype: str
    """A type's name in the schema, in lower case."""
    shape: tuple = ()
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    value: np.ndarray | None = None
    """A constant's contents, or what to feed an input."""
    is_constant: bool = False
    is_variable: bool = False
    name: str | None = None
    signature: tuple | None = None
    """The shape with -1 for the sizes that may vary."""
    fields: dict = field(default_factory=dict)
    """Further attributes of the schema's `TensorT`."""


def given(value, scale=None, zero_point=0, **more):
    """An input, with the array to feed it."""
    value = np.asarray(value)
    return Tensor(
        **{"dtype": value.dtype.name, "shape": value.shape} | more, scale=scale, zero_point=zero_point, value=value
    )


def const(value, scale=None, zero_point=0, **more):
    """A constant. Python's own integers become int32, and its floats float32."""
    if not isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value, np.float32 if np.asarray(value).dtype.kind == "f" and np.size(value) else np.int32)
    return given(value, scale, zero_point, is_constant=True, **more)


def result(dtype="float32", scale=None, zero_point=0, **more):
    """A tensor that an operator computes. Its shape may be left out."""
    return Tensor(dtype, scale=scale, zero_point=zero_point, **more)


def like(tensor, **more):
    return result(tensor.dtype, tensor.scale, tensor.zero_point, **more)


def variable(shape, dtype="float32", scale=None, zero_point=0):
    return Tensor(dtype, tuple(shape), scale, zero_point, is_variable=True)


class Op:
    """An operator. `None` is an absent input; bytes as `custom` make it a custom operator with those options."""

    def __init__(self, kind, inputs, outputs, *, intermediates=(), custom=None, **options):
        self.kind, self.inputs, self.outputs = kind, list(inputs), list(outputs)
        self.intermediates, self.custom, self.options = list(intermediates), custom, options


@dataclass
class Graph:
    inputs: list
    outputs: list
    operators: list

    @classmethod
    def around(cls, *operators):
        """The graph that is fed every `given` tensor of these operators, and gives the last one's outputs."""
        fed = [t for op in operators for t in op.inputs if t and t.value is not None and not t.is_constant]
        return cls(list(dict.fromkeys(fed)), operators[-1].outputs, list(operators))

    @property
    def feeds(self):
        return [tensor.value for tensor in self.inputs]


def write(*graphs, signatures=None, circle=False):
    """The bytes of a model. `signatures` maps a key to `(subgraph, {name: input}, {name: output})`."""
    return pack(assemble(*graphs, signatures=signatures, circle=circle), circle=circle)


def pack(model, circle=False):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"CIR0" if circle else b"TFL3")
    return bytes(builder.Output())


def assemble(*graphs, signatures=None, circle=False):
    """The schema's `ModelT`, for a test to change before it calls `pack`."""
    assembler = _Assembler(circle)
    assembler.graphs = list(graphs)
    indices = [assembler.add(graph) for graph in assembler.graphs]  # which grows by the graphs that options hold

    def names(subgraph, tensors):
        return [assembler.make("TensorMap", name=n, tensorIndex=indices[subgraph][t]) for n, t in tensors.items()]

    assembler.model.signatureDefs = [
        assembler.make("SignatureDef", signatureKey=key, subgraphIndex=at, inputs=names(at, a), outputs=names(at, b))
        for key, (at, a, b) in (signatures or {}).items()
    ]
    return assembler.model


class _Assembler:
    def __init__(self, circle):
        self.circle, self.codes, self.graphs = circle, [], []
        self.model = self.make("Model", version=0 if circle else 3, operatorCodes=[], subgraphs=[])
        self.model.buffers = [self.make("Buffer")]

    def find(self, table, name):
        return getattr(importlib.import_module(f"circle_schema.v0_10.circle.{table}") if self.circle else tflite, name)

    def make(self, table, /, **fields):
        made = self.find(table, f"{table}T")()
        known = {name.lower(): name for name in vars(made)}
        for name, value in fields.items():
            setattr(made, known[name.replace("_", "").lower()], value)
        return made

    def add(self, graph):
        used = [t for op in graph.operators for t in op.inputs + op.outputs + op.intermediates if t]
        index = {tensor: place for place, tensor in enumerate(dict.fromkeys([*graph.inputs, *used, *graph.outputs]))}

        def places(tensors):
            return [index.get(tensor, -1) for tensor in tensors]

        subgraph = self.make("SubGraph", inputs=places(graph.inputs), outputs=places(graph.outputs))
        subgraph.tensors = [self.tensor(tensor, place) for tensor, place in index.items()]
        subgraph.operators = [self.operator(operator, places) for operator in graph.operators]
        self.model.subgraphs.append(subgraph)
        return index

    def tensor(self, tensor, place):
        made = self.make("Tensor", name=tensor.name or f"t{place}", shape=list(tensor.shape), **tensor.fields)
        made.type = getattr(self.find("TensorType", "TensorType"), tensor.dtype.upper())
        made.isVariable, made.shapeSignature = tensor.is_variable, tensor.signature and list(tensor.signature)
        if tensor.is_constant:
            made.buffer = len(self.model.buffers)
            self.model.buffers.append(self.make("Buffer", data=np.frombuffer(tensor.value.tobytes(), np.uint8)))
        if tensor.scale is not None:
            scales = np.ravel(tensor.scale).astype(np.float32)
            zero_points = np.broadcast_to(tensor.zero_point, scales.shape).astype(np.int64)
            made.quantization = self.make("QuantizationParameters", scale=scales, zeroPoint=zero_points)
            made.quantization.quantizedDimension = tensor.axis
        return made

    def operator(self, op, places):
        if op.kind not in self.codes:
            self.codes.append(op.kind)
            code = getattr(self.find("BuiltinOperator", "BuiltinOperator"), op.kind if op.custom is None else "CUSTOM")
            entry = self.make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
            entry.version = 2 if op.kind == "BROADCAST_TO" else 1  # LiteRT has no first version of it
            entry.customCode = None if op.custom is None else op.kind
            self.model.operatorCodes.append(entry)
        made = self.make("Operator", opcodeIndex=self.codes.index(op.kind), inputs=places(op.inputs))
        made.outputs, made.intermediates = places(op.outputs), places(op.intermediates) or None
        made.customOptions = list(op.custom) if op.custom else None
        if op.options:
            second = op.kind.startswith("STABLEHLO") or op.kind == "REDUCE_WINDOW"
            field = "builtinOptions2" if second else "builtinOptions"
            union = self.find(*[f"B{field[1:]}"] * 2)
            wanted = f"{_OPTIONS.get(op.kind, op.kind)}options".replace("_", "").lower()
            table = next(name for name in vars(union) if name.lower() == wanted)
            setattr(made, f"{field}Type", getattr(union, table))
            setattr(made, field, self.make(table, **{name: self.option(v) for name, v in op.options.items()}))
        return made

    def option(self, value):
        """A graph stands for its index."""
        if not isinstance(value, Graph):
            return value
        self.graphs.append(value)
        return len(self.graphs) - 1
