"""Model files to networks."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from armlite import storage
from armlite._limits import limits
from armlite._locks import importing
from armlite._tally import counting_constants
from armlite.errors import ArmliteError, needs_memory, require
from armlite.importers.recognition import file_format, foreign_file
from armlite.storage import FileSpan

if TYPE_CHECKING:
    from armlite.network import Network

Shapes = Mapping[str, Sequence[int | None]]
Source = str | os.PathLike[str] | bytes | bytearray | memoryview


@needs_memory("load the model")
def load(source: Source, shapes: Shapes | None = None, *, signature: str | None = None) -> Network:
    """Read a TFLite, Circle or ONNX model, or an nnpackage, from a path or from bytes. The content tells which it is.

    `shapes` replaces the shapes of inputs, by name; `None` in one is a size that may differ from run to run.
    `signature` picks a signature of a TFLite or Circle model, which then names the inputs and outputs.
    """
    shapes = _checked_shapes(shapes)
    with open_model(source) as (data, path), counting_constants():
        head = head_of(data)
        found = file_format(head)
        if found == "tflite":
            with importing("armlite.importers.tflite"):
                from armlite.importers.tflite import import_tflite

            return import_tflite(whole(data), shapes, signature)
        if found == "onnx":
            with importing("armlite.importers.onnx"):
                from armlite.importers.onnx import import_onnx

            require(signature is None, "an ONNX model has no signatures; leave signature= out")
            return import_onnx(data, path.parent if path else None, shapes)
    raise ArmliteError(f"{repr(str(path)) if path else 'the data'} {foreign_file(head)}")


@contextlib.contextmanager
def open_model(source: Source) -> Iterator[tuple[bytes | FileSpan, Path | None]]:
    """The model, taken out of its package if it is in one, and the path that it came from. A large one is not read."""
    with contextlib.ExitStack() as files:
        data: bytes | FileSpan
        if isinstance(source, bytes | bytearray | memoryview):
            data, path = bytes(source), None
        else:
            path = _locate(source)
            data = _open(path, files)
        if file_format(head_of(data)) == "zip":
            from armlite.importers import nnpackage

            data = nnpackage.from_zip(bytes(data))
        yield data, path


def head_of(data: bytes | FileSpan) -> bytes:
    """Enough to tell what kind of file it is."""
    return bytes(data[:1024])


def whole(data: bytes | FileSpan) -> bytes | memoryview:
    return data.snapshot() if isinstance(data, FileSpan) else data


def _locate(source: object) -> Path:
    if isinstance(source, str) and source.startswith("hf://"):
        from armlite.importers.hub import fetch

        return fetch(source)
    if not isinstance(source, str | os.PathLike):
        raise ArmliteError(f"load takes the path or the bytes of a model, not {type(source).__name__}")
    return Path(os.fsdecode(source))


def _open(path: Path, files: contextlib.ExitStack) -> bytes | FileSpan:
    try:
        if path.is_dir():
            from armlite.importers import nnpackage

            return nnpackage.from_folder(path)
        require(not path.is_char_device() and not path.is_block_device(), f"{str(path)!r} is a device, not a model")
        file = files.enter_context(path.open("rb"))
        size = os.fstat(file.fileno()).st_size
        limits.check("memory_bytes", size, f"the file {str(path)!r}")
        return FileSpan(file, 0, size) if size >= storage.LARGE_MODEL_BYTES else file.read()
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
