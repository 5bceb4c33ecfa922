"""The arguments of `optimize`, checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from armlite.backends import discovery
from armlite.backends.contract import Backend, Unavailable
from armlite.errors import ArmliteError, require
from armlite.execution.lease import Lease
from armlite.native import Cpu
from armlite.planning.pins import checked_pins
from armlite.runtime.cores import MAX_THREADS as MAX_THREADS
from armlite.runtime.cores import checked_threads, usable_cores

AUTO = "auto"

Choice = str | type[Backend]


@dataclass(frozen=True)
class Settings:
    """What was asked for, with the defaults left open, so that a pickled model suits the machine it arrives on."""

    backends: tuple[Choice, ...] | None
    auto: bool
    threads: int | None
    fallback: bool
    options: dict[str, dict[str, Any]]
    pins: dict[str, str]
    carry: dict[str, str]

    @classmethod
    def checked(
        cls, backends: Any, threads: Any, fallback: Any, options: Any, pins: Any, carry: Any = None
    ) -> Settings:
        threads = checked_threads(threads)
        require(fallback in (True, False), f"fallback must be True or False, not {fallback!r}")
        choices = _checked_choices(backends)
        auto = choices is not None and AUTO in choices
        if choices and auto:
            choices = tuple(choice for choice in choices if choice != AUTO) or None
        return cls(
            choices, auto, threads, bool(fallback), _checked_options(options), checked_pins(pins), _checked_carry(carry)
        )

    def start_backends(
        self, lease: Lease, cpu: Cpu | None = None, warned: set[str] | None = None
    ) -> tuple[list[Backend], list[Backend]]:
        """Those that any layer may go to, in order of preference, and those that are there only for their pins."""
        threads = self.threads or usable_cores()
        chosen = discovery.select(self.backends, self.options, threads, lease, cpu, warned)
        if self.auto and self.backends is None:
            chosen += self._accelerators(threads, lease)
        if self.fallback and all(backend.name != "ref" for backend in chosen):
            chosen.append(self._start("ref", threads, lease))
        require(chosen, "no CPU backend is installed; install one, name another in backends=, or allow fallback to ref")
        extra = []
        for name in sorted(set(self.pins.values()) - {backend.name for backend in chosen}):
            try:
                extra.append(self._start(name, threads, lease, cpu))
            except Unavailable as reason:
                raise ArmliteError(f"layers are pinned to the backend {name!r}, but {reason}") from None
        return chosen, extra

    def _accelerators(self, threads: int, lease: Lease) -> list[Backend]:
        found = []
        for name in sorted(set(discovery.backend_names()) - {"ref", *discovery.ranked()}):
            try:
                found.append(self._start(name, threads, lease))
            except Unavailable:
                continue  # nobody asked for this one by name
        return found

    def _start(self, name: str, threads: int, lease: Lease, cpu: Cpu | None = None) -> Backend:
        return lease.add(discovery.create(name, self.options.get(name, {}), threads, cpu))


def _checked_choices(backends: Any) -> tuple[Choice, ...] | None:
    if backends is None:
        return None
    if isinstance(backends, str):
        return tuple(name.strip() for name in backends.split(",") if name.strip())
    choices = tuple(backends) if isinstance(backends, Sequence) else (backends,)
    for choice in choices:
        if not (isinstance(choice, str) or (isinstance(choice, type) and issubclass(choice, Backend))):
            raise ArmliteError(f"backends must be a list of names in order of preference, not {backends!r:.80}")
        require(isinstance(choice, str) or hasattr(choice, "name"), f"the backend class {choice} must state its name")
    return choices


def _checked_carry(carry: Any) -> dict[str, str]:
    carry = {} if carry is None else carry
    if not isinstance(carry, Mapping) or not all(isinstance(name, str) for pair in carry.items() for name in pair):
        raise ArmliteError(f"carry maps the name of an output to that of the input that it feeds, not {carry!r:.80}")
    return dict(carry)


def _checked_options(options: Any) -> dict[str, dict[str, Any]]:
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(isinstance(fields, Mapping) for fields in options.values()):
        raise ArmliteError(f"options go by backend, as in {{'name': {{'option': value}}}}, not {options!r:.80}")
    return {name: dict(fields) for name, fields in options.items()}
