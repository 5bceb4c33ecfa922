"""The shapes that carried inputs start with. An axis that grows starts empty; any other follows the caller's inputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence

from armlite.errors import ArmliteError, require
from armlite.execution.edges import CARRIED, Edges
from armlite.tensor import Array, Tensor

Named = Mapping[str, tuple[int, ...]]
"""Shapes by the name of their input."""
Axes = Mapping[str, Mapping[int, Hashable]]
"""The label of each open axis of some inputs."""
Sizes = dict[Hashable, int]
"""By label."""


class Starts(ABC):
    """An open axis takes its size from an input whose axis has the same name, or from the output that feeds it."""

    def __init__(self, graph: Edges) -> None:
        self._carried = [name for name in graph.inputs if CARRIED + name in graph.outputs]
        self._growing: set[Hashable] = set()

    @abstractmethod
    def completed(self, graph: Edges, known: Named, axes: Axes, settled: Sizes) -> Sizes:
        """The settled sizes, with those of the other axes."""

    def shapes(self, graph: Edges, known: Named) -> Named:
        """For the carried inputs that are not among the known ones."""
        sizes = dict.fromkeys(self._growing, 0) | _named_sizes(graph, known)
        axes = {name: open_axes(graph.inputs[name]) for name in self._carried if name not in known}
        sizes = _carried_sizes(graph, axes) | sizes
        for name in axes:
            require(graph.inputs[name].info.ranked, f"the rank of {name!r} is not known; pass it to the first run")
        if any(label not in sizes for labels in axes.values() for label in labels.values()):
            sizes = self.completed(graph, known, axes, sizes)
        return filled(graph, axes, sizes)

    def require_same_batch(self, graph: Edges, arrays: Sequence[Array], seeds: Collection[str]) -> None:
        """Explain a run that has failed because its inputs do not go with what is carried."""
        shapes = {name: array.shape for name, array in zip(graph.inputs, arrays)}
        carried = {name: shapes.pop(name) for name in self._carried if name not in seeds}
        given = _named_sizes(graph, shapes)
        for label, size in _named_sizes(graph, carried).items():
            if given.get(label, size) != size:
                raise ArmliteError(f"{label} is {given[label]} here, but {size} in what is carried; call reset_state()")


def open_axes(tensor: Tensor) -> dict[int, Hashable]:
    """A label for each: its name in the file, if it has one."""
    names = dict(enumerate(tensor.axis_names))
    axes = [axis for axis, size in enumerate(tensor.shape) if size is None and tensor.info.ranked]
    return {axis: names.get(axis) or (tensor.name, axis) for axis in axes}


def _named_sizes(graph: Edges, shapes: Named) -> Sizes:
    return {label: shape[axis] for n, shape in shapes.items() for axis, label in open_axes(graph.inputs[n]).items()}


def _carried_sizes(graph: Edges, axes: Axes) -> Sizes:
    """The sizes that an input leaves open, but that are fixed in what is carried to it."""
    shapes = {name: dict(enumerate(graph.outputs[CARRIED + name].shape)) for name in axes}
    return {label: size for name in axes for axis, label in axes[name].items() if (size := shapes[name].get(axis))}


def filled(graph: Edges, axes: Axes, sizes: Mapping[Hashable, int]) -> Named:
    return {
        name: tuple(sizes[labels[axis]] if n is None else n for axis, n in enumerate(graph.inputs[name].shape))
        for name, labels in axes.items()
    }
