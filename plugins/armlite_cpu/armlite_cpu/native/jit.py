"""Compiling kernels, through a cache in memory and another on disk."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path

from armlite.backends import DiskCache
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.native import llvm
from armlite_cpu.targets.base import Target


class Function:
    """Machine code, which stays mapped for as long as this object lives."""

    def __init__(self, library: llvm.Library, symbol: str) -> None:
        self._library = library
        self.address = library.addresses[symbol]


_loaded: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()


def load(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, Function]:
    with llvm.LOCK:
        prefix = _fingerprint(type(target).__mro__) + target.name
        symbols = {kernel: _symbol(kernel, prefix) for kernel in kernels}
        functions = {symbol: function for symbol in symbols.values() if (function := _loaded.get(symbol))}
        if missing := {symbol: kernel for kernel, symbol in symbols.items() if symbol not in functions}:
            library = llvm.Library(_objects(missing, target))
            for symbol in missing:
                functions[symbol] = _loaded[symbol] = Function(library, symbol)
        return {kernel: functions[symbol] for kernel, symbol in symbols.items()}


def _objects(kernels: dict[str, Kernel], target: Target) -> dict[str, bytes]:
    cache = _disk_cache(os.environ.get("ARMLITE_CACHE_DIR"))
    objects = {symbol: code for symbol in kernels if (code := cache.get(symbol))}

    def keep(symbol: str, code: bytes) -> None:
        objects[symbol] = code
        cache.put(symbol, code)

    if missing := {symbol: kernel for symbol, kernel in kernels.items() if symbol not in objects}:
        llvm.compile_each(missing, target, keep)
    return objects


def _symbol(kernel: Kernel, prefix: str) -> str:
    return f"{type(kernel).__name__}_{hashlib.sha256(f'{prefix}{kernel!r}'.encode()).hexdigest()[:40]}"


@functools.lru_cache(maxsize=1)
def _disk_cache(folder: str | None) -> DiskCache:
    return DiskCache("cpu")


@functools.cache
def _fingerprint(classes: tuple[type, ...]) -> str:
    """A digest of all but the kernel that the code depends on: LLVM, the target and the generators' source."""
    import llvmlite

    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.host().triple} {classes}".encode())
    for package in sorted({base.__module__.partition(".")[0] for base in classes[:-1]}):
        origin = Path(getattr(sys.modules.get(package), "__file__", None) or __file__)
        for path in sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]:
            digest.update(path.read_bytes())
    return digest.hexdigest()
