"""Finding plugins. Each is imported only when it is needed, so that a broken one cannot take the others down."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy
from pydantic_core import ValidationError

from armlite._locks import fork_safe
from armlite.backends import hooks, ref
from armlite.backends.contract import CONTRACT, Backend, PlainOptions, Unavailable
from armlite.errors import ArmliteError, ArmliteWarning, did_you_mean, require
from armlite.execution.lease import Lease
from armlite.frozen import declared, describe
from armlite.frozen.schemas import checker
from armlite.native import Cpu

GROUP = "armlite.backends"

_manager = pluggy.PluginManager("armlite")
_manager.add_hookspecs(hooks)
_manager.register(ref)
_lock = fork_safe(threading.RLock())
_classes: dict[str, type[Backend]] = {"ref": ref.RefBackend}
_provided: dict[int, list[str]] = {}
_load_failures: dict[str, str | None] = {}


@dataclass(frozen=True)
class BackendStatus:
    name: str
    available: bool
    reason: str | None = None
    """Why it cannot run here."""
    device: str | None = None
    devices: tuple[str, ...] = ()
    """All the devices that its options can choose from."""


def register_plugin(plugin: object) -> None:
    """Add a module or object with hook implementations, as installing it with an entry point would."""
    with _lock:
        if _manager.is_registered(plugin):
            return
        found: list[type[Backend]] = []
        others = _manager.get_plugins()
        try:
            _manager.register(plugin)
            _manager.subset_hook_caller("armlite_backends", others)(register=found.append)
            for kind in found:
                require(isinstance(kind, type) and issubclass(kind, Backend), f"{kind!r} is not a subclass of Backend")
            names = [backend.name for backend in found]
            if taken := _classes.keys() & names:
                raise ArmliteError(f"there is already a backend named {taken.pop()!r}; choose another name")
        except BaseException:
            if _manager.is_registered(plugin):
                _manager.unregister(plugin)
            raise
        _classes.update(zip(names, found))
        _provided[id(plugin)] = names


def unregister_plugin(plugin: object) -> None:
    with _lock:
        require(id(plugin) in _provided, f"the plugin {plugin!r} is not registered")
        _manager.unregister(plugin)
        for name in _provided.pop(id(plugin)):
            del _classes[name]


def backend_names() -> list[str]:
    """Every installed backend, whether or not it loads."""
    _load_all()
    return sorted(_classes.keys() | {name for name, failure in _load_failures.items() if failure})


def backend_class(name: str) -> type[Backend]:
    if name not in _classes:
        _load(name) if name in _installed() else _load_all()
    if name in _classes:
        return _classes[name]
    if failure := _load_failures.get(name):
        raise Unavailable(failure)
    if name in _installed():
        raise Unavailable(f"its plugin registers no backend named {name!r}; check its armlite_backends hook")
    names = backend_names()
    raise Unavailable(f"it is not installed{did_you_mean(name, names)}; the installed ones are {', '.join(names)}")


def create(choice: str | type[Backend], options: Mapping[str, Any], threads: int, cpu: Cpu | None = None) -> Backend:
    """An instance, for here or for `cpu`. Raises `Unavailable` if it cannot serve, `ArmliteError` for bad options."""
    kind = backend_class(choice) if isinstance(choice, str) else choice
    contract = getattr(kind, "contract", None)
    if not isinstance(contract, int) or not 1 <= contract <= CONTRACT:
        remedy = "upgrade armlite" if isinstance(contract, int) and contract > CONTRACT else "its class must state one"
        raise Unavailable(f"it is written for plugin contract {contract}, and armlite has {CONTRACT}; {remedy}")
    settings = _settings(kind, options)
    try:
        return kind.for_cpu(settings, threads, cpu) if cpu else kind(settings, threads)
    except ArmliteError:
        raise
    except Exception as error:
        raise Unavailable(f"it failed to start ({type(error).__name__}: {error})") from error


def _settings(kind: type[Backend], options: Mapping[str, Any]) -> object:
    model = kind.options_model
    try:
        if issubclass(model, PlainOptions):
            return model(**checker(model)(options))
        return model.model_validate(options)
    except ValidationError as error:
        known = ", ".join(declared(model) if issubclass(model, PlainOptions) else model.model_fields) or "none"
        raise ArmliteError(f"bad options for backend {kind.name!r}: {describe(error)}; it takes: {known}") from None


def select(
    choices: Sequence[str | type[Backend]] | None,
    options: Mapping[str, Mapping[str, Any]],
    threads: int,
    lease: Lease,
    cpu: Cpu | None = None,
    warned: set[str] | None = None,
) -> list[Backend]:
    """The usable backends among `choices`, in order; by default the CPU backends, best first.

    `warned` gathers the warnings, for a caller that selects several times and would give each only once.
    """
    backends: dict[str, Backend] = {}
    problems = []
    for choice in ranked() if choices is None else choices:
        name = choice if isinstance(choice, str) else choice.name
        try:
            if name not in backends:
                backends[name] = lease.add(create(choice, options.get(name, {}), threads, cpu))
        except Unavailable as reason:
            problems.append(f"backend {name!r} is skipped: {reason}")
    named = {choice if isinstance(choice, str) else choice.name for choice in choices or ()}
    for name in options.keys() - backends.keys() - named:
        if name not in (installed := backend_names()):
            raise ArmliteError(f"options are given for an unknown backend {name!r}{did_you_mean(name, installed)}")
    if choices is None:
        # Nobody named these, so they matter only if their absence leaves the model to the slow reference.
        problems += [f"backend {name!r} is skipped: {failure}" for name, failure in _load_failures.items() if failure]
        problems = [] if backends else problems
    elif not backends:
        raise ArmliteError(f"no backend is left to run on: {'; '.join(problems) or 'the list is empty'}")
    warned = set() if warned is None else warned
    for problem in (each for each in problems if each not in warned):
        warned.add(problem)
        warnings.warn(problem, ArmliteWarning, stacklevel=6)
    return list(backends.values())


def available_backends() -> list[BackendStatus]:
    """Each installed backend: whether it can run here, why not, and on what device."""
    statuses = []
    for name in backend_names():
        try:
            with contextlib.closing(Lease()) as lease:
                backend = lease.add(create(name, {}, 1))
                statuses.append(BackendStatus(name, True, None, backend.device, tuple(backend.devices())))
        except ArmliteError as reason:
            statuses.append(BackendStatus(name, False, str(reason)))
    return statuses


def custom_operators(file_format: str) -> dict[str, Callable[..., Any]]:
    """The lowering function of each custom operator that plugins can import from "tflite" or "onnx" files."""
    _load_all()
    found: list[tuple[str, str, Callable[..., Any]]] = []
    _manager.hook.armlite_operators(register=lambda *entry: found.append(entry))
    return {name: lower for where, name, lower in found if where == file_format}


def version(name: str) -> str | None:
    """That of the distribution that installed the backend, if one did."""
    entry = _installed().get(name)
    return entry.dist.version if entry and entry.dist else None


def ranked() -> list[str]:
    """The installed CPU backends, best first."""
    _load_all()
    return sorted((name for name, kind in _classes.items() if kind.rank is not None), key=lambda n: -_rank(n))


def _rank(name: str) -> int:
    return _classes[name].rank or 0


@functools.cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=GROUP)}


def _load(name: str) -> None:
    with _lock:
        if name in _load_failures:
            return
        try:
            register_plugin(_installed()[name].load())
            _load_failures[name] = None
        except (Exception, SystemExit) as error:
            _load_failures[name] = f"its plugin failed to load ({type(error).__name__}: {error}); reinstall it"


def _load_all() -> None:
    for name in _installed():
        _load(name)
