"""A model as plain Python records, and the order in which its nodes can run."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from armlite.errors import ArmliteError, require
from armlite.tensor import Array, Tensor, TensorInfo


@dataclass(eq=False)
class Step:
    """A node. An empty name among the inputs or outputs is an optional one that is left out."""

    kind: str
    name: str
    opset: int
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    function: Callable[[Sequence[Tensor | None]], Body] | None = None
    """For an operator that is defined in terms of others: its body for these inputs."""
    custom: Callable[..., Any] | None = None
    problem: str | None = None
    """What armlite does not support about it."""

    @functools.cached_property
    def captured(self) -> list[str]:
        """The values that its subgraphs take from outside."""
        bodies = [value for value in self.attributes.values() if isinstance(value, Body)]
        return list(dict.fromkeys(name for body in bodies for name in body.captured))


@dataclass(eq=False)
class Body:
    """A graph or a function."""

    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    constants: dict[str, Array] = field(default_factory=dict)
    declared: dict[str, TensorInfo] = field(default_factory=dict)
    """What the file says about the inputs, the outputs and the results of custom operators."""

    @property
    def captured(self) -> list[str]:
        own = {"", *self.inputs, *self.constants, *(name for step in self.steps for name in step.outputs)}
        used = [*(name for step in self.steps for name in step.inputs + step.captured), *self.outputs]
        return [name for name in used if name not in own]


def without_sequences(steps: Sequence[Step]) -> list[Step]:
    """Graphs hold no sequences, but one that is split only to be indexed, as PyTorch exports `chunk`, needs none."""
    splits = {step.outputs[0]: step for step in steps if step.kind == "SplitToSequence" and step.outputs}

    def merged(step: Step) -> Step:
        if step.kind != "SequenceAt" or len(step.inputs) != 2 or step.attributes or step.inputs[0] not in splits:
            return step
        split = splits[step.inputs[0]]
        if not set(split.attributes) <= {"axis", "keepdims"} or not all(
            type(v) is int for v in split.attributes.values()
        ):
            return step
        return Step(
            "armlite.Piece", step.name, step.opset, [step.inputs[1], *split.inputs], step.outputs, split.attributes
        )

    return list(map(merged, steps))


def running_order(steps: Sequence[Step], outputs: Sequence[str]) -> list[Step]:
    """The steps that the outputs need, each after those that it reads from, and otherwise in the file's order."""
    makers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for name in filter(None, step.outputs):
            require(name not in makers, f"two nodes give {name!r}; the file is damaged")
            makers[name] = index
    waits: dict[int, set[int]] = {}
    readers = defaultdict(list)
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (index := pending.pop()) not in waits:
            waits[index] = {makers[name] for name in steps[index].inputs + steps[index].captured if name in makers}
            pending += waits[index]
            for maker in waits[index]:
                readers[maker].append(index)
    ready = sorted(index for index, makers in waits.items() if not makers)
    order = []
    while ready:
        order.append(index := heapq.heappop(ready))
        for reader in readers[index]:
            waits[reader].remove(index)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if stuck := [index for index, makers in waits.items() if makers]:
        raise ArmliteError(f"node {steps[min(stuck)].name!r} depends on a cycle; the file is damaged")
    return [steps[index] for index in order]
