"""A compiled decoder, and the tokens that its cache holds."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from armlite._locks import fork_safe
from armlite.errors import ArmliteError
from armlite.tensor import Array
from armlite.text.ports import BRANCH, IDS, LOGITS, Ports

PIECE = 128
"""The most tokens of a prompt in one run."""
SHORT_TEXT = "armlite.text.short_text"
"""A key of the metadata: the most tokens of a text before the model rotates all its keys in another way."""


class Carrying(Protocol):
    def run(self, feed: dict[str, Array], /) -> dict[str, Array]: ...

    def rewind(self, length: int) -> None: ...

    def reset_state(self) -> None: ...


class Decoder:
    def __init__(self, model: Carrying, ports: Ports, metadata: Mapping[str, str]) -> None:
        self._model = model
        self._ports, self._lock = ports, fork_safe(threading.Lock())
        self._piece = ports.fed[IDS].shape[-1] or PIECE
        self._ids: list[int] = []
        self._is_exact = False
        """Whether the cache is known to end with `_ids`. It starts with them in any case."""
        self._short = int(short) if (short := metadata.get(SHORT_TEXT, "")).isdecimal() else math.inf
        self._is_long = False

    def logits_after(self, ids: list[int]) -> tuple[Array, int]:
        """The logits for the token that follows these, and how many of them were in the cache."""
        with self._lock:
            if self._is_long != (len(ids) > self._short):
                self._cut_back(0)
                self._is_long = not self._is_long
            kept = len(self._ids)
            if not self._is_exact or kept >= len(ids) or ids[:kept] != self._ids:
                shared = next((n for n, (a, b) in enumerate(zip(self._ids, ids)) if a != b), kept)
                kept = self._cut_back(min(shared, len(ids) - 1))
            while (past := len(self._ids)) < len(ids):
                logits = self._run(ids[past : past + self._room(past, len(ids))])
            return logits, kept

    def _room(self, past: int, total: int) -> int:
        """How many tokens the next run can take."""
        if BRANCH in self._ports.fed:  # the branch with a past may have been exported with no causal mask
            return 1 if past else total
        return max(self._piece, int(self._short) + 1 - past) if self._is_long and self._piece > 1 else self._piece

    def _run(self, ids: list[int]) -> Array:
        feed = self._ports.feed(ids, len(self._ids))
        if not self._ids:
            cache = self._ports.cache
            feed |= {name: np.zeros(shape, cache[name].dtype) for name, shape in self._ports.cache_shapes(0).items()}
        self._is_exact = False  # an interrupt may come just before the run is committed, or just after
        logits = self._model.run(feed)[LOGITS]
        self._ids += ids
        self._is_exact = True
        return logits.ravel()[-logits.shape[-1] :]

    def _cut_back(self, length: int) -> int:
        """Keep so many tokens, or none if the cache cannot be cut. Gives how many that is."""
        self._is_exact = False
        ids, self._ids = self._ids, []
        if length:
            with contextlib.suppress(ArmliteError):
                self._model.rewind(len(ids))  # which fails for a sliding window that has dropped tokens
                self._model.rewind(length)
                self._ids = ids[:length]
        if not self._ids:
            self._model.reset_state()
        return len(self._ids)
