"""The passes that tidy a graph before any backend sees it, in their order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import numpy as np
from msgspec import Struct

from armlite._tally import counting_constants
from armlite.errors import require
from armlite.graph import Graph, Layer, Provisional
from armlite.layers import Deferred
from armlite.layers.control import ControlFlow
from armlite.optimizer.draws import number_draws
from armlite.optimizer.layout.cancelling import cancel_transposes
from armlite.optimizer.quantised import dynamic_range, packed, qdq
from armlite.optimizer.recognise import activations, attention, heads, norms, powers, rotary
from armlite.optimizer.rewriter import Rule, rewrite
from armlite.optimizer.simplify import broadcasts, fusion, movement, products, redundancy, scales, unit_axes, upsampling
from armlite.optimizer.simplify.redundancy import merge_repeated_layers, remove_dead_layers

_CLEANING = (
    redundancy.fold_constants,
    redundancy.drop_identity,
    redundancy.drop_empty_parts,
    redundancy.merge_bitcasts,
    movement.merge_transposes,
    movement.merge_reshapes,
    qdq.move_before_dequantize,
)
"""Rules that clear up after all the others."""

_SIMPLIFYING = (
    redundancy.drop_neutral_operand,
    broadcasts.tile_to_broadcast,
    broadcasts.drop_implied_broadcast,
    broadcasts.compute_before_broadcast,
    broadcasts.reshape_before_broadcast,
    broadcasts.drop_broadcast_of_factor,
    qdq.label_before_moving,
    movement.gather_to_slice,
    movement.keep_reduced_axes,
    movement.transpose_before_padding,
    packed.multiply_packed,
    packed.gather_packed,
    products.matmul_to_fully_connected,
    products.groups_to_depthwise,
    products.swap_factors,
    fusion.bound_to_clamp,
    fusion.fold_clamp,
    powers.recognise_power,
    powers.recognise_rsqrt,
    norms.recognise_keras_layer_norm,  # Keras 2 transposes around it, and moving those would scatter its parts
    norms.recognise_group_norm,
    rotary.recognise_rotary,
    rotary.recognise_rotary_halves,
    dynamic_range.separate_integer_bias,
    dynamic_range.recognise_dynamic_range,
)
"""Rules that leave one spelling where there were several, so that later rules need know only that one."""

_RECOGNISING = (
    powers.recognise_power,
    activations.recognise_hard_sigmoid,
    activations.recognise_gated_activation,
    activations.cancel_gate_factor,
    norms.recognise_normalization,
    norms.recognise_keras_layer_norm,
    attention.recognise_attention,
    attention.fold_attention_scale,
    heads.share_repeated_heads,
    broadcasts.drop_broadcast_of_mask,
    scales.merge_scalar_factors,
    products.drop_reshapes_around_product,
    movement.transpose_to_reshape,
)
"""These come before any folding into neighbours, which would take away parts of their patterns."""

_FUSING = (
    movement.transpose_to_reshape,
    movement.slice_before_reshape,
    movement.keep_reduced_axes,
    movement.delay_reshape,
    unit_axes.keep_unit_height,
    unit_axes.add_unit_height_before_padding,
    fusion.fold_padding,
    fusion.fold_clamp,
    scales.fold_into_weights,
    scales.fold_into_normalization,
    scales.fold_input_scale,
    dynamic_range.find_range_before_moving,
    products.fold_transposes_into_matmul,
    products.fold_flattened_transpose,
    qdq.requantize_directly,
    qdq.quantize_before_moving,
    qdq.make_integer_layer,
)

_LAST = (packed.pack_channel_weights, redundancy.fold_remaining_constants, upsampling.convolve_before_upsampling)

_IN_ORDER = (*_CLEANING, *_SIMPLIFYING, merge_repeated_layers, cancel_transposes, *_RECOGNISING, *_FUSING, *_LAST)
PASSES = tuple(dict.fromkeys(each.name if isinstance(each, Rule) else each.__name__ for each in _IN_ORDER))
"""The names of the rules and whole-graph passes that `tidy` can leave out, in the order in which they first run."""


@np.errstate(all="ignore")  # constants overflow as silently here as they would in a run
def tidy(graph: Graph, without: Collection[str] = ()) -> Graph:
    """An equivalent graph that is cheaper to run, by all `PASSES` but those named. The one given is left as it is."""
    for name in without:
        require(name in PASSES, f"there is no pass named {name!r}; choose from {', '.join(PASSES)}")
    return _Pipeline(frozenset(without)).tidy(graph)


class _Pipeline(Struct, frozen=True):
    without: frozenset[str]
    is_body: bool = False

    def tidy(self, graph: Graph) -> Graph:
        with graph.guarding(), counting_constants():
            return self._tidy(graph)

    def _tidy(self, graph: Graph) -> Graph:
        positions = {layer.name: position for position, layer in enumerate(graph.layers)}
        graph = remove_dead_layers(number_draws(graph))
        if graph.folding == "none" and not _is_settled(graph):
            graph = remove_dead_layers(graph.specialise({}))
        graph = self._run(merge_repeated_layers, self._rewrite(graph, *_CLEANING, *_SIMPLIFYING))
        graph = self._fuse(self._rewrite(self._run(cancel_transposes, graph), *_CLEANING, *_RECOGNISING))
        reordered = self._run(cancel_transposes, graph)  # fused and integer layers change what is cheapest
        if reordered is not graph:
            graph = self._fuse(reordered)
        graph = self._rewrite(self._fold_what_is_left(graph), upsampling.convolve_before_upsampling)
        survivors = {layer.name for layer in graph.layers}
        return graph.with_layers(
            _with_true_origins(self._with_tidy_bodies(layer), survivors, positions) for layer in graph.layers
        )

    def _run(self, whole_pass: Callable[[Graph], Graph], graph: Graph) -> Graph:
        return graph if whole_pass.__name__ in self.without else whole_pass(graph)

    def _rewrite(self, graph: Graph, *rules: Rule) -> Graph:
        return rewrite(graph, *(each for each in rules if each.name not in self.without), is_body=self.is_body)

    def _fuse(self, graph: Graph) -> Graph:
        return self._run(merge_repeated_layers, self._rewrite(graph, *_CLEANING, *_FUSING))

    def _fold_what_is_left(self, graph: Graph) -> Graph:
        """Dequantise the weights that no integer layer took, unless one still may once the input shapes are known."""
        if not all(tensor.info.is_static for tensor in graph.sources) and _waits(graph):
            return graph
        graph = self._rewrite(graph, packed.pack_channel_weights)
        folded = self._rewrite(graph, redundancy.fold_remaining_constants)
        if folded is graph:
            return graph
        if _waits(folded) and not folded.tracer:
            return self.tidy(folded.specialise({}))
        folds = (scales.fold_into_weights, scales.fold_into_normalization, fusion.fold_clamp)
        return self._rewrite(folded, *_CLEANING, products.matmul_to_fully_connected, *folds)

    def _with_tidy_bodies(self, layer: Layer) -> Layer:
        if not isinstance(layer.descriptor, ControlFlow):
            return layer
        inner = _Pipeline(self.without, is_body=True)
        return dataclasses.replace(layer, descriptor=layer.descriptor.with_bodies(inner.tidy))


def _is_settled(graph: Graph) -> bool:
    """Whether every shape is known, and no layer could become simpler for knowing its inputs."""
    return all(layer.is_static and not isinstance(layer.descriptor, Provisional) for layer in graph.layers)


def _waits(graph: Graph) -> bool:
    return any(type(layer.descriptor) is Deferred for layer in graph.layers)


def _with_true_origins(layer: Layer, survivors: set[str], positions: dict[str, int]) -> Layer:
    """In the model's order, and without operators that lost only the transposes around them."""
    if not layer.origins:
        return layer
    folded = [name for name in layer.origins if name not in survivors]
    return dataclasses.replace(layer, origins=tuple(sorted(folded, key=lambda name: positions.get(name, -1))))
