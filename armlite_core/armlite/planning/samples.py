"""Stand-ins for inputs, for when a model is planned or timed before any real ones arrive."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from armlite.errors import ArmliteError, NotYetKnown
from armlite.execution.edges import Shapes
from armlite.execution.samples import random_array
from armlite.graph import Graph
from armlite.layers import Deferred
from armlite.layers.control import inner_graphs
from armlite.sizes import hint
from armlite.tensor import Array, Tensor

# Pyramids need a multiple of 32, and some models take nothing but 1.
_TEXT_SIZES = (128, 224, 256, 320, 32, 1)
_PICTURE_SIZES = (224, 256, 320, 128, 32, 1)
_MOST_SHOWN = 6


def has_open_inputs(graph: Graph) -> bool:
    return not all(tensor.info.is_static for tensor in graph.inputs.values())


def is_fixed(graph: Graph) -> bool:
    """Whether every size in it is a number, so that there is nothing to trace."""
    graphs = (graph, *inner_graphs(graph))
    return all(tensor.info.is_static for tensor in graph.sources) and all(
        layer.is_static and not isinstance(layer.descriptor, Deferred) for each in graphs for layer in each.layers
    )


def shaped(graph: Graph, shapes: Shapes) -> Graph:
    """The graph for inputs of these shapes, with its shape arithmetic folded; the same one if nothing was open."""
    if not has_open_inputs(graph):
        return graph
    known = {name: tensor.info.with_shape(shape) for (name, tensor), shape in zip(graph.inputs.items(), shapes)}
    try:
        return graph.specialise(known)
    except ArmliteError as error:
        given = ", ".join(f"{name!r} of shape {info.shape}" for name, info in [*known.items()][:_MOST_SHOWN])
        given += f" and {len(known) - _MOST_SHOWN} more" * (len(known) > _MOST_SHOWN)
        raise type(error)(f"the model cannot take {given}: {error}") from None


def likely_graph(graph: Graph, amend: Callable[[Shapes], Shapes] = tuple) -> Graph:
    """The graph for the likeliest input shapes that it can follow. Each guess goes through `amend`."""
    problems = []
    for shapes in likely_shapes(graph):
        try:
            return shaped(graph, amend(shapes))
        except ArmliteError as problem:
            problems.append(problem)
    raise NotYetKnown(f"the input sizes cannot be guessed, as {problems[0]}; give them with shapes= (--shape)")


def likely_shapes(graph: Graph) -> list[Shapes]:
    """Input shapes to try, likeliest first: those that the file was saved with, then a batch of one of usual sizes."""
    tensors = list(graph.inputs.values())
    sizes = _PICTURE_SIZES if any(tensor.info.rank == 4 for tensor in tensors) else _TEXT_SIZES
    guesses = [tuple(t.stored_shape or _filled(t, size, {0: 1}) for t in tensors) for size in sizes]
    for fixed in ({0: 1}, {0: 1, 1: 3}, {0: 1, 3: 3}, {}):  # the threes are colour channels
        guesses += [tuple(_filled(t, size, fixed) for t in tensors) for size in sizes]
    return list(dict.fromkeys(guesses))


def sample_inputs(graph: Graph, seed: int = 0, shapes: Shapes | None = None) -> list[Array]:
    """Seeded noise for a graph with known input shapes."""
    generator = np.random.default_rng(seed)
    tensors = graph.inputs.values()
    infos = [tensor.info.with_shape(shape) for tensor, shape in zip(tensors, shapes or map(_at_hand, tensors))]
    return [random_array(info, generator) for info in infos]


def _at_hand(tensor: Tensor) -> tuple[int, ...]:
    """The shape that the graph was traced for."""
    found = {axis: symbol.hint for axis, symbol in tensor.finds}
    return tuple(found.get(axis, hint(size)) for axis, size in enumerate(tensor.info.sizes))


def _filled(tensor: Tensor, size: int, by_axis: dict[int, int]) -> tuple[int, ...]:
    return tuple(by_axis.get(axis, size) if known is None else known for axis, known in enumerate(tensor.shape))
