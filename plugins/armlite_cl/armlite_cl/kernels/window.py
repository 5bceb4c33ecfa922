"""Where a sliding window looks."""

from __future__ import annotations

from collections.abc import Sequence

from armlite import layers
from armlite_cl.kernels import indexing
from armlite_cl.kernels.sizes import may_exceed


def tap_place(
    window: layers.Window, batch: str, output: Sequence[str], tap: Sequence[str], channels: int, overhang: bool = False
) -> tuple[str, str]:
    """The index of the pixel that an output position sees through a tap, and the test for its being on the input.

    The index is a sum of one part for the output and one for the tap, so that compilers hoist each out of the other's
    loop. It is unsigned: a position in the padding before the input wraps around, and so fails the same test.
    `overhang` says that the output position may itself lie a little past the end.
    """
    batch_stride, *strides, _ = indexing.dense_strides((1, *window.input, channels))
    corners, reaches, tests = [], [], []
    for axis, size in enumerate(window.input):
        stride = window.strides[axis]
        dilation = window.dilations[axis]
        before, _ = window.pads[axis]
        corners.append(f"({output[axis]} * {stride} - {before})")
        reaches.append(f"({tap[axis]} * {dilation})")
        if before or overhang or may_exceed(window.reach(axis, window.output[axis]), size):
            tests.append(f"{corners[-1]} + {reaches[-1]} < {size}")
    corner = indexing.dot([batch, *corners], [batch_stride, *strides])
    return f"{corner} + {indexing.dot(reaches, strides)}", f"({' && '.join(tests) or 1})"
