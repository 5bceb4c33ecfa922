"""What a decoder does to keys before attention reads them: it rotates them by their position, and caches them."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import Position
from armlite.layers.checks import broadcasts_to, common_size, divides, product, require_alike, require_rank
from armlite.sizes import at_least


class Rotary(Descriptor):
    """Rotary embedding: `x * cos + partner * sin`, where the partners of a pair `(a, b)` are `(-b, a)`.

    All three inputs have rank 4, and the tables broadcast over the first three axes of `x`. They have an entry for each
    value that is rotated. Values past the tables' width stay as they are.
    """

    arity = (3, 3)

    interleaved: bool = False
    """Whether neighbours are paired, rather than each value of the first half with its like in the second."""

    def infer(self, inputs: Infos) -> Infos:
        x, cos, sin = inputs
        require(x.dtype.kind == "f", f"the inputs must be float, not {x.dtype}")
        require_alike(*inputs)
        for info in inputs:
            require_rank(info, 4, "each input")
        fits = all(all(map(broadcasts_to, table.shape[:3], x.shape)) for table in (cos, sin))
        require(fits, f"tables of {cos} and {sin} do not broadcast to {x}")
        turned, size = common_size(cos.shape[3], sin.shape[3], "the widths of the tables"), x.shape[3]
        fits = turned is None or size is None or at_least(size, turned)
        require(fits and divides(2, turned), f"cannot rotate {turned} of a head's {size} values in pairs")
        return [x]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, cos, sin = arrays
        turned = cos.shape[3]
        halves = (np.s_[..., : turned // 2], np.s_[..., turned // 2 : turned])
        first, second = (np.s_[..., :turned:2], np.s_[..., 1:turned:2]) if self.interleaved else halves
        result = x.copy()
        result[first] = x[first] * cos[first] - x[second] * sin[first]
        result[second] = x[second] * cos[second] + x[first] * sin[second]
        return [result]


class Append(Descriptor):
    """A cache `[batch, heads, tokens, size]`, padded with zeros to `length`, with new tokens written into it.

    The new tokens are `[batch, tokens, heads * size]` or, like the cache, heads first. The third input has the int32
    position of the first of them, for each item of the batch or for all. It is an error if they do not fit there.
    """

    arity = (3, 3)

    NO_ROOM: ClassVar[str] = "the new tokens do not fit in the cache at their position; check the lengths in the input"

    length: Position

    def infer(self, inputs: Infos) -> Infos:
        cache, new, positions = inputs
        require_alike(cache, new)
        require_rank(cache, 4, "the cache")
        require(new.rank in (3, 4), f"the new tokens must have rank 3 or 4, not {new}")
        batch, heads, tokens, size = cache.shape
        batch = common_size(batch, new.shape[0], "the batch sizes")
        if new.rank == 4:
            heads = common_size(heads, new.shape[1], "the numbers of heads")
            size = common_size(size, new.shape[3], "the sizes of the heads")
        else:
            common_size(product([heads, size]), new.shape[2], "the widths of the cache and the new tokens")
        is_plain = positions.rank == 1 and positions.dtype == np.int32 and not positions.quantization
        require(is_plain and broadcasts_to(positions.shape[0], batch), f"the positions cannot be {positions}")
        require(at_least(self.length, tokens or 0), f"a cache of {tokens} tokens cannot be padded to {self.length}")
        return [cache.with_shape((batch, heads, self.length, size))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        cache, new, positions = arrays
        (batch, heads, held, size), count = cache.shape, new.shape[-2]
        new = new if new.ndim == 4 else new.reshape(batch, count, heads, size).swapaxes(1, 2)
        result = np.full(outputs[0].sizes, inputs[0].zero_point, cache.dtype)
        result[:, :, :held] = cache
        for item, start in enumerate(np.broadcast_to(positions, batch).tolist() if result.size and count else ()):
            require(0 <= start <= self.length - count, self.NO_ROOM)
            result[item, :, start : start + count] = new[item]
        return [result]
