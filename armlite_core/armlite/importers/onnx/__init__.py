"""ONNX files to networks.

`reader` turns the protobuf into plain records and lists whatever is unsupported, `scope` walks those, and the modules
of `operators` lower one family of operators each.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from armlite._locks import importing
from armlite.errors import require
from armlite.network import Network
from armlite.storage import FileSpan

__all__ = ["external_files", "import_onnx", "supported_operators"]


def import_onnx(
    data: bytes | FileSpan, folder: Path | None = None, shapes: Mapping[str, Sequence[int | None]] | None = None
) -> Network:
    """The network in an ONNX file. `folder` holds the file, and is the only place that external data may come from."""
    require_onnx()
    with importing("armlite.importers.onnx.scope"):
        from armlite.importers.onnx.reader import Reader
        from armlite.importers.onnx.scope import build_network

    return build_network(Reader(data, folder), shapes or {})


def external_files(data: bytes) -> list[str]:
    """The files that a model keeps its data in, relative to its folder."""
    require_onnx()
    from armlite.importers.onnx import wire

    return wire.external_files(data)


def supported_operators() -> list[str]:
    """The operators that armlite lowers itself. Those that the onnx package defines as functions are inlined."""
    from armlite.importers.onnx.control.operators import CONTROL_FLOW
    from armlite.importers.onnx.control.sequences import SEQUENCES
    from armlite.importers.onnx.operators import OPERATORS

    return sorted(name for name in (*OPERATORS, *CONTROL_FLOW, *SEQUENCES) if not name.startswith("armlite."))


def require_onnx() -> None:
    require(importlib.util.find_spec("onnx"), "ONNX models need a further package: pip install onnx")
