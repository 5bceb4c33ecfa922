"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import layers
from armlite.importers.onnx.builder import Builder, integer, integers, unknown
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.checks import axis_index
from armlite.tensor import Tensor

_PLAIN = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min", "ReduceProd": "prod"}


@operator(*_PLAIN, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare", moved=("axes",))
def reduce(
    b: Builder, x: Tensor, axes: Tensor | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
) -> Tensor:
    keep = bool(keepdims)
    if keep:
        b.expect(unknown(x.info.rank))
    chosen: Sequence[int] = integers(axes) if axes and axes.shape != (0,) else []
    if not (chosen or noop_with_empty_axes):
        chosen = range(x.info.rank)
    if b.kind in _PLAIN:
        return b.reduce(_PLAIN[b.kind], x, chosen, keep) if chosen else x
    if b.kind == "ReduceSumSquare":
        return b.reduce("sum", b.unary("square", x), chosen, keep)
    if b.kind == "ReduceL1":
        return lp_norm(b, x, 1, chosen, keep)
    real = b.cast(x, np.promote_types(x.dtype, np.float32))
    if b.kind == "ReduceL2":
        return b.cast(lp_norm(b, real, 2, chosen, keep), x.dtype)
    if b.kind == "ReduceLogSum":
        return b.cast(b.unary("log", b.reduce("sum", real, chosen, keep)), x.dtype)
    # Taking out the greatest value keeps exp from overflowing.
    peak = b.reduce("max", real, chosen)
    peak = b.select(b.unary("is_inf", peak), 0, peak)
    total = b.add(b.unary("log", b.reduce("sum", b.unary("exp", b.sub(real, peak)), chosen)), peak)
    return b.cast(total if keep else b.reduce("sum", total, chosen, keep=False), x.dtype)


def lp_norm(b: Builder, x: Tensor, p: int, axes: Sequence[int], keep: bool = True) -> Tensor:
    if p == 1:
        return b.reduce("sum", b.unary("abs", x), axes, keep)
    if p == 2:
        return b.unary("sqrt", b.reduce("sum", b.unary("square", x), axes, keep))
    return b.binary("pow", b.reduce("sum", b.binary("pow", b.unary("abs", x), p), axes, keep), 1 / p)


@operator("ArgMax", "ArgMin", gives=("int64",))
def arg_reduce(b: Builder, x: Tensor, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Tensor:
    layer = layers.ArgReduce(
        op="max" if b.kind == "ArgMax" else "min",
        axis=axis_index(axis, x.info.rank),
        keep_dims=bool(keepdims),
        last=bool(select_last_index),
    )
    return b.apply(layer, x)


@operator("CumSum", "CumProd")
def cumulative(b: Builder, x: Tensor, axis: Tensor, *, exclusive: Flag = 0, reverse: Flag = 0) -> Tensor:
    b.expect(x.shape)
    layer = layers.Cumulative(
        op="sum" if b.kind == "CumSum" else "prod",
        axis=axis_index(integer(axis), x.info.rank),
        exclusive=bool(exclusive),
        reverse=bool(reverse),
    )
    return b.apply(layer, x)
