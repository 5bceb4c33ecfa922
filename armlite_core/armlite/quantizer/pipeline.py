"""`quantize`: its options, and its steps in their order."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click
import numpy as np

from armlite.errors import ArmliteError, ArmliteWarning, needs_memory, require
from armlite.frozen.fields import DType
from armlite.graph import Graph
from armlite.optimizer.passes import tidy
from armlite.quantizer import forms, regions
from armlite.quantizer.calibration import Calibration, calibrate
from armlite.quantizer.forms import Form, Recipe
from armlite.quantizer.judging import Judge
from armlite.quantizer.made_up import made_up_text
from armlite.quantizer.rebuilding import Rebuilder
from armlite.quantizer.report import Report, report_on
from armlite.quantizer.running import Runner
from armlite.quantizer.samples import NO_SAMPLES, Feeds, Progress, Samples
from armlite.quantizer.widening import Widener
from armlite.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_Graph = TypeVar("_Graph", bound=Graph)

BLOCKS = (16, 32, 64, 128, 256)
_INT8 = np.dtype(np.int8)
_FLOAT_ONLY_PASSES = ("convolve_before_upsampling",)
"""In bytes, the sum that this splits would be rounded three times."""


def bar_on_terminal(work: Iterable[Any], title: str) -> Iterator[Any]:
    if sys.stderr and sys.stderr.isatty():
        with click.progressbar(work, label=title, file=sys.stderr, show_pos=True) as bar:
            yield from bar
    else:
        yield from work


@needs_memory("quantise the model")
def quantize(
    network: _Graph,
    samples: Any = None,
    *,
    max_error: float | None = None,
    weights: int | None = None,
    block: int = 32,
    input_type: DTypeLike | None = None,
    output_type: DTypeLike | None = None,
    threads: int | None = None,
    report: Callable[[Report], object] | None = None,
    progress: Progress = bar_on_terminal,
) -> _Graph:
    """A network that computes in int8, calibrated on `samples`: an iterable of what `run` takes, or a folder.

    `max_error` keeps the most sensitive layers wider until no output is further than that from the float one, as a
    share of its size. `weights=8` or `weights=4` quantises the weights alone, which needs no samples; 4-bit ones have
    a scale for each `block`. `input_type` and `output_type` make the ends "int8" or "uint8". `report` is called with
    what was gained and lost, as in `report=print`. The network that is given is left as it is.
    """
    takes, gives = _byte_type("input_type", input_type), _byte_type("output_type", output_type)
    _check_options(samples is not None, max_error, weights, block, takes is not None or gives is not None)
    require(report is None or callable(report), "report must be a function that takes the report, such as print")
    graph, runner = _prepared(network), Runner(threads, progress)
    narrowest = _narrowest(graph, weights)
    if samples is None:
        result = Rebuilder(graph, _self_calibrated(graph, narrowest, runner), block, _INT8).build(narrowest)
        if report:
            report(report_on(graph, result, narrowest, narrowest, None, runner))
        return cast("_Graph", result)

    with ExitStack() as stack:
        kept = stack.enter_context(closing(Samples()))
        kept.read(samples, graph, progress)
        inputs, outputs = _float_ends(graph.inputs.values(), takes), _float_ends(graph.outputs.values(), gives)

        def calibrated_on(feeds: Feeds) -> Rebuilder:
            seen = _calibrated(graph, narrowest, inputs + outputs, feeds, runner)
            return Rebuilder(graph, seen, block, _INT8 if takes is None else takes, inputs, outputs, gives)

        # Of a few samples none can be spared, so the report is of a twin that is calibrated without one.
        uses_all = kept.are_few and max_error is None
        rebuilder = calibrated_on([*kept.calibration, *kept.held_out] if uses_all else kept.calibration)
        recipe, widener = narrowest, None
        if weights is None or max_error is not None or report:
            judge = stack.enter_context(closing(Judge(graph, runner, by_logits=max_error is None)))
            widener = Widener(rebuilder, judge, kept, runner)
            recipe = _widened(widener, narrowest, max_error)
        result = rebuilder.build(recipe)
        if report:
            twin = calibrated_on(kept.calibration).build(recipe) if uses_all else None
            report(report_on(graph, result, narrowest, recipe, widener, runner, twin))
    return cast("_Graph", result)


def _byte_type(option: str, given: DTypeLike | None) -> DType | None:
    for dtype in map(np.dtype, ("int8", "uint8", "float32")):
        if given in (dtype.name, dtype.type) or given is dtype:
            return dtype if dtype.kind != "f" else None
    require(given is None, f'{option} must be "int8" or "uint8", not {given!r:.60}')
    return None


def _check_options(has_samples: bool, max_error: Any, weights: Any, block: Any, integer_ends: bool) -> None:
    require(weights in (None, 4, 8), f"weights must be 8 or 4 bits, not {weights!r:.60}")
    require(block in BLOCKS, f"block must be one of {', '.join(map(str, BLOCKS))}, not {block!r:.60}")
    if max_error is not None:
        is_share = isinstance(max_error, Real) and 0 < float(max_error) < 1
        require(is_share, f"max_error must lie between 0 and 1, such as 0.02 for 2%, not {max_error!r:.60}")
        require(has_samples, "max_error needs samples to measure the error on")
    require(weights is None or not integer_ends, "with the weights alone quantised, inputs and outputs stay float")
    require(has_samples or weights, NO_SAMPLES)


def _prepared(network: Graph) -> Graph:
    """With batch norms folded, and activations fused or recognised, as they will run."""
    require(isinstance(network, Graph), "quantize takes a Network; get one from armlite.load(path)")
    require(network.outputs, "the network has no outputs; mark one with network.output(tensor)")
    require(not forms.is_quantised(network), "the model is already quantised; start from its float original")
    graph = tidy(network, without=_FLOAT_ONLY_PASSES)
    graph.optional_inputs = None  # other values for them would bring the float model back
    return graph


def _narrowest(graph: Graph, bits: int | None) -> Recipe:
    recipe = {layer: Form.WEIGHTS_8 for layer in graph.layers if forms.weights_of(layer)}
    require(recipe, "there is nothing to quantise: the model has no trained float32 weights")
    if bits is None:
        return recipe | {layer: Form.INT8 for layer in recipe if forms.can_be_integer(layer)}
    if bits == 4:
        packed = [layer for layer in recipe if forms.can_be_packed(layer)]
        require(packed, "4 bits are for matrices and embeddings, and the model has none; use weights=8 (--weights 8)")
        return recipe | dict.fromkeys(packed, Form.WEIGHTS_4)
    return recipe


def _float_ends(tensors: Iterable[Tensor], dtype: DType | None) -> list[Tensor]:
    return [] if dtype is None else [tensor for tensor in tensors if tensor.dtype == np.float32]


def _calibrated(graph: Graph, recipe: Recipe, ends: list[Tensor], feeds: Feeds, runner: Runner) -> Calibration:
    integer = regions.integer_layers(graph, {layer for layer, form in recipe.items() if form is Form.INT8})
    # Matrices in 8-bit blocks are exact enough without.
    weighted = [layer for layer, form in recipe.items() if form is not Form.WEIGHTS_8 or not forms.can_be_packed(layer)]
    return calibrate(graph, [*regions.measured_tensors(integer), *ends], weighted, feeds, runner)


def _self_calibrated(graph: Graph, recipe: Recipe, runner: Runner) -> Calibration:
    weighted = [layer for layer, form in recipe.items() if form is Form.WEIGHTS_4]
    if weighted and (feeds := made_up_text(graph)):
        with suppress(ArmliteError):  # the weights are then rounded to the nearest
            return calibrate(graph, (), weighted, feeds, runner)
    return Calibration()


def _widened(widener: Widener, narrowest: Recipe, max_error: float | None) -> Recipe:
    if max_error is None and Form.INT8 not in narrowest.values():
        return narrowest
    if not widener.is_repeatable:
        problem = "the model draws random numbers, so its error cannot be told from its own noise"
        require(max_error is None, f"{problem}; leave out max_error, or give samples that turn the noise off")
        warnings.warn(f"{problem}; only its weights are quantised", ArmliteWarning, 4)
        return dict.fromkeys(narrowest, Form.WEIGHTS_8)
    recipe = widener.usable(narrowest) if max_error is None else widener.within(narrowest, max_error)
    if set(recipe.values()) == {Form.FLOAT}:
        cause = "8 bits would ruin the model" if max_error is None else f"max_error={max_error:g} is too strict"
        warnings.warn(f"{cause}, so every layer stays float", ArmliteWarning, 4)
    return recipe
