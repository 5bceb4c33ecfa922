"""Computing on small tensors of open sizes while a graph is traced, as constants are folded."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.graph import Graph, Layer
from armlite.layers.elementwise import COMPARISONS
from armlite.layers.numerics import NO_CLAMP
from armlite.layers.shapes import size_tensor
from armlite.sizes import Dim, agree, greatest, least, surely_at_least, symbols_in
from armlite.tensor import Array, Tensor

MOST_ENTRIES = 64
_MOST_COMPARED = 8
_VASTEST = 1 << 62
"""Guards are worked out in 64 bits."""
MOVERS = (layers.Reshape, layers.Transpose, layers.Slice, layers.Concat, layers.Split, layers.Broadcast, layers.Tile)
_EXACT: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "minimum": least,
    "maximum": greatest,
}
"""These mean the same for floats that are whole numbers."""
_DIVISIONS: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(("div", "floor_div"), operator.floordiv),
    **dict.fromkeys(("fmod", "floor_mod"), operator.mod),
}
_TOTALS = {"sum": operator.add, "prod": operator.mul, "min": least, "max": greatest}


def is_small(tensor: Tensor) -> bool:
    return tensor.info.is_fixed and tensor.info.size <= MOST_ENTRIES and not tensor.info.quantization


def computed_sizes(graph: Graph, layer: Layer, is_needed: bool = False) -> tuple[Tensor, ...] | None:
    """The outputs, for a layer of constants and open sizes whose results are again such.

    If they are needed as sizes, one from data is taken not to be the -1 that exporters test for.
    """
    if not all(map(is_small, layer.outputs)):
        return None
    results: Sequence[Any] | None
    if is_needed or any(tensor.entries is not None for tensor in layer.inputs):
        arrays = [array for tensor in layer.inputs if (array := _whole_numbers(tensor)) is not None]
        is_known = len(arrays) == len(layer.inputs) and not layer.descriptor.symbols
        results = _compute(layer, arrays, is_needed) if is_known else None
    else:
        results = _rounded(graph, layer)
    if results is None:
        return None
    lists = [np.asarray(result, object).ravel().tolist() for result in results]
    pairs = () if isinstance(layer.descriptor, MOVERS) else zip(lists, layer.outputs)
    if not all(_fits(value, tensor.dtype) for values, tensor in pairs for value in values):
        return None
    outer, graph.scope = graph.scope, layer.name
    outputs = tuple(size_tensor(graph, values, t.info.sizes, t.dtype) for values, t in zip(lists, layer.outputs))
    graph.scope = outer
    return outputs


def range_length(layer: Layer) -> int | None:
    """For a `Range` whose ends follow from sizes."""
    start, limit, step = (None if array is None else array.item() for array in map(_whole_numbers, layer.inputs))
    if start is None or limit is None or type(step) is not int or not step:
        return None
    if layer.outputs[0].dtype.kind == "f" and (abs(step) != 1 or not _fits(limit - start, layer.outputs[0].dtype)):
        return None
    return greatest(-((start - limit) // step), 0)


def _whole_numbers(tensor: Tensor) -> Array | None:
    value = tensor.value
    if value is None or value.size > MOST_ENTRIES or tensor.info.quantization or value.dtype.kind == "c":
        return tensor.entries
    if value.dtype.kind == "f":
        value = value.astype(np.float64)  # a half cannot hold the bound
        is_whole = (np.abs(value) < 2.0**53) & (value == np.rint(value)) & ((value != 0) | ~np.signbit(value))
        return value.astype(np.int64).astype(object) if is_whole.all() else None
    return value.astype(object)


def _fits(value: int, dtype: np.dtype[Any]) -> bool:
    """Whether the type holds the number exactly."""
    if dtype.kind == "b":
        return isinstance(value, bool)
    if dtype.kind == "f":
        return abs(value) <= 2 << np.finfo(dtype).nmant
    if dtype.kind not in "iu":
        return False
    room = _VASTEST if isinstance(value, Dim) else math.inf
    return max(np.iinfo(dtype).min, -room) <= value <= min(np.iinfo(dtype).max, room)


def _rounded(graph: Graph, layer: Layer) -> Sequence[Any] | None:
    """For a layer that rounds a float quotient of sizes, or a product with a binary fraction such as 0.5.

    While the type has a bit to spare for the numerator, the float cannot have been rounded onto a whole number.
    """
    descriptor = layer.descriptor
    is_up = isinstance(descriptor, layers.Unary) and descriptor.op == "ceil"
    is_down = isinstance(descriptor, layers.Unary) and descriptor.op == "floor"
    if not (is_up or is_down or (isinstance(descriptor, layers.Cast) and descriptor.dtype.kind in "iu")):
        return None
    source, dtype = graph.producer(layer.inputs[0]), layer.inputs[0].dtype
    if not (source and dtype.kind == "f" and isinstance(source.descriptor, layers.Elementwise)):
        return None
    op, (sizes, by) = source.descriptor.op, source.inputs
    if op == "mul" and sizes.entries is None:
        sizes, by = by, sizes
    if op not in ("mul", "div") or source.descriptor.clamp != NO_CLAMP or sizes.entries is None or by.value is None:
        return None
    results = []
    for size, number in np.broadcast(sizes.entries, by.value):
        top, bottom = float(number).as_integer_ratio()[:: 1 if op == "mul" else -1] if 0 < number < 2**16 else (0, 0)
        if not (0 < top <= 256 and 0 < bottom < 2**16 and size >= 0 and _fits(2 * top * size, dtype)):
            return None
        results.append(-(-top * size // bottom) if is_up else top * size // bottom)
    return [results]


def _compute(layer: Layer, arrays: list[Array], is_needed: bool) -> Sequence[Any] | None:
    descriptor, (first, *others) = layer.descriptor, layer.inputs
    is_integer = first.dtype.kind in "iu"
    if isinstance(descriptor, MOVERS):
        return descriptor.evaluate(arrays, layer.input_infos, layer.output_infos)
    if isinstance(descriptor, layers.Gather) and others[0].value is not None:
        return descriptor.evaluate([arrays[0], others[0].value], layer.input_infos, layer.output_infos)
    if isinstance(descriptor, layers.Select) and first.value is not None:
        return [np.where(first.value, *arrays[1:])]
    if isinstance(descriptor, layers.Cast):
        return arrays
    if isinstance(descriptor, layers.Unary) and descriptor.op in ("floor", "ceil", "round"):
        return arrays
    if isinstance(descriptor, layers.Unary) and descriptor.op in ("neg", "abs") and is_integer:
        return [np.frompyfunc(getattr(operator, descriptor.op), 1, 1)(arrays[0])]
    if isinstance(descriptor, layers.Reduce) and descriptor.op in _TOTALS and is_integer:
        is_total = layer.outputs[0].info.size == 1 and arrays[0].size
        return [functools.reduce(_TOTALS[descriptor.op], arrays[0].flat)] if is_total else None
    if isinstance(descriptor, layers.Elementwise) and descriptor.clamp == NO_CLAMP:
        pairs = list(zip(*(array.flat for array in np.broadcast_arrays(*arrays))))
        if descriptor.op in COMPARISONS and not _is_worth_guards(
            [(a, b) for a, b in pairs if not is_needed or b != -1]
        ):
            return None
        results = [_binary(descriptor.op, a, b, is_integer) for a, b in pairs]
        return None if None in results else [results]
    return None


def _binary(op: str, a: int, b: int, is_integer: bool) -> int | None:
    if op in COMPARISONS:
        return _compare(op, a, b)
    if op in _EXACT:
        return _EXACT[op](a, b)
    if op == "mul" and (is_integer or (surely_at_least(a, 0) and surely_at_least(b, 0))):  # no float is to be -0
        return a * b
    if op in _DIVISIONS and is_integer and b > 0:
        return _DIVISIONS[op](a, b) if op.startswith("floor") or a >= 0 else -_DIVISIONS[op](-a, b)
    if op == "div" and not is_integer and b and a % b == 0 and a >= 0 and b > 0:
        return a // b
    return None


def _is_worth_guards(pairs: Sequence[tuple[int, int]]) -> bool:
    """Sizes of inputs are compared with a guard, which settles the branches that follow. Those from data are not."""
    unsure = [(a, b) for a, b in pairs if not (a == b or surely_at_least(a, b + 1) or surely_at_least(b, a + 1))]
    return len(unsure) <= _MOST_COMPARED and not any(symbol.from_data for symbol in symbols_in(tuple(unsure)))


def _compare(op: str, a: int, b: int) -> bool:
    if op in ("equal", "not_equal"):
        return (not (a > b or a < b) and agree(a, b)) == (op == "equal")  # `agree` alone would trust a guess
    return {"less": b - a - 1, "less_equal": b - a, "greater": a - b - 1, "greater_equal": a - b}[op] >= 0
