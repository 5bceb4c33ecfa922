"""Holding decompositions to the `evaluate` of the layers that they stand for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from armlite.backends.workload import Subgraph
from armlite.decompositions import ways
from armlite.errors import ArmliteError
from armlite.graph import Graph, Layer
from armlite.runtime.inputs import checked_inputs
from armlite.tensor import Array, Tensor
from armlite.testing.agreement import FLOAT_TOLERANCE, allowed_steps, disagreement
from armlite.testing.draw import Draw
from armlite.testing.trial import Expectation, Nonconformance


def check_decompositions(
    network: Graph, *inputs: Mapping[str, Array], tolerance: float = FLOAT_TOLERANCE, seed: int = 0
) -> set[str]:
    """Raise `AssertionError` unless every decomposition of every layer gives that layer's own answer.

    Each of `inputs` has arrays by name. With none, it draws ordinary ones and edge ones, NaN and infinity among them.
    Returns the names of the decompositions that applied.
    """
    infos = {name: tensor.info for name, tensor in network.inputs.items()}
    feeds = [dict(zip(infos, checked_inputs([feed], infos))) for feed in inputs] or _drawn(network, seed)
    checked = set()
    for feed in feeds:
        graph = network.specialise({name: info.with_shape(feed[name].shape) for name, info in infos.items()}, "none")
        values = Expectation("", graph, feed).values
        for layer in graph.layers:
            for rule, parts in ways(layer) if layer.outputs[0] in values else ():
                if problem := _problem(layer, parts, values, tolerance):
                    subject = f"{layer.descriptor!r} of {', '.join(map(str, layer.input_infos))}"
                    raise Nonconformance(f"the decomposition {rule.__name__!r} of {subject} {problem}")
                checked.add(rule.__name__)
    return checked


def _drawn(network: Graph, seed: int) -> list[dict[str, Array]]:
    draw = Draw(str(seed), 0)
    tensors = {
        name: draw.input(tensor.info.with_shape([1 if size is None else size for size in tensor.shape]))
        for name, tensor in network.inputs.items()
    }
    return [{name: values[tensor] for name, tensor in tensors.items()} for values in (draw.values, draw.edges)]


def _problem(layer: Layer, parts: Sequence[Layer], expected: Mapping[Tensor, Array], tolerance: float) -> str | None:
    values = {tensor: expected[tensor] for tensor in layer.inputs if tensor.value is None}
    inputs = list(values.values())
    try:
        for part in parts:
            arrays = [values[tensor] if tensor.value is None else tensor.value for tensor in part.inputs]
            values.update(zip(part.outputs, part.evaluate(*arrays)))
    except ArmliteError as error:
        return f"fails where the layer does not: {error}"
    steps = allowed_steps(Subgraph((layer,), (), ()))  # of the whole layer, so that 8 bits stay exact
    problems = (disagreement(values[t], expected[t], inputs, steps[t], tolerance) for t in layer.outputs)
    return next(filter(None, problems), None)
