"""The output of a segmenter: a class, or a score for each class, at each pixel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from armlite.tensor import Array
from armlite.tools.answers.names import Names
from armlite.tools.ports import Fit, Ports

_MOST_IN_BYTES = 32
"""With more different values than this, bytes are likelier to be a grey picture than class numbers."""


@dataclass(frozen=True)
class Segment:
    index: int
    share: float
    """Of the picture's area."""
    label: str | None


def find_segments(
    values: Mapping[str, Array], ports: Ports, names: Names, fit: Fit, threshold: float | None
) -> tuple[list[Segment], Array] | None:
    """The classes in the first picture of the batch, largest first, and the class at each point of a grid over it."""
    if len(values) != 1 and list(values) != ["out", "aux"]:  # torchvision's second output only helps in training
        return None
    name, array = next(iter(values.items()))
    planes = _planes(array, fit)
    if planes is None or (found := _classes(name, planes, ports, names, fit, threshold)) is None:
        return None
    mask, labels = found
    scale = mask.shape[1] / fit.input[0], mask.shape[0] / fit.input[1]
    left, top, right, bottom = (edge * factor for edge, factor in zip(fit.box, scale * 2))
    mask = mask[int(top + 1e-6) : math.ceil(bottom - 1e-6), int(left + 1e-6) : math.ceil(right - 1e-6)]
    counts = sorted(zip(*np.unique(mask, return_counts=True)), key=lambda pair: -pair[1])
    return [Segment(int(kind), int(count) / mask.size, names.pick(labels, int(kind))) for kind, count in counts], mask


def _planes(array: Array, fit: Fit) -> Array | None:
    """As height, width and channels, if two of its axes are the input's sizes or the same fraction of them."""
    if not array.size or array.dtype.kind == "c":
        return None
    readings: list[Array]
    if array.ndim == 4:
        readings = [array[0], array[0].transpose(1, 2, 0)]
    elif array.ndim == 3:
        readings = [array[0, ..., np.newaxis], array, array.transpose(1, 2, 0)]
    else:
        readings = [array[..., np.newaxis]] if array.ndim == 2 else []
    for step in (1, 2, 4, 8, 16, 32):
        for planes in readings:
            sides = zip(planes.shape[1::-1], fit.input)
            if min(planes.shape[:2]) > 1 and all(side in (whole // step, -(-whole // step)) for side, whole in sides):
                return planes
    return None


def _classes(
    name: str, planes: Array, ports: Ports, names: Names, fit: Fit, threshold: float | None
) -> tuple[Array, list[str] | None] | None:
    """Depth maps, heat maps, features and new pictures have such shapes too, so more must speak for classes."""
    channels, first = planes.shape[2], planes[..., 0]
    is_whole = planes.shape[1::-1] == fit.input
    if channels == 1 and planes.dtype.kind in "biu":
        has_names = names.path or names.own(name)
        if first.min() < 0 or not (has_names or first.itemsize > 1 or len(np.unique(first)) <= _MOST_IN_BYTES):
            return None
        return first.astype(np.int64), names.of(name, ports.classes(name))
    if not np.isfinite(planes).all():
        return None
    are_shares = planes.min() >= 0 and planes.max() <= 1.01
    if channels == 1:
        is_decided = is_whole and (abs(first - 0.5) > 0.4).mean() > 0.8
        if not (are_shares and (is_decided or names.fit(name, 1) or names.fit(name, 2))):
            return None
        labels = names.of(name, 2 if names.fit(name, 2) and not names.fit(name, 1) else 1) or ["foreground"]
        return (first >= (0.5 if threshold is None else threshold)).astype(np.int64), ["background", *labels][-2:]
    if (is_whole and channels not in (3, 4)) or names.fit(name, channels) or (are_shares and _sum_to_one(planes)):
        return planes.argmax(axis=2), names.of(name, channels)
    return None


def _sum_to_one(planes: Array) -> bool:
    return bool(np.allclose(planes.sum(axis=2), 1, atol=0.05))
