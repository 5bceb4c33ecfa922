"""From a picture file to upright pixels of 8 bits."""

from __future__ import annotations

import math
import os
import sys
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from armlite.errors import ArmliteError, require
from armlite.tensor import Array

Path = str | os.PathLike[str]
Levels = tuple[float, float]
"""The values of black and of white."""

_PLAIN = ("1", "L", "LA", "P", "PA", "RGB", "RGBA")
_FULL = 65535
_DARK = 1 << 14
"""A picture of 16 bits that stays below this may be one of 10, 12 or 14 bits from a sensor."""
_BITS_PER_SAMPLE, _PHOTOMETRIC, _MAX_SAMPLE, _LEAST_VALUE, _GREATEST_VALUE = 258, 262, 281, 340, 341
_PLANES, _SAMPLE_FORMAT, _SIGNED = 284, 339, 2
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_HEAD_BYTES = 1 << 16


def open_image(path: Path, white: float | None = None) -> Image.Image:
    """Upright, and in a mode of 8 bits a channel. `white` is the value that stands for white in a deeper file."""
    require(white is None or (math.isfinite(white) and white > 0), "white must be a number above 0")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            packing = _packing(file)
            tags = dict(getattr(file, "tag_v2", {}))
            require(not _is_misread(file, tags), f"{path} is a kind of TIFF that cannot be read; save it as PNG")
            maximum = _ppm_maximum(file)
            picture = ImageOps.exif_transpose(file)
            if maximum == _FULL and picture.mode == "RGB" and np.asarray(picture).max() < _DARK >> 8:
                raise ArmliteError(f"{path} may hold 12 bits of data in 16; give its true maximum in its header")
            if picture.mode == "F" or picture.mode.startswith("I"):
                values = np.asarray(picture)
            elif ";16" in packing and picture.mode in ("RGB", "RGBA"):
                values = _sixteen_bits(path, picture, packing, white)
            else:
                return picture if picture.mode in _PLAIN else picture.convert("RGB")
            if white or maximum not in (None, _FULL):
                levels: Levels | None = (0, white * _FULL / (maximum or _FULL) if white else _FULL)
            else:
                levels = _stated_levels(path, file.format, tags, values) or _levels(values, tags)
            require(np.isfinite(values).all(), f"the picture {path} holds NaN or infinity; replace those values")
            if levels is None:
                raise ArmliteError(_unclear(path, values))
            return _eight_bits(values, levels, picture, inverted=tags.get(_PHOTOMETRIC) == 0)
    except UnidentifiedImageError:
        raise ArmliteError(_unreadable(path)) from None
    except (ArmliteError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own for a damaged file
        raise ArmliteError(f"cannot read the picture {path}: {getattr(error, 'strerror', None) or error}") from None


def in_mode(picture: Image.Image, mode: str) -> Image.Image:
    """What is transparent is laid on white, unless the mode keeps it."""
    if picture.has_transparency_data and mode != "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == mode else picture.convert(mode)


def _packing(file: Any) -> str:
    """Pillow's name for how the file stores a pixel, such as "RGB;16B"."""
    if file.format not in ("PNG", "TIFF") or not file.tile:
        return ""
    arguments = file.tile[0][3]
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _ppm_maximum(file: Any) -> int | None:
    """What the header of a deep PPM or PGM gives as white. Pillow scales the values by it."""
    if file.format != "PPM" or file.mode not in ("I", "RGB"):
        return None
    arguments = file.tile[0][3]
    maximum = arguments[1] if file.tile[0][0] != "raw" else _FULL * (file.mode == "I")
    return maximum if maximum > 255 else None


def _is_misread(file: Any, tags: dict[int, Any]) -> bool:
    """Whether Pillow would give noise: for deep colours in separate planes, or compressed big-endian floats."""
    if file.format != "TIFF":
        return False
    if file.mode in ("F", "I"):
        return bool(file.use_load_libtiff and file.tag_v2.prefix == b"MM" and sys.byteorder == "little")
    return tags.get(_PLANES) == 2 and len(file.getbands()) > 1 and max(tags[_BITS_PER_SAMPLE]) > 8


def _sixteen_bits(path: Path, picture: Image.Image, packing: str, white: float | None) -> Array:
    """The colours. Pillow keeps only their high bytes, so the low ones are read as if the byte order were the other."""
    high = np.asarray(picture)[..., :3].astype(np.uint16)
    if not white and int(high.max()) << 8 >= _DARK:
        return high * 257
    other = "RGBA" if packing == "LA;16B" else packing[:-1] + _OTHER_BYTE[packing[-1]]
    file: Any
    with Image.open(path) as file:
        for index, tile in enumerate(file.tile):
            parts = (*tile[:3], (other, *tile[3][1:]) if isinstance(tile[3], tuple) else other)
            file.tile[index] = getattr(tile, "_make", tuple)(parts)
        low = np.asarray(ImageOps.exif_transpose(file))
    return np.asarray(high << 8 | (low[..., 1:2] if packing == "LA;16B" else low[..., :3]))


def _stated_levels(path: Path, kind: str | None, tags: dict[int, Any], values: Array) -> Levels | None:
    if kind == "JPEG2000":
        return 0, _FULL  # Pillow has scaled them by what the file says
    if kind == "PNG" and (bits := _significant_bits(path)):
        # They should be scaled to 16 bits, which leaves next to nothing in the low bits of a dark picture.
        is_scaled = values.max() >= 1 << bits or (values % (1 << 16 - bits) <= (values >> bits) + 1).all()
        return 0, _FULL if is_scaled else (1 << bits) - 1
    least, greatest, most, depth = (
        float(np.max(tags.get(tag, 0))) for tag in (_LEAST_VALUE, _GREATEST_VALUE, _MAX_SAMPLE, _BITS_PER_SAMPLE)
    )
    # A maximum of 65535 is the default, and says nothing.
    top = greatest or most % _FULL or (2**depth - 1 if depth == 12 else 0)
    return (least, top) if least < top < 1e30 and least <= values.min() and values.max() <= top else None


def _significant_bits(path: Path) -> int | None:
    """What a PNG's sBIT chunk says, which Pillow passes over."""
    _, found, rest = _head(path).partition(b"IDAT")[0].partition(b"sBIT")
    return rest[0] if found and rest and 0 < rest[0] <= 16 else None


def _levels(values: Array, tags: dict[int, Any]) -> Levels | None:
    """Where only one reading makes sense."""
    least, greatest = float(values.min()), float(values.max())
    if values.dtype.kind == "f":
        if least >= -0.05 and greatest <= 1.05:  # filters overshoot a little
            return 0, 1
        return (0, 255) if least >= 0 and greatest <= 255 and (values == np.rint(values)).all() else None
    is_widened = not (values % 257).any()  # 8 bits become 16 by repeating the byte
    is_clear = is_widened or greatest >= (1 << 15 if _SIGNED in tags.get(_SAMPLE_FORMAT, ()) else _DARK)
    return (0, _FULL) if is_clear and least >= 0 and greatest <= _FULL else None


def _eight_bits(values: Array, levels: Levels, picture: Image.Image, inverted: bool) -> Image.Image:
    shares = ((values.astype(np.float32) - levels[0]) / (levels[1] - levels[0])).clip(0, 1)
    result = Image.fromarray(np.rint((1 - shares if inverted else shares) * 255).astype(np.uint8))
    if picture.mode == "RGBA":
        result.putalpha(picture.getchannel("A"))
    return result


def _unclear(path: Path, values: Array) -> str:
    least, greatest = values.min(), values.max()
    problem = f"the picture {path} has values from {least:g} to {greatest:g}, and does not say which is white"
    if values.dtype.kind == "f" or least < 0 or greatest >= _DARK:
        return f"{problem}; give that with --white (white=), or save it with 8 bits"
    bits = max(8, -(-int(greatest).bit_length() // 2) * 2)
    return f"{problem}; give --white {2**bits - 1} (white=) if its data has {bits} bits, or {_FULL} if it is just dark"


def _unreadable(path: Path) -> str:
    head = _head(path)
    if head.startswith((b"II*\0", b"MM\0*")):
        return f"{path} is a damaged TIFF, or of a kind that cannot be read, such as colour in floats; save it as PNG"
    if head[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return f"{path} is a HEIF picture, which cannot be read; save it as JPEG or PNG"
    return f"{path} is not a picture, a .npy or a .npz file" if head else f"{path} is empty"


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)
