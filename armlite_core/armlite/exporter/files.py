"""Putting a model on disk, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from armlite.errors import ArmliteError, require
from armlite.exporter.protos import Weights
from armlite.storage import release

LARGE_BYTES = 1 << 30
"""From this size on, weights go in a file of their own."""
_PROTOBUF_BYTES = (1 << 31) - 1
_PAGE = 1 << 16
"""Runtimes map large tensors, and no system has larger pages."""
_OTHER_FORMATS = (".tflite", ".circle", ".armlite")


def checked_path(path: str | os.PathLike[str]) -> Path:
    given = os.fsdecode(path)
    with _explained(given):
        target = Path(given).resolve()  # a link is written through
        is_folder = target.is_dir() or given.endswith(("/", os.sep))
        require(not is_folder, f"{given!r} is a folder; name a file, such as model.onnx")
        require(target.is_file() or not target.exists(), f"{given!r} is not an ordinary file; choose another path")
        require(target.parent.is_dir(), f"there is no folder {str(target.parent)!r}; create it, or choose another path")
    require(Path(given).suffix.lower() not in _OTHER_FORMATS, f"{given!r} would be an ONNX file; end its name in .onnx")
    return target


def as_bytes(model: onnx.ModelProto, weights: Weights) -> bytes:
    fits = model.ByteSize() + sum(array.nbytes + 16 for _, array in weights) < _PROTOBUF_BYTES
    require(fits, "an ONNX file holds 2 GiB at most; save it to a path, with external data")
    for tensor, array in weights:
        tensor.raw_data = array.tobytes()
        release(array)
    return bytes(model.SerializeToString())


def write(model: onnx.ModelProto, weights: Weights, path: Path, external: bool | None) -> list[Path]:
    if external is None:
        external = sum(array.nbytes for _, array in weights) >= LARGE_BYTES
    data = path.with_name(f"{path.name}.data")
    with _explained(str(path)), contextlib.ExitStack() as stack:
        draft = stack.enter_context(_beside(path))
        if external and weights:
            require(not data.is_dir(), f"{str(data)!r} is a folder, and the weights need that name; choose another")
            data_draft = stack.enter_context(_beside(data))
            with _created(data_draft, like=data) as file:
                _put_weights(weights, file, data.name)
        with _created(draft, like=path) as file:
            file.write(as_bytes(model, [] if external else weights))
        if external and weights:
            stack.enter_context(_replaced(data, data_draft))
        draft.replace(path)
    return [path, data] if external and weights else [path]


def _put_weights(weights: Weights, file: BinaryIO, location: str) -> None:
    for tensor, array in weights:
        file.write(bytes(-file.tell() % (_PAGE if array.nbytes >= 16 * _PAGE else 64)))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        file.write(np.ascontiguousarray(array).data)
        release(array)


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ArmliteError(f"cannot write {path!r}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[Path]:
    """A free name in the same folder. Whatever has it at the end is removed."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _created(path: Path, like: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        if like.exists():
            shutil.copymode(like, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _replaced(path: Path, draft: Path) -> Iterator[None]:
    """The old weights come back if the model that goes with the new ones cannot be put in place."""
    with _beside(path) as old:
        with contextlib.suppress(FileNotFoundError):
            path.replace(old)
        try:
            draft.replace(path)
            yield
        except BaseException:
            old.replace(path) if os.path.lexists(old) else path.unlink(missing_ok=True)
            raise
