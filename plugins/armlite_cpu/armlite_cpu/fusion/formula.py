"""Formulas: element-by-element work as data. One is a kernel's whole job, or the epilogue on its sums."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from armlite_cpu.ir import functions
from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.types import F16, F32, F64, I16, I64, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target


class Node(NamedTuple):
    """`op` of earlier nodes. "seed" is the kernel's own value; "operand" and "number" take a position instead."""

    op: str
    type: Type
    arguments: tuple[int, ...] = ()


class Operand(NamedTuple):
    """A tensor, with a stride in elements for each of the kernel's axes. The last stride is 1 or 0."""

    type: Type
    strides: tuple[int, ...]
    has_slack: bool = True
    """Otherwise it is a caller's array, of which only the lanes that exist are read."""


class Formula(Struct, frozen=True):
    """The last node is stored. Its arguments are the output, the eight-byte numbers, and then each operand."""

    nodes: tuple[Node, ...]
    operands: tuple[Operand, ...]
    output: Operand
    zero_point: int | None = None
    """For an 8-bit quantised output: the number that holds its zero point. The last node is then in steps."""

    def lanes(self, target: Target) -> int:
        """How many values fill a vector, at the narrowest precision that it works in."""
        is_half = target.has_half and self.zero_point is None and any(node.type == F16 for node in self.nodes)
        return target.lanes * (2 if is_half else 1)


class Place(Struct, frozen=True):
    """One vector's worth of output: how far it is from a site's origin, and how many of its lanes exist."""

    offset: tuple[int, ...]
    count: int
    seed: Value | None = None


def _saturate(x: Value, type: Type) -> Value:
    result = type.times(x.type.lanes)
    return x.code.call(f"llvm.fpto{'s' if type.kind == 'i' else 'u'}i.sat.{result.suffix}.{x.type.suffix}", result, x)


