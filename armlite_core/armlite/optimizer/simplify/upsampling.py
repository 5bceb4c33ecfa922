"""A 1x1 convolution and a resize are both linear, so the convolution can run first, on the smaller picture."""

from __future__ import annotations

import numpy as np

from armlite.constants import derive
from armlite.graph import Layer
from armlite.layers import Concat, Conv2d, Elementwise, Resize
from armlite.layers.numerics import NO_CLAMP
from armlite.optimizer.estimates import typical, typical_count
from armlite.optimizer.matching import clamped, is_float
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Tensor

_RESIZE_COST = 8
"""Of one resized value, in multiply-accumulates."""
_MOST_PARTS = 8
"""Of a concatenation. The weights of the others are copied for each part that moves."""


@rule(Conv2d, regroups=True)
def convolve_before_upsampling(rewriter: Rewriter, layer: Layer, op: Conv2d) -> StandIns:
    """The upsampled picture may also be one part of a concatenation, as in the decoders of detectors."""
    x, weights, *bias = layer.inputs
    if not layer.is_static or weights.value is None or not is_float(weights) or op.groups != 1:
        return None
    if weights.shape[1:3] != (1, 1) or op.window(layer.input_infos).pads != ((0, 0),) * 2 or max(op.steps()[0]) > 1:
        return None
    joined = rewriter.source(x, Concat)
    parts = list(joined[0].inputs if joined and joined[1].axis in (3, -1) else [x])
    for index, part in enumerate(parts if len(parts) <= _MOST_PARTS else ()):
        if not (found := rewriter.source(part, Resize)) or not _pays(found[0], weights.info.sizes[0]):
            continue
        small = found[0].inputs[0]
        others = parts[:index] + parts[index + 1 :]
        resize = found[1].replace(sizes=(*found[1].sizes[:3], None))
        if not others:
            early = rewriter.apply(op.replace(clamp=NO_CLAMP), small, weights, *bias)
            return clamped(rewriter, rewriter.apply(resize, early), op.clamp)
        start = sum(before.info.sizes[3] for before in parts[:index])
        own, rest = _split(rewriter, weights, start, start + part.info.sizes[3])
        early = rewriter.apply(op.replace(clamp=NO_CLAMP), small, own)
        spread = early if early.shape[1:3] == (1, 1) else rewriter.apply(resize, early)
        remaining = others[0] if len(others) == 1 else rewriter.apply(Concat(axis=3), *others)
        late = rewriter.apply(op.replace(clamp=NO_CLAMP), remaining, rest, *bias)
        return rewriter.apply(Elementwise(op="add", clamp=op.clamp), late, spread)
    return None


def _pays(resize: Layer, made: int) -> bool:
    """Whether it enlarges only the height and the width, and the other order is clearly less work."""
    assert isinstance(resize.descriptor, Resize)
    (source,), (result,) = resize.input_infos, resize.output_infos
    if not set(resize.descriptor.moved_axes(source)) <= {1, 2} or not source.size:
        return False
    taken = typical(source.sizes[3])
    few = typical_count(source.sizes[:3])
    many = typical_count(result.sizes[:3])
    return few * taken * made + many * made * _RESIZE_COST < 0.75 * many * taken * (made + _RESIZE_COST)


def _split(rewriter: Rewriter, weights: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The weights of some input channels, and those of the others."""
    values = weights.contents
    rest = derive(
        ("other channels", start, stop), [values], lambda: np.delete(values, slice(start, stop), axis=3), interim=True
    )
    return rewriter.graph.constant(values[..., start:stop]), rewriter.graph.constant(rest)
