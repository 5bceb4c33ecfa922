"""A model as plain Python records, and the order in which its nodes can run."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from armlite.errors import ArmliteError, require
from armlite.importers.onnx.saved import Notes
from armlite.tensor import Array, Tensor, TensorInfo


@dataclass(eq=False)
class Record:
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
    records: list[Record]
    constants: dict[str, Array] = field(default_factory=dict)
    declared: dict[str, TensorInfo] = field(default_factory=dict)
    """What the file says about the inputs, the outputs and the results of custom operators."""
    optional: list[str] = field(default_factory=list)
    """The constants that are only the defaults of inputs."""
    axis_names: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    """What the file calls the open sizes of the inputs and outputs."""
    metadata: dict[str, str] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)

    @property
    def captured(self) -> list[str]:
        own = {"", *self.inputs, *self.constants, *(name for record in self.records for name in record.outputs)}
        used = [*(name for record in self.records for name in record.inputs + record.captured), *self.outputs]
        return [name for name in used if name not in own]


def running_order(records: Sequence[Record], outputs: Sequence[str]) -> list[Record]:
    """The records that the outputs need, each after those that it reads from, and otherwise in the file's order."""
    makers: dict[str, int] = {}
    for index, record in enumerate(records):
        for name in filter(None, record.outputs):
            require(name not in makers, f"two nodes give {name!r}; the file is damaged")
            makers[name] = index
    waits: dict[int, set[int]] = {}
    readers = defaultdict(list)
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (index := pending.pop()) not in waits:
            waits[index] = {makers[name] for name in records[index].inputs + records[index].captured if name in makers}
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
        raise ArmliteError(f"node {records[min(stuck)].name!r} depends on a cycle; the file is damaged")
    return [records[index] for index in order]
