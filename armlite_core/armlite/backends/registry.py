"""The layer-support registry: one entry says both whether a backend takes a layer and how it runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from armlite.descriptor import Descriptor
from armlite.graph import Layer

Factory = TypeVar("Factory", bound=Callable[..., Any])
Check = Callable[[Layer], str | None]


@dataclass(frozen=True)
class Support:
    factory: Callable[..., Any]
    dtypes: frozenset[np.dtype[Any]] | None
    check: Check | None

    def refusal(self, layer: Layer) -> str | None:
        if not layer.is_static:
            return "its shapes depend on data"
        if self.dtypes is not None:
            for tensor in (*layer.inputs[:1], *layer.outputs[:1]):
                if tensor.dtype not in self.dtypes:
                    return f"no {layer.type} kernel for {tensor.dtype}"
        return self.check(layer) if self.check else None


class LayerRegistry:
    """The layer types that a backend takes. Any other is refused."""

    def __init__(self) -> None:
        self._entries: dict[type[Descriptor], Support] = {}

    def register(
        self, *types: type[Descriptor], dtypes: Iterable[Any] | None = None, check: Check | None = None
    ) -> Callable[[Factory], Factory]:
        """Decorate the workload factory for these layer types.

        `dtypes` limits the types of a layer's first input and first output. `check` is given each layer that passes
        that, with every shape known, and returns the reason to refuse it, or `None`.
        """
        allowed = None if dtypes is None else frozenset(map(np.dtype, dtypes))

        def add(factory: Factory) -> Factory:
            self._entries.update(dict.fromkeys(types, Support(factory, allowed, check)))
            return factory

        return add

    def refusal(self, layer: Layer) -> str | None:
        support = self._entries.get(type(layer.descriptor))
        return f"no kernel for {layer.descriptor.label}" if support is None else support.refusal(layer)

    def factory(self, layer: Layer) -> Callable[..., Any]:
        return self._entries[type(layer.descriptor)].factory

    @property
    def types(self) -> Mapping[type[Descriptor], frozenset[np.dtype[Any]] | None]:
        """Each registered layer type, with the number types that it is limited to."""
        return {kind: support.dtypes for kind, support in self._entries.items()}
