"""A 1-D convolution is a 2-D one between reshapes. These rules bring its neighbours inside, where they can fuse."""

from __future__ import annotations

from armlite.descriptor import Descriptor
from armlite.graph import Layer
from armlite.layers import Elementwise, Pad, Reshape, Unary
from armlite.layers.weighted import Weighted
from armlite.optimizer.rewriter import Rewriter, StandIns, rule
from armlite.tensor import Shape, Tensor


def differ_in_unit_axes(a: Shape, b: Shape) -> bool:
    """Whether the shapes are the same in all else."""
    return None not in a and [size for size in a if size != 1] == [size for size in b if size != 1]


def refitted(rewriter: Rewriter, x: Tensor, old: Shape, new: Shape) -> Tensor:
    """A tensor that broadcasts to `old`, reshaped to broadcast to `new`, which differs from that in unit axes."""
    own = (1,) * (len(old) - x.info.rank) + x.shape
    wide = iter([size for size, whole in zip(own, old) if whole != 1])
    shape = tuple(1 if whole == 1 else next(wide) for whole in new)
    return x if shape == (1,) * (len(new) - x.info.rank) + x.shape else rewriter.reshape(x, shape)


@rule(Unary, Elementwise)
def keep_unit_height(rewriter: Rewriter, layer: Layer, op: Descriptor) -> StandIns:
    y = layer.outputs[0]
    for tensor in layer.inputs if layer.is_static else ():
        found = rewriter.source(tensor, Reshape, sole=False)
        if found is None or tensor.shape != y.shape or not _is_row_of(x := found[0].inputs[0], y):
            continue
        if any(rewriter.source(x, kind, sole=False) for kind in (Weighted, Elementwise, Unary)):
            inputs = [x if each is tensor else refitted(rewriter, each, y.shape, x.shape) for each in layer.inputs]
            return rewriter.reshape(rewriter.apply(op, *inputs, like=y), y.shape)
    return None


@rule(Reshape)
def add_unit_height_before_padding(rewriter: Rewriter, layer: Layer, op: Reshape) -> StandIns:
    found = rewriter.source(layer.inputs[0], Pad)
    if found is None or not layer.is_static or not _is_row_of(layer.outputs[0], layer.inputs[0]):
        return None
    (x,), (batch, *others) = found[0].inputs, found[1].pads
    row = rewriter.reshape(x, (x.shape[0], 1, *x.shape[1:]))
    return rewriter.apply(found[1].replace(pads=(batch, (0, 0), *others)), row)


def _is_row_of(picture: Tensor, sequence: Tensor) -> bool:
    return sequence.info.rank == 3 and picture.shape == (sequence.shape[0], 1, *sequence.shape[1:])
