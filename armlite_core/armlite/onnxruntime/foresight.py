"""Compiling all of a pipeline's models for open sizes as soon as one of them is, so that it does not pause later.

A model is otherwise compiled for all sizes at its own second shape. A library gives no way to bring that about: one
that reads text may find as many lines in many pictures, and so give its later models the same shape each time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from armlite.errors import ArmliteError
from armlite.runtime.model import Model


class Foresight:
    sizes_change: ClassVar[bool] = False
    """Whether any model that is watched in this process has had a second shape."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first: dict[str, tuple[int, ...]] | None = None
        # Pictures and sequences of any size. An open batch alone says little, as exporters give one to everything.
        self.is_watching = any(info.rank > 2 and info.shape.count(None) > 1 for info in model.inputs.values())

    def note_run(self, feed: Mapping[str, Any]) -> None:
        shapes = {name: np.asarray(feed[name]).shape for name in self._model.inputs}
        if self._first is None:
            self._first = shapes
        elif shapes != self._first:
            Foresight.sizes_change, self.is_watching = True, False
        elif Foresight.sizes_change:
            self.is_watching = False
            # The plan that it has goes on serving its own shape. A larger batch is another that it is likely to take.
            for name, info in self._model.inputs.items():
                if info.shape[:1] == (None,):
                    shapes[name] = (shapes[name][0] + 1, *shapes[name][1:])
            with contextlib.suppress(ArmliteError):
                self._model._compile_open(shapes)
