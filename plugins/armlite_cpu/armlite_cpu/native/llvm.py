"""Every use of LLVM: asking about the host, turning IR into machine code, and linking where core cannot.

An exception from a signal handler, as Ctrl-C raises, can make llvmlite free a pointer twice or keep its lock for ever.
So handlers wait whenever it is in use, and each of its objects is closed before they run again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from armlite import ArmliteError
from armlite.native import HeldSignals
from armlite.native import host as system
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.targets.base import Target

LOCK = threading.RLock()
"""Held around whatever a forked child must not inherit half done."""
_retired: list[Any] = []
_libraries = itertools.count()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class Host(NamedTuple):
    cpu: str
    triple: str
    features: frozenset[str]


@functools.cache
def host() -> Host:
    """On Linux core knows it, so that LLVM need not be loaded when all the kernels are in the cache."""
    if sys.platform == "linux":
        with contextlib.suppress(ArmliteError):
            cpu = system.cpu(1)
            return Host(system.name(), cpu.triple, cpu.features)
    return _host_by_llvm()


def _host_by_llvm() -> Host:
    with LOCK, HeldSignals():
        features: frozenset[str] = frozenset()
        with contextlib.suppress(RuntimeError):
            features = frozenset(name for name, present in _binding().get_host_cpu_features().items() if present)
        return Host(_binding().get_host_cpu_name(), _binding().get_process_triple(), features)


def compile_each(kernels: Mapping[str, Kernel], target: Target, keep: Callable[[str, bytes], None]) -> None:
    """Hand `keep` the symbol and the object code of each kernel as it is done, so that a Ctrl-C loses none."""
    with LOCK, HeldSignals() as signals, _machine(target) as machine:
        for symbol, kernel in kernels.items():
            signals.deliver()
            with _module(kernel, symbol, target, machine) as module:
                keep(symbol, machine.emit_object(module))


def assembly(kernel: Kernel, target: Target) -> str:
    """The kernel's code as text. The target need not be the machine's own."""
    with LOCK, HeldSignals(), _machine(target) as machine, _module(kernel, "kernel", target, machine) as module:
        return str(machine.emit_assembly(module))


class Library:
    """Object code that was linked together. It stays mapped for as long as this lives."""

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        with LOCK, HeldSignals():
            _close_retired()
            builder = _binding().JITLibraryBuilder().add_current_process()  # for the few functions of libm in use
            for symbol, code in objects.items():
                builder.add_object_img(code).export_symbol(symbol)
            try:
                tracker = builder.link(_linker(), f"library{next(_libraries)}")
            except RuntimeError as error:
                message = f"cannot load generated code ({error}); allow executable memory, or use ref"
                raise ArmliteError(message) from None
            self.addresses: dict[str, int] = {symbol: tracker[symbol] for symbol in objects}
            weakref.finalize(self, _unload, tracker).atexit = False


def _unload(tracker: Any) -> None:
    """A finaliser must not wait, so what finds the lock taken is left for the next time."""
    _retired.append(tracker)
    with HeldSignals():
        if LOCK.acquire(blocking=False):
            try:
                _close_retired()
            finally:
                LOCK.release()


def _close_retired() -> None:
    while _retired:
        _retired.pop().close()


@functools.cache
def _binding() -> Any:
    import llvmlite.binding as binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


@functools.cache
def _linker() -> Any:
    # Unlike LLVM's older linker, JITLink keeps code and constants close enough for short addresses.
    return _binding().create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


def _machine(target: Target) -> Any:
    binding, triple = _binding(), target.triple or host().triple
    if triple != host().triple:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    cpu = "x86-64" if target.cpu == "generic" and triple.startswith("x86_64") else target.cpu
    features = target.features
    if triple.startswith("aarch64") and "+dotprod" not in features:  # which a Cortex-A53 lacks
        features = f"{features},+fix-cortex-a53-835769".lstrip(",")
    settings = {"cpu": cpu, "features": features, "opt": 2, "reloc": "pic", "codemodel": "small", "jit": True}
    return binding.Target.from_triple(triple).create_target_machine(**settings)


@contextlib.contextmanager
def _module(kernel: Kernel, symbol: str, target: Target, machine: Any) -> Iterator[Any]:
    binding, builder = _binding(), Builder()
    kernel.emit(builder, target)
    source = builder.module(symbol, target.vector_bytes)
    # A context of its own lets LLVM free the module's constants with it.
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        _variables_to_registers(module, machine)
        yield module


def _variables_to_registers(module: Any, machine: Any) -> None:
    """Kernels are vectorised and unrolled as they are written, so this is the only pass that they need."""
    with (
        _binding().create_pipeline_tuning_options(speed_level=0) as options,
        _binding().create_pass_builder(machine, options) as builder,
        _binding().create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.run(module, builder)
