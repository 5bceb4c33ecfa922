"""How far the rounding that each layer is allowed can move what several layers give.

No formula bounds that usefully, as a later layer may magnify a step or swallow it. So it is measured: the reference
runs again with each rounded result nudged.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from armlite import layers as kinds
from armlite.errors import ArmliteError
from armlite.graph import Layer
from armlite.tensor import Array, Tensor

MARGIN = 2
"""An answer may stray this many times as far as the furthest of the nudged runs."""

_FEWEST_NUDGED = 16
_EXACT = (
    *(kinds.Bitcast, kinds.Broadcast, kinds.Cast, kinds.Concat, kinds.Dequantize, kinds.Gather, kinds.GatherElements),
    *(kinds.GatherNd, kinds.OneHot, kinds.Pad, kinds.Reshape, kinds.Select, kinds.Slice, kinds.Split, kinds.Tile),
    *(kinds.TopK, kinds.Transpose, kinds.Unique),
)


def own_steps(layer: Layer, output: Tensor, within_one_step: bool) -> int:
    """By how much a layer may miss a quantised output, given the right inputs."""
    loose = within_one_step or output.dtype.itemsize > 1
    return int(loose and output.info.quantization is not None and not isinstance(layer.descriptor, _EXACT))


def leeways(
    layers: Sequence[Layer],
    values: Mapping[Tensor, Array],
    outputs: Iterable[Tensor],
    leanings: Iterable[int],
    *,
    within_one_step: bool,
    rounding: float,
    share: float = 1.0,
    exact: Container[Layer] = (),
) -> Iterator[dict[Tensor, float]]:
    """After each further nudged run, how far each output may be from its reference value, which `values` has.

    There is a run for each of `leanings`: 1 nudges upwards, -1 downwards, and 0 each value at random. Floats are
    nudged by `rounding` times their size. Of a large integer tensor only `share` of the values are nudged.
    The layers in `exact` have no rounding to allow for.
    """
    nudges: dict[Tensor, float] = {}
    for layer in (layer for layer in layers if not isinstance(layer.descriptor, _EXACT) and layer not in exact):
        for tensor in layer.outputs:
            nudges[tensor] = rounding if tensor.dtype.kind in "fc" else own_steps(layer, tensor, within_one_step)
    furthest = dict.fromkeys(outputs, 0.0)
    for seed, leaning in enumerate(leanings if any(nudges.values()) else ()):
        generator, nudged = np.random.default_rng(seed), dict(values)
        try:
            for layer in layers:
                results = layer.evaluate(*(nudged[t] if t.value is None else t.value for t in layer.inputs))
                for tensor, result in zip(layer.outputs, results):
                    nudged[tensor] = _nudge(result, nudges.get(tensor, 0), leaning, share, generator)
        except ArmliteError:  # such as an index that was nudged out of range
            continue
        furthest = {t: max(far, MARGIN * _distance(nudged[t], values[t])) for t, far in furthest.items()}
        yield furthest


@np.errstate(all="ignore")
def _nudge(array: Array, size: float, leaning: int, share: float, generator: np.random.Generator) -> Array:
    if not size:
        return array
    signs = leaning or generator.integers(0, 2, array.shape, np.int8) * 2 - 1
    if array.dtype.kind in "fc":
        size = max(size, float(np.finfo(array.dtype).eps))
        return np.asarray(array * (1 + np.asarray(signs, array.dtype) * size), array.dtype)
    if (count := max(share * array.size, _FEWEST_NUDGED)) < array.size:
        signs = signs * (generator.random(array.shape) < count / array.size)
    bounds = np.iinfo(array.dtype)
    return np.asarray(np.clip(array.astype(np.int64) + signs, bounds.min, bounds.max), array.dtype)


@np.errstate(all="ignore")
def _distance(one: Array, other: Array) -> float:
    if one.shape != other.shape:
        return np.inf
    gaps = np.abs(one.astype(np.result_type(one, np.float64)) - other)
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))
