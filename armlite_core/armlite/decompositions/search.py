"""Declaring a decomposition, and finding one whose parts a backend takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from armlite.decompositions.half import in_single_precision
from armlite.descriptor import Descriptor
from armlite.errors import ArmliteError
from armlite.graph import Graph, Layer
from armlite.layers import Reshape
from armlite.sizes import no_new_guards
from armlite.tensor import Tensor

Rule = Callable[..., Tensor | Sequence[Tensor] | None]
Parts = tuple[Layer, ...]
Refusal = Callable[[Layer], str | None]
AnyRule = TypeVar("AnyRule", bound=Rule)

_RULES: dict[type[Descriptor], list[Rule]] = {}
_FOR_OPEN_SIZES: set[Rule] = {in_single_precision}


def decomposes(*types: type[Descriptor], open_sizes: bool = False) -> Callable[[AnyRule], AnyRule]:
    """Decorate `rule(layer, graph, *inputs)`, which adds simpler layers to `graph` and returns the layer's outputs.

    It returns `None`, or lets a part raise `ArmliteError`, where it does not apply. It sees only known shapes, and no
    layer whose first input or first output is empty. Parts of constants are computed at once.

    With `open_sizes` it also sees sizes that are expressions. It must then be right for all their values, 0 and 1
    included, and does not apply where it would leave a guard.
    """

    def add(rule: AnyRule) -> AnyRule:
        for kind in types:
            _RULES.setdefault(kind, []).append(rule)
        if open_sizes:
            _FOR_OPEN_SIZES.add(rule)
        return rule

    return add


def has_foreign_rules() -> bool:
    """Whether a plugin has added any for a layer type of armlite's own."""
    own = (rules for kind, rules in _RULES.items() if kind.__module__.startswith("armlite."))
    return any(not rule.__module__.startswith("armlite.") for rules in own for rule in rules)


def decompose(layer: Layer, refusal: Refusal) -> Parts | None:
    """The layer alone if `refusal` has nothing against it; else the fewest parts that it accepts; else `None`.

    The parts bear the layer's name, read its inputs and write its outputs.
    """
    return _taken(layer, refusal, ())


def ways(layer: Layer, spent: Sequence[Rule] = ()) -> Iterator[tuple[Rule, Parts]]:
    """Each decomposition that applies to the layer, one level deep."""
    if not layer.is_static or layer.finds:
        return
    is_open = layer.is_open
    is_empty = any(0 in tensor.shape for tensor in (*layer.inputs[:1], *layer.outputs[:1]))
    for rule in (in_single_precision, *(() if is_empty else _RULES.get(type(layer.descriptor), ()))):
        if rule not in spent and (rule in _FOR_OPEN_SIZES or not is_open) and (parts := _apply(rule, layer)):
            yield rule, parts


def _taken(layer: Layer, refusal: Refusal, spent: tuple[Rule, ...]) -> Parts | None:
    if refusal(layer) is None:
        return (layer,)
    # No rule is used on its own parts, so two that undo each other come to an end.
    offers = (_all_taken(parts, refusal, (*spent, rule)) for rule, parts in ways(layer, spent))
    return min(filter(None, offers), key=len, default=None)


def _all_taken(parts: Parts, refusal: Refusal, spent: tuple[Rule, ...]) -> Parts | None:
    found: list[Layer] = []
    for part in parts:
        if (taken := _taken(part, refusal, spent)) is None:
            return None
        found += taken
    return tuple(found)


def _apply(rule: Rule, layer: Layer) -> Parts | None:
    graph = Graph("import")
    graph.scope = layer.name
    variables = dict.fromkeys(tensor for tensor in layer.inputs if tensor.value is None)
    stand_ins = {tensor: graph.input(str(index), tensor.info) for index, tensor in enumerate(variables)}
    culprit = f"the decomposition {rule.__name__!r} of layer {layer.name!r} ({layer.descriptor.label})"
    try:
        with no_new_guards():
            returned = rule(layer, graph, *(stand_ins.get(tensor, tensor) for tensor in layer.inputs))
        for part in graph.layers:
            part.check_limits()
    except ArmliteError:  # the simpler layers are stricter in places, as with a scale for each channel
        return None
    except Exception as error:
        raise ArmliteError(f"{culprit} failed with {type(error).__name__}: {error}; tell its authors") from error
    if returned is None:
        return None
    results = list(returned) if isinstance(returned, Sequence) else [returned]
    if (given := [getattr(result, "info", result) for result in results]) != layer.output_infos:
        if layer.is_open:
            return None  # equal sizes can be spelled in different ways
        raise ArmliteError(f"{culprit} gives {given} in place of {layer.output_infos}; tell its authors")
    return _spliced(layer, graph, results, {stand_in: tensor for tensor, stand_in in stand_ins.items()})


def _spliced(layer: Layer, graph: Graph, results: Sequence[Tensor], outer: dict[Tensor, Tensor]) -> Parts:
    """The graph's layers, between the layer's own tensors."""
    parts = list(graph.layers)
    for result, output in zip(results, layer.outputs):
        if graph.producer(result) and result not in outer:
            outer[result] = output
        else:  # an input, a constant or a repeat: some layer must still write the output
            parts.append(Layer(layer.name, Reshape(shape=output.info.sizes), (result,), (output,)))

    def outside(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(outer.get(tensor, tensor) for tensor in tensors)

    return tuple(Layer(layer.name, part.descriptor, outside(part.inputs), outside(part.outputs)) for part in parts)
