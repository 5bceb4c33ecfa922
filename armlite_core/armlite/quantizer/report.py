"""What quantising gained, and what it cost."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from armlite._text import duration, plural, short, size, table
from armlite.errors import ArmliteError, LimitError
from armlite.graph import Graph, Layer
from armlite.quantizer.forms import Form, Recipe, all_layers
from armlite.quantizer.made_up import made_up_text
from armlite.quantizer.rebuilding import identity
from armlite.quantizer.running import Runner
from armlite.quantizer.samples import Feed
from armlite.quantizer.widening import Widener
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.model import Model

_PICKED = "picked from scores, and easily reordered: go by the inputs below"
_MOST_LISTED = 10
_TIMED_SECONDS = 1.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50


@dataclass(frozen=True)
class Change:
    before: float
    after: float


@dataclass(frozen=True)
class OutputError:
    """Relative to the float model's answer, so that it was 0 before."""

    name: str
    mean: float
    worst: float
    is_picked: bool
    """Whether it is picked from among scores, so that the least error can reorder it."""


@dataclass(frozen=True)
class LayerCost:
    name: str
    type: str
    form: str
    """The one that it was given."""
    error: float | None
    """Of the outputs, when it alone has the narrowest form. `None` where that was not measured."""


@dataclass(frozen=True)
class Report:
    weight_bytes: Change
    seconds: Change | None
    """Of a run on this machine. `None` if there is no sample, and no input can be made up."""
    calibrated: int
    held_out: int
    of_twin: bool
    """Whether the errors are those of a twin, as the result itself was calibrated on the held-out sample too."""
    outputs: list[OutputError]
    layers: list[LayerCost]
    """Those with weights, the costliest first."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        changes = [("weights", self.weight_bytes, size), ("a run", self.seconds, duration)]
        rows = [
            (title, show(change.before), show(change.after), f"{change.after / change.before:.2f}")
            for title, change, show in changes
            if change and change.before
        ]
        counts = Counter(layer.form for layer in self.layers)
        forms = ", ".join(f"{counts[form.value]} {form.value}" for form in Form if counts[form.value])
        parts = [table(("", ">before", ">after", ">ratio"), rows), f"Layers with weights: {forms}."]
        return "\n\n".join([*parts, *self._errors()])

    def _errors(self) -> list[str]:
        if not self.outputs:
            cause = "the model draws random numbers" if self.calibrated else "there are no samples"
            return [f"The error was not measured, as {cause}."]
        if not self.held_out:
            basis = "the only sample, which it was calibrated on; give more for a true figure"
        elif self.of_twin:
            basis = f"1 sample, for a twin that was calibrated on only the other {self.calibrated}"
        else:
            basis = f"{plural(self.held_out, 'sample')} that it was not calibrated on"
            basis += f" (it was on {self.calibrated})"
        outputs = [
            (short(each.name), f"{each.mean:.2%}", f"{each.worst:.2%}", _PICKED * each.is_picked)
            for each in self.outputs
        ]
        costliest = [
            (short(each.name), each.type, f"{each.error:.2%}", each.form) for each in self.layers[:_MOST_LISTED]
        ]
        return [
            f"Error against the float model, on {basis}:\n" + table(("output", ">mean", ">worst", ""), outputs),
            "The layers that cost most, each quantised alone:\n" + table(("layer", "type", ">error", "now"), costliest),
        ]


def report_on(
    before: Graph,
    after: Graph,
    narrowest: Recipe,
    recipe: Recipe,
    widener: Widener | None,
    runner: Runner,
    twin: Graph | None = None,
) -> Report:
    """`widener` is there if there are samples. The errors are those of `twin`, if `after` has seen them all."""
    outputs, feed, counts = [], next(iter(made_up_text(before)), None), (0, 0)
    costs: Mapping[Layer, float] = {}
    if widener:
        samples, judge = widener.samples, widener.judge
        counts = len(samples.calibration), len(samples.held_out)
        judged_on = samples.held_out or samples.calibration
        feed = next(iter(judged_on))
    if widener and widener.is_repeatable:
        errors = judge.errors(twin or after, runner.progress(judged_on, "Measuring the error"))
        outputs = [
            OutputError(name, float(column.mean()), float(column.max()), name in judge.picked)
            for name, column in zip(judge.names, errors.T)
        ]
        costs = widener.costs(narrowest, narrowest.keys(), 1)
    ranked = sorted(recipe, key=lambda layer: -costs.get(layer, 0))
    layers = [LayerCost(layer.name, layer.type, recipe[layer].value, costs.get(layer)) for layer in ranked]
    sizes = Change(_weight_bytes(before), _weight_bytes(after))
    return Report(sizes, _speeds((before, after), feed, runner), *counts, twin is not None, outputs, layers)


def _weight_bytes(graph: Graph) -> int:
    constants = {
        identity(tensor.value): tensor
        for layer in all_layers(graph)
        for tensor in layer.inputs
        if tensor.value is not None
    }
    scales = sum(len(tensor.info.quantization.scale) for tensor in constants.values() if tensor.info.quantization)
    return sum(tensor.info.nbytes for tensor in constants.values()) + scales * np.dtype(np.float32).itemsize


def _speeds(graphs: Sequence[Graph], feed: Feed | None, runner: Runner) -> Change | None:
    """Timed in turns, so that a busy machine slows both alike."""
    with runner.optimize(graphs[0]) as before, runner.optimize(graphs[1]) as after:
        try:
            feed = before.sample_inputs() if feed is None else feed
            _seconds(before, feed)
        except LimitError:
            raise
        except ArmliteError:
            return None  # made-up inputs need not suit the model
        _seconds(after, feed)
        rounds: list[tuple[float, float]] = []
        while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _TIMED_SECONDS):
            rounds.append((_seconds(before, feed), _seconds(after, feed)))
    return Change(*map(statistics.median, zip(*rounds)))


def _seconds(model: Model, feed: Feed) -> float:
    inputs = checked_inputs([feed], model.inputs, floats=True)
    start = time.perf_counter()
    model.run(*inputs)
    return time.perf_counter() - start
