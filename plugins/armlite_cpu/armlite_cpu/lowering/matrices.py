"""A layer's weights as a packed matrix, and the formula that finishes its sums."""

from __future__ import annotations

from armlite import Tensor
from armlite.backends import Layer, derive
from armlite.layers import numerics
from armlite_cpu.ir.types import F32
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.expression import BoundFormula
from armlite_cpu.lowering.fusion import Epilogue
from armlite_cpu.lowering.packing import SMALL_WEIGHT, Packed, pack_floats, pack_integers
from armlite_cpu.lowering.weighted import Activations, centred_weights, finish_sums, initial_sums
from armlite_cpu.targets.base import Target

_FEW_WEIGHTS = 1 << 16


def multiplies_bytes(target: Target, weights: Tensor, rows: int) -> bool:
    """Whether a dynamic range is best quantised to bytes."""
    if target.byte_dot(rows, True).source.bits == 8:
        return True
    zero_points = numerics.parameters(weights.info)[1]
    reach = max(weights.contents.max() - zero_points.min(), zero_points.max() - weights.contents.min())
    return bool(reach <= SMALL_WEIGHT and target.small_weight_dot())


def pack_layer(
    lowering: Lowering, layer: Layer, x: Activations, groups: int = 1, single_row: bool = False, runs: int = 0
) -> Packed:
    """`runs` is how many stretches of memory each row of inputs is read from, if it is read in place."""
    target, weights = lowering.target, layer.inputs[1]
    # Large weights keep one layout for every number of rows, unless a single row can read half the bytes.
    thinner = x.type != F32 and target.byte_dot(1, True) != target.byte_dot(2, True)
    single_row &= weights.info.size <= _FEW_WEIGHTS or thinner

    def make() -> Packed:
        matrix = centred_weights(layer).reshape(weights.info.sizes[0], -1)
        initial = initial_sums(layer)
        if x.type == F32:
            return pack_floats(target.layer_dot(), matrix, initial, groups, single_row)
        rows = 1 if single_row else 2
        return pack_integers(target, matrix, initial, groups, x.type, x.zero_point, x.magnitude, rows, runs)

    recipe = ("gemm", target.name, weights.info, groups, x.type, x.zero_point, x.magnitude, single_row, runs)
    packed = derive(recipe, [tensor.contents for tensor in layer.inputs[1:]], make)
    lowering.kept.append(packed)
    return packed


def finish_product(epilogue: Epilogue, x: Activations, packed: Packed) -> BoundFormula:
    seed = epilogue.draft.seed(F32 if packed.panels.long_sums else packed.panels.dot.sums)
    finish_sums(epilogue.draft, epilogue.layers[0], x, seed, packed.largest_sum, packed.totals)
    return epilogue.finish()
