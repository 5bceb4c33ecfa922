"""Compiling kernels, through a cache in memory and another on disk."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from armlite import ArmliteError
from armlite.backends import DiskCache
from armlite_cpu.ir.builder import Builder
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.targets.base import Target


class _Library:
    """Kernels that were linked together. Unloading them enters LLVM, and so needs the lock as well."""

    def __init__(self, tracker: Any) -> None:
        self.tracker = tracker
        weakref.finalize(self, _unload, [tracker]).atexit = False


class Function:
    """Machine code, which stays mapped for as long as this object lives."""

    def __init__(self, library: _Library, symbol: str) -> None:
        self._library = library
        self.address: int = library.tracker[symbol]


_loaded: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
LOCK = threading.RLock()
"""Held around whatever a forked child must not inherit half done."""
_retired: list[Any] = []
_libraries = itertools.count()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@functools.cache
def llvm() -> Any:
    import llvmlite.binding as binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


@functools.cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm().get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


def load(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, Function]:
    with LOCK:
        _unload([])
        prefix = _fingerprint(type(target).__mro__) + target.name
        symbols = {kernel: _symbol(kernel, prefix) for kernel in kernels}
        functions = {symbol: function for symbol in symbols.values() if (function := _loaded.get(symbol))}
        if missing := {symbol: kernel for kernel, symbol in symbols.items() if symbol not in functions}:
            library = _Library(_link(missing, target))
            for symbol in missing:
                functions[symbol] = _loaded[symbol] = Function(library, symbol)
        return {kernel: functions[symbol] for kernel, symbol in symbols.items()}


def assembly(kernel: Kernel, target: Target) -> str:
    """The kernel's code as text. The target need not be the machine's own."""
    with LOCK:
        llvm().initialize_all_targets()
        llvm().initialize_all_asmprinters()
        machine = _machine(target)
        return str(machine.emit_assembly(_module(kernel, "kernel", target, machine)))


def _unload(trackers: list[Any]) -> None:
    """A finaliser must not wait, so what finds the lock taken is left for the next time."""
    _retired.extend(trackers)
    if LOCK.acquire(blocking=False):
        try:
            while _retired:
                _retired.pop().close()
        finally:
            LOCK.release()


def _link(kernels: dict[str, Kernel], target: Target) -> Any:
    cache = _disk_cache(os.environ.get("ARMLITE_CACHE_DIR"))
    machine = _machine(target)
    library = llvm().JITLibraryBuilder().add_current_process()  # for the few functions of libm that kernels call
    for symbol, kernel in kernels.items():
        code = cache.get(symbol)
        if code is None:
            code = _compile(kernel, symbol, target, machine)
            cache.put(symbol, code)
        library.add_object_img(code).export_symbol(symbol)
    try:
        return library.link(_linker(), f"library{next(_libraries)}")
    except RuntimeError as error:
        raise ArmliteError(f"cannot load generated code ({error}); allow executable memory, or use ref") from None


@functools.cache
def _linker() -> Any:
    # Unlike LLVM's older linker, JITLink keeps code and constants close enough for short addresses.
    return llvm().create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


def _compile(kernel: Kernel, symbol: str, target: Target, machine: Any) -> bytes:
    return bytes(machine.emit_object(_module(kernel, symbol, target, machine)))


def _module(kernel: Kernel, symbol: str, target: Target, machine: Any) -> Any:
    binding, builder = llvm(), Builder()
    kernel.emit(builder, target)
    # A context of its own lets LLVM free the module's constants with it.
    module = binding.parse_assembly(builder.module(symbol, target.vector_bytes), binding.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels are vectorised and unrolled as they are written, so variables into registers is all that is left.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=0)))
    return module


def _machine(target: Target) -> Any:
    triple = target.triple or llvm().get_process_triple()
    cpu = "x86-64" if target.cpu == "generic" and triple.startswith("x86_64") else target.cpu
    settings = {"cpu": cpu, "features": target.features, "opt": 2, "reloc": "pic", "codemodel": "small", "jit": True}
    return llvm().Target.from_triple(triple).create_target_machine(**settings)


def _symbol(kernel: Kernel, prefix: str) -> str:
    return f"{type(kernel).__name__}_{hashlib.sha256(f'{prefix}{kernel!r}'.encode()).hexdigest()[:40]}"


@functools.lru_cache(maxsize=1)
def _disk_cache(folder: str | None) -> DiskCache:
    return DiskCache("cpu")


@functools.cache
def _fingerprint(classes: tuple[type, ...]) -> str:
    """A digest of all but the kernel that the code depends on: LLVM, the target and the generators' source."""
    import llvmlite

    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm().get_process_triple()} {classes}".encode())
    for package in sorted({base.__module__.partition(".")[0] for base in classes[:-1]}):
        origin = Path(getattr(sys.modules.get(package), "__file__", None) or __file__)
        for path in sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]:
            digest.update(path.read_bytes())
    return digest.hexdigest()
