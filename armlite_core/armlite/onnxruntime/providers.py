"""From execution providers to armlite's backends."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from armlite.backends import discovery
from armlite.backends.contract import Unavailable
from armlite.errors import ArmliteWarning, did_you_mean
from armlite.execution.lease import Lease
from armlite.onnxruntime.errors import BadValue
from armlite.runtime.settings import AUTO

CPU = "CPUExecutionProvider"

Options = Mapping[str, Any]
Providers = Sequence[str | tuple[str, Options]]


def get_available_providers() -> list[str]:
    """The CPU comes first, so that a program which passes this whole list stays on it."""
    return [CPU, *discovery.backend_names(), AUTO]


def get_all_providers() -> list[str]:
    return get_available_providers()


@dataclass(frozen=True)
class Chosen:
    named: dict[str, dict[str, Any]]
    """The backends that come before the CPU provider and can run here, with their options."""

    @classmethod
    def among(cls, providers: Providers | None, options: Sequence[Options] | None) -> Chosen:
        """As in ONNX Runtime, one that is not there is skipped with a warning, and the CPU takes all that is left."""
        named: dict[str, dict[str, Any]] = {}
        for name, own in _paired(providers, options):
            if name == CPU:
                break
            if problem := _obstacle(name, own):
                warnings.warn(f"Specified provider {name!r} {problem}", ArmliteWarning, stacklevel=5)
            else:
                named.setdefault(name, dict(own))
        return cls(named)

    def backends(self, with_cpu: bool) -> list[str] | None:
        if not self.named and with_cpu:
            return None
        if not with_cpu or AUTO in self.named:
            return list(self.named)
        return [*self.named, *(name for name in discovery.ranked() if not _obstacle(name, {}))]

    @property
    def options(self) -> dict[str, dict[str, Any]]:
        return {name: own for name, own in self.named.items() if own}


def _obstacle(name: str, options: Options) -> str | None:
    if name not in (available := get_available_providers()):
        hint = "" if name.endswith("ExecutionProvider") else did_you_mean(name, available)
        return f"is not in available provider names{hint}, and is skipped; armlite has {', '.join(available)}"
    if name != AUTO:
        try:
            with contextlib.closing(Lease()) as lease:
                lease.add(discovery.create(name, options, 1))
        except Unavailable as reason:
            return f"is skipped: {reason}"
    return None


def _paired(providers: Any, options: Any) -> list[tuple[str, Options]]:
    if providers is None:
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise BadValue(f"providers must be a list, as in [{CPU!r}], not {providers!r:.60}")
    pairs: list[Any]
    if options is None:
        pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in providers]
    elif isinstance(options, Sequence) and len(options) == len(providers):
        pairs = list(zip(providers, options))
    else:
        raise BadValue("provider_options must be a list with a dict for each of the providers")
    for pair in pairs:
        match pair:
            case [str(), Mapping()]:
                continue
        raise BadValue(f"a provider is a name, or a name and a dict of options, not {pair!r:.80}")
    return pairs
