"""A model as its user meets it: what it takes and gives, and where a picture lies in an input."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from armlite.compiled import notes
from armlite.compiled.model import CompiledModel
from armlite.errors import ArmliteError, NotYetKnown, did_you_mean, require
from armlite.tensor import Array, Shape, TensorInfo

Infos = dict[str, TensorInfo]
Size = tuple[int, int]
"""A width and a height."""

FRAMES = "@frames:"
"""Followed by an input's name, the key in the metadata that says that it takes "rgb" or "bgr" frames."""
_CHANNELS = (1, 3, 4)


class Described(Protocol):
    """A network, or a compiled model."""

    @property
    def inputs(self) -> Mapping[str, Any]: ...

    @property
    def outputs(self) -> Mapping[str, Any]: ...

    @property
    def metadata(self) -> Mapping[str, str]: ...


class Ports:
    """The inputs, outputs and metadata of a model, its likely sizes, and its count of classes."""

    def __init__(self, model: Described) -> None:
        self.inputs, self.outputs, self.metadata = _infos(model.inputs), _infos(model.outputs), model.metadata
        self._notes: Mapping[str, str] = getattr(model, "notes", {})
        self.chosen = notes.noted_shapes(self._notes, notes.CHOSEN)
        """The sizes that a user has named for open inputs of a compiled file."""
        self._model: Any = model
        self._network: Any = model if hasattr(model, "producer") else None

    @classmethod
    def of(cls, model: Described) -> Ports:
        return model if isinstance(model, Ports) else cls(model)

    @cached_property
    def likely(self) -> Ports:
        """The same with a usual number for each open size, where the model can tell one."""
        if all(info.is_static for info in self.inputs.values()):
            return self
        if isinstance(self._model, CompiledModel):
            likely, outputs = copy.copy(self), notes.noted_shapes(self._notes, notes.LIKELY)
            likely.inputs = _sized(self.inputs, {name: a.shape for name, a in self._model.sample_inputs().items()})
            likely.outputs = _sized(self.outputs, outputs)
            return likely
        if self._network is None:
            return self
        from armlite.planning.samples import likely_graph

        try:
            return Ports(likely_graph(self._network))
        except NotYetKnown:
            return self

    def picture_input(self, name: str | None = None) -> str:
        """The input of that name, or else the only one that a picture fits."""
        if name is not None:
            require(name in self.inputs, f"the model has no input {name!r}{did_you_mean(name, self.inputs)}")
            return name
        if len(self.inputs) == 1:
            return next(iter(self.inputs))
        found = [name for name, info in self.inputs.items() if info.rank > 2 and Layout.fitting(info)]
        require(len(found) == 1, f"say which of the inputs {list(self.inputs)} takes the picture")
        return found[0]

    def classes(self, output: str) -> int | None:
        """How many classes there are behind an output of class numbers, if the model shows it."""
        if self._network is not None:
            return notes.class_count(self._network, output)
        return int(self._notes.get(notes.CLASSES + output, 0)) or None


def _sized(infos: Infos, shapes: Mapping[str, Shape]) -> Infos:
    return {name: info.with_shape(shapes[name]) if name in shapes else info for name, info in infos.items()}


def _infos(ports: Mapping[str, Any]) -> Infos:
    return {name: port if isinstance(port, TensorInfo) else port.info for name, port in ports.items()}


@dataclass(frozen=True)
class Layout:
    """How an input holds a picture."""

    height: int | None
    width: int | None
    channels: int
    planar: bool

    @classmethod
    def fitting(cls, info: TensorInfo) -> Layout | None:
        shape = info.shape[1:] if info.rank == 4 else info.shape
        if info.dtype.kind not in "fiu" or 0 in shape:
            return None
        if len(shape) == 3 and shape[2] in _CHANNELS and not (shape[0] == 3 and shape[2] != 3):
            return cls(shape[0], shape[1], shape[2], planar=False)
        if len(shape) == 3 and shape[0] in (*_CHANNELS, None):
            return cls(shape[1], shape[2], shape[0] or (3 if info.rank == 4 else 1), planar=True)
        return cls(shape[0], shape[1], 1, planar=False) if len(shape) == 2 and shape[0] not in (1, None) else None

    @classmethod
    def of(cls, info: TensorInfo) -> Layout:
        if (layout := cls.fitting(info)) is None:
            raise ArmliteError(f"a picture does not fit an input of {info}; give a .npy or .npz file")
        return layout


@dataclass(frozen=True)
class Fit:
    """Where a picture lies in an input."""

    picture: Size
    input: Size
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in the input's pixels."""

    @classmethod
    def of(cls, picture: Size, input: Size, letterbox: bool = False) -> Fit:
        if not letterbox:
            return cls(picture, input, (0, 0, *input))
        scale = min(room / side for room, side in zip(input, picture))
        width, height = (max(1, round(side * scale)) for side in picture)
        left, top = (input[0] - width) // 2, (input[1] - height) // 2
        return cls(picture, input, (left, top, left + width, top + height))

    @property
    def size(self) -> Size:
        """That of the picture once it is resized."""
        return self.box[2] - self.box[0], self.box[3] - self.box[1]

    def to_picture(self, boxes: Array) -> Array:
        """Rows of left, top, right and bottom, from the input's pixels to the picture's, and cut to its edges."""
        scaled = (np.asarray(boxes, np.float64) - self.box[:2] * 2) * (self.picture * 2) / (self.size * 2)
        return np.asarray(np.clip(scaled, 0, self.picture * 2))
