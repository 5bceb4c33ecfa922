"""How far a quantised graph's answers are from the float one's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from armlite import layers
from armlite.graph import Graph, Layer
from armlite.quantizer.forms import weights_of
from armlite.quantizer.regions import origin
from armlite.quantizer.running import Runner
from armlite.quantizer.samples import Feed
from armlite.tensor import Array, Tensor

_CHOOSING = (layers.ArgReduce, layers.TopK, layers.NonZero, layers.NonMaxSuppression, layers.DetectionPostProcess)
_SQUASHING = ("Softmax", "Unary(logistic)")


def error(wanted: Array, got: Array) -> float:
    """The length of the difference over that of the float answer; for integers, the share that differ.

    An answer of another shape, or with its infinities elsewhere, is wholly wrong.
    """
    if wanted.shape != got.shape:
        return 1.0
    if wanted.dtype.kind not in "fc":
        return float(np.mean(wanted != got)) if wanted.size else 0.0
    finite = np.isfinite(wanted)
    if not np.array_equal(finite, np.isfinite(got)):
        return 1.0
    wide = np.result_type(wanted, np.float64)
    wanted, got = (np.where(finite, array, 0).astype(wide) for array in (wanted, got))
    difference, length = np.linalg.norm((got - wanted).ravel()), np.linalg.norm(wanted.ravel())
    return float(difference / length) if length else float(difference > 0)


def stand_ins(graph: Graph, output: Tensor, by_logits: bool) -> dict[str, Tensor]:
    """What to judge in the place of an output, if anything.

    The least error may reorder what suppression or arg-max picks, so that does not tell a good model from a ruined
    one. Nor do probabilities, which swing widely wherever the model is unsure.
    """
    sources = [(layer, x) for layer in _choices(graph, output) for x in layer.inputs if _is_real(x)]
    last = graph.producer(origin(graph, output))
    if by_logits and not sources and last and last.descriptor.label in _SQUASHING:
        sources = [(last, last.inputs[0])]
    return {f"{layer.name} ({layer.descriptor.label} input {layer.inputs.index(x)})": x for layer, x in sources}


class Judge:
    """Runs the float model beside each graph that it is shown, so that no answers need be kept."""

    def __init__(self, graph: Graph, runner: Runner, by_logits: bool) -> None:
        self._runner = runner
        others = {name: stand_ins(graph, output, by_logits) for name, output in graph.outputs.items()}
        self._inner = {name: tensor for each in others.values() for name, tensor in each.items()}
        self.names = [*graph.outputs, *self._inner]
        self.counted = [index for index, name in enumerate(self.names) if not others.get(name)]
        """The places among `names` of those that decide."""
        self.picked = {name for name, output in graph.outputs.items() if stand_ins(graph, output, False)}
        self._model = runner.optimize(self.tapped(graph))

    def tapped(self, graph: Graph) -> Graph:
        """The graph with an output for each of `names`."""
        copy = graph.with_layers(graph.layers)
        copy.outputs |= self._inner
        return copy

    def answers(self, feed: Feed) -> list[Array]:
        """The float model's, from its initial state."""
        self._model.reset_state()
        return self._runner.run(self._model, feed)

    def errors(self, graph: Graph, feeds: Iterable[Feed]) -> Array:
        """A row for each sample, with a column for each of `names`. State is carried from one sample to the next."""
        self._model.reset_state()
        with self._runner.optimize(self.tapped(graph)) as model:
            pairs = ((self._runner.run(self._model, feed), self._runner.run(model, feed)) for feed in feeds)
            return np.array([list(map(error, wanted, got)) for wanted, got in pairs])

    def worst(self, wanted: Sequence[Array], got: Sequence[Array]) -> float:
        return max(error(wanted[index], got[index]) for index in self.counted)

    def close(self) -> None:
        self._model.close()


def _choices(graph: Graph, output: Tensor) -> list[Layer]:
    """The first layers that choose, between the last weights and an output."""
    needed, tail = {output}, []
    for layer in reversed(graph.layers):
        is_end = isinstance(layer.descriptor, layers.ShapeOf)
        if not needed.isdisjoint(layer.outputs) and not is_end and not weights_of(layer):
            needed.update(layer.inputs)
            tail.append(layer)
    chosen: set[Tensor] = set()
    first = []
    for layer in reversed(tail):
        follows = not chosen.isdisjoint(layer.inputs)
        if follows or _chooses(layer):
            chosen.update(layer.outputs)
            first += [] if follows else [layer]
    return first


def _chooses(layer: Layer) -> bool:
    return isinstance(layer.descriptor, _CHOOSING) or layer.descriptor.label in {kind.__name__ for kind in _CHOOSING}


def _is_real(tensor: Tensor) -> bool:
    return tensor.value is None and tensor.dtype.kind == "f"
