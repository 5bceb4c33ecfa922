"""Stand-ins for inputs, for when a model is planned or timed before any real ones arrive."""

from __future__ import annotations

import numpy as np

from armlite.errors import ArmliteError, NotYetKnown
from armlite.graph import Graph
from armlite.tensor import Array, Tensor

Shapes = tuple[tuple[int, ...], ...]

# Pyramids need a multiple of 32, and some models take nothing but 1.
_TEXT_SIZES = (128, 224, 256, 320, 32, 1)
_PICTURE_SIZES = (224, 256, 320, 128, 32, 1)


def shaped(graph: Graph, shapes: Shapes) -> Graph:
    """The graph for inputs of these shapes, with its shape arithmetic folded; the same one if nothing was open."""
    if all(tensor.info.is_static for tensor in graph.inputs.values()):
        return graph
    known = {name: tensor.info.with_shape(shape) for (name, tensor), shape in zip(graph.inputs.items(), shapes)}
    try:
        return graph.specialise(known)
    except ArmliteError as error:
        given = ", ".join(f"{name!r} of shape {info.shape}" for name, info in known.items())
        raise type(error)(f"the model cannot take {given}: {error}") from None


def likely_graph(graph: Graph) -> Graph:
    """The graph for the likeliest input shapes that it can follow."""
    problems = []
    for shapes in _likely_shapes(graph):
        try:
            return shaped(graph, shapes)
        except ArmliteError as problem:
            problems.append(problem)
    raise NotYetKnown(f"the input sizes cannot be guessed, as {problems[0]}; give them with shapes= (--shape)")


def _likely_shapes(graph: Graph) -> list[Shapes]:
    """Input shapes to try, likeliest first: those that the file was saved with, then a batch of one of usual sizes."""
    tensors = list(graph.inputs.values())
    sizes = _PICTURE_SIZES if any(tensor.info.rank == 4 for tensor in tensors) else _TEXT_SIZES
    guesses = [tuple(t.stored_shape or _filled(t, size, {0: 1}) for t in tensors) for size in sizes]
    for fixed in ({0: 1}, {0: 1, 1: 3}, {0: 1, 3: 3}, {}):  # the threes are colour channels
        guesses += [tuple(_filled(t, size, fixed) for t in tensors) for size in sizes]
    return list(dict.fromkeys(guesses))


def sample_inputs(graph: Graph, seed: int = 0) -> list[Array]:
    """Seeded noise for a graph with known input shapes. Wide integers are indices or masks, so they stay 0 or 1."""
    generator = np.random.default_rng(seed)
    arrays = []
    values: Array
    for info in (tensor.info for tensor in graph.inputs.values()):
        if info.dtype.kind in "fc":
            values = generator.random(info.sizes, np.float32) * 2 - 1
        elif info.dtype.kind != "b" and (info.quantization or info.dtype.itemsize == 1):
            bounds = np.iinfo(info.dtype)
            values = generator.integers(bounds.min, bounds.max, info.sizes, info.dtype, endpoint=True)
        else:
            values = generator.integers(0, 1, info.sizes, np.uint8, endpoint=True)
        arrays.append(np.asarray(values, info.dtype))
    return arrays


def _filled(tensor: Tensor, size: int, by_axis: dict[int, int]) -> tuple[int, ...]:
    return tuple(by_axis.get(axis, size) if known is None else known for axis, known in enumerate(tensor.shape))
