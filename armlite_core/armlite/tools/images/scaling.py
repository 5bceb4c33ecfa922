"""From pixels to the numbers that an input takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armlite.errors import ArmliteError, require
from armlite.importers import metadata
from armlite.layers import numerics
from armlite.tensor import Array, TensorInfo
from armlite.tools import yolo
from armlite.tools.ports import Ports

Numbers = float | Sequence[float] | None

_LEVELS = np.arange(256, dtype=np.float32)[:, np.newaxis]


@dataclass(frozen=True)
class Scaling:
    """An input gets `(pixel - mean) / std`, quantised if it is."""

    mean: Array
    std: Array
    reason: str = ""
    """Why these, if the user did not give them."""

    def check(self, info: TensorInfo, channels: int) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            require(len(values) in (1, channels), f"{name} has {len(values)} values for a picture of {info}")

    def __str__(self) -> str:
        return f"(pixel - {listed(self.mean)}) / {listed(self.std)}" + f", {self.reason}" * bool(self.reason)


def stored(pixels: Array, info: TensorInfo, scaling: Scaling | None) -> Array:
    """Pixels with their channels last, in the type of the input."""
    if scaling is None:
        return np.asarray(pixels ^ 128).view(np.int8) if info.dtype == np.int8 else pixels.astype(info.dtype)
    real = (pixels.astype(np.float32) - scaling.mean) / scaling.std
    plain_integers = info.dtype.kind != "f" and not info.quantization
    return numerics.round_to(real, info) if plain_integers else numerics.from_real(real, info)


def scaling_for(info: TensorInfo, mean: Numbers, std: Numbers) -> Scaling | None:
    """The user's, or that for a model which says nothing. `None` is for the pixels as they are."""
    normal = normalisation(info, mean, std)
    return Scaling(*normal, "as the model does not say" * (mean is None and std is None)) if normal else None


def scaling_of(ports: Ports, name: str, mean: Numbers, std: Numbers) -> Scaling | None:
    """The user's, or else the model's own, or else the custom of its kind."""
    info = ports.inputs[name]
    if mean is None and std is None and (info.dtype.kind == "f" or info.quantization):
        if own := metadata.normalisation(ports.metadata, name):
            stated = Scaling(np.array(own.mean, np.float32), np.array(own.std, np.float32), "as the model's file says")
            return stated if _adds_to_quantisation(stated, info) else None
        if yolo.task(ports):
            usual = Scaling(np.zeros(1, np.float32), np.full(1, 255, np.float32), "as YOLO models want")
            return usual if _adds_to_quantisation(usual, info) else None
    return scaling_for(info, mean, std)


def _adds_to_quantisation(scaling: Scaling, info: TensorInfo) -> bool:
    """Most 8-bit inputs are quantised so that the pixels can go in as they are, and their files then repeat that.

    Others give a mean of 0 and a deviation of 1 to say so, which applied as written would leave little but white.
    """
    if info.dtype.itemsize > 1:
        return True
    steps = (_LEVELS - scaling.mean) / scaling.std / info.scale + info.zero_point - np.iinfo(info.dtype).min
    return bool(abs(steps - _LEVELS).max() > 2 and ((steps >= 0) & (steps <= 255)).mean() > 0.5)


def normalisation(info: TensorInfo, mean: Numbers, std: Numbers) -> tuple[Array, Array] | None:
    """The mean and deviation in pixel values, or `None` where the input takes the pixels as they are."""
    if mean is None and std is None:
        if info.dtype.kind != "f" and (info.dtype.itemsize == 1 or not info.quantization):
            return None
        mean = std = 127.5
    means = np.atleast_1d(np.asarray(0 if mean is None else mean, np.float32))
    deviations = np.atleast_1d(np.asarray(1 if std is None else std, np.float32))
    require(np.isfinite(means).all() and np.isfinite(deviations).all(), "mean and std must be finite numbers")
    require(means.size and deviations.size, "mean and std each need a number")
    require((deviations > 0).all(), "std must be above 0")
    unit = _unit(means, deviations)
    return means * unit, deviations * unit


def _unit(means: Array, deviations: Array) -> int:
    """What 1 stands for in pixel values. Numbers that lie between the two readings are refused, or it would jump."""
    changes_nothing = not means.any() and (deviations == 1).all()
    if changes_nothing or max(abs(means).max(), deviations.max()) >= 2:
        return 1
    changes_little = (abs(means) < 0.1).all() and (deviations > 0.9).all()
    if (deviations < 1).all() and (abs(means) <= 1).all() and not changes_little:
        return 255  # as torchvision states them, for pixels from 0 to 1
    raise ArmliteError(
        f"mean {listed(means)} and std {listed(deviations)} are ambiguous, as they may be for pixels from 0 to 1 or "
        f"from 0 to 255; for the first give mean {listed(means * 255)} and std {listed(deviations * 255)}, and for "
        "the pixels as they are mean 0 and std 1"
    )


def listed(values: Array) -> str:
    """Numbers as --mean and --std take them."""
    return ",".join(f"{value:g}" for value in values)
