"""Kernels that draw random values, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.functions import polynomial
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.shuffles import interleave
from armlite_cpu.ir.types import F16, F32, F64, I32, I64, U32, U64, Type
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target

BATCH = 64
_PHILOX = {
    32: ((0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)),
    64: ((0xD2E7470EE14C6C93, 0xCA5A826395121157), (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)),
}
"""For each width of word, the two multipliers, and what the two keys grow by in a round."""
_THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA
_ROUNDER = 1.5 * 2**52  # adding this to a float64 leaves its nearest integer in the low bits


class Advance(Kernel, frozen=True):
    """Copies `length` int64s, and adds to the one at `place`. Its arguments are the source, the output and the sum."""

    length: int
    place: int

    def emit(self, b: Builder, target: Target) -> None:
        source, output, amount = b.pointer(I64), b.pointer(I64), b.integer()
        for index in range(self.length):
            (output + index).store((source + index).load() + (amount if index == self.place else 0))


class DrawFloats(Kernel, frozen=True):
    """Its arguments are those of `_batches`, and the addresses of the key and of the number of the draw."""

    type: Type
    is_normal: bool

    def emit(self, b: Builder, target: Target) -> None:
        word = U64 if self.type == F64 else U32
        bits, blocks, lanes = b.array(word, BATCH), BATCH * word.bits // 256, target.lanes
        for batch, output in _batches(b, self.type):
            key, draw, zero = b.pointer(U64), b.pointer(U64).load(), b.constant(U64, 0)
            with b.loop(0, blocks) as block:
                counter = [(batch * blocks + block + 1).to(U64), zero, zero, draw]
                for index, value in enumerate(_philox(counter, [key.load(), (key + 1).load()])):
                    (bits.cast(U64) + block * 4 + index).store(value)
            with b.loop(0, BATCH, lanes) as at:
                values = self._floats((bits + at).load(lanes))
                (output + at).store(target.to_half(values) if self.type == F16 else values)

    def _floats(self, bits: Value) -> Value:
        real, lanes = F64 if self.type == F64 else F32, bits.type.lanes
        digits = np.finfo((real if self.is_normal else self.type).dtype).nmant + 1
        fractions = (bits >> (real.bits - digits)).to(Type("i", real.bits)).to(real) * 2.0**-digits
        if not self.is_normal:
            return fractions
        first, second = (fractions.shuffle(range(which, lanes, 2)).to(F64) for which in (0, 1))
        radius = (_log(1.0 - first) * -2.0).intrinsic("sqrt")
        x, y = ((radius * part).to(real) for part in _on_circle(second))
        return x.shuffle((lane // 2 + lane % 2 * (lanes // 2) for lane in range(lanes)), y)


class DrawBits(Kernel, frozen=True):
    """Its arguments are those of `_batches`, and the addresses of the generator and of its counter's upper half."""

    algorithm: str

    @property
    def block(self) -> int:
        """The words that each value of the counter gives."""
        return 4 if self.algorithm == "philox" else 2

    def emit(self, b: Builder, target: Target) -> None:
        lanes, blocks = target.lanes, BATCH // self.block
        for batch, output in _batches(b, U32):
            generator, upper = b.pointer(U64), b.pointer(U64)
            key, start = _halves(generator.broadcast(lanes)), (generator + 1).load() + batch * blocks
            with b.loop(0, blocks, lanes) as block:
                counter = _halves(b.constant(U64.times(lanes), range(lanes)) + (start + block))
                if self.algorithm == "philox":
                    words = _philox(counter + _halves(upper.broadcast(lanes)), key)
                else:
                    words = _threefry(counter, key)
                for index, vector in enumerate(interleave(words, lanes)):
                    (output + block * self.block + index * lanes).store(vector)


def _batches(b: Builder, type: Type) -> Iterator[tuple[Value, Pointer]]:
    """Yields a batch's number, and where to store all of it, even if the output ends within it.

    It takes four arguments: the first and the end batch, the number of values, and the output.
    """
    first, end, count, output = b.integer(), b.integer(), b.integer(), b.pointer(type)
    spare = b.array(type, BATCH)
    with b.loop(first, end) as batch:
        own, left = output + batch * BATCH, count - batch * BATCH
        yield batch, spare.where(left < BATCH, own)
        with b.when(left < BATCH), b.loop(0, left) as at:
            (own + at).store((spare + at).load())


def _halves(words: Value) -> list[Value]:
    """The low bits and the high bits."""
    half = Type("u", words.type.bits // 2)
    return [words.to(half), (words >> half.bits).to(half)]


def _philox(words: list[Value], keys: list[Value]) -> list[Value]:
    bits = words[0].type.bits
    multipliers, growths = _PHILOX[bits]
    for _ in range(10):
        (low0, high0), (low2, high2) = (_halves(x.to(Type("u", 2 * bits)) * m) for x, m in zip(words[::2], multipliers))
        words = [high2 ^ words[1] ^ keys[0], low2, high0 ^ words[3] ^ keys[1], low0]
        keys = [key + growth for key, growth in zip(keys, growths)]
    return words


def _threefry(words: list[Value], keys: list[Value]) -> list[Value]:
    keys = [*keys, keys[0] ^ keys[1] ^ _THREEFRY_PARITY]
    x, y = words[0] + keys[0], words[1] + keys[1]
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[:4] if group % 2 else _THREEFRY_ROTATIONS[4:]:
            x += y
            y = (y << rotation | y >> (32 - rotation)) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return [x, y]


def _log(x: Value) -> Value:
    """For float64s above 0 and up to 1."""
    bits, root = x.bitcast(I64), int(np.float64(math.sqrt(0.5)).view(np.int64))
    exponent = (bits - root) >> 52  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 52)).bitcast(F64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent.to(I32).to(F64).mul_add(math.log(2), s * polynomial(s * s, [2 / n for n in range(19, 0, -2)]))


def _on_circle(turns: Value) -> tuple[Value, Value]:
    """The cosine and the sine of a float64 fraction of a whole turn."""
    shifted = turns * 4.0 + _ROUNDER
    quarter, angle = shifted.bitcast(I64), (turns * 4.0 - (shifted - _ROUNDER)) * (math.pi / 2)
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(16, -1, -1)]
    cos, sin = polynomial(angle * angle, terms[::2]), angle * polynomial(angle * angle, terms[1::2])
    is_odd, is_far = (quarter & 1).differs(0), (quarter & 2).differs(0)
    cos, sin = is_odd.select(-sin, cos), is_odd.select(cos, sin)
    return is_far.select(-cos, cos), is_far.select(-sin, sin)
