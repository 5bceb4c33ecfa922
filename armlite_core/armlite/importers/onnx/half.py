"""Operators on float16, which compute in float32.

No layer that computes gets a float16 input, so the answer does not depend on how a backend would round one. A result
goes on to further arithmetic as it is, which keeps the patterns that the optimizer fuses. It is rounded where that
can change more than the last digit: at a Cast, at an output, and before an operator that jumps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite.importers.onnx.builder import Builder
from armlite.importers.onnx.dtypes import type_code
from armlite.importers.onnx.operators import OPERATORS
from armlite.layers import Cast
from armlite.tensor import Tensor

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_ABOUT_TYPES = ("Cast", "CastLike", "BitCast")
_ABOUT_SHAPES = ("Shape", "Size")
_JUMPING = ("Ceil", "Floor", "Hardmax", "Mod", "OneHot", "Range", "Round", "Sign", "ThresholdedRelu", "Unique")
"""So do the operators that give integers or bools."""


def is_widened(kind: str, inputs: Sequence[Tensor | None]) -> bool:
    if kind in _ABOUT_TYPES or OPERATORS[kind].as_given:
        return False
    return any(tensor and tensor.dtype == _HALF for tensor in inputs)


def in_float32(b: Builder, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> list[Tensor]:
    dtypes = [OPERATORS[b.kind].output_info(index, None, inputs, attributes).dtype for index in range(b.outputs)]
    jumps = b.kind in _JUMPING or (b.kind not in _ABOUT_SHAPES and any(dtype.kind != "f" for dtype in dtypes))
    wide = [_widened(b, tensor, jumps) if tensor and tensor.dtype == _HALF else tensor for tensor in inputs]
    results = b.add_node(b.graph, b.kind, b.opset, wide, attributes, b.outputs)
    return [_narrowed(b, result) if dtype == _HALF else result for result, dtype in zip(results, dtypes)]


def _widened(b: Builder, x: Tensor, rounded: bool) -> Tensor:
    source = b.graph.producer(x)
    if not rounded and source and isinstance(source.descriptor, Cast) and source.inputs[0].dtype == _SINGLE:
        return source.inputs[0]
    return b.onnx("Cast", x, to=type_code(_SINGLE))


def _narrowed(b: Builder, x: Tensor) -> Tensor:
    """A cast that `_widened` may look through."""
    return b.cast(x, _HALF) if x.info.ranked else b.onnx("Cast", x, to=type_code(_HALF))
