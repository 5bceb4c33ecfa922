"""Writing layers down as a formula, with every rounding between them kept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from armlite import Tensor, TensorInfo, layers
from armlite.backends import Array, Layer
from armlite.layers import numerics
from armlite_cpu.fusion.formula import CLAMPING_OPERATIONS, OPERATIONS, TARGET_OPERATIONS, Formula, Node, Operand
from armlite_cpu.ir.types import F16, F32, I32, U8, Type
from armlite_cpu.lowering.views import View
from armlite_cpu.scheduling.addresses import Address, Argument, constant

PLAIN_TYPES = frozenset(map(np.dtype, ("f4", "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")))
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "is_nan", "is_inf")
_IN_FLOAT64 = (*_COMPARISONS, "add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "ceil", "round")
_PARAMETERS = {"leaky_relu": ("prelu", 1), "elu": ("elu", 1), "celu": ("celu", 1), "hard_sigmoid": ("hard_sigmoid", 2)}
_SPECIAL_UNARY = ("clamp", "selu", "not")


class Source(NamedTuple):
    """A tensor that a formula reads, with the shape by which it broadcasts."""

    address: Address
    type: Type
    shape: tuple[int, ...]
    pitch: int | None = None
    """The elements from one row of channels to the next, unless it is dense."""


class Steps(Struct, frozen=True):
    """A quantised result before its rounding, counted from its zero point."""

    node: int
    info: TensorInfo
    clamp: numerics.Clamp = numerics.NO_CLAMP
    reach: float = math.inf
    """A bound on its magnitude, if it is sure to be finite."""


Term = int | Steps


class BoundFormula(Struct, frozen=True):
    """A formula with the addresses that it works on."""

    formula: Formula
    output: Address
    numbers: Address
    operands: tuple[Address, ...]

    def arguments(self, *origin: int) -> list[Argument]:
        """The arguments for a kernel whose own index 0 is `origin`."""

        def moved(address: Address, operand: Operand) -> Address:
            return address + sum(at * stride for at, stride in zip(origin, operand.strides)) * operand.type.itemsize

        operands = map(moved, self.operands, self.formula.operands)
        return [moved(self.output, self.formula.output), self.numbers, *operands]


def plain_store(sums: Type, type: Type, output: Address, strides: tuple[int, ...]) -> BoundFormula:
    """The formula that stores a kernel's values as this type."""
    nodes = Node("seed", sums), Node("convert", type, (0,))
    return BoundFormula(Formula(nodes, (), Operand(type, strides)), output, output, ())


def refusal(layer: Layer) -> str | None:
    """Why a layer cannot be part of a formula."""
    descriptor = layer.descriptor
    for tensor in layer.inputs + layer.outputs:
        quantization = tensor.info.quantization
        if tensor.dtype == np.float16 and isinstance(descriptor, layers.Cast):
            continue
        if tensor.dtype == np.float64 and _takes_float64(layer):
            continue
        if tensor.dtype == np.complex64 and isinstance(descriptor, layers.Unary) and descriptor.op != "neg":
            return None
        if tensor.dtype not in PLAIN_TYPES or (quantization and tensor.dtype.itemsize > 2):
            return f"no {layer.type} kernel for {tensor.dtype}"
        if quantization and quantization.axis is not None:
            return "no kernel for activations with a scale for each channel"
    source = layer.inputs[0].info
    if isinstance(descriptor, layers.Unary):
        known = (
            descriptor.op in (*OPERATIONS, *CLAMPING_OPERATIONS, *_PARAMETERS, *_SPECIAL_UNARY)
            and not source.quantization
        )
    elif isinstance(descriptor, layers.Elementwise):
        known = descriptor.op in (*OPERATIONS, *TARGET_OPERATIONS)
        # The C library may round differently from NumPy, which 8-bit results would show.
        known = known and (descriptor.op not in ("pow", "atan2") or not source.quantization)
    else:
        known = isinstance(descriptor, layers.Select | layers.Cast | layers.Quantize | layers.Dequantize)
    return None if known else f"no kernel for {descriptor.label} of {source.dtype}"


