"""Errors that are caught both by programs written for ONNX Runtime and by code that expects an `ArmliteError`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from armlite.errors import ArmliteError, OutOfMemory, needs_memory


class Fail(ArmliteError):
    """A model cannot be loaded, or a run cannot be finished."""


class InvalidArgument(ArmliteError):
    """An input, an output or an option does not suit the model."""


class NoSuchFile(ArmliteError):
    """The model's file is not there."""


class InvalidProtobuf(ArmliteError):
    """The file is not an ONNX model."""


class NotImplemented(ArmliteError):
    """An option would change a result in a way that armlite does not offer."""


class BadValue(ArmliteError, ValueError):
    """Raised where ONNX Runtime raises `ValueError`."""


class BadType(ArmliteError, TypeError):
    """Raised where ONNX Runtime raises `TypeError`."""


class CannotRun(ArmliteError, RuntimeError):
    """Raised where ONNX Runtime raises `RuntimeError`."""


# Programs name these too in their `except` clauses. armlite raises `Fail` in their place.
EngineError = EPFail = InvalidGraph = ModelLoaded = NoModel = NotFound = RuntimeException = Fail


@contextlib.contextmanager
def reported_as(kind: type[ArmliteError]) -> Iterator[None]:
    try:
        with needs_memory("prepare the model"):
            yield
    except ArmliteError as error:
        if type(error).__module__ == __name__ or isinstance(error, OutOfMemory):
            raise
        raise kind(str(error)) from None
