"""Pictures as model inputs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from armlite.errors import ArmliteError, require
from armlite.layers import numerics
from armlite.tensor import Array, TensorInfo

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class _Layout:
    height: int | None
    width: int | None
    channels: int
    planar: bool


def read_image(
    path: str | os.PathLike[str],
    info: TensorInfo,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    *,
    bgr: bool = False,
) -> Array:
    """The whole picture, upright, resized bilinearly and converted for an input. Unknown sizes stay the picture's.

    The model gets `(pixel - mean) / std`, quantised if the input is. With neither given, 8-bit inputs get the pixels
    (less 128 for int8), and float inputs get them scaled to between -1 and 1.
    """
    layout = _layout(info)
    picture = _open(path, _MODES[layout.channels])
    size = (layout.width or picture.width, layout.height or picture.height)
    pixels = np.atleast_3d(np.asarray(picture.resize(size, Image.Resampling.BILINEAR), np.float32))
    if bgr and layout.channels >= 3:
        pixels[..., :3] = pixels[..., [2, 1, 0]]
    if normal := normalisation(info, mean, std):
        for name, values in zip(("mean", "std"), normal):
            require(len(values) in (1, layout.channels), f"{name} has {len(values)} values for a picture of {info}")
        real = (pixels - normal[0]) / normal[1]
        plain_integers = info.dtype.kind != "f" and not info.quantization
        values = numerics.round_to(real, info) if plain_integers else numerics.from_real(real, info)
    else:
        values = (pixels - 128 * (info.dtype == np.int8)).astype(info.dtype)
    if layout.planar:
        values = values.transpose(2, 0, 1)
    if info.rank == 4:
        return np.repeat(values[np.newaxis], info.shape[0] or 1, axis=0)
    return np.ascontiguousarray(values[..., 0] if info.rank == 2 else values)


def normalisation(
    info: TensorInfo, mean: float | Sequence[float] | None, std: float | Sequence[float] | None
) -> tuple[Array, Array] | None:
    """The mean and deviation in pixel values, or `None` where the input takes the pixels as they are."""
    if mean is None and std is None:
        if info.dtype.kind != "f" and (info.dtype.itemsize == 1 or not info.quantization):
            return None
        mean = std = 127.5
    means = np.atleast_1d(np.asarray(0 if mean is None else mean, np.float32))
    deviations = np.atleast_1d(np.asarray(1 if std is None else std, np.float32))
    require(np.isfinite(means).all() and np.isfinite(deviations).all(), "mean and std must be finite numbers")
    require((deviations > 0).all(), "std must be above 0")
    if (deviations < 1).all() and (abs(means) <= 1).all():  # as torchvision states them, for pixels from 0 to 1
        return means * 255, deviations * 255
    return means, deviations


def _layout(info: TensorInfo) -> _Layout:
    shape = info.shape[1:] if info.rank == 4 else info.shape
    if info.dtype.kind in "fiu" and 0 not in shape:
        if len(shape) == 3 and shape[2] in _MODES and not (shape[0] == 3 and shape[2] != 3):
            return _Layout(shape[0], shape[1], shape[2], planar=False)
        if len(shape) == 3 and shape[0] in (*_MODES, None):
            return _Layout(shape[1], shape[2], shape[0] or (3 if info.rank == 4 else 1), planar=True)
        if len(shape) == 2 and shape[0] not in (1, None):
            return _Layout(shape[0], shape[1], 1, planar=False)
    raise ArmliteError(f"a picture does not fit an input of {info}; give a .npy or .npz file")


def _open(path: str | os.PathLike[str], mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
                picture = Image.fromarray(np.rint(np.asarray(picture) / 257).clip(0, 255).astype(np.uint8))
            if picture.has_transparency_data and mode != "RGBA":
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            return picture.convert(mode)
    except UnidentifiedImageError:
        raise ArmliteError(f"{path} is not a picture, a .npy or a .npz file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ArmliteError(f"cannot read the picture {path}: {error}") from None