def _takes_float64(layer: Layer) -> bool:
    """Models work out sizes and positions in it, which takes casts and plain arithmetic."""
    op = layer.descriptor
    if isinstance(op, layers.Elementwise):
        return op.op in _IN_FLOAT64 and op.clamp == numerics.NO_CLAMP
    if isinstance(op, layers.Cast):
        return op.dtype != np.float16  # by way of float32 it would be rounded twice
    return op.op in _IN_FLOAT64 if isinstance(op, layers.Unary) else isinstance(op, layers.Select)


class Expression:
    """A formula in the making. Nodes are known by their index."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: list[Source] = []
        self.terms: dict[Tensor, Term] = {}
        self.floats = F32
        """What the layer that is being added computes its float32 tensors in."""
        self._numbers: list[bytes] = []

    def apply(self, op: str, *arguments: int, type: Type | None = None) -> int:
        self.nodes.append(Node(op, type or (U8 if op in _COMPARISONS else self.nodes[arguments[-1]].type), arguments))
        return len(self.nodes) - 1

    def seed(self, type: Type) -> int:
        return self.apply("seed", type=type)

    def number(self, value: Any, type: Type = F32) -> int:
        """A scalar. It is an argument, so that layers which differ only in their scales share a kernel."""
        return self.apply("number", self._slot(value, type.dtype), type=type)

    def read(self, address: Address, type: Type, shape: Sequence[int], pitch: int | None = None) -> int:
        self.sources.append(Source(address, type, tuple(shape), pitch))
        return self.apply("operand", len(self.sources) - 1, type=type)

    def table(self, values: Array) -> int:
        """A constant that broadcasts against the result."""
        if (values == values.flat[0]).all():
            return self.number(values.flat[0], Type.of(values.dtype))
        return self.read(constant(values), Type.of(values.dtype), values.shape)

    def convert(self, node: int, type: Type) -> int:
        return node if self.nodes[node].type == type else self.apply("convert", node, type=type)

    def with_number(self, op: str, node: int, value: Any) -> int:
        return self.apply(op, node, self.number(value, self.nodes[node].type))

    def result(self, node: int, info: TensorInfo, clamp: numerics.Clamp, reach: float = math.inf) -> Term:
        """A layer's output from its value, or from its steps if it is quantised."""
        if info.quantization:
            return Steps(node, info, clamp, reach)
        for op, bound in zip(("clamp_below", "clamp_above"), clamp):
            if bound != (-math.inf if op == "clamp_below" else math.inf):
                if info.dtype.kind != "f":
                    bound = int(min(max(bound, np.iinfo(info.dtype).min), np.iinfo(info.dtype).max))
                node = self.with_number(op, node, bound)
        return node

    def add_layer(self, layer: Layer) -> None:
        """Every input must have an entry in `terms`."""
        descriptor, inputs, output = layer.descriptor, layer.inputs, layer.outputs[0].info
        term: Term
        if isinstance(descriptor, layers.Elementwise):
            term = self._binary(layer, descriptor)
        elif isinstance(descriptor, layers.Unary):
            term = self._unary(descriptor, self.stored(inputs[0]), output)
        elif isinstance(descriptor, layers.Quantize) and inputs[0].info.quantization:
            factor = numerics.multiplier(inputs[0].info.scale / output.scale)
            term = Steps(self.with_number("mul", self.centred(inputs[0]), factor), output, reach=65536 * float(factor))
        elif isinstance(descriptor, layers.Quantize):
            term = Steps(self.with_number("div", self.stored(inputs[0]), output.scale), output)
        elif isinstance(descriptor, layers.Dequantize):
            term = self.real(inputs[0])
        elif isinstance(descriptor, layers.Cast):
            term = self._cast(self.stored(inputs[0]), inputs[0].dtype, output.dtype)
        else:
            term = self.apply("select", *map(self.stored, inputs))
        self.terms[layer.outputs[0]] = term

    def centred(self, tensor: Tensor) -> int:
        """A quantised tensor's stored value less its zero point, as a float."""
        term = self.terms[tensor]
        if isinstance(term, Steps):
            return self.apply("round_small", self._clamped(term, exactly=True))
        return self.with_number("sub", self.convert(term, F32), tensor.info.zero_point)

    def real(self, tensor: Tensor) -> int:
        if not tensor.info.quantization:
            return self.stored(tensor)
        return self.with_number("mul", self.centred(tensor), tensor.info.scale)

    def stored(self, tensor: Tensor) -> int:
        term = self.terms[tensor]
        if not isinstance(term, Steps):
            return self.convert(term, self.floats) if tensor.dtype == np.float32 else term
        whole = self.with_number("add", self.convert(self.centred(tensor), I32), tensor.info.zero_point)
        return self.convert(whole, Type.of(tensor.dtype))

    def bind(
        self, tensor: Tensor, output: View, output_strides: Sequence[int], strides: Sequence[tuple[int, ...]]
    ) -> BoundFormula:
        """Finish with `tensor` as the result, given the strides of the output and of each source."""
        term, zero_point = self.terms[tensor], None
        if isinstance(term, Steps) and tensor.dtype.itemsize == 1:
            last, zero_point = self._clamped(term, exactly=False), self._slot(tensor.info.zero_point, np.int16)
        else:
            last = self.convert(self.stored(tensor) if isinstance(term, Steps) else term, output.type)
        operands = tuple(
            Operand(source.type, each, source.address.buffer.has_slack)
            for source, each in zip(self.sources, strides, strict=True)
        )
        stored = Operand(output.type, tuple(output_strides))
        formula = Formula(tuple(self.nodes[: last + 1]), operands, stored, zero_point)
        numbers = constant(np.frombuffer(b"".join(self._numbers), np.uint8))
        return BoundFormula(formula, output.address, numbers, tuple(source.address for source in self.sources))

    def _slot(self, value: Any, dtype: Any) -> int:
        with np.errstate(over="ignore"):
            self._numbers.append(np.array(value).astype(dtype).tobytes() * (8 // np.dtype(dtype).itemsize))
        return len(self._numbers) - 1

    def _clamped(self, steps: Steps, exactly: bool) -> int:
        """Unless `exactly`, a bound is left out where the saturating store will see to it."""
        node, info = steps.node, steps.info
        needed = exactly or not steps.reach < 2.0**30
        for op, bound, natural in zip(
            ("at_least", "clamp_above"), numerics.output_bounds(info, steps.clamp), numerics.output_bounds(info)
        ):
            if needed or bound != natural:
                node = self.with_number(op, node, bound - info.zero_point)
        return node

    def _binary(self, layer: Layer, descriptor: layers.Elementwise) -> Term:
        output, op = layer.outputs[0].info, descriptor.op
        if output.quantization and op in ("add", "sub", "mul"):
            a, b = map(self.centred, layer.inputs)
            factors, span = descriptor.multipliers(layer.input_infos, output), 65536.0
            if op == "mul":
                node, span = self.with_number("mul", self.apply("mul", a, b), factors[0]), span * span
            else:
                node = self.apply("add", self.with_number("mul", a, factors[0]), self.with_number("mul", b, factors[1]))
            return Steps(node, output, descriptor.clamp, span * float(np.abs(factors).sum()))
        node = self.apply(op, *map(self.real, layer.inputs))
        if output.quantization:
            node = self.with_number("div", node, output.scale)
        return self.result(node, output, descriptor.clamp)

    def _unary(self, descriptor: layers.Unary, x: int, output: TensorInfo) -> Term:
        if descriptor.op == "clamp":
            return self.result(x, output, (descriptor.alpha, descriptor.beta))
        if self.nodes[x].type.kind == "c":
            return self.apply("modulus" if descriptor.op == "abs" else descriptor.op, x, type=F32)
        if descriptor.op == "not":
            return self.with_number("xor", x, 1 if output.dtype == bool else -1)
        if descriptor.op == "selu":
            return self.with_number("mul", self.with_number("elu", x, descriptor.alpha), descriptor.beta)
        op, count = _PARAMETERS.get(descriptor.op, (descriptor.op, 0))
        return self.apply(
            op, x, *(self.number(each, self.floats) for each in (descriptor.alpha, descriptor.beta)[:count])
        )

    def _cast(self, x: int, source: np.dtype[Any], output: np.dtype[Any]) -> int:
        if source == np.float16:
            return self._cast(self.apply("from_half", x, type=F32), np.dtype(np.float32), output)
        if output == np.float16:
            return self.apply("to_half", self.convert(x, F32), type=F16)
        if output.kind == "b":
            return self.with_number("not_equal", x, 0)
        if source.kind == "f" and output.kind != "f":
            return self.apply("saturate", x, type=Type.of(output))
        return self.convert(x, Type.of(output))
