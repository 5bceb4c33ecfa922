"""The backend's layer-support registry."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from armlite.backends import Layer, LayerRegistry
from armlite.layers import Descriptor
from armlite.native import HeldSignals
from armlite.sizes import Dim, greatest
from armlite_cpu.native import llvm
from armlite_cpu.scheduling.operations import filled

FAMILIES = (
    *("conv.convolution", "conv.depthwise", "conv.pooling", "fusion.elementwise", "movement.views", "rows.reduction"),
    *("rows.normalization", "movement.rearranging", "movement.resize", "gemm.matmul", "movement.gather"),
    *("conv.transposed", "sequences.recurrent", "control.flow", "rows.detection", "sequences.fft"),
    *("attention.lowering", "rows.sorting", "gemm.ranges", "data.sizes"),
    *("data.counting", "data.nonzero", "data.random", "data.unique", "data.scatter", "data.regions"),
    *("attention.rotary", "attention.cache", "packed.lowering"),
)
"""The modules that register layers, commonest first. To start quickly, each is imported only if it has to be."""

F = TypeVar("F", bound=Callable[..., Any])
Factory = Callable[..., None]
"""Called as `factory(lowering, layer)`, unless all the layer's outputs are empty."""


class Registry(LayerRegistry):
    """It imports the families as their layers are asked for.

    In a run in which a layer's open sizes make its outputs empty, its operations are left out; in any other, a guard
    sees to it that no input is empty. A layer type that is registered with `takes_empty` gets neither.
    """

    def __init__(self) -> None:
        super().__init__()
        self._taking_empty: set[type[Descriptor]] = set()

    def register(self, *types: type[Descriptor], takes_empty: bool = False, **keywords: Any) -> Callable[[F], F]:
        self._taking_empty.update(types if takes_empty else ())
        return super().register(*types, **keywords)

    def takes_empty(self, layer: Layer) -> bool:
        return type(layer.descriptor) in self._taking_empty

    def refusal(self, layer: Layer) -> str | None:
        self._import_until(type(layer.descriptor))
        if (reason := super().refusal(layer)) or self.takes_empty(layer):
            return reason
        kept = layer.outputs[0].shape if len(layer.outputs) == 1 else ()
        sizes = [size for tensor in layer.inputs for size in tensor.shape if isinstance(size, Dim) and size not in kept]
        return "its input is empty" if any(size < has_outputs(layer) for size in sizes) else None

    def factory(self, layer: Layer) -> Factory:
        self._import_until(type(layer.descriptor))
        return super().factory(layer)

    @property
    def types(self) -> Mapping[type[Descriptor], Any]:
        self._import_until(None)
        return super().types

    @property
    def has_foreign(self) -> bool:
        """Whether a program or a plugin has registered a lowering of its own."""
        modules = [getattr(support.factory, "__module__", None) or "" for support in list(self._entries.values())]
        return not all(module.startswith("armlite_cpu.") for module in modules)

    def _import_until(self, kind: type[Descriptor] | None) -> None:
        with llvm.LOCK:
            for family in FAMILIES:
                if kind in self._entries:
                    break
                _module(family)


def has_outputs(layer: Layer) -> int:
    """1 if any of the layer's outputs has a value, and otherwise 0."""
    return greatest(*(filled(*tensor.info.sizes) for tensor in layer.outputs))


@functools.cache
def _module(name: str) -> ModuleType:
    """A module registers layers before its helpers exist, so no thread, fork or Ctrl-C may find it half imported."""
    with llvm.LOCK, HeldSignals():
        return importlib.import_module(f"armlite_cpu.{name}")


LAYERS = Registry()
