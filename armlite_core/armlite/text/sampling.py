"""Choosing the next token from the logits."""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np

from armlite.errors import require
from armlite.tensor import Array

_GROUP = 256


class Sampler:
    """The temperature applies first, then `top_k`, and then `top_p` to what is left."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
        is_valid = isinstance(temperature, Real) and 0 <= float(temperature) < math.inf
        require(is_valid, f"temperature must be a number from 0 up, not {temperature!r}")
        require(
            isinstance(top_p, Real) and 0 < float(top_p) <= 1, f"top_p must be above 0 and at most 1, not {top_p!r}"
        )
        require_count("top_k", top_k)
        require_count("seed", seed)
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, float(top_p)
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # which is that of a NaN, if there is one
        require(math.isfinite(logits[best]), "the model's logits are not finite; its weights may be damaged")
        if self._random is None:
            return best
        ids = None
        if self._top_k and self._top_k < len(logits):
            ids = _greatest(logits, self._top_k, np.partition(logits, -self._top_k)[-self._top_k])
        with np.errstate(all="ignore"):
            gaps = np.subtract(logits if ids is None else logits[ids], logits[best], dtype=np.float32)
            weights = np.exp(gaps * np.float32(min(max(1 / self._temperature, 1e-30), 1e30)))
        if self._top_p < 1:
            total = float(weights.sum())
            # All that lie below this weigh too little together to be needed, so they need no sorting.
            ranked = np.sort(weights[weights >= (1 - self._top_p) * total / len(weights)])[::-1]
            count = 1 + int(ranked[:-1].cumsum(dtype=np.float64).searchsorted(self._top_p * total))
            kept = _greatest(weights, count, ranked[count - 1])
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        # A group and then one of it, as a running sum over a whole vocabulary is slow.
        start = _GROUP * _drawn(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)), self._random)
        place = start + _drawn(weights[start : start + _GROUP], self._random)
        return place if ids is None else int(ids[place])


def require_count(name: str, value: object) -> None:
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
    require(value is None or is_count, f"{name} must be a whole number from 0 up, or None, not {value!r}")


def _greatest(values: Array, count: int, least: float) -> Array:
    """The places of the `count` greatest values, of which `least` is the last. The first of equal ones win."""
    return np.concatenate([np.flatnonzero(values > least), np.flatnonzero(values == least)])[:count]


def _drawn(weights: Array, random: np.random.Generator) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted((1 - random.random()) * sums[-1]))
