"""Making `import onnxruntime` give this package, also to those who first ask whether it is there."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from armlite.errors import ArmliteWarning
from armlite.onnxruntime.environment import VERSION

_NAME = "onnxruntime"
_OWN = f"armlite.{_NAME}"
_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")
"""The real package's folders that are plain Python, and get their sessions from `import onnxruntime`."""


def install() -> None:
    """From now on, in this process, `import onnxruntime` gives `armlite.onnxruntime`.

    Call it before importing the libraries that are to use it. A warning names any that already hold the real one.
    """
    own = sys.modules[_OWN]
    if (real := sys.modules.get(_NAME)) is own:
        return
    for name in [name for name in sys.modules if _is_within(name, _NAME)]:
        del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if name == _OWN or _is_within(name, f"{_OWN}.capi"):
            sys.modules[name.removeprefix("armlite.")] = module
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    if real and (holders := sorted(_holders(real) - {sys._getframe(1).f_globals.get("__name__")})):
        packages = ", ".join(dict.fromkeys(name.partition(".")[0] for name in holders))
        problem = f"{packages} already imported ONNX Runtime, and will go on using it; call install() before that"
        warnings.warn(problem, ArmliteWarning, stacklevel=2)


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def _holders(real: ModuleType) -> set[str]:
    held = {id(real), id(getattr(real, "InferenceSession", real))}
    modules = ((name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType)
    return {name for name, module in modules if not held.isdisjoint(map(id, list(vars(module).values())))}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        described = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: armlite's stand-in\n"
        return {"METADATA": described, "top_level.txt": f"{_NAME}\n"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, tool = fullname.partition(".")
        if package != _NAME or tool not in _TOOLS:
            return None
        real = importlib.machinery.PathFinder.find_spec(_NAME)
        folders = real and real.submodule_search_locations
        return importlib.machinery.PathFinder.find_spec(fullname, folders) if folders else None

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        return [_Distribution()] if (getattr(context, "name", None) or _NAME).lower() == _NAME else []
