"""ONNX's protobuf classes, without the rest of the onnx package, which takes longer to import than a model to load."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

_MODULE = "onnx.onnx_ml_pb2"


def _generated_module() -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    spec = package and importlib.machinery.PathFinder.find_spec(_MODULE, package.submodule_search_locations)
    if not (spec and spec.loader):
        return importlib.import_module("onnx")
    # It stays out of sys.modules, so that the package still imports as usual. Protobuf allows a schema to load twice.
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as pb
else:
    pb = _generated_module()

__all__ = ["pb"]
