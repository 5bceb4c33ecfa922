"""Finished plans on disk, so that a later process neither lowers a small model nor packs its weights.

An entry is a pickle that refers to the graph's layers and tensors by their places, after the bytes of its arrays.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from armlite._limits import limits
from armlite.backends.cache import DiskCache
from armlite.backends.contract import Backend
from armlite.backends.fingerprint import core_digest, graph_fingerprint
from armlite.backends.ref import RefBackend
from armlite.decompositions.search import has_foreign_rules
from armlite.execution.memory import HOST
from armlite.graph import Graph, Provisional
from armlite.layers import TYPES
from armlite.storage import LARGE_MODEL_BYTES
from armlite.tensor import Array

Result = TypeVar("Result")

LEAST_WEIGHT_BYTES = 64 << 10
"""Smaller networks are mostly made by programs and used once, so that keeping their plans would not pay."""
_MOST_ENTRY_BYTES = 32 << 20
_MOST_A_PROCESS = 16
"""A program that makes many networks, as a search does, must not keep the disk busy."""
_TRAILER = 8

_met: set[str] = set()


def cached(
    graph: Graph, backends: Sequence[Backend], make: Callable[[], Result], users: Callable[[Result], Iterable[Backend]]
) -> Result:
    """What `make` gives, in this process or an earlier one. `users` tells whose workloads are in it."""
    key = _key(graph, backends) if len(_met) < _MOST_A_PROCESS and _suits(graph) else None
    if key is None or key in _met:  # a second model of one network can share the first's packed weights
        return make()
    _met.add(key)
    cache, known = DiskCache("plans"), _known(graph, backends)
    if (entry := cache.get_array(key)) is not None:
        with contextlib.suppress(Exception):  # whatever is amiss, `make` does better or words it better
            result: Result = _loaded(entry, known)
            return result
    result = make()
    if not any(isinstance(backend, RefBackend) for backend in users(result)) and cache.can_put():
        with contextlib.suppress(Exception):
            if entry_bytes := _dumped(result, known):
                cache.put(key, entry_bytes)
    return result


def _suits(graph: Graph) -> bool:
    """Every size must be a number, and every layer armlite's own. A large model is packed in pieces, to save memory."""
    weights = {tensor for layer in graph.layers for tensor in layer.inputs if tensor.value is not None}
    return (
        LEAST_WEIGHT_BYTES <= sum(tensor.info.nbytes for tensor in weights) < LARGE_MODEL_BYTES
        and graph.tracer is None
        and all(tensor.info.is_fixed for tensor in graph.sources)
        and all(layer.is_static and TYPES.get(layer.type) is type(layer.descriptor) for layer in graph.layers)
        and not any(isinstance(layer.descriptor, Provisional) for layer in graph.layers)
        and not has_foreign_rules()
    )


def _key(graph: Graph, backends: Sequence[Backend]) -> str | None:
    own = [each for each in backends if type(each) is not RefBackend]
    # It is not inherited, as a subclass may compile otherwise.
    keys = [backend.plan_key() if "plan_key" in vars(type(backend)) else None for backend in own]
    if None in keys or not keys:
        return None
    names = [(layer.name, layer.origins) for layer in graph.layers]
    setting = sys.version, np.__version__, core_digest(), limits, [(each.name, each.threads) for each in backends]
    return repr((setting, keys, graph_fingerprint(graph), names, len(graph.states)))


def _known(graph: Graph, backends: Sequence[Backend]) -> list[object]:
    """What an entry refers to. The order follows from the key alone, so a tensor is listed wherever it is used."""
    tensors = (tensor for layer in graph.layers for tensor in layer.inputs + layer.outputs)
    return [graph.guards, *backends, *graph.layers, *graph.sources, *tensors]


class _Pickler(pickle.Pickler):
    places: dict[int, int]

    def persistent_id(self, value: object) -> int | None:
        return self.places.get(id(value))


class _Unpickler(pickle.Unpickler):
    known: Sequence[object]

    def persistent_load(self, place: int) -> object:
        return self.known[place]


def _dumped(result: object, known: Sequence[object]) -> bytes | None:
    arrays: list[pickle.PickleBuffer] = []
    pickler = _Pickler(rest := io.BytesIO(), 5, buffer_callback=arrays.append)
    pickler.places = {id(each): place for place, each in enumerate(known)}
    pickler.dump(result)
    if sum(array.raw().nbytes for array in arrays) > _MOST_ENTRY_BYTES:
        return None
    entry, spans = io.BytesIO(), []
    for array in arrays:
        spans.append((entry.tell(), entry.write(array.raw())))
        entry.write(bytes(-entry.tell() % HOST.alignment))
    length = entry.write(pickle.dumps((spans, rest.getvalue())))
    entry.write(length.to_bytes(_TRAILER))
    return entry.getvalue()


def _loaded(entry: Array, known: Sequence[object]) -> Any:
    length = int.from_bytes(entry[-_TRAILER:].data)
    spans, rest = pickle.loads(entry[-_TRAILER - length :].data)
    unpickler = _Unpickler(io.BytesIO(rest), buffers=[entry[start : start + size] for start, size in spans])
    unpickler.known = known
    return unpickler.load()
