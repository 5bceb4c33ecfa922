"""Compiling kernels, through a cache in memory and another on disk."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable, Collection, Mapping

from armlite import ArmliteError
from armlite.backends import DiskCache, MappedImage, core_digest, link, source_digest
from armlite.native import Function
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.native import llvm
from armlite_cpu.targets.base import Target


def target_key(target: Target) -> str:
    """All that the code of a kernel depends on, but the kernel."""
    settings = target.name, target.triple or llvm.host().triple, target.cpu, target.features
    return f"{_tools()} {_fingerprint(type(target).__mro__)} {settings}"


class Names(dict[str, Kernel]):
    """Kernels by the names of their functions. A name stands for all that the code depends on."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._prefix = target_key(target)

    def add(self, kernel: Kernel) -> str:
        key = f"{self._prefix} {_fingerprint(type(kernel).__mro__)} {kernel!r}"
        self[name := f"{type(kernel).__name__}_{hashlib.sha256(key.encode()).hexdigest()[:40]}"] = kernel
        return name


_loaded: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()


def load(kernels: Mapping[str, Kernel], target: Target) -> dict[str, Function]:
    return functions(kernels, lambda missing: objects({symbol: kernels[symbol] for symbol in missing}, target))


def functions(symbols: Collection[str], objects_of: Callable[[list[str]], dict[str, bytes]]) -> dict[str, Function]:
    """Those that are not in memory yet are linked from their object code."""
    with llvm.LOCK:
        found = {symbol: function for symbol in symbols if (function := _loaded.get(symbol))}
        if missing := [symbol for symbol in symbols if symbol not in found]:
            library = _library(objects_of(missing))
            for symbol in missing:
                found[symbol] = _loaded[symbol] = Function(library, symbol)
        return found


def _library(objects: dict[str, bytes]) -> MappedImage | llvm.Library:
    """LLVM's linker leaks, and aborts where memory may not become executable, so it has only the other systems."""
    architecture, *system = llvm.host().triple.split("-")
    if architecture in ("x86_64", "aarch64") and "linux" in system:
        return MappedImage(link(objects.values()))
    return llvm.Library(objects)


def objects(kernels: Mapping[str, Kernel], target: Target) -> dict[str, bytes]:
    """The object code of each, in their order."""
    with llvm.LOCK:
        cache = _disk_cache(os.environ.get("ARMLITE_CACHE_DIR"))
        known = {symbol: code for symbol in kernels if (code := cache.get(symbol))}

        def keep(symbol: str, code: bytes) -> None:
            known[symbol] = code
            cache.put(symbol, code)

        if missing := {symbol: kernel for symbol, kernel in kernels.items() if symbol not in known}:
            llvm.compile_each(missing, target, keep)
        return {symbol: known[symbol] for symbol in kernels}


@functools.lru_cache(maxsize=1)
def _disk_cache(folder: str | None) -> DiskCache:
    return DiskCache("cpu")


@functools.cache
def _fingerprint(classes: tuple[type, ...]) -> str:
    """A digest of a kind of kernel or of target: the source of every package that has a part in it."""
    packages = {base.__module__.partition(".")[0] for base in classes} - sys.stdlib_module_names
    return f"{classes} {[_package_digest(package) for package in sorted(packages)]}"


@functools.cache
def _package_digest(package: str) -> str:
    origin = getattr(sys.modules.get(package), "__file__", None) or __file__
    folder, name = os.path.split(origin)
    return source_digest(folder if name == "__init__.py" else origin)


@functools.cache
def _tools() -> str:
    """LLVM, and all of core that a plugin can import: kernels take constants and formulas from it."""
    spec = importlib.util.find_spec("llvmlite")
    if not (spec and spec.origin):
        raise ArmliteError("generating kernels needs llvmlite; run: pip install llvmlite")
    version = source_digest(os.path.dirname(spec.origin), nested=False)  # one of those files states it
    return f"{version} {core_digest()}"
