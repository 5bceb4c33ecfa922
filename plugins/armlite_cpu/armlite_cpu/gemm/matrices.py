"""A layer's weights as a packed matrix, and the formula that finishes its sums."""

from __future__ import annotations

import numpy as np

from armlite import Tensor
from armlite.backends import Layer, derive, release
from armlite.layers import FullyConnected, numerics
from armlite_cpu.fusion.epilogue import Epilogue
from armlite_cpu.fusion.expression import BoundFormula
from armlite_cpu.gemm.folding import folded, gains_by_folding
from armlite_cpu.gemm.packing import SMALL_WEIGHT, Packed, fit_half, pack_floats, pack_integers
from armlite_cpu.gemm.weighted import Activations, finish_sums, float_dot, initial_sums
from armlite_cpu.ir.types import F32
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.targets.base import Target
from armlite_cpu.targets.dots import Dot

_FEW_WEIGHTS = 1 << 16
_LARGE_MODEL_WEIGHTS = 24 << 20


def multiplies_bytes(target: Target, weights: Tensor, rows: int) -> bool:
    """Whether a dynamic range is best quantised to bytes."""
    if target.byte_dot(rows, True).source.bits == 8:
        return True
    zero_points = numerics.parameters(weights.info)[1]
    reach = max(weights.contents.max() - zero_points.min(), zero_points.max() - weights.contents.min())
    release(weights.contents)
    return bool(reach <= SMALL_WEIGHT and target.small_weight_dot())


def pack_layer(
    lowering: Lowering,
    layer: Layer,
    x: Activations,
    groups: int = 1,
    single_row: bool = False,
    runs: int = 0,
    may_fold: bool = False,
) -> Packed:
    """`runs` is how many stretches of memory each row of inputs is read from, if it is read in place."""
    target, weights, floats = lowering.target, layer.inputs[1], x.type.kind == "f"
    kind = float_dot(lowering, layer) if floats else x.type
    # Large weights keep one layout for every number of rows, unless a single row has a dot of its own.
    one, many = target.byte_dot(1, True), target.byte_dot(2, True)
    single_row &= weights.info.size <= _FEW_WEIGHTS or (not floats and one != many)
    rows = 1 if single_row else 2
    if not floats and layer.type == "FullyConnected" and _has_many_weights(lowering):
        # Reading a prompt and decoding share one layout, which is the smaller.
        single_row, rows = False, 1 if one.weight.bits < many.weight.bits else 2

    is_large = layer.type == "FullyConnected" and weights.info.size > _FEW_WEIGHTS
    may_fold &= floats and groups == 1 and gains_by_folding(target, layer, is_large)

    def make() -> Packed:
        matrix = weights.contents.reshape(weights.info.sizes[0], -1)
        initial = initial_sums(layer)
        if isinstance(dot := kind, Dot):
            if is_large and dot.weight == F32 and fit_half(matrix):
                dot = target.half_weight_dot()
            elif may_fold and not FullyConnected().can_be_exact(matrix):
                return folded(pack_floats(target.folded_dot(), matrix, initial, groups, False), dot)
            return pack_floats(dot, matrix, initial, groups, single_row)
        zero_points = np.broadcast_to(numerics.parameters(weights.info)[1].ravel(), len(matrix)).astype(np.int16)
        return pack_integers(
            target, matrix, zero_points, initial, groups, x.type, x.zero_point, x.magnitude, rows, single_row, runs
        )

    recipe = ("gemm", target.name, weights.info, groups, kind, x.zero_point, x.magnitude, rows, single_row, runs)
    packed = derive((*recipe, may_fold), [tensor.contents for tensor in layer.inputs[1:]], make)
    lowering.kept.append(packed)
    return packed


def _has_many_weights(lowering: Lowering) -> bool:
    if _has_many_weights not in lowering.shared:
        weights = {layer.inputs[1] for layer in lowering.positions if layer.type == "FullyConnected"}
        lowering.shared[_has_many_weights] = sum(t.info.size for t in weights) >= _LARGE_MODEL_WEIGHTS
    return bool(lowering.shared[_has_many_weights])


def finish_product(epilogue: Epilogue, x: Activations, packed: Packed) -> BoundFormula:
    seed = epilogue.draft.seed(packed.panels.result)
    finish_sums(epilogue.draft, epilogue.layers[0], x, seed, packed.largest_sum, packed.totals)
    return epilogue.finish()
