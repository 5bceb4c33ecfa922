"""The backend's layer-support registry."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from armlite.backends import Layer, LayerRegistry
from armlite.layers import Descriptor
from armlite_cpu.native import llvm
from armlite_cpu.native.signals import HeldSignals

FAMILIES = (
    *("convolution", "depthwise", "elementwise", "views", "reduction", "normalization", "movement", "resize"),
    *("matmul", "gather", "transposed", "recurrent", "control", "detection", "fft", "ordering", "composites"),
    "dynamic",
)
"""The modules that register layers, commonest first. To start quickly, each is imported only if it has to be."""

Factory = Callable[..., None]
"""Called as `factory(lowering, layer)`, unless all the layer's outputs are empty."""


class Registry(LayerRegistry):
    """Before it refuses a layer, it asks whether other layers can stand in for it."""

    def refusal(self, layer: Layer) -> str | None:
        reason = self._own_refusal(layer)
        return None if reason and _substitute(layer) else reason

    def factory(self, layer: Layer) -> Factory:
        return (_substitute(layer) if self._own_refusal(layer) else None) or super().factory(layer)

    @property
    def types(self) -> Mapping[type[Descriptor], Any]:
        self._import_until(None)
        return super().types

    def _own_refusal(self, layer: Layer) -> str | None:
        self._import_until(type(layer.descriptor))
        return super().refusal(layer)

    def _import_until(self, kind: type[Descriptor] | None) -> None:
        with llvm.LOCK:
            for family in FAMILIES:
                if kind in self._entries:
                    break
                _module(family)


@functools.cache
def _module(name: str) -> ModuleType:
    """A module registers layers before its helpers exist, so no thread, fork or Ctrl-C may find it half imported."""
    with llvm.LOCK, HeldSignals():
        return importlib.import_module(f"{__package__}.{name}")


def _substitute(layer: Layer) -> Factory | None:
    factory: Factory | None = _module("substitutes").substitute(layer)
    return factory


LAYERS = Registry()
