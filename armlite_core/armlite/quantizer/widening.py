"""Finding the layers that cost the most accuracy, and keeping as few of them wider as will do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.graph import Graph, Layer
from armlite.quantizer.forms import Form, Recipe, all_layers, can_be_packed
from armlite.quantizer.judging import Judge
from armlite.quantizer.rebuilding import Draft, Rebuilder
from armlite.quantizer.running import Runner
from armlite.quantizer.samples import Feed, Samples
from armlite.tensor import Array, Tensor

Measure = Callable[[Recipe], float]

_USABLE = 0.15
"""With no `max_error`, the error that a typical sample may have."""
_COSTLY = 0.07
"""With no `max_error`, the error that a single layer may cause."""
_COSTLY_MATRIX = 0.01
"""The same for a matrix, once the error is above `_COSTLY`. Its wider form is about as fast, and no larger."""
_MOST_TRIED = 8
_MOST_PROBED = 3
_SHARE_OF_WEIGHTS = 0.8
"""Of the error that is allowed, what 8-bit weights may use up before any activation is rounded."""


@dataclass
class Widener:
    rebuilder: Rebuilder
    judge: Judge
    samples: Samples
    runner: Runner
    _costs: dict[tuple[Layer, Form], float] = field(default_factory=dict)

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether two float models give the same answers."""
        graph = self.rebuilder.graph
        if not any(isinstance(layer.descriptor, layers.Random) for layer in all_layers(graph)):
            return True
        return bool(self._errors(graph, self.samples.calibration.spread(1)).max() < 1e-4)

    def usable(self, narrowest: Recipe) -> Recipe:
        """The same recipe, but for the layers that ruin the model. The held-out samples have no say."""

        def typical(recipe: Recipe) -> float:
            graph = self.rebuilder.build(recipe, float_ends=True)
            return float(np.median(self._errors(graph, self.samples.calibration.spread(_MOST_TRIED))))

        if typical(narrowest) <= _COSTLY:
            return narrowest
        costs = self.costs(narrowest, narrowest.keys(), _MOST_PROBED)
        costly = [layer for layer in costs if costs[layer] > (_COSTLY_MATRIX if can_be_packed(layer) else _COSTLY)]
        recipe = {**narrowest, **dict.fromkeys(costly, Form.WEIGHTS_8)}
        return recipe if typical(recipe) <= _USABLE else self._search(recipe, typical, _USABLE)

    def within(self, narrowest: Recipe, max_error: float) -> Recipe:
        """A recipe by which no sample that is tried has a greater error."""

        def worst(recipe: Recipe) -> float:
            feeds = chain(self.samples.calibration.spread(_MOST_TRIED), self.samples.held_out)
            return float(self._errors(self.rebuilder.build(recipe), feeds).max())

        return narrowest if worst(narrowest) <= max_error else self._search(narrowest, worst, max_error)

    def costs(self, recipe: Recipe, probed: Collection[Layer], samples: int) -> dict[Layer, float]:
        """For each layer, the error of the outputs when it alone is quantised, in a typical sample."""
        if new := [layer for layer in probed if (layer, recipe[layer]) not in self._costs]:
            self._probe(recipe, dict.fromkeys(new), samples)
        return {layer: self._costs[layer, recipe[layer]] for layer in probed}

    def _probe(self, recipe: Recipe, probed: Collection[Layer], samples: int) -> None:
        graph, switches = self._switchable(recipe, probed)
        feeds = list(self.samples.calibration.spread(samples))
        answers = [self.judge.answers(feed) for feed in feeds]
        off = {name: np.array(False) for name in switches.values()}
        with self.runner.optimize(self.judge.tapped(graph)) as model:
            for layer in self.runner.progress(probed, "Trying each layer"):
                errors = []
                for feed, wanted in zip(feeds, answers):
                    model.reset_state()
                    got = self.runner.run(model, feed | off | {switches[layer]: np.array(True)})
                    errors.append(self.judge.worst(wanted, got))
                self._costs[layer, recipe[layer]] = float(np.median(errors))

    def _search(self, narrowest: Recipe, measure: Measure, limit: float) -> Recipe:
        """First settle which layers must stay float, and then which of the others need the form in between."""
        floats, between = (dict.fromkeys(narrowest, form) for form in (Form.FLOAT, Form.WEIGHTS_8))
        if between == narrowest:
            return self._mixed(floats, between, measure, limit)
        wide = self._mixed(floats, between, measure, limit * _SHARE_OF_WEIGHTS)
        narrow = {layer: Form.FLOAT if wide[layer] is Form.FLOAT else form for layer, form in narrowest.items()}
        return self._mixed(wide, narrow, measure, limit)

    def _mixed(self, wide: Recipe, narrow: Recipe, measure: Measure, limit: float) -> Recipe:
        """`narrow`, but for the fewest of its costliest layers that must be as in `wide`."""
        open_layers = [layer for layer in narrow if narrow[layer] is not wide[layer]]
        if not open_layers or measure(narrow) <= limit:
            return narrow
        costs = self.costs(narrow, open_layers, _MOST_PROBED)
        ranked = sorted(costs, key=costs.__getitem__, reverse=True)

        def widened(count: int) -> Recipe:
            return {**narrow, **{layer: wide[layer] for layer in ranked[:count]}}

        too_few, enough = 0, len(ranked)
        for _ in self.runner.progress(range(len(ranked).bit_length()), "Choosing layers to keep wider"):
            if (count := (too_few + enough) // 2) > too_few:
                too_few, enough = (too_few, count) if measure(widened(count)) <= limit else (count, enough)
        return widened(enough)

    def _errors(self, graph: Graph, feeds: Iterable[Feed]) -> Array:
        """For each sample, that of its worst output."""
        errors = self.judge.errors(graph, feeds)
        return np.asarray(errors[:, self.judge.counted].max(axis=1))

    def _switchable(self, recipe: Recipe, probed: Collection[Layer]) -> tuple[Graph, dict[Layer, str]]:
        """A graph that has these layers in both forms, and an input for each to choose by. It is compiled only once."""
        old = self.rebuilder.graph
        draft = Draft(self.rebuilder, old, self.rebuilder.regions(recipe)[1])
        switches: dict[Layer, str] = {}
        for layer in old.layers:
            if layer not in probed:
                draft.real(layer, Form.FLOAT)
                continue
            switches[layer] = f"is_quantised/{len(switches)}/{layer.name}"
            switch = draft.graph.input(switches[layer], (), bool)
            exact, rounded = ([replace(tensor) for tensor in layer.outputs] for _ in range(2))
            draft.real(layer, Form.FLOAT, exact)
            if recipe[layer] is Form.INT8:
                draft.integer(layer, rounded)
            else:
                draft.real(layer, recipe[layer], rounded)
            for *choices, output in zip(rounded, exact, layer.outputs):
                draft.graph.append(Layer(layer.name, _choice(output), (switch, *choices), (output,)))
        return draft.graph, switches


def _choice(output: Tensor) -> Descriptor:
    """A layer that gives its second input if its first is true, and else its third."""
    if output.info.ranked:
        return layers.Select()
    bodies = Graph(), Graph()
    for index, body in enumerate(bodies):
        body.output([body.input(name, output.info) for name in ("rounded", "exact")][index])
    return layers.If(then_body=bodies[0], else_body=bodies[1])
