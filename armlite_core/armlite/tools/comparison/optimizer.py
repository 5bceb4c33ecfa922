"""Holding the optimised model against the model as it came, and finding the pass that parts them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from armlite.backends.fingerprint import graph_fingerprint
from armlite.errors import ArmliteError, LimitError
from armlite.graph import Graph, Layer
from armlite.layers import Elementwise, Quantize
from armlite.optimizer.passes import PASSES, tidy
from armlite.optimizer.rounding import delicate_tensors
from armlite.optimizer.simplify.redundancy import remove_dead_layers
from armlite.planning.samples import shaped
from armlite.tensor import Array
from armlite.tools.comparison.reference import Progress, Reference
from armlite.tools.comparison.report import Check

_NEAR_TIES = 0.01
"""The share of its values that an integer layer may round otherwise than the float one that it replaces."""


def optimised(network: Graph, arrays: Sequence[Array], without: Collection[str] = ()) -> Graph:
    """The graph that a model runs for these inputs."""
    general = tidy(network, without)
    special = shaped(general, tuple(array.shape for array in arrays))
    return general if special is general else tidy(special, without)


def check_optimizer(network: Graph, arrays: Sequence[Array], tidied: Reference, progress: Progress) -> Check | None:
    plain = remove_dead_layers(shaped(network, tuple(array.shape for array in arrays)))
    if not all(layer.descriptor.is_repeatable for layer in plain.layers):
        return None
    try:
        reference = Reference(plain, arrays, tidied.tolerance, lambda work, _: progress(work, "ref, unoptimised"))
    except LimitError:
        return None

    # An integer layer that takes the place of a float one and its Quantize rounds in its own way.
    made_integer = _quantizers(tidied.graph) < _quantizers(plain)
    exact = _arithmetic_before_jumps(plain)

    def measure(results: Sequence[Array]) -> tuple[float, float]:
        got = dict(zip(plain.results, results, strict=True))
        return reference.measure(plain.layers, got, made_integer, share=_NEAR_TIES, exact=exact)[:2]

    def is_cured(name: str) -> bool:
        try:
            graph = optimised(network, arrays, [name])
            if graph_fingerprint(graph) == faulty:
                return False
            error, allowed = measure(graph.evaluate(*arrays, *(state.initial for state in graph.states)))
        except ArmliteError:
            return False
        return error <= allowed

    error, allowed = measure([tidied.values[tensor] for tensor in tidied.graph.results])
    culprits: tuple[str, ...] = ()
    if error > allowed:
        faulty = graph_fingerprint(tidied.graph)
        culprits = tuple(filter(is_cured, progress(PASSES, "leaving out each pass")))
    return Check("optimizer", "ref", culprits, "the optimizer", error, allowed)


def _arithmetic_before_jumps(graph: Graph) -> set[Layer]:
    """The float steps whose every bit a pass must keep."""
    return {
        layer
        for tensor in delicate_tensors(graph)
        if tensor.dtype.kind == "f" and (layer := graph.producer(tensor))
        if isinstance(layer.descriptor, Elementwise) and layer.descriptor.op in ("add", "sub", "mul", "div")
    }


def _quantizers(graph: Graph) -> int:
    return sum(isinstance(layer.descriptor, Quantize) and layer.inputs[0].dtype.kind == "f" for layer in graph.layers)
