"""Model files to networks."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.importers.recognition import file_format, foreign_file
from armlite.network import Network

Shapes = Mapping[str, Sequence[int | None]]
Source = str | os.PathLike[str] | bytes | bytearray | memoryview


def load(source: Source, shapes: Shapes | None = None, *, signature: str | None = None) -> Network:
    """Read a TFLite, Circle or ONNX model, or an nnpackage, from a path or from bytes. The content tells which it is.

    `shapes` replaces the shapes of inputs, by name; `None` in one is a size that may differ from run to run.
    `signature` picks a signature of a TFLite or Circle model, which then names the inputs and outputs.
    """
    shapes = _checked_shapes(shapes)
    data, path = read_model(source)
    found = file_format(data)
    if found == "tflite":
        from armlite.importers.tflite import import_tflite

        return import_tflite(data, shapes, signature)
    if found == "onnx":
        from armlite.importers.onnx import import_onnx

        require(signature is None, "an ONNX model has no signatures; leave signature= out")
        return import_onnx(data, path.parent if path else None, shapes)
    raise ArmliteError(f"{repr(str(path)) if path else 'the data'} {foreign_file(data)}")


def read_model(source: Source) -> tuple[bytes, Path | None]:
    """The bytes of the model, taken out of its package if it is in one, and the path that they came from."""
    if isinstance(source, bytes | bytearray | memoryview):
        data, path = bytes(source), None
    else:
        path = _locate(source)
        data = _read(path)
    if file_format(data) == "zip":
        from armlite.importers import nnpackage

        data = nnpackage.from_zip(data)
    return data, path


def _locate(source: object) -> Path:
    if isinstance(source, str) and source.startswith("hf://"):
        from armlite.importers.hub import fetch

        return fetch(source)
    if not isinstance(source, str | os.PathLike):
        raise ArmliteError(f"load takes the path or the bytes of a model, not {type(source).__name__}")
    return Path(os.fsdecode(source))


def _read(path: Path) -> bytes:
    try:
        if path.is_dir():
            from armlite.importers import nnpackage

            return nnpackage.from_folder(path)
        require(not path.is_char_device() and not path.is_block_device(), f"{str(path)!r} is a device, not a model")
        limits.check("memory_bytes", path.stat().st_size, f"the file {str(path)!r}")
        return path.read_bytes()
    except FileNotFoundError:
        raise ArmliteError(f"there is no file {str(path)!r}; check the path") from None
    except (OSError, ValueError) as error:
        raise ArmliteError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from None


def _checked_shapes(shapes: Shapes | None) -> Shapes | None:
    if shapes is None:
        return None
    try:
        checked = {name: tuple(n if n is None else operator.index(n) for n in shape) for name, shape in shapes.items()}
    except (TypeError, AttributeError):
        raise ArmliteError("shapes must map input names to sizes, as in {'image': (1, 224, 224, 3)}") from None
    for name, shape in checked.items():
        valid = all(size is None or size >= 0 for size in shape)
        require(valid, f"the shape {shape} of {name!r} has a negative size; write None for one that may vary")
    return checked
