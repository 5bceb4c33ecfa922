"""Carrying a cache for a model that was compiled without `carry`."""

from __future__ import annotations

from collections.abc import Mapping

from armlite.compiled.model import CompiledModel
from armlite.errors import require
from armlite.tensor import Array


class HandedBack:
    """Runs as the model would, had it been compiled with these pairs of an output and an input in its `carry` too."""

    def __init__(self, model: CompiledModel, pairs: Mapping[str, str]) -> None:
        self._model, self._pairs = model, pairs
        self._held: dict[str, Array] = {}
        self._has_grown = True

    def run(self, feed: dict[str, Array]) -> dict[str, Array]:
        """The first run must be given the cache."""
        feed = self._held | feed
        results = self._model.run(feed)
        held = {name: results.pop(output) for output, name in self._pairs.items()}
        self._has_grown &= all(new.shape[-2:-1] > feed[name].shape[-2:-1] for name, new in held.items())
        self._held = held
        return results

    def rewind(self, length: int) -> None:
        is_whole = self._has_grown and all(cache.shape[-2] >= length for cache in self._held.values())
        require(is_whole, "the cache has dropped tokens")
        if self._model.carried:
            self._model.rewind(length)
        self._held = {name: cache[..., :length, :] for name, cache in self._held.items()}

    def reset_state(self) -> None:
        self._model.reset_state()
        self._held, self._has_grown = {}, True
