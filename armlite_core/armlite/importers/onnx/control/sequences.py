"""Sequences of tensors. Graphs hold none, so the importer keeps each as the tensors that it is made of."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from armlite.errors import ArmliteError, require
from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.dtypes import Type, numpy_type
from armlite.importers.onnx.node import Node
from armlite.importers.onnx.operators.packed import piece_sizes, position_in
from armlite.importers.onnx.registry import Flag, Lowering
from armlite.layers import Deferred
from armlite.layers.checks import axis_index
from armlite.tensor import MAX_RANK, Tensor

MOST_LISTED = 64
"""Up to this many items, splitting and mapping give each a tensor of its own."""


@dataclass(frozen=True)
class Items(ABC):
    """A sequence. Each form does what it can by itself, and leaves the rest to `Packed`, which can do everything."""

    dtype: Type
    parts: tuple[Tensor, ...]

    def with_parts(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, parts=tuple(map(change, self.parts)))

    @abstractmethod
    def packed(self, b: Builder) -> Packed: ...

    @abstractmethod
    def length(self, b: Builder) -> Tensor: ...

    @abstractmethod
    def item_rank(self) -> int:
        """That which its items are likely to have, or -1. It is checked in each run that relies on it."""

    def listed(self, b: Builder) -> Listed | None:
        """The same as a list, if its length is known."""
        return None

    def at(self, b: Builder, position: Tensor) -> Tensor:
        return b.onnx("armlite.Item", *self.packed(b).parts, position, rank=self.item_rank())


class Listed(Items):
    """The parts are the items."""

    def packed(self, b: Builder) -> Packed:
        if self.parts:
            return _packing(b, "armlite.Pack", *self.parts)
        return Packed(self.dtype, (b.constant([], self.dtype), b.constant(np.empty((0, MAX_RANK)))))

    def length(self, b: Builder) -> Tensor:
        return b.constant(len(self.parts))

    def item_rank(self) -> int:
        return _rank(self.parts[-1]) if self.parts else -1

    def listed(self, b: Builder) -> Listed:
        return self

    def at(self, b: Builder, position: Tensor) -> Tensor:
        return super().at(b, position) if position.value is None else self.parts[position_in(position, len(self.parts))]


@dataclass(frozen=True)
class Pieces(Items):
    """What SplitToSequence gives. The parts are its inputs."""

    axis: int
    keepdims: int

    def packed(self, b: Builder) -> Packed:
        return _packing(b, "armlite.PackPieces", *self.parts, axis=self.axis, keepdims=self.keepdims)

    def item_rank(self) -> int:
        return max(_rank(self.parts[0]) - (not self.keepdims and not self.parts[1:]), -1)

    def length(self, b: Builder) -> Tensor:
        return b.onnx("armlite.PieceCount", *self.parts, axis=self.axis)

    def listed(self, b: Builder) -> Listed | None:
        x, split = self.parts[0], self.parts[1] if self.parts[1:] else None
        total = x.shape[axis_index(self.axis, x.info.rank)] if x.info.ranked else None
        if total is None or (split and split.value is None) or (count := len(piece_sizes(total, split))) > MOST_LISTED:
            return None
        return Listed(self.dtype, tuple(self.at(b, b.constant(index)) for index in range(count)))

    def at(self, b: Builder, position: Tensor) -> Tensor:
        return b.onnx("armlite.Piece", position, *self.parts, axis=self.axis, keepdims=self.keepdims)


@dataclass(frozen=True)
class Packed(Items):
    """The parts are the values and the table that `operators.packed` describes."""

    rank: int = -1

    def item_rank(self) -> int:
        return self.rank

    def packed(self, b: Builder) -> Packed:
        return self

    def length(self, b: Builder) -> Tensor:
        return b.onnx("Gather", b.onnx("Shape", self.parts[1]), b.constant(0))


Value = Tensor | Items
"""What a name in a model stands for."""


def as_tensor(value: Value | None) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArmliteError("expected a tensor, not a sequence" if value else "an input is missing")
    return value


def _packing(b: Builder, kind: str, *inputs: Tensor | None, **attributes: int) -> Packed:
    values, table = b.add_node(b.graph, kind, b.opset, inputs, attributes, 2)
    return Packed(values.dtype, (values, table))


def _rank(item: Tensor) -> int:
    return item.info.rank if item.info.ranked else -1


def _require_type(dtype: Type, items: Sequence[Tensor]) -> None:
    for item in items:
        require(item.dtype == dtype, f"a sequence of {dtype} cannot hold {item.info}")


def empty(b: Builder, *, dtype: int = 1) -> Value:
    return Listed(numpy_type(dtype), ())


def construct(b: Builder, first: Tensor, *others: Tensor) -> Value:
    _require_type(first.dtype, others)
    return Listed(first.dtype, (first, *others))


def split_up(b: Builder, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    if split and split.value is not None and np.array_equal(split.value, 1):
        split = None  # PyTorch's `unbind` counts on `keepdims` here, as ONNX Runtime heeds it
    if split and _is_list_of_ones(b, split):  # as in PyTorch's `repeat_interleave`; a loop could not see their values
        return Pieces(x.dtype, (b.onnx("armlite.OneForEach", x, split, axis=axis),), axis, 1)
    return Pieces(x.dtype, (x, split) if split else (x,), axis, keepdims)


def _is_list_of_ones(b: Builder, split: Tensor) -> bool:
    """Whether it is so at whatever length it turns out to have."""
    layer = b.graph.producer(split)
    node = layer.descriptor.operator if layer and isinstance(layer.descriptor, Deferred) else None
    if not isinstance(node, Node) or node.kind != "ConstantOfShape" or split.shape != (None,):
        return False
    return np.array_equal(np.ravel(node.attributes.get("value", 0)), [1])


def length(b: Builder, items: Items) -> Value:
    return items.length(b)


def at(b: Builder, items: Items, position: Tensor) -> Value:
    return items.at(b, position)


def insert(b: Builder, items: Items, new: Tensor, position: Tensor | None = None) -> Value:
    _require_type(items.dtype, [new])
    if (position and position.value is None) or not (listed := items.listed(b)):
        longer = _packing(b, "armlite.Insert", *items.packed(b).parts, new, position)
        return replace(longer, rank=_rank(new) if new.info.ranked else items.item_rank())
    index = position_in(position, len(listed.parts), inserting=True) if position else len(listed.parts)
    return Listed(items.dtype, (*listed.parts[:index], new, *listed.parts[index:]))


def erase(b: Builder, items: Items, position: Tensor | None = None) -> Value:
    position = position or b.constant(-1)
    if position.value is None or not (listed := items.listed(b)):
        return replace(_packing(b, "armlite.Erase", *items.packed(b).parts, position), rank=items.item_rank())
    index = position_in(position, len(listed.parts))
    return Listed(items.dtype, listed.parts[:index] + listed.parts[index + 1 :])


def concatenate(b: Builder, items: Items, *, axis: int, new_axis: Flag = 0) -> Value:
    if not (listed := items.listed(b)):
        return b.onnx("armlite.Join", *items.packed(b).parts, axis=axis, new_axis=new_axis)
    require(listed.parts, "the sequence is empty")
    return b.onnx("Concat", *(b.unsqueeze(item, axis) if new_axis else item for item in listed.parts), axis=axis)


SEQUENCES = {
    "SequenceEmpty": Lowering(empty),
    "SequenceConstruct": Lowering(construct),
    "SplitToSequence": Lowering(split_up),
    "SequenceLength": Lowering(length),
    "SequenceAt": Lowering(at),
    "SequenceInsert": Lowering(insert),
    "SequenceErase": Lowering(erase),
    "ConcatFromSequence": Lowering(concatenate),
}


def lower_on_sequences(b: Builder, inputs: Sequence[Value | None], attributes: dict[str, int]) -> Value:
    """An operator of `SEQUENCES`, once its inputs prove to be what its parameters' annotations say."""
    lowering = SEQUENCES[b.kind]
    parameters = lowering.inputs
    if parameters and parameters[-1].kind == parameters[-1].VAR_POSITIONAL:
        parameters = parameters[:-1] + parameters[-1:] * (len(inputs) - len(parameters) + 1)
    require(len(inputs) <= len(parameters), f"takes at most {len(parameters)} inputs, not {len(inputs)}")
    for parameter, value in zip(parameters, [*inputs, *[None] * len(parameters)]):
        wanted = "a sequence" if parameter.annotation is Items else "a tensor"
        require(isinstance(value, parameter.annotation), f"the input {parameter.name!r} must be {wanted}")
    result: Value = lowering.function(b, *inputs, **attributes)
    return result
