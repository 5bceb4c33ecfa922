"""An answer, drawn over its picture."""

from __future__ import annotations

import colorsys
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from armlite import _text
from armlite.errors import printable, require
from armlite.tensor import Array
from armlite.tools.answers.detections import Detection
from armlite.tools.answers.reading import Answer
from armlite.tools.answers.segments import Segment
from armlite.tools.images.decoding import in_mode
from armlite.tools.labels import is_background

Colour = tuple[int, int, int]

_OPACITY = 0.55
_GOLDEN = 0.618034
"""Steps of this much around the circle of hues keep any few classes far apart."""
_MOST_IN_LEGEND = 12


def draw(picture: Image.Image, answer: Answer) -> Image.Image:
    """A copy of the picture, at its own size, with a detector's boxes or a segmenter's mask."""
    require(
        answer.detections is not None or answer.segments is not None,
        "there is nothing to draw, as the outputs are not clearly a detector's or a segmenter's",
    )
    canvas = in_mode(picture, "RGB").copy()
    canvas.info.clear()  # a colour profile or an orientation would no longer hold
    if answer.segments is not None and answer.mask is not None:
        _draw_mask(canvas, answer.mask, answer.segments)
    _draw_boxes(canvas, answer.detections or [])
    return canvas


def _draw_boxes(canvas: Image.Image, detections: Sequence[Detection]) -> None:
    pen = _Pen(canvas)
    for found in reversed(detections):  # the best ends on top
        pen.frame(found.box, _colour(found.index))
    for found in reversed(detections):
        left, top = found.box[:2]
        pen.tag(f"{_name(found)}: {found.score:.2f}", left, top - pen.height if top >= pen.height else top, found.index)


def _draw_mask(canvas: Image.Image, mask: Array, segments: Sequence[Segment]) -> None:
    shown = [each for each in segments if not (is_background(each.label) if each.label else each.index == 0)]
    kinds, places = np.unique(mask, return_inverse=True)
    tinted = {each.index for each in shown}
    tints = [(*_colour(kind), round(255 * _OPACITY) * (kind in tinted)) for kind in kinds.tolist()]
    overlay = Image.fromarray(np.array(tints, np.uint8)[places.reshape(mask.shape)])
    overlay = overlay.resize(canvas.size, Image.Resampling.BILINEAR)
    canvas.paste(overlay, mask=overlay)
    pen = _Pen(canvas)
    for line, each in enumerate(shown[: min(_MOST_IN_LEGEND, canvas.height // 2 // pen.height)]):
        pen.tag(f"{_name(each)}: {each.share:.1%}", 0, line * pen.height, each.index)


class _Pen:
    """Lines and letters in proportion to the picture."""

    def __init__(self, canvas: Image.Image) -> None:
        self._draw, self._size = ImageDraw.Draw(canvas), canvas.size
        letters = max(11, round(sum(canvas.size) / 64))
        self._font, self._line = ImageFont.load_default(letters), max(2, round(letters / 6))
        self.height = round(letters * 1.4)

    def frame(self, box: Sequence[float], colour: Colour) -> None:
        left, top, right, bottom = map(round, box)
        self._draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=self._line)

    def tag(self, text: str, left: float, top: float, index: int) -> None:
        """Moved as far as it takes to stay within the picture."""
        width = self._draw.textlength(text, self._font) + 4 * self._line
        left = round(max(0, min(left, self._size[0] - width)))
        top = round(max(0, min(top, self._size[1] - self.height)))
        self._draw.rectangle((left, top, left + width, top + self.height - 1), fill=_colour(index))
        self._draw.text((left + 2 * self._line, top + self.height // 14), text, "black", self._font)


def _name(found: Detection | Segment) -> str:
    """Pillow's own font has only ASCII, so accents are dropped, and a name in another script gives way to a number."""
    letters = unicodedata.normalize("NFKD", printable(found.label or ""))
    name = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return _text.short(name.partition(",")[0]) if name and name.isascii() else f"class {found.index}"


def _colour(index: int) -> Colour:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * _GOLDEN % 1, 0.7, 1))
    return red, green, blue
