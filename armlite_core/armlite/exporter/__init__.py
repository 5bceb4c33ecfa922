"""Networks to ONNX files.

`model` prepares a graph and declares its ports, `scope` walks its layers, the modules of `operators` write one family
of layers each as the expressions of `values`, and `protos` and `files` put those on disk.
"""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from armlite.backends.workload import Subgraph
from armlite.errors import ArmliteError, needs_memory, require
from armlite.graph import Graph

if TYPE_CHECKING:
    from armlite.network import Network

__all__ = ["save"]


@needs_memory("save the model")
def save(
    network: Network | Subgraph, path: str | os.PathLike[str] | BinaryIO, *, external_data: bool | None = None
) -> list[Path]:
    """Write a network, or a backend's `Subgraph`, as ONNX, to a path or an open binary file. Gives the files it made.

    From 1 GiB on the weights go beside it, in a file with `.data` added to its name; `external_data` decides that
    either way. If a layer has no ONNX form, the error lists every such layer, and nothing is written.
    """
    if not isinstance(network, Graph | Subgraph):
        raise ArmliteError(f"save takes a Network, as armlite.load gives, or a Subgraph, not {type(network).__name__}")
    require(importlib.util.find_spec("onnx"), "saving a model needs a further package: pip install onnx")
    from armlite.exporter import files, model

    if isinstance(path, str | os.PathLike):
        target = files.checked_path(path)
        return files.write(*model.to_onnx(network), target, external_data)
    is_file = hasattr(path, "write") and not hasattr(path, "encoding")
    require(is_file, f"save writes to a path or to a file that is open for bytes, not to {type(path).__name__}")
    require(not external_data, "external data goes beside the model, so save needs a path for it")
    path.write(files.as_bytes(*model.to_onnx(network)))
    return []
