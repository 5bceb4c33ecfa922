"""The layer-support registry: one entry says both whether a backend takes a layer and how it runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from armlite.descriptor import Descriptor
from armlite.graph import Layer

Factory = TypeVar("Factory", bound=Callable[..., Any])
Check = Callable[[Layer], str | None]


class Support(Struct, frozen=True):
    factory: Callable[..., Any]
    dtypes: frozenset[np.dtype[Any]] | None
    check: Check | None
    features: frozenset[str]
    open_sizes: bool

    def refusal(self, layer: Layer) -> str | None:
        if not layer.is_static or (not self.open_sizes and layer.is_open):
            return open_refusal(layer)
        if self.dtypes is not None:
            for tensor in (*layer.inputs[:1], *layer.outputs[:1]):
                if tensor.dtype not in self.dtypes:
                    return f"no {layer.type} kernel for {tensor.dtype}"
        features = layer.descriptor.features  # a plugin's layer type may have a field of this name
        if callable(features) and (lacking := features(layer.input_infos) - self.features):
            return f"no {layer.type} kernel with {', '.join(sorted(lacking))}"
        return self.check(layer) if self.check else None


def open_refusal(layer: Layer) -> str:
    from_data = not layer.is_static or layer.finds or any(symbol.from_data for symbol in layer.symbols)
    return "its shapes depend on data" if from_data else "its sizes differ from run to run"


class LayerRegistry:
    """The layer types that a backend takes. Any other is refused."""

    def __init__(self) -> None:
        self._entries: dict[type[Descriptor], Support] = {}

    def register(
        self,
        *types: type[Descriptor],
        dtypes: Iterable[Any] | None = None,
        check: Check | None = None,
        features: Iterable[str] = (),
        open_sizes: bool = False,
    ) -> Callable[[Factory], Factory]:
        """Decorate the workload factory for these layer types.

        `dtypes` limits the types of a layer's first input and first output. `check` is given each layer that passes
        that, with every shape known, and returns the reason to refuse it, or `None`. `features` names those of
        `Descriptor.features` that the factory handles; a layer with any other is refused before `check` sees it.
        With `open_sizes`, both may get a layer whose sizes are expressions, so that one workload serves every size.
        """
        allowed = None if dtypes is None else frozenset(map(np.dtype, dtypes))

        def add(factory: Factory) -> Factory:
            support = Support(factory, allowed, check, frozenset(features), open_sizes)
            self._entries.update(dict.fromkeys(types, support))
            return factory

        return add

    def refusal(self, layer: Layer) -> str | None:
        support = self._entries.get(type(layer.descriptor))
        return f"no kernel for {layer.descriptor.label}" if support is None else support.refusal(layer)

    def factory(self, layer: Layer) -> Callable[..., Any]:
        return self._entries[type(layer.descriptor)].factory

    @property
    def has_open_sizes(self) -> bool:
        return any(support.open_sizes for support in self._entries.values())

    @property
    def types(self) -> Mapping[type[Descriptor], frozenset[np.dtype[Any]] | None]:
        """Each registered layer type, with the number types that it is limited to."""
        return {kind: support.dtypes for kind, support in self._entries.items()}
