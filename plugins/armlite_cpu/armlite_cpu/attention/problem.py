"""What both ways of attending share: the form of the layer, a call's arguments, and the arithmetic on scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.functions import exp_of_negative, tanh
from armlite_cpu.ir.kernel import ceil_div, round_up
from armlite_cpu.ir.types import F16, F32, I32, I64, U8, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

HALVINGS = 16
_LOWEST = float(np.finfo(np.float32).min)


class Layout(NamedTuple):
    """How a query, key, value or output lies in memory."""

    heads: int
    size: int
    heads_first: bool

    @property
    def pitch(self) -> int:
        """From one token to the next."""
        return self.size if self.heads_first else self.heads * self.size

    def start(self, item: Value, head: Value, tokens: Value) -> Value:
        return (item * tokens * self.heads + (head * tokens if self.heads_first else head)) * self.size


class MaskForm(NamedTuple):
    type: Type
    by_query: bool
    """Whether it has an entry for each query. Those then lie side by side."""


class Form(Struct, frozen=True):
    """All that the code depends on. No batch size or token count is among it."""

    dot: Dot
    block_dot: Dot
    """For many queries. If it is of half precision, so are query, key and value."""
    by_lane: bool
    """Whether a multiplication can take one lane of a vector at no cost."""
    result: Type
    query: Layout
    key: Layout
    value: Layout
    masks: tuple[MaskForm, ...]
    has_lengths: bool
    has_reach: bool
    align_end: bool
    capped: bool
    guard: str | None
    cached: Type
    """That of keys and values, which are read as they are stored."""

    @property
    def output(self) -> Layout:
        return self.query._replace(size=self.value.size)

    @property
    def group(self) -> int:
        return self.query.heads // self.key.heads

    @property
    def heads_at_once(self) -> int:
        """How many heads of one query take each key from the same register."""
        return ceil_div(self.group, ceil_div(self.group, 4))

    @property
    def width(self) -> int:
        """How many rows of scores are held at a time."""
        return 2 * self.block_dot.lanes

    @property
    def padded_size(self) -> int:
        return max(self.key.size, self.value.size) + self.dot.lanes


class Mask(NamedTuple):
    form: MaskForm
    start: Pointer
    item_stride: Value
    head_stride: Value
    key_stride: Value

    def at(self, item: Value, head: Value, query: Value) -> Pointer:
        """The entry for the first key."""
        return self.start + item * self.item_stride + head * self.head_stride + (query if self.form.by_query else 0)


class Problem:
    """A call's arguments after the range of its items, seen from one item of the batch."""

    def __init__(self, b: Builder, target: Target, form: Form) -> None:
        self.b, self._target, self.form = b, target, form
        self.queries, self.keys, self._room, self.before, self.after = (b.integer() for _ in range(5))
        self._query, self._key, self._value = map(b.pointer, (form.block_dot.source, form.cached, form.cached))
        self._output, self._numbers, self.rows = map(b.pointer, (form.result, F32, F32))
        self.scores = self.rows + form.width * form.padded_size
        self.masks = [Mask(mask, b.pointer(mask.type), b.integer(), b.integer(), b.integer()) for mask in form.masks]
        self._lengths = b.pointer(I32) if form.has_lengths else None

    def enter(self, item: Value) -> None:
        self.item = item
        self.length = (self._lengths + item).load().to(I64).max(0).min(self.keys) if self._lengths else self.keys

    def query(self, head: Value) -> Pointer:
        return self._query + self.form.query.start(self.item, head, self.queries)

    def output(self, head: Value) -> Pointer:
        return self._output + self.form.output.start(self.item, head, self.queries)

    def key(self, head: Value) -> Pointer:
        """The keys that a query head attends to."""
        return self._key + self.form.key.start(self.item, head // self.form.group, self._room)

    def value(self, head: Value) -> Pointer:
        return self._value + self.form.value.start(self.item, head // self.form.group, self._room)

    def position(self, query: Value) -> Value:
        return query + self.length - self.queries if self.form.align_end else query

    def seen(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The start and the end of the keys that any query from the first to the last can see."""
        if not self.form.has_reach:
            return self.b.index(0), self.length
        low = (self.position(first) - self.before).max(0)
        return low, (self.position(last) + self.after + 1).min(self.length).max(low)

    def wide(self, values: Value) -> Value:
        return self._target.from_half(values) if values.type == F16.times(values.type.lanes) else values

    def as_factors(self, first: Pointer, layout: Layout, count: Value) -> tuple[Pointer, int]:
        """So many keys or values from the first on, and their pitch. Any to be widened replace the last ones."""
        if self.form.cached == self.form.block_dot.source:
            return first, layout.pitch
        lanes, rows = self.form.dot.lanes, self.scores + self.form.width * (self.keys + self.form.dot.lanes)
        pitch = round_up(layout.size, lanes)
        with self.b.loop(0, count) as token, self.b.loop(0, pitch, lanes) as at:
            (rows + token * pitch + at).store(self.wide((first + token * layout.pitch + at).load(lanes)))
        return rows, pitch

    def scale(self) -> Value:
        return self._numbers.load()

    def masked(self, scores: Value, entries: Callable[[int], Value]) -> Value:
        """Products, after the soft cap and the masks. `entries` loads from the mask of that number."""
        if self.form.capped:
            scores = tanh(scores) * (self._numbers + 1).load()
        for number, mask in enumerate(self.form.masks):
            entry = entries(number)
            scores = entry.differs(0).select(scores, (self._numbers + 2).load()) if mask.type == U8 else scores + entry
        return scores

    def peak(self, greatest: Value) -> Value:
        """What to subtract from the scores. Under a guard, minus infinity then gives a weight of 0 and not NaN."""
        return greatest.max(_LOWEST) if self.form.guard else greatest

    def weights(self, scores: Value, halvings: int = HALVINGS) -> Value:
        """From scores less their peak. They are kept small, so that a sum of the largest values does not overflow."""
        return exp_of_negative(scores, halvings)

    def share(self, total: Value, weights: Pointer, count: Index) -> Value:
        """What weights with this total must be multiplied by. Any that the guard turns to 0 are rewritten."""
        if not self.form.guard:
            return 1.0 / total
        if self.form.guard == "hidden":
            return total.equals(0.0).select(0.0, 1.0 / total)
        lanes, spoiled = total.type.lanes, total.differs(total)
        with self.b.when(spoiled.to(I32).fold(Value.max).differs(0)), self.b.loop(0, count, lanes) as at:
            (weights + at).store(spoiled.select(0.0, (weights + at).load(lanes)))
        return (total > 0.0).select(1.0 / total, 0.0)
