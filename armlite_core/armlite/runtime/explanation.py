"""What a plan does, as data and as text: placement, reasons, fusions, copies and memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from armlite import _text
from armlite.backends.workload import Group
from armlite.errors import printable
from armlite.optimizer.assignment import Placement, Stage
from armlite.runtime.pins import all_layers
from armlite.runtime.plan import Copy, Plan
from armlite.tensor import Shape, Tensor


@dataclass(frozen=True)
class Entry:
    """One layer, with what it reads and how it is run."""

    placement: Placement
    label: str
    output: str
    macs: int
    group: int | None
    """Layers with the same number run as one. For those outside any body it is their index in a profile's events."""
    kernel: str
    reads: tuple[int, ...]
    """The entries whose outputs it takes."""


@dataclass(frozen=True)
class Transfer:
    tensor: str
    source: str
    destination: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class Explanation:
    shapes: dict[str, Shape]
    """The input shapes that it holds for."""
    devices: dict[str, str]
    layers: tuple[Entry, ...]
    copies: tuple[Transfer, ...]
    working_bytes: dict[str, int]
    """What one run needs in each memory."""
    weight_bytes: int

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["layers"] = [entry.pop("placement") | entry for entry in fields["layers"]]
        return fields

    def summary(self) -> str:
        counts = Counter(entry.placement.backend for entry in self.layers)
        split = ", ".join(f"{count} on {name} ({self.devices[name]})" for name, count in counts.most_common())
        return printable(_text.plural(len(self.layers), "layer") + (f": {split}" if split else ""))

    def details(self) -> str:
        """The reasons, the copies and the memory."""
        shapes = ", ".join(f"{name!r} {_text.dimensions(shape)}" for name, shape in self.shapes.items())
        working = " and ".join(f"{_text.size(nbytes)} ({name})" for name, nbytes in self.working_bytes.items())
        memory = printable(f"Memory: {_text.size(self.weight_bytes)} of weights; each run works in {working}")
        return "\n\n".join(filter(None, [self._reasons(), self._copies(), f"Inputs: {shapes or 'none'}\n{memory}"]))

    def leaders(self) -> list[int]:
        """For each entry, the first of those that it runs as one with."""
        first: dict[int, int] = {}
        return [n if entry.group is None else first.setdefault(entry.group, n) for n, entry in enumerate(self.layers)]

    def __str__(self) -> str:
        listing = _text.table((">#", "layer", "type", "output", "backend", "runs as", "folded in"), self._rows())
        return "\n\n".join(filter(None, [listing, self.details(), self.summary()]))

    def __repr__(self) -> str:
        return f"<Explanation of {self.summary()}>"

    def _rows(self) -> Iterator[tuple[object, ...]]:
        for index, (entry, leader) in enumerate(zip(self.layers, self.leaders())):
            record = entry.placement
            name = "  " * len(record.within) + _text.short(record.layer)
            folded = [_text.short(origin, 24) for origin in record.origins]
            folded[2:] = [f"{len(folded) - 2} more"] if len(folded) > 3 else folded[2:]
            how = entry.kernel if leader == index else f"fused with #{leader}"
            yield index, name, entry.label, entry.output, record.backend, how, ", ".join(folded)

    def _reasons(self) -> str:
        refused: dict[tuple[str, str], list[str]] = {}
        for index, entry in enumerate(self.layers):
            for refusal in entry.placement.refusals.items():
                refused.setdefault(refusal, []).append(f"#{index}")
        rows = [
            (*refusal, " ".join(layers[:8]) + (f" and {len(layers) - 8} more" if len(layers) > 8 else ""))
            for refusal, layers in refused.items()
        ]
        return _text.table(("not on", "because", "layers"), rows)

    def _copies(self) -> str:
        rows = [(_text.short(c.tensor), c.source, c.destination, _text.size(c.nbytes)) for c in self.copies]
        return _text.table(("copy of", "from", "to", ">size"), rows) or "No copies between backends."


def explain(plan: Plan) -> Explanation:
    steps = [step for each in _plans(plan) for step in each.steps]
    constants = {t: t.info.nbytes for layer in all_layers(plan.graph) for t in layer.inputs if t.value is not None}
    return Explanation(
        {name: tensor.shape for name, tensor in plan.graph.inputs.items()},
        {step.backend.name: step.backend.device for step in steps if isinstance(step, Stage)},
        tuple(_entries(plan, steps)),
        tuple(
            Transfer(step.tensor.name, step.source.name, step.destination.name, step.tensor.info.nbytes)
            for step in steps
            if isinstance(step, Copy)
        ),
        {memory.name: arena.size for memory, arena in plan.arenas.items()},
        sum(constants.values()),
    )


def _entries(plan: Plan, steps: Sequence[Stage | Copy]) -> Iterator[Entry]:
    # A copy takes a number too, as it does among a profile's events.
    groups = [group for step in steps for group in (step.groups if isinstance(step, Stage) else [Group(())])]
    run_as = {layer: (number, group.kernel) for number, group in enumerate(groups) for layer in group.layers}
    makers: dict[Tensor, int] = {}
    for index, (layer, record) in enumerate(plan.records()):
        first = layer.outputs[0].info
        reads = tuple(dict.fromkeys(makers[tensor] for tensor in layer.inputs if tensor in makers))
        output = f"{first.dtype} {_text.dimensions(first.shape)}"
        group, kernel = run_as.get(layer, (None, ""))
        yield Entry(record, layer.descriptor.label, output, layer.macs, group, kernel, reads)
        makers.update(dict.fromkeys(layer.outputs, index))


def _plans(plan: Plan) -> Iterator[Plan]:
    yield plan
    for bodies in plan.bodies.values():
        for body in bodies:
            yield from _plans(body)
