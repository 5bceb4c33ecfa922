"""The passes that tidy a graph before any backend sees it, in their order."""

from __future__ import annotations

import dataclasses

import numpy as np

from armlite.descriptor import Descriptor
from armlite.graph import Graph, Layer
from armlite.layers import Deferred
from armlite.layers.control import ControlFlow
from armlite.optimizer import (
    activations,
    attention,
    dynamic_range,
    fusion,
    movement,
    norms,
    products,
    qdq,
    redundancy,
    scales,
    upsampling,
)
from armlite.optimizer.layout import cancel_transposes
from armlite.optimizer.redundancy import merge_repeated_layers, remove_dead_layers
from armlite.optimizer.rewriter import rewrite

_CLEANING = (
    redundancy.fold_constants,
    redundancy.drop_identity,
    redundancy.merge_bitcasts,
    movement.merge_transposes,
    movement.merge_reshapes,
    qdq.move_before_dequantize,
)
"""Rules that clear up after all the others."""

_SIMPLIFYING = (
    redundancy.drop_neutral_operand,
    redundancy.drop_implied_broadcast,
    qdq.label_before_moving,
    movement.gather_to_slice,
    movement.keep_reduced_axes,
    movement.transpose_before_padding,
    products.matmul_to_fully_connected,
    products.groups_to_depthwise,
    products.swap_factors,
    fusion.bound_to_clamp,
    fusion.fold_clamp,
    activations.recognise_power,
    activations.recognise_rsqrt,
    norms.drop_variance_correction,
    norms.scale_after_normalizing,
    norms.recognise_keras_layer_norm,  # Keras 2 transposes around it, and moving those would scatter its parts
    dynamic_range.separate_integer_bias,
    dynamic_range.recognise_dynamic_range,
)
"""Rules that leave one spelling where there were several, so that later rules need know only that one."""

_RECOGNISING = (
    activations.recognise_power,
    activations.recognise_hard_sigmoid,
    activations.recognise_gated_activation,
    norms.recognise_normalization,
    norms.recognise_keras_layer_norm,
    attention.recognise_attention,
    attention.fold_attention_scale,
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
    fusion.fold_padding,
    fusion.fold_clamp,
    scales.fold_into_weights,
    scales.fold_into_normalization,
    scales.fold_input_scale,
    scales.merge_constant_steps,
    dynamic_range.find_range_before_moving,
    products.fold_transposes_into_matmul,
    products.fold_flattened_transpose,
    qdq.requantize_directly,
    qdq.quantize_before_moving,
    qdq.make_integer_layer,
)


@np.errstate(all="ignore")  # constants overflow as silently here as they would in a run
def tidy(graph: Graph) -> Graph:
    """An equivalent graph that is cheaper to run. The one given is left as it is."""
    positions = {layer.name: position for position, layer in enumerate(graph.layers)}
    graph = remove_dead_layers(graph)
    if graph.folding == "none" and not _is_settled(graph):
        graph = remove_dead_layers(graph.specialise({}))
    graph = merge_repeated_layers(rewrite(graph, *_CLEANING, *_SIMPLIFYING))
    graph = _fuse(rewrite(cancel_transposes(graph), *_CLEANING, *_RECOGNISING))
    if (reordered := cancel_transposes(graph)) is not graph:  # fused and integer layers change what is cheapest
        graph = _fuse(reordered)
    graph = rewrite(_fold_what_is_left(graph), upsampling.convolve_before_upsampling)
    survivors = {layer.name for layer in graph.layers}
    return graph.with_layers(
        _with_true_origins(_with_tidy_bodies(layer), survivors, positions) for layer in graph.layers
    )


def _fuse(graph: Graph) -> Graph:
    return merge_repeated_layers(rewrite(graph, *_CLEANING, *_FUSING))


def _is_settled(graph: Graph) -> bool:
    """Whether every shape is known, and no layer could become simpler for knowing its inputs."""
    return all(layer.is_static and type(layer.descriptor).simplify is Descriptor.simplify for layer in graph.layers)


def _fold_what_is_left(graph: Graph) -> Graph:
    """Dequantise the weights that no integer layer took, unless one still may once the input shapes are known."""
    if not all(tensor.info.is_static for tensor in graph.sources) and _waits(graph):
        return graph
    folded = rewrite(graph, redundancy.fold_remaining_constants)
    if folded is graph:
        return graph
    if _waits(folded):
        return tidy(folded.specialise({}))
    return rewrite(folded, *_CLEANING, scales.fold_into_weights, scales.fold_into_normalization, fusion.fold_clamp)


def _waits(graph: Graph) -> bool:
    return any(type(layer.descriptor) is Deferred for layer in graph.layers)


def _with_tidy_bodies(layer: Layer) -> Layer:
    if not isinstance(layer.descriptor, ControlFlow):
        return layer
    return dataclasses.replace(layer, descriptor=layer.descriptor.with_bodies(tidy))


def _with_true_origins(layer: Layer, survivors: set[str], positions: dict[str, int]) -> Layer:
    """In the model's order, and without operators that lost only the transposes around them."""
    if not layer.origins:
        return layer
    folded = [name for name in layer.origins if name not in survivors]
    return dataclasses.replace(layer, origins=tuple(sorted(folded, key=lambda name: positions.get(name, -1))))
