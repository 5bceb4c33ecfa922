"""The reference value of every tensor of a graph, and how far from those an answer may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from armlite.backends.leeway import leeways, own_steps
from armlite.graph import Graph, Layer
from armlite.tensor import Array, Tensor

Progress = Callable[[Sequence[Any], str], Iterable[Any]]
"""Wraps a list of work, given a title for it, as `tqdm` does."""
Values = Mapping[Tensor, Array]

_NUDGED_RUNS = 8
_USUAL_ROUNDING = 0.1
"""What a layer's rounding comes to in most of its values, as a share of the tolerance for its worst."""


class Measure(NamedTuple):
    error: float
    allowed: float
    nudged: bool
    """Whether the allowance had to be widened by nudging the reference."""


class Reference:
    def __init__(self, graph: Graph, arrays: Sequence[Array], tolerance: float, progress: Progress) -> None:
        self.graph, self.tolerance = graph, tolerance
        self.values = dict(zip(graph.sources, [*arrays, *(state.initial for state in graph.states)]))
        self.values |= {tensor: tensor.value for tensor in graph.results if tensor.value is not None}
        self._readers: dict[Tensor, set[Layer | None]] = {tensor: {None} for tensor in graph.results}
        for layer in progress(graph.layers, "ref"):
            inputs = (self.values[tensor] if tensor.value is None else tensor.value for tensor in layer.inputs)
            self.values.update(zip(layer.outputs, layer.evaluate(*inputs)))
            for tensor in layer.inputs:
                self._readers.setdefault(tensor, set()).add(layer)

    def cut_out(self, layers: Sequence[Layer]) -> Graph:
        """These layers as a graph that gives whatever the rest needs of them."""
        made = dict.fromkeys(tensor for layer in layers for tensor in layer.outputs)
        read = dict.fromkeys(t for layer in layers for t in layer.inputs if t.value is None and t not in made)
        needed = [tensor for tensor in made if self._readers.get(tensor, set()).difference(layers)]
        edges = Graph()
        edges.inputs, edges.outputs = ({str(n): tensor for n, tensor in enumerate(side)} for side in (read, needed))
        return edges.with_layers(layers)

    def measure(
        self,
        layers: Sequence[Layer],
        got: Values,
        within_one_step: bool = False,
        one_by_one: Callable[[], Values] | None = None,
        share: float = 1.0,
        exact: Container[Layer] = (),
    ) -> Measure:
        """The error and the allowance of the worst of the tensors that these layers gave.

        Rounding builds up over several layers. So their answer is also right if it is what they give `one_by_one`,
        having each been found right, or if rounding each layer otherwise moves the reference's answer as far.
        `share` is how many of a layer's values may be a step off, and the `exact` layers must round as they do here.
        """
        errors = {tensor: error(array, self.values[tensor]) for tensor, array in got.items()}
        allowed = {tensor: self._allowed(tensor, layers, within_one_step) for tensor in got}

        def is_right() -> bool:
            return all(errors[tensor] <= allowed[tensor] for tensor in got)

        if len(layers) > 1 and not is_right() and one_by_one:
            alone = one_by_one()
            errors = {tensor: min(errors[tensor], error(array, alone[tensor])) for tensor, array in got.items()}
        if nudged := len(layers) > 1 and not is_right():
            rounding, runs = self.tolerance * _USUAL_ROUNDING, [0] * _NUDGED_RUNS
            for leeway in leeways(
                layers,
                self.values,
                got,
                runs,
                within_one_step=within_one_step,
                rounding=rounding,
                share=share,
                exact=exact,
            ):
                allowed = {t: max(allowed[t], leeway[t] / _unit(self.values[t])) for t in got}
                if is_right():
                    break
        pairs = [(errors[tensor], allowed[tensor]) for tensor in got]
        return Measure(*max(pairs, key=lambda pair: (pair[0] > pair[1], pair[0]), default=(0.0, 0.0)), nudged)

    def _allowed(self, output: Tensor, layers: Sequence[Layer], within_one_step: bool) -> float:
        if output.dtype.kind in "fc":
            return max(self.tolerance, 4 * float(np.finfo(output.dtype).eps))
        # Only integer arithmetic from end to end is exact; after floats a value may round either way.
        through_floats = any(t.dtype.kind == "f" for layer in layers for t in layer.inputs + layer.outputs)
        steps = max((own_steps(layer, output, within_one_step) for layer in layers), default=0)
        return float(steps or (through_floats and output.info.quantization is not None))


def error(got: Array, wanted: Array) -> float:
    """For integers the largest difference; for floats, that as a share of the largest value that is wanted."""
    if got.shape != wanted.shape:
        return math.inf
    if wanted.dtype.kind not in "fc":
        if np.array_equal(got, wanted):
            return 0.0
        return max(1.0, float(np.abs(got.astype(np.float64) - wanted).max()))
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    wide = wanted[finite].astype(np.result_type(wanted, np.float64))
    return float(np.abs(got[finite] - wide).max(initial=0)) / _unit(wanted)


def _unit(wanted: Array) -> float:
    if wanted.dtype.kind not in "fc":
        return 1.0
    return max(float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)), 1e-30)
