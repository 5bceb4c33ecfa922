"""The lowering of each operator to layers, a module a family. Importing a module registers its operators."""

import importlib
import pkgutil

from armlite.importers.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
