"""ONNX files to networks.

`reader` turns the protobuf into plain records and lists whatever is unsupported, `scope` walks those, and the modules
of `operators` lower one family of operators each.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from armlite.errors import require
from armlite.network import Network

__all__ = ["import_onnx"]


def import_onnx(
    data: bytes, folder: Path | None = None, shapes: Mapping[str, Sequence[int | None]] | None = None
) -> Network:
    """The network in an ONNX file. `folder` holds the file, and is the only place that external data may come from."""
    require(importlib.util.find_spec("onnx"), "ONNX models need the onnx package: pip install onnx")
    from armlite.importers.onnx.reader import Reader
    from armlite.importers.onnx.scope import build_network

    return build_network(Reader(data, folder), shapes or {})
