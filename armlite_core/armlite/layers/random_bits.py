"""The counter-based generators of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""

from __future__ import annotations

from typing import Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import Length
from armlite.tensor import Array, TensorInfo

_WORD = 0xFFFFFFFF
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


class RandomBits(Descriptor):
    """Takes a generator, and gives the generator afterwards and `count` uint32 words.

    A generator is uint64: a key and a counter. Philox-4x32 may have the upper half of its counter as a third value,
    for which the key otherwise stands in.
    """

    algorithm: Literal["philox", "threefry"] = "philox"
    count: Length

    def infer(self, inputs: Infos) -> Infos:
        (generator,) = inputs
        fits = generator.admits((2,)) or (self.algorithm == "philox" and generator.admits((3,)))
        require(fits and generator.dtype == np.uint64, f"{generator} is no generator for {self.algorithm}")
        return [generator, TensorInfo((self.count,), np.uint32)]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        generator = arrays[0].copy()
        key, upper = int(generator[0]), int(generator[2 % len(generator)])
        blocks = -(-self.count // (4 if self.algorithm == "philox" else 2))
        counters = np.arange(blocks, dtype=np.uint64) + generator[1]
        words = _philox(key, counters, upper) if self.algorithm == "philox" else _threefry(key, counters)
        generator[1:2] += np.uint64(blocks)
        return [generator, np.stack(words, axis=1).ravel()[: self.count].astype(np.uint32)]


def _philox(key: int, counters: Array, upper: int) -> list[Array]:
    words = [
        counters & _WORD,
        counters >> 32,
        np.full_like(counters, upper & _WORD),
        np.full_like(counters, upper >> 32),
    ]
    for turn in range(10):
        keys = (key + turn * 0x9E3779B9) & _WORD, ((key >> 32) + turn * 0xBB67AE85) & _WORD
        first, second = words[2] * 0xCD9E8D57, words[0] * 0xD2511F53
        words = [(first >> 32) ^ words[1] ^ keys[0], first & _WORD, (second >> 32) ^ words[3] ^ keys[1], second & _WORD]
    return words


def _threefry(key: int, counters: Array) -> list[Array]:
    keys = key & _WORD, key >> 32, (key ^ (key >> 32) ^ 0x1BD11BDA) & _WORD
    a: Array = counters.astype(np.uint32) + keys[0]
    b: Array = (counters >> 32).astype(np.uint32) + keys[1]
    for turn in range(20):
        a, rotation = a + b, _ROTATIONS[turn % 8]
        b = (b << rotation | b >> (32 - rotation)) ^ a
        if turn % 4 == 3:
            group = turn // 4 + 1
            a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return [a, b]
