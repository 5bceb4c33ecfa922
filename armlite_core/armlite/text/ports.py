"""Telling a decoder's inputs and outputs apart, by the names that exporters give them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from armlite.errors import ArmliteError
from armlite.tensor import Array, TensorInfo

Infos = Mapping[str, TensorInfo]

IDS, LOGITS, BRANCH = "input_ids", "logits", "use_cache_branch"

_FEEDS: dict[str, Callable[[int, int], Sequence[int] | int]] = {
    "attention_mask": lambda past, total: 1,
    "position_ids": range,
    "cache_position": range,
    "num_logits_to_keep": lambda past, total: [1],
    "logits_to_keep": lambda past, total: [1],
    BRANCH: lambda past, total: [past > 0],
}
"""The values of an input, from the number of tokens before a run and after it. One alone is for each token."""


@dataclass(frozen=True)
class Ports:
    fed: dict[str, TensorInfo]
    """The inputs that each run is given, for a batch of one."""
    cache: dict[str, TensorInfo]
    """The others. The axis that grows is the only open one."""
    carry: dict[str, str]
    """The input that each output is to feed."""

    @classmethod
    def of(cls, inputs: Infos, outputs: Collection[str], carried: Infos, title: str, head_size: int | None) -> Ports:
        """`carried` has the inputs that a compiled file feeds itself."""

        def refusal(reason: str) -> ArmliteError:
            return ArmliteError(
                f"{title!r} is no decoder of text, as {reason}; use one that onnxruntime-genai's builder has written, "
                "or optimum with --task text-generation-with-past"
            )

        carry = {}
        for output in outputs:
            for past in ("past_key_values", "past"):
                if output.startswith("present") and (name := past + output.removeprefix("present")) in inputs:
                    carry[output] = name
        fed = {name: info for name, info in inputs.items() if name not in carry.values()}
        if IDS not in inputs or LOGITS not in outputs:
            raise refusal(f"it does not take {IDS!r} and give {LOGITS!r}")
        if unknown := [name for name in fed if name != IDS and name not in _FEEDS]:
            raise refusal(f"it also needs the input {unknown[0]!r}")
        if not carry and not carried:
            raise refusal("it keeps no cache of keys and values")
        for name, info in {**inputs, **carried}.items():
            length = info.shape[-1:] if name in (IDS, "attention_mask") else (None,)
            if not info.ranked or length not in ((None,), (1,)):
                raise refusal(f"its input {name!r} is {info}, where the length must be open")
        declared = {**{name: inputs[name] for name in carry.values()}, **carried}
        cache = {name: _cache_info(info, head_size) for name, info in declared.items()}
        for name, info in cache.items():
            if info.shape.count(None) > 1:
                raise refusal(f"nothing tells the sizes of its cache {name!r}, {info}")
        return cls({name: _fed_info(info) for name, info in fed.items()}, cache, carry)

    def feed(self, ids: list[int], past: int) -> dict[str, Array]:
        arrays, total = {}, past + len(ids)
        for name, info in self.fed.items():
            values = ids if name == IDS else _FEEDS[name](past, total)
            if isinstance(values, int):
                arrays[name] = array = np.empty((1,) * (len(info.shape) - 1) + (total,), info.dtype)
                array.fill(values)
            else:
                arrays[name] = np.array(values if info.shape else values[0], info.dtype, ndmin=len(info.shape))
        return arrays

    def cache_shapes(self, length: int) -> dict[str, tuple[int, ...]]:
        return {name: tuple(length if n is None else n for n in info.shape) for name, info in self.cache.items()}


def _fed_info(info: TensorInfo) -> TensorInfo:
    return info.with_shape([1 if size is None else size for size in info.shape[:-1]] + list(info.shape[-1:]))


def _cache_info(info: TensorInfo, head_size: int | None) -> TensorInfo:
    """Of the open axes the first is the batch. genai's builder leaves the size of a head open too."""
    shape = list(info.shape)
    open_axes = [axis for axis, size in enumerate(shape) if size is None]
    if len(open_axes) > 1 or open_axes == [0]:
        shape[open_axes[0]] = 1
    if len(open_axes) > 2 and shape[-1] is None:
        shape[-1] = head_size
    return info.with_shape(shape)
