"""Cases for attention, half in its basic form and half with any of its features, and for what goes before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from armlite import layers
from armlite.tensor import Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.draw import MANY, ROWS, Draw


@generates(layers.Attention, breadth=2)
def _attention(draw: Draw) -> None:
    basic = draw.one_in(2) or draw.plain

    def uses(count: int) -> bool:
        return not basic and draw.random.randrange(count) == 0

    batch, key_heads, size = draw.batch(), draw.pick(1, 2, 3), draw.pick(1, 5, 8, 16, 32, 33)
    queries, keys = draw.enlarged((draw.pick(1, 1, 3, 7, 16, 37), draw.pick(1, 5, 16, 37, 70)), (ROWS, MANY))
    heads = key_heads * (draw.pick(2, 3, 5) if uses(2) else 1)
    fields: dict[str, Any] = {"heads": heads, "key_heads": key_heads, "scale": size**-0.5}
    fields |= {"causal": uses(3), "window": (draw.pick(0, 2, 20), draw.pick(None, 0, 3)) if uses(4) else (None, None)}
    fields |= {"align": draw.pick("start", "end"), "fill": draw.pick(-np.inf, -3e38, -2.0)}
    fields |= {"soft_cap": 1.5 if uses(4) else None, "guard": draw.pick("hidden", "nan") if uses(2) else None}
    room = keys + (draw.pick(0, 3) if (has_room := uses(5)) else 0)
    descriptor = layers.Attention(**fields, keys=keys if has_room else None)

    def operand(heads: int, tokens: int, size: int) -> TensorInfo:
        return TensorInfo((batch, heads, tokens, size) if uses(2) else (batch, tokens, heads * size))

    inputs = [draw.input(operand(heads, queries, size)), draw.input(operand(key_heads, room, size))]
    value = operand(key_heads, room, size + draw.pick(0, 0, 3))
    # Whether a NaN in a value out of reach shows is left open.
    inputs.append(draw.input(value, edges=draw.fill(value) if "reach" in descriptor.features([value] * 3) else None))
    for _ in range(draw.one_in(2) + uses(3)):
        sizes = [draw.random.choice((n, 1)) for n in (batch, heads, queries)] + [1 if uses(8) else keys]
        inputs.append(draw.input(TensorInfo(sizes, bool)) if uses(2) else _added_mask(draw, TensorInfo(sizes)))
    if uses(4):
        inputs.append(draw.input(TensorInfo((batch,), np.int32), draw.rng.integers(0, keys + 2, batch, np.int32)))
    draw.add(descriptor, *inputs)


def _added_mask(draw: Draw, info: TensorInfo) -> Tensor:
    hidden = np.where(draw.rng.random(info.sizes) < 0.3, np.float32(draw.pick(-np.inf, -3e38)), np.float32(0))
    return draw.input(info, edges=hidden)


@generates(layers.Rotary)
def _rotary(draw: Draw) -> None:
    leading = draw.batch(), *draw.enlarged((draw.pick(1, 3, 7), draw.pick(1, 2, 5)), (ROWS, ROWS))
    turned = draw.pick(2, 6, 16, 36, 64)
    tables = [TensorInfo([*(draw.random.choice((size, 1)) for size in leading), turned]) for _ in range(2)]
    x = TensorInfo((*leading, turned + draw.pick(0, 0, 1, 20)))
    draw.add(layers.Rotary(interleaved=draw.one_in(2)), *map(draw.input, (x, *tables)))


@generates(layers.Append)
def _append(draw: Draw) -> None:
    batch, heads, size = draw.batch(), draw.pick(1, 2, 3), draw.pick(1, 5, 16, 64)
    held, tokens = draw.enlarged((draw.pick(1, 2, 9), draw.pick(1, 1, 4)), (MANY, ROWS))
    length = max(held, tokens) + draw.pick(0, 1, tokens)
    new = TensorInfo((batch, heads, tokens, size) if draw.one_in(2) else (batch, tokens, heads * size))
    starts = draw.rng.integers(0, length - tokens + 1, draw.pick(1, batch), np.int32)
    positions = draw.input(TensorInfo(starts.shape, np.int32), starts, edges=starts + draw.pick(0, 1, -1))
    draw.add(
        layers.Append(length=length), draw.input(TensorInfo((batch, heads, held, size))), draw.input(new), positions
    )
