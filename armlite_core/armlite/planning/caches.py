"""Giving carried caches room to grow, so that a run appends to them instead of copying them.

The input becomes a buffer that is longer than the run needs by a new symbol, its `spare`. An `Append` writes the new
tokens into it, and attention reads as many as there were to be. It all means the same on a backend that copies.

Only new tokens that follow the old ones are written in place, so a run that fails spoils nothing. Where the data says
where they go, a guard sees to that, and a run that would write over old tokens gets a plan that copies.

A cache that is then cut to its last tokens, for a sliding window, is left whole, and its input says how many are
`dropped`. One of float16, which is widened to be appended to, is widened after that instead.

A cache of fixed length is a state. It is held twice, so that a run which fails changes nothing, and a run writes only
its `patch` of new tokens to each.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np

from armlite.execution.edges import CARRIED, TOKENS, State
from armlite.graph import Graph, Layer
from armlite.layers import (
    Append,
    Attention,
    Cast,
    Concat,
    Elementwise,
    Gather,
    If,
    ReadSizes,
    Reduce,
    Reshape,
    Slice,
    Split,
    Transpose,
)
from armlite.layers.shapes import indices_below, size_tensor
from armlite.optimizer.simplify.redundancy import remove_dead_layers
from armlite.sizes import Assumptions, Dim, Symbol, agree, hint, symbols_in
from armlite.tensor import Tensor

_LEAST_PATCHED_BYTES = 32 << 10
"""A smaller cache is copied whole in less time."""
_STRAYS = ": strays"
_PICKERS = Slice | Gather | Split
Readers = Mapping[Tensor, list[Layer | None]]
"""`None` stands for being a result of the graph."""


class _Cache(NamedTuple):
    name: str
    """That of its input."""
    past: Tensor
    whole: Tensor
    """The past with the new tokens. Both are in the type that attention reads."""
    tail: tuple[Layer, ...]
    """What leads from that to the output, and serves nothing else."""
    kept: int

    @property
    def cuts(self) -> list[Layer]:
        return [layer for layer in self.tail if not isinstance(layer.descriptor, Cast)]


def with_room(graph: Graph) -> Graph:
    """A tidy graph that is about to be planned, with each carried cache that suits written in place."""
    graph = _with_patches(_with_growth(graph) if graph.tracer else graph)
    carried = (tensor for name, tensor in graph.outputs.items() if name.startswith(CARRIED))
    graph.cuts_caches = any(_may_be_cut(graph, tensor, -2) for tensor in carried if tensor.info.rank > 1)
    return graph


def _may_be_cut(graph: Graph, cache: Tensor, axis: int) -> bool:
    """Whether some of its tokens are picked out, before or after new ones are added. The axis counts from the end."""
    while (layer := graph.producer(cache)) and layer.inputs:
        op, source = layer.descriptor, layer.inputs[0]
        if isinstance(op, If):
            place = layer.outputs.index(cache)
            return any(_may_be_cut(body, body.results[place], axis) for body in op.bodies)
        if not isinstance(op, _PICKERS | Cast | Concat | Append | Transpose) or source.info.rank != cache.info.rank:
            return False
        if isinstance(op, _PICKERS) and (cache.shape[axis] is None or cache.shape[axis] != source.shape[axis]):
            return True
        cache, axis = source, op.permutation[axis] - source.info.rank if isinstance(op, Transpose) else axis
    return False


def _with_patches(graph: Graph) -> Graph:
    if not graph.states:
        return graph
    result, readers = graph.with_layers(()), _readers(graph)
    patched = {layer: state for state in result.states if (layer := _patching(graph, state, readers))}
    if not patched:
        return graph
    renamed, places = dict[Tensor, Tensor](), dict[Tensor, str]()
    for layer, state in patched.items():
        (cache, new, position), (update,) = layer.inputs, layer.outputs
        renamed[cache] = state.tensor = replace(state.tensor, info=cache.info)
        renamed[update] = state.update = replace(update, is_prefilled=True)
        state.initial = state.initial.reshape(cache.info.sizes)
        state.patch = places.setdefault(position, f"{CARRIED}place {len(places)}"), new.info.sizes[-2]
    result.outputs |= {name: position for position, name in places.items()}
    result.outputs = {name: renamed.get(tensor, tensor) for name, tensor in result.outputs.items()}
    for state in result.states:
        state.update = renamed.get(state.update, state.update)
    kept = []
    for layer in graph.layers:
        inputs, outputs = (tuple(renamed.get(t, t) for t in tensors) for tensors in (layer.inputs, layer.outputs))
        if layer in patched or outputs == layer.outputs:  # else it only gave the state another shape
            kept.append(replace(layer, inputs=inputs, outputs=outputs))
    return remove_dead_layers(result.with_layers(kept))


def _patching(graph: Graph, state: State, readers: Readers) -> Layer | None:
    """The `Append` that leads from a large state to its update, but for reshapes, and that alone reads it."""
    cache, update = state.tensor, state.update
    while len(readers[cache]) == 1 and (layer := readers[cache][0]) and isinstance(layer.descriptor, Reshape):
        cache = layer.outputs[0]
    while (layer := graph.producer(update)) and isinstance(layer.descriptor, Reshape):
        update = layer.inputs[0]
    if not (layer and isinstance(layer.descriptor, Append) and layer.inputs[0] is cache and readers[cache] == [layer]):
        return None
    if any(other.update is update and other.tensor is not state.tensor for other in graph.states):
        return None
    is_fixed = all(tensor.info.is_fixed for tensor in layer.inputs) and cache.info == update.info
    return layer if is_fixed and layer.inputs[2].shape == (1,) and cache.info.nbytes >= _LEAST_PATCHED_BYTES else None


def _with_growth(graph: Graph) -> Graph:
    if isinstance(graph.tracer, Assumptions) and any(n for name, n in graph.tracer.observed.items() if _STRAYS in name):
        return graph  # a plan with room has been tried, and this one is for all that such a plan turns away
    with graph.guarding():
        readers = _readers(graph)
        found = (_followed(graph, name, readers) for name in graph.inputs if CARRIED + name in graph.outputs)
        if not (caches := _suited({cache.whole: cache for cache in found if cache}, readers)):
            return graph
        checked = _with_checked_positions(graph, caches)
        return _with_buffers(checked, caches) if checked else graph


def _with_buffers(graph: Graph, caches: Mapping[Tensor, _Cache]) -> Graph:
    spares: dict[tuple[int, int], Symbol] = {}
    edges = graph.with_layers(())
    for whole, cache in caches.items():
        (batch, heads, length, size), past = whole.info.sizes, graph.inputs[cache.name]
        if (kind := (length, cache.kept)) not in spares:
            spares[kind] = Symbol(
                f"spare{len(spares) or ''}", hint(past.info.sizes[TOKENS]), 0, past.finds[0][1].witness
            )
        spare = spares[kind]
        info, finds = past.info.with_shape((batch, heads, length + spare.size, size)), (*past.finds, (TOKENS, spare))
        edges.inputs[cache.name] = replace(past, info=info, finds=finds, spare=spare, dropped=length - cache.kept)
        edges.outputs[CARRIED + cache.name] = replace(whole, info=info)
    result, roomy = edges.with_layers(()), dict[Tensor, Tensor]()
    position = functools.cache(lambda size: size_tensor(result, [size], dtype=np.int32))

    def cast(tensor: Tensor, like: Tensor) -> Tensor:
        return tensor if tensor.dtype == like.dtype else result.apply(Cast(dtype=like.dtype), tensor)

    for layer in graph.layers:
        result.scope, op = layer.name, layer.descriptor
        if layer.outputs and (whole := layer.outputs[0]) in caches:
            past, present = result.inputs[caches[whole].name], result.outputs[CARRIED + caches[whole].name]
            new = _tokens_first(result, layer.inputs[1]) if isinstance(op, Concat) else layer.inputs[1]
            inputs = past, cast(new, past), position(layer.inputs[0].info.sizes[TOKENS])
            result.append(Layer(layer.name, Append(length=past.info.sizes[TOKENS]), inputs, (present,), layer.origins))
            roomy[whole] = cast(present, whole)
        elif isinstance(op, Attention) and layer.inputs[1] in caches:
            keys = layer.inputs[1].shape[TOKENS] if op.keys is None else op.keys
            operands = tuple(roomy.get(tensor, tensor) for tensor in layer.inputs)
            result.append(replace(layer, descriptor=op.replace(keys=keys), inputs=operands))
        else:
            result.append(layer)
    return remove_dead_layers(result)


def _readers(graph: Graph) -> Readers:
    readers: defaultdict[Tensor, list[Layer | None]] = defaultdict(list)
    for tensor in graph.results:
        readers[tensor].append(None)
    for layer in graph.layers:
        for tensor in layer.inputs:
            readers[tensor].append(layer)
    return readers


def _followed(graph: Graph, name: str, readers: Readers) -> _Cache | None:
    """The way from a carried input to its output, if the one only grows into the other."""
    past, whole = graph.inputs[name], graph.outputs[CARRIED + name]
    if whole.info.rank != 4 or any(each.from_data for each in symbols_in(whole.shape)):
        return None
    kept, tail = whole.info.sizes[TOKENS], list[Layer]()
    if past.dtype == np.float16 and len(readers[past]) == 1 and _is_cast(widening := readers[past][0]):
        past = widening.outputs[0]
    while len(readers[whole]) == 1 and (layer := graph.producer(whole)) and (_is_cast(layer) or _is_cut(layer)):
        tail, whole = [*tail, layer], layer.inputs[0]
    cache, layer = _Cache(name, past, whole, tuple(tail), kept), graph.producer(whole)
    is_plain = len(cache.cuts) < 2 and len(tail) - len(cache.cuts) == (past is not graph.inputs[name])
    return cache if is_plain and readers[past] == [layer] and _extends(layer, past) else None


def _is_cast(layer: Layer | None) -> TypeGuard[Layer]:
    return layer is not None and isinstance(layer.descriptor, Cast)


def _is_cut(layer: Layer) -> bool:
    """Whether it picks some of the tokens of a cache."""
    op = layer.descriptor
    if not isinstance(op, Slice | Gather) or layer.inputs[0].info.rank != 4 or layer.outputs[0].info.rank != 4:
        return False
    if any(axis != TOKENS and a != b for axis, (a, b) in enumerate(zip(layer.inputs[0].shape, layer.outputs[0].shape))):
        return False
    if isinstance(op, Slice):
        return all(step == 1 for *_, step in op.slices)
    return op.axis % 4 == TOKENS and op.batch_dims < TOKENS


def _suited(caches: dict[Tensor, _Cache], readers: Readers) -> dict[Tensor, _Cache]:
    """Those that only attention reads."""

    def is_suited(cache: _Cache) -> bool:
        others = list(readers[cache.whole])
        others.remove(cache.tail[-1] if cache.tail else None)
        return all(map(takes_room, others))

    def takes_room(reader: Layer | None) -> bool:
        if reader is None or not isinstance(reader.descriptor, Attention):
            return False
        query, key, value, *masks = reader.inputs
        if key not in caches or value not in caches or not caches.keys().isdisjoint((query, *masks)):
            return False
        return (key.shape[TOKENS], caches[key].kept) == (value.shape[TOKENS], caches[value].kept)

    while unsuited := [whole for whole, cache in caches.items() if not is_suited(cache)]:
        del caches[unsuited[0]]
    return caches


def _extends(layer: Layer | None, past: Tensor) -> bool:
    """Whether it adds tokens to the past, of a number that the shapes of the inputs settle."""
    if layer is None or past.info.rank != 4 or layer.inputs[0] is not past or not isinstance(past.shape[TOKENS], Dim):
        return False
    op = layer.descriptor
    joins = isinstance(op, Concat) and op.axis % 4 == TOKENS and len(layer.inputs) == 2
    is_plain = past.dtype == np.float32 and not any(each.from_data for each in symbols_in(layer.outputs[0].shape))
    return is_plain and (joins or isinstance(op, Append))


def _with_checked_positions(graph: Graph, caches: Mapping[Tensor, _Cache]) -> Graph | None:
    """With guards that each `Append` puts its tokens just past the old ones, and that each cut keeps the last ones.

    The layers that those need come early, so that a run which needs another plan ends soon. `None` if the sizes alone
    say otherwise.
    """
    cuts = {layer for cache in caches.values() for layer in cache.cuts}
    runs: dict[Layer, tuple[Tensor, int, int]] = {}
    for layer in graph.layers:
        op = layer.descriptor
        if isinstance(op, Append) and layer.outputs[0] in caches:
            past, new, positions = layer.inputs
            if not agree(op.length, past.info.sizes[TOKENS] + new.info.sizes[-2]):
                return None
            runs[layer] = positions, past.info.sizes[TOKENS], 1
        elif layer in cuts:
            sizes, kept = layer.inputs[0].info.sizes, layer.outputs[0].info.sizes[TOKENS]
            first = sizes[TOKENS] - kept
            if not (agree(op.cuts(sizes)[TOKENS].start, first) if isinstance(op, Slice) else first >= 0):
                return None
            if isinstance(op, Gather):
                runs[layer] = layer.inputs[1], first, kept
    result = graph.with_layers(())
    require_run = functools.cache(functools.partial(_require_run, result))
    for layer in graph.layers:
        result.scope = layer.name
        if layer in runs:
            require_run(*runs[layer])
        result.append(layer)
    return result


def _require_run(graph: Graph, positions: Tensor, first: int, count: int) -> None:
    """Guard that each row of `count` positions counts up from `first`. How many do not is a size from data."""
    assert isinstance(graph.tracer, Assumptions)
    positions, wanted = graph.apply(Cast(dtype=np.dtype(np.int64)), positions), size_tensor(graph, [first])
    if isinstance(count, Dim) or count != 1:
        wanted = graph.apply(Elementwise(op="add"), wanted, indices_below(graph, count))
    differs = graph.apply(Cast(dtype=np.dtype(np.int64)), graph.apply(Elementwise(op="not_equal"), positions, wanted))
    total = graph.apply(Reduce(op="sum", axes=(0,)), graph.apply(Reshape(shape=(differs.info.size,)), differs))
    symbol = graph.tracer.from_data(f"{graph.scope}{_STRAYS}", known=0)
    graph.apply(ReadSizes(), total).finds = ((0, symbol),)
    graph.guards.add(-symbol.size)


def _tokens_first(graph: Graph, new: Tensor) -> Tensor:
    """New tokens from before their heads were put first, as `Append` does that on the way."""
    layer = graph.producer(new)
    if layer is None or layer.descriptor != Transpose(permutation=(0, 2, 1, 3)):
        return new
    batch, heads, tokens, size = new.info.sizes
    return graph.apply(Reshape(shape=(batch, tokens, heads * size)), layer.inputs[0])
