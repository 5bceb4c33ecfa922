"""Compiling sizes to instructions, each of which runs as early, and so as seldom, as its operands allow."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from armlite import ArmliteError
from armlite.native import Base
from armlite.sizes import Atom, Dim, Symbol, from_terms
from armlite_cpu.native.bytecode import Op

Instruction = tuple[int, int, int, int]

SETUP, SHARE = 1 << 30, 1 << 31
"""The last two moments: just before a step, and within each of its shares. Earlier ones count up from 0."""
_OPS = {"floor": Op.FLOOR, "min": Op.MIN, "max": Op.MAX}
_LARGEST = (1 << 63) - 1


class Word(NamedTuple):
    moment: int
    """When it has its value."""
    operand: int


class Arithmetic:
    """The program's words and instructions, as they grow. Blocks follow the header; other words go before it."""

    def __init__(self) -> None:
        self.blocks: list[int] = []
        self.before: list[int] = []
        self.bases: dict[int, int] = {}
        self.code: defaultdict[int, list[Instruction]] = defaultdict(list)
        """For each moment."""
        self.block = 0
        """Where the block of the step at hand starts."""
        self._words: dict[Hashable, Word] = {}
        self._numbers: dict[Word, tuple[int, int]] = {}
        self._passing: list[Hashable] = []

    def variable(self, moment: int, number: int = 0, base: int = Base.NOTHING) -> Word:
        if moment == SHARE:
            return self.in_block(self.cell())
        self.before.append(number)
        if base:
            self.bases[-len(self.before)] = base
        return Word(moment, -2 * len(self.before))

    def cell(self, number: int = 0, base: int = Base.NOTHING) -> int:
        """The place of a new word at the end of the block."""
        if base:
            self.bases[len(self.blocks)] = base
        self.blocks.append(number)
        return len(self.blocks) - 1

    def in_block(self, place: int) -> Word:
        return Word(SHARE, 2 * (place - self.block) + 1)

    def number(self, number: int, base: int = Base.NOTHING) -> Word:
        if (number, base) not in self._words:
            if abs(number) > _LARGEST:
                raise ArmliteError(f"a size of {number} is too large to compute with")
            self._words[number, base] = word = self.variable(0, number, base)
            self._numbers[word] = number, base
        return self._words[number, base]

    def name(self, key: Hashable, word: Word) -> Word:
        self._words[key] = word
        if word.moment >= SETUP:
            self._passing.append(key)
        return word

    def size(self, size: int) -> Word:
        if not isinstance(size, Dim):
            return self.number(int(size))
        return self._words.get(size) or self.name(size, self._fold(Op.ADD, self.terms(size)))

    def terms(self, size: int) -> list[Word]:
        """Words that add up to the size."""
        if not isinstance(size, Dim):
            return [self.number(int(size))] if size else []
        if known := self._words.get(size):
            return [known]
        return [
            self._fold(Op.MUL, [*map(self._atom, atoms), *([self.number(factor)] if factor != 1 or not atoms else ())])
            for atoms, factor in size.terms.items()
        ]

    def apply(self, op: Op, a: Word, b: Word) -> Word:
        if known := self._words.get((op, a, b)):
            return known
        if op == Op.ADD and a in self._numbers and b in self._numbers:  # no more than one of them is an address
            return self.number(*map(operator.add, self._numbers[a], self._numbers[b]))
        result = self.variable(max(a.moment, b.moment))
        self.code[result.moment].append((op, result.operand, a.operand, b.operand))
        return self.name((op, a, b), result)

    def store(self, place: int, terms: Iterable[Word]) -> None:
        """Keep a word of the block at the sum of the terms."""
        *others, last = sorted(terms)
        rest = self._fold(Op.ADD, others) if others else self.number(0)
        target = self.in_block(place).operand if last.moment == SHARE else 2 * place
        self.code[last.moment].append((Op.ADD, target, rest.operand, last.operand))

    @contextmanager
    def passing(self) -> Iterator[None]:
        """What is computed for a step, or under a condition, cannot be relied on afterwards."""
        count = len(self._passing)
        yield
        for key in self._passing[count:]:
            del self._words[key]
        del self._passing[count:]

    def _fold(self, op: Op, words: Iterable[Word]) -> Word:
        return functools.reduce(functools.partial(self.apply, op), sorted(words))

    def _atom(self, atom: Atom) -> Word:
        if known := self._words.get(atom):
            return known
        if isinstance(atom, Symbol):
            raise ArmliteError(f"the size {atom.name} is needed before it is known")
        op, (a, b) = _OPS[atom.op], map(from_terms, atom.arguments)
        if op == Op.FLOOR and not isinstance(b, Dim) and b.bit_count() == 1:
            op, b = Op.SHIFT, b.bit_length() - 1
        return self.name(atom, self.apply(op, self.size(a), self.size(b)))
