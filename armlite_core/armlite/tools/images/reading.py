"""Fitting a picture to an input."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from armlite.errors import ArmliteError, require
from armlite.tensor import Array, TensorInfo
from armlite.tools import yolo
from armlite.tools.images.decoding import Path, in_mode, open_image
from armlite.tools.images.scaling import Numbers, Scaling, scaling_for, scaling_of, stored
from armlite.tools.ports import FRAMES, Described, Fit, Layout, Ports

Source = Path | Image.Image | Array

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BARS = "#727272"
"""The grey of 114 that detectors are trained with."""


@dataclass(frozen=True)
class Shown:
    """A picture as a model is shown it."""

    array: Array
    fit: Fit
    picture: Image.Image
    """Upright, at its own size."""


def read_image(
    path: Source,
    info: TensorInfo,
    mean: Numbers = None,
    std: Numbers = None,
    *,
    bgr: bool = False,
    letterbox: bool = False,
    white: float | None = None,
) -> Array:
    """The whole picture, upright, resized bilinearly and converted for an input. Unknown sizes stay the picture's.

    The model gets `(pixel - mean) / std`, quantised if the input is. With neither given, 8-bit inputs get the pixels
    (less 128 for int8), and float inputs get them scaled to between -1 and 1. `letterbox` keeps the proportions,
    between grey bars. `white` is the value of white in a file of more than 8 bits that does not say.
    """
    target = _Target(info, Layout.of(info), scaling_for(info, mean, std), letterbox, mean is None and std is None)
    return target.show(_picture(path, white), bgr).array


class PictureReader:
    """Reads pictures for one input of a network or a compiled model.

    The arguments are those of `read_image`. What they leave open is taken from the model's metadata, or from the custom
    of its kind: a YOLO model gets pixels from 0 to 1, letterboxed.
    """

    def __init__(
        self,
        model: Described,
        mean: Numbers = None,
        std: Numbers = None,
        *,
        bgr: bool = False,
        letterbox: bool | None = None,
        white: float | None = None,
        input: str | None = None,
    ) -> None:
        ports = Ports.of(model)
        name = ports.picture_input(input)
        info, own = ports.likely.inputs[name], Layout.fitting(ports.inputs[name])
        if name in ports.chosen:
            info = info.with_shape(ports.chosen[name])
            own = Layout.fitting(info)
        layout, is_default = Layout.of(info), mean is None and std is None
        self._frames = ports.metadata.get(FRAMES + name)
        if self._frames:
            require(is_default and not bgr, f"input {name!r} takes frames as they are; give no mean, std or bgr")
        detects = yolo.task(ports) not in (None, "classify")
        if detects and own:
            width, height = yolo.trained_size(ports)
            layout = Layout(own.height or height, own.width or width, layout.channels, layout.planar)
        self.scaling = scaling_of(ports, name, mean, std)
        self.letterbox = detects if letterbox is None else letterbox
        self._target = _Target(info, layout, self.scaling, self.letterbox, is_default)
        self._bgr, self._white = bgr, white

    def read(self, source: Source) -> Shown:
        """From a file, a Pillow image, or a uint8 array. That is RGB, or in the order of an input that takes frames."""
        swap = self._bgr or (self._frames == "bgr" and not isinstance(source, np.ndarray))
        return self._target.show(_picture(source, self._white), swap)


@dataclass(frozen=True)
class _Target:
    info: TensorInfo
    layout: Layout
    scaling: Scaling | None
    letterbox: bool
    is_unconfirmed: bool
    """Whether the user has said nothing to show that the input is meant for pixels."""

    def show(self, picture: Image.Image, bgr: bool) -> Shown:
        info, layout = self.info, self.layout
        fit = Fit.of(picture.size, (layout.width or picture.width, layout.height or picture.height), self.letterbox)
        if self.is_unconfirmed and layout.channels == 1 and fit.picture != fit.input:
            _refuse_a_spectrogram(info, fit)
        if self.scaling:
            self.scaling.check(info, layout.channels)
        resized = in_mode(picture, _MODES[layout.channels]).resize(fit.size, Image.Resampling.BILINEAR)
        if fit.size != fit.input:
            inner, resized = resized, Image.new(resized.mode, fit.input, _BARS)
            resized.paste(inner, fit.box)
        pixels = np.atleast_3d(np.asarray(resized))
        if bgr and layout.channels >= 3:
            pixels = pixels[..., [2, 1, 0, 3][: layout.channels]]
        values = stored(pixels, info, self.scaling)
        values = values.transpose(2, 0, 1) if layout.planar else values[..., 0] if info.rank == 2 else values
        if info.rank == 4:
            values = np.repeat(values[np.newaxis], info.shape[0] or 1, axis=0)
        return Shown(np.ascontiguousarray(values), fit, picture)


def _picture(source: Source, white: float | None) -> Image.Image:
    if isinstance(source, np.ndarray):
        fits = source.dtype == np.uint8 and source.size and source.ndim > 1 and source.shape[2:] in ((), (3,), (4,))
        require(fits, f"a frame is uint8[height, width, 3], not {source.dtype}{list(source.shape)}")
        return Image.fromarray(source)
    if isinstance(source, Image.Image):
        require(source.mode[0] not in "IF", f"the image has the mode {source.mode}; give its file, or one of 8 bits")
        return source
    return open_image(source, white)


def _refuse_a_spectrogram(info: TensorInfo, fit: Fit) -> None:
    """Features of sound have the shape of a grey picture, but seldom its proportions or its range of values."""
    (width, height), span = fit.input, 255 * info.scale
    stretch = width / height / (fit.picture[0] / fit.picture[1])
    if info.quantization and info.dtype.itemsize == 1 and not (span <= 8 or 200 <= span <= 300):
        least = (np.iinfo(info.dtype).min - info.zero_point) * info.scale
        doubt = f"its values run from {least:.4g} to {least + span:.4g}, which is no range of pixels"
    elif (height > 2 * width and stretch < 2 / 3) or (width > 2 * height and stretch > 3):
        doubt = f"it is {width} wide and {height} high, far from the picture's proportions"
    else:
        return
    raise ArmliteError(
        f"an input of {info} may be for sound or other features rather than pictures, as {doubt}; "
        "give a .npy file, or if it does take pictures say how to scale them with --mean and --std"
    )
