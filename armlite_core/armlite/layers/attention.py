"""Attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.frozen.fields import Position, Within
from armlite.layers import numerics
from armlite.layers.checks import broadcasts_to, common_size, divides, require_alike
from armlite.sizes import at_least
from armlite.tensor import Array, Shape, Tensor, TensorInfo

Input = TypeVar("Input", Tensor, TensorInfo, Array)
Reach = Annotated[int, Within(ge=0)]

FAR = 1 << 29
"""A distance between tokens that stands for no limit. Sums of a few such fit in an int32."""
_QUERIES_AT_ONCE = 256


class Attention(Descriptor):
    """`softmax(masked(scale * query @ key.T)) @ value` for each head.

    Query, key and value are each `[batch, tokens, heads * size]` or, heads first, `[batch, heads, tokens, size]`. The
    output is laid out as the query is. These inputs may follow:

    - Up to three masks of rank 4 that broadcast to `[batch, heads, queries, keys]`, and apply in order. A float mask is
      added. Where a boolean one is false, `fill` takes the place of the score, whatever that was.
    - Last, int32 lengths `[batch]`, which are clamped to the number of keys. Keys and values past them are not read.

    A key that `causal` or `window` puts out of a query's reach scores minus infinity. Its value may be skipped, so a
    NaN or an infinity there may or may not show in that query's result.
    """

    arity = (3, 7)

    heads: int
    scale: float
    key_heads: int | None = None
    """How many heads key and value have, if fewer. Each then serves a run of neighbouring query heads."""
    soft_cap: Annotated[float, Within(gt=0, allow_inf_nan=False)] | None = None
    """Before any mask, scores become `soft_cap * tanh(score / soft_cap)`."""
    fill: float = -np.inf
    causal: bool = False
    """Whether a query sees no key after its own position."""
    window: tuple[Reach | None, Reach | None] = (None, None)
    """How many keys a query sees before and after its own position."""
    align: Literal["start", "end"] = "start"
    """Whether the first query has the position of the first key, or the last that of the last within the length."""
    guard: Literal["hidden", "nan"] | None = None
    """Which queries get weights of zero rather than NaN: those whose scores are all minus infinity, or any."""
    keys: Position | None = None
    """How many tokens of key and value count, where the rest is room to grow. All else goes by this number."""

    @staticmethod
    def masks(inputs: Sequence[Input]) -> Sequence[Input]:
        return inputs[3 : len(inputs) - (Attention.lengths(inputs) is not None)]

    @staticmethod
    def lengths(inputs: Sequence[Input]) -> Input | None:
        return inputs[-1] if inputs[-1].dtype == np.int32 else None

    @property
    def group(self) -> int:
        """How many query heads share a head of keys."""
        return self.heads // (self.key_heads or self.heads)

    @property
    def reach(self) -> tuple[int, int]:
        """How far a query sees before and after its position, `FAR` at most."""
        before, after = (FAR if side is None else min(side, FAR) for side in self.window)
        return before, 0 if self.causal else after

    def by_head(self, inputs: Infos) -> list[Shape]:
        """The batch, heads, tokens and size of query, key and value, however they are laid out."""
        shapes: list[Shape] = []
        for info, heads in zip(inputs, (self.heads, *[self.heads // self.group] * 2)):
            require(info.rank in (3, 4), f"query, key and value must have rank 3 or 4, not {info}")
            batch, *_, tokens, width = info.shape
            if info.rank == 4:
                common_size(info.shape[1], heads, "the numbers of heads")
            elif width is not None:
                require(divides(heads, width), "the width must divide into the heads")
                width //= heads
            shapes.append((batch, heads, tokens, width))
        return shapes

    def features(self, inputs: Infos) -> set[str]:
        masks = self.masks(inputs)
        used = {
            "heads first": any(info.rank == 4 for info in inputs[:3]),
            "grouped heads": self.group > 1,
            "soft cap": self.soft_cap is not None,
            "boolean mask": any(mask.dtype == bool for mask in masks),
            "several masks": len(masks) > 1,
            "reach": self.reach != (FAR, FAR),
            "lengths": self.lengths(inputs) is not None,
            "guard": self.guard is not None,
            "room": self.keys is not None,
        }
        return {name for name, is_used in used.items() if is_used}

    def infer(self, inputs: Infos) -> Infos:
        require(inputs[0].dtype.kind == "f", f"the inputs must be float, not {inputs[0].dtype}")
        require_alike(*inputs[:3])
        key_heads = self.heads if self.key_heads is None else self.key_heads
        require(0 < key_heads <= self.heads and self.heads % key_heads == 0, "the heads must divide into the key heads")
        (batch, _, queries, size), key, value = self.by_head(inputs)
        lengths, masks = self.lengths(inputs), self.masks(inputs)
        require(lengths is None or (lengths.rank == 1 and not lengths.quantization), "the lengths must be a vector")
        for other in (key, value, *([lengths.shape] if lengths else [])):
            batch = common_size(batch, other[0], "the batch sizes")
        common_size(size, key[3], "the head sizes of query and key")
        keys = common_size(key[2], value[2], "token counts")
        if self.keys is not None:
            fits = at_least(self.keys, 0) and (keys is None or at_least(keys, self.keys))
            require(fits, f"cannot attend to {self.keys} of {keys} keys")
        scores = (batch, self.heads, queries, keys if self.keys is None else self.keys)
        require(len(masks) <= 3, "takes three masks at most")
        for mask in masks:
            require(mask.dtype in (bool, inputs[0].dtype), f"a mask must be bool or {inputs[0].dtype}, not {mask}")
            if mask.rank != 4 or not all(map(broadcasts_to, mask.shape, scores)):
                raise ArmliteError(f"a mask of {mask} must have rank 4 and broadcast to {scores}")
        if inputs[0].rank == 4:
            return [inputs[0].with_shape((batch, self.heads, queries, value[3]))]
        return [inputs[0].with_shape((batch, queries, value[3] and self.heads * value[3]))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        query, key, value = (
            _heads_first(numerics.to_real(array, info), shape)
            for array, info, shape in zip(arrays, inputs, self.by_head(inputs))
        )
        key, value = key[:, :, : self.keys], value[:, :, : self.keys]
        key, value = (np.repeat(each, self.group, 1) if self.group > 1 else each for each in (key, value))
        batch, heads, queries, _ = query.shape
        keys, lengths = key.shape[2], self.lengths(arrays)
        masks = [np.broadcast_to(mask, (batch, heads, queries, keys)) for mask in self.masks(arrays)]
        result = np.empty((batch, heads, queries, value.shape[3]), outputs[0].dtype)
        for item in range(batch):
            length = keys if lengths is None else int(np.clip(lengths[item], 0, keys))
            positions = np.arange(queries) + (length - queries if self.align == "end" else 0)
            for start in range(0, queries, _QUERIES_AT_ONCE):
                rows = slice(start, start + _QUERIES_AT_ONCE)
                scores = query[item, :, rows] @ key[item, :, :length].mT * self.scale
                scores = self._masked(scores, [mask[item, :, rows, :length] for mask in masks], positions[rows])
                if keys and not length and not self.guard:  # as for any other query that sees no key
                    result[item, :, rows] = np.nan
                else:
                    result[item, :, rows] = self._weights(scores) @ value[item, :, :length]
        return [result if outputs[0].rank == 4 else result.swapaxes(1, 2).reshape(outputs[0].sizes)]

    def _masked(self, scores: Array, masks: Arrays, positions: Array) -> Array:
        if self.soft_cap:
            scores = np.tanh(scores / self.soft_cap) * self.soft_cap
        for mask in masks:
            scores = np.where(mask, scores, scores.dtype.type(self.fill)) if mask.dtype == bool else scores + mask
        if self.reach == (FAR, FAR):
            return scores
        ahead = np.arange(scores.shape[-1]) - positions[:, None]
        return np.where((ahead >= -self.reach[0]) & (ahead <= self.reach[1]), scores, -np.inf)

    def _weights(self, scores: Array) -> Array:
        peaks = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - peaks)
        weights /= weights.sum(-1, keepdims=True)
        if self.guard:
            return np.where(np.isnan(weights) if self.guard == "nan" else peaks == -np.inf, 0, weights)
        return np.asarray(weights)

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        return (inputs[0].size + outputs[0].size) * (inputs[1].sizes[-2] if self.keys is None else self.keys)


def _heads_first(array: Array, shape: Shape) -> Array:
    return array if array.ndim == 4 else array.reshape(*array.shape[:2], shape[1] or 0, shape[3] or 0).swapaxes(1, 2)