def _divide(a: Value, b: Value) -> Value:
    if a.type.kind == "f":
        return a / b
    # Dividing by 0, or the lowest number by -1, would trap.
    negates = b.equals(-1) if a.type.kind == "i" else b.equals(0)
    return b.equals(0).select(0, negates.select(-a, a // (b.equals(0) | negates).select(1, b)))


def _remainder(a: Value, b: Value) -> Value:
    return a % b if a.type.kind == "f" else b.equals(0).select(0, a - _divide(a, b) * b)


def _rounds_down(remainder: Value, b: Value) -> Value:
    """Whether flooring gives one less than truncating."""
    return remainder.differs(0) & ((remainder < 0) ^ (b < 0))


def _floor_divide(a: Value, b: Value) -> Value:
    if a.type.kind == "f":
        return (a / b).intrinsic("floor")
    return _divide(a, b) - _rounds_down(_remainder(a, b), b).to(a.type.element)


def _floor_remainder(a: Value, b: Value) -> Value:
    remainder = _remainder(a, b)
    return _rounds_down(remainder, b).select(remainder + b, remainder)


def _power(base: Value, exponent: Value) -> Value:
    if base.type.kind == "f":
        return base.intrinsic("pow", exponent)
    b = base.code
    assert isinstance(b, Builder)
    is_negative = exponent < 0  # then only 1 and -1 have a whole power
    result = b.variable((is_negative & _absolute(base).differs(1)).select(0, base.like(1)))
    square, bits = b.variable(base), b.variable(is_negative.select(exponent & 1, exponent))
    with b.forever() as done:
        b.leave(done, bits.value.fold(operator.or_).equals(0))
        result.value = (bits.value & 1).differs(0).select(result.value * square.value, result.value)
        square.value *= square.value
        bits.value >>= 1
    return result.value


def _shift_left(x: Value, count: Value) -> Value:
    return count.within(x.type.bits).select(x << (count & (x.type.bits - 1)), 0)


def _shift_right(x: Value, count: Value) -> Value:
    return count.within(x.type.bits).select(x >> (count & (x.type.bits - 1)), (x < 0).select(-1, x.like(0)))


def _absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.type.kind == "f" else (x < 0).select(-x, x)


def _clamp(target: Target, x: Value, low: float, high: float) -> Value:
    return target.clamp_above(target.clamp_below(x, x.like(low)), x.like(high))


def _hard_sigmoid(target: Target, x: Value, slope: Value | float, offset: Value | float) -> Value:
    return _clamp(target, x.mul_add(slope, offset), 0.0, 1.0)


def _logistic_divisor(target: Target, x: Value, far_tail: bool) -> Value:
    return functions.logistic_divisor(_clamp(target, x, *functions.logistic_range(x.type)), far_tail)


def _elu(x: Value, scale: Value) -> Value:
    return (x < 0.0).select(functions.expm1_of_negative(x.min(0.0)) * scale, x)


def _part(x: Value, which: int) -> Value:
    """The real or the imaginary part of complex numbers."""
    return x.bitcast(F32).shuffle(range(which, 2 * x.type.lanes, 2))


def _modulus(x: Value) -> Value:
    real, imaginary = (_part(x, which).to(F64) for which in (0, 1))  # their squares may not fit float32
    infinite = _absolute(real).equals(math.inf) | _absolute(imaginary).equals(math.inf)
    return infinite.select(math.inf, (real * real + imaginary * imaginary).intrinsic("sqrt")).to(F32)


def _flag(test: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: test(*values).to(U8)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "floor_div": _floor_divide,
    "fmod": _remainder,
    "floor_mod": _floor_remainder,
    "pow": _power,
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "prelu": lambda x, slope: (x < 0).select(x * slope, x),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "equal": _flag(Value.equals),
    "not_equal": _flag(Value.differs),
    "less": _flag(operator.lt),
    "less_equal": _flag(operator.le),
    "greater": _flag(operator.gt),
    "greater_equal": _flag(operator.ge),
    "select": lambda flag, a, b: flag.differs(0).select(a, b),
    "neg": operator.neg,
    "abs": _absolute,
    "real": lambda x: _part(x, 0),
    "imag": lambda x: _part(x, 1),
    "modulus": _modulus,
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
    "round": _intrinsic("rint"),
    "is_nan": _flag(lambda x: x.differs(x)),
    "is_inf": _flag(lambda x: _absolute(x).equals(math.inf)),
    "elu": _elu,
    "celu": lambda x, scale: x.max(0.0) + (functions.expm1(x / scale) * scale).min(0.0),
    "softsign": lambda x: x / (_absolute(x) + 1.0),
    "mish": lambda x: x * functions.tanh(functions.softplus(x)),
    **{name: getattr(functions, name) for name in ("exp", "log", "tanh", "erf", "softplus")},
    **{name: getattr(functions, name) for name in ("gelu", "gelu_tanh", "sin", "cos", "asinh", "acosh", "atanh")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil")},
    # These call the C library for each lane, as a float power does, which still beats a return to Python.
    **{name: _intrinsic(name) for name in ("atan2", "tan", "asin", "acos", "atan", "sinh", "cosh")},
}
CLAMPING_OPERATIONS: dict[str, Callable[..., Value]] = {
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda target, x: x * _hard_sigmoid(target, x, 1 / 6, 0.5),
    "logistic": lambda target, x: 1.0 / _logistic_divisor(target, x, far_tail=True),
    "silu": lambda target, x: x / _logistic_divisor(target, x, far_tail=False),
}
"""These take the target first."""
TARGET_OPERATIONS = (
    "from_half",
    "to_half",
    "maximum",
    "minimum",
    "clamp_below",
    "clamp_above",
    "at_least",
    "round_small",
)


class FormulaCode:
    """A formula within a kernel that is being built. Making one takes the formula's arguments."""

    def __init__(self, b: Builder, target: Target, formula: Formula, lanes: int | None = None) -> None:
        self._target, self._formula, self._lanes = target, formula, lanes or target.lanes
        b.factor_register = target.lane_register
        self._output, self._numbers = b.pointer(formula.output.type), b.pointer(I64)
        self._operands = [b.pointer(operand.type) for operand in formula.operands]

    def store(self, origin: Sequence[Index], places: Sequence[Place]) -> None:
        """Compute and store the places, whose offsets count from `origin`."""
        formula, lanes = self._formula, self._lanes
        output = _moved(self._output, formula.output, origin)
        operands = [_moved(pointer, operand, origin) for pointer, operand in zip(self._operands, formula.operands)]
        batch = 1 if formula.zero_point is None else 4
        loaded: dict[tuple[object, ...], Value] = {}
        for first in range(0, len(places), batch):
            group = places[first : first + batch]
            results = [self._evaluate(place, operands, loaded) for place in group]
            if formula.zero_point is None:
                _moved(output, formula.output, group[0].offset).store(results[0], group[0].count)
                continue
            packed = self._target.narrow(results, (self._numbers + formula.zero_point).cast(I16), formula.output.type)
            for start, offset, count in _runs(group, lanes, formula.output):
                (output + offset).store(packed.part(start, count))

    def prefetch(self, origin: Sequence[Index], rows: int, columns: int) -> None:
        """Ask for the lines of whole matrices that storing a tile will read and write."""
        formula = self._formula
        for pointer, operand in zip((*self._operands, self._output), (*formula.operands, formula.output)):
            if all(stride != 0 for stride in operand.strides):
                corner = _moved(pointer, operand, origin)
                for offset in itertools.product(range(rows), range(0, columns, 64 // operand.type.itemsize)):
                    (corner + _offset(operand, offset)).prefetch()

    def _evaluate(self, place: Place, operands: Sequence[Pointer], loaded: dict[tuple[object, ...], Value]) -> Value:
        values: list[Value] = []
        for node in self._formula.nodes:
            if node.op == "seed":
                assert place.seed is not None
                values.append(place.seed)
            elif node.op in ("number", "operand"):
                values.append(self._load(node, place, operands, loaded))
            else:
                values.append(self._apply(node, [values[index] for index in node.arguments]))
        return values[-1]

    def _load(
        self, node: Node, place: Place, operands: Sequence[Pointer], loaded: dict[tuple[object, ...], Value]
    ) -> Value:
        (position,), lanes = node.arguments, self._lanes
        if node.op == "number":
            pointer, offset, count = (self._numbers + position).cast(node.type), 0, 1
        else:
            operand = self._formula.operands[position]
            pointer, offset = operands[position], _offset(operand, place.offset)
            count = 1 if not operand.strides[-1] else lanes if operand.has_slack else place.count
        if (key := (node, offset, count)) not in loaded:
            value = (pointer + offset).load(count)
            loaded[key] = value.splat(lanes) if count == 1 else value.shuffle(lane % count for lane in range(lanes))
        return loaded[key]

    def _apply(self, node: Node, arguments: Sequence[Value]) -> Value:
        if node.op == "convert":
            return arguments[0].to(node.type)
        if node.op == "saturate":
            return _saturate(arguments[0], node.type)
        if node.op in CLAMPING_OPERATIONS:
            return CLAMPING_OPERATIONS[node.op](self._target, *arguments)
        function = getattr(self._target, node.op) if node.op in TARGET_OPERATIONS else OPERATIONS[node.op]
        result: Value = function(*arguments)
        return result


def _offset(operand: Operand, index: Sequence[int]) -> int:
    return sum(map(operator.mul, index, operand.strides))


def _moved(pointer: Pointer, operand: Operand, index: Sequence[Index]) -> Pointer:
    for position, stride in zip(index, operand.strides, strict=True):
        if stride:
            pointer += position if stride == 1 else position * stride
    return pointer


def _runs(places: Sequence[Place], lanes: int, output: Operand) -> list[tuple[int, int, int]]:
    """The first lane, offset and length of each store, with whole neighbours in memory merged."""
    runs: list[tuple[int, int, int]] = []
    for index, place in enumerate(places):
        start, offset = index * lanes, _offset(output, place.offset)
        if runs and (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]) == (start, offset):
            runs[-1] = (*runs[-1][:2], runs[-1][2] + place.count)
        else:
            runs.append((start, offset, place.count))
    return runs
