"""Finding the shapes that carried inputs start with, by trying the graph on them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from functools import partial

from armlite.errors import ArmliteError
from armlite.execution.edges import CARRIED, Edges
from armlite.execution.starts import Axes, Named, Sizes, Starts, filled, open_axes
from armlite.graph import Graph
from armlite.planning.compiler_lock import CompilerLock
from armlite.planning.samples import shaped

_MOST_TRIALS = 32
_MOST_REMEMBERED = 32


class TriedStarts(Starts):
    def __init__(self, graph: Graph, lock: CompilerLock) -> None:
        super().__init__(graph)
        self._lock = lock
        self._found: dict[Hashable, Sizes] = {}

    def completed(self, graph: Edges, known: Named, axes: Axes, settled: Sizes) -> Sizes:
        assert isinstance(graph, Graph)
        found = self._found.get(tuple(known.items()))
        return found or self._lock.holding(partial(self._search, graph, known, axes, settled))

    def _search(self, graph: Graph, known: Named, axes: Axes, settled: Sizes) -> Sizes:
        # Axes in the same place of inputs that look alike are tried together.
        groups: dict[Hashable, set[Hashable]] = {}
        for name, labels in axes.items():
            for axis, label in labels.items():
                if label not in settled:
                    groups.setdefault((graph.inputs[name].info.rank, axis), set()).add(label)
        offered = [shape[axis] for name, shape in known.items() for axis in open_axes(graph.inputs[name])]
        choices = dict.fromkeys([0, *offered, *(shape[0] for shape in known.values() if shape), 1])
        trials = itertools.islice(itertools.product(choices, repeat=len(groups)), 1 << 12)
        problem = "they do not come out as they go in"
        for trial in sorted(trials, key=lambda trial: -trial.count(0))[:_MOST_TRIALS]:
            sizes = settled | {label: size for labels, size in zip(groups.values(), trial) for label in labels}
            try:
                suits = _suits(graph, known, filled(graph, axes, sizes), axes)
            except ArmliteError as error:
                suits, problem = False, str(error)
            if suits:
                if not any(0 in shape for shape in known.values()):
                    self._growing.update(label for label, size in sizes.items() if not size)
                self._found = dict([*self._found.items()][1 - _MOST_REMEMBERED :]) | {tuple(known.items()): sizes}
                return sizes
        raise ArmliteError(
            f"no starting shapes suit the carried inputs ({problem}); check the other inputs, or pass "
            f"{', '.join(map(repr, axes)):.200} to the first run"
        )


def _suits(graph: Graph, known: Named, starts: Named, axes: Axes) -> bool:
    """Whether empty axes grow and the others stay. An empty one that spreads to an output was no start."""
    outputs = shaped(graph, tuple(known[n] if n in known else starts[n] for n in graph.inputs)).outputs
    if any(0 in shape for shape in known.values()):
        return True
    for name, shape in starts.items():
        following = outputs[CARRIED + name].info
        for axis in axes[name] if following.ranked and following.rank == len(shape) else ():
            if following.shape[axis] not in (None, shape[axis]) if shape[axis] else following.shape[axis] == 0:
                return False
    is_empty = any(0 in tensor.shape for name, tensor in outputs.items() if not name.startswith(CARRIED))
    return not (is_empty and any(0 in shape for shape in starts.values()))
