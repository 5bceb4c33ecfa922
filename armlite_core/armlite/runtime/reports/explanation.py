"""What a plan does, as data and as text: placement, reasons, fusions, copies and memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from armlite import _text
from armlite.backends.workload import Group
from armlite.errors import printable
from armlite.execution.edges import Shapes
from armlite.execution.routine import Copy
from armlite.planning.assignment import Placement, Stage
from armlite.planning.known_sizes import with_numbers
from armlite.planning.pins import all_layers
from armlite.planning.plan import Plan
from armlite.planning.specialising import LABEL_WITH_COPIES
from armlite.sizes import Dim, evaluate
from armlite.tensor import Shape, Tensor


@dataclass(frozen=True)
class Entry:
    """One layer, with what it reads and how it is run."""

    placement: Placement
    label: str
    output: str
    macs: int
    """Open sizes count as they were in the latest run."""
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
    shapes: dict[str, tuple[int | str | None, ...]]
    """The input shapes that it holds for. An open size is given by its name, or as an expression."""
    devices: dict[str, str]
    layers: tuple[Entry, ...]
    copies: tuple[Transfer, ...]
    working_bytes: dict[str, int]
    """What one run needs in each memory."""
    weight_bytes: int
    within_one_step: tuple[str, ...] = ()
    """The backends that requantise some of these layers in their own way, so that the bytes may differ from `ref`'s."""
    is_open: bool = False
    """Whether it has open sizes, whose tensors take memory beyond `working_bytes`."""
    each_shape_because: str | None = None
    """Why each input shape needs a plan of its own, if it does."""

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["layers"] = [entry.pop("placement") | entry for entry in fields["layers"]]
        return fields

    def summary(self) -> str:
        counts = Counter(entry.placement.backend for entry in self.layers)
        split = ", ".join(f"{count} on {name} ({self.devices[name]})" for name, count in counts.most_common())
        return printable(_text.plural(len(self.layers), "layer") + (f": {split}" if split else ""))

    def details(self) -> str:
        """The reasons, the decompositions, the copies and the memory."""
        working = " and ".join(f"{_text.size(nbytes)} ({name})" for name, nbytes in self.working_bytes.items())
        memory = printable(f"Memory: {_text.size(self.weight_bytes)} of weights; each run works in {working}")
        memory += ", and in what its open sizes need" * self.is_open
        inexact = "\n".join(
            printable(f"{name} requantises within one step, so its bytes may differ from those of other backends.")
            for name in self.within_one_step
        )
        inputs = f"Inputs: {printable(self._inputs()) or 'none'}\n{memory}"
        if self.each_shape_because:
            inputs += f"\nEach input shape is compiled on its own: {printable(self.each_shape_because)}"
        sections = [self._reasons(), self._parts(), inexact, self._copies(), inputs]
        return "\n\n".join(filter(None, sections))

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

    def _inputs(self) -> str:
        """Where there are many, as with a cache, those of one shape are named together."""
        alike: dict[object, list[str]] = {}
        for name, shape in self.shapes.items():
            alike.setdefault(shape if len(self.shapes) > 8 else name, []).append(name)
        return ", ".join(
            f"{first!r} " + f"and {len(others)} more " * bool(others) + _text.dimensions(self.shapes[first])
            for first, *others in alike.values()
        )

    def _reasons(self) -> str:
        refused: dict[tuple[str, str], list[str]] = {}
        for index, entry in enumerate(self.layers):
            for refusal in entry.placement.refusals.items():
                refused.setdefault(refusal, []).append(f"#{index}")
        return _text.table(("not on", "because", "layers"), [(*key, _some(found)) for key, found in refused.items()])

    def _parts(self) -> str:
        split: dict[tuple[str, str, str], list[str]] = {}
        for index, entry in enumerate(self.layers):
            if parts := entry.placement.parts:
                key = entry.placement.backend, entry.label, _text.short(" + ".join(parts), 80)
                split.setdefault(key, []).append(f"#{index}")
        rows = [(*key, _some(found)) for key, found in split.items()]
        return _text.table(("in parts on", "type", "runs as", "layers"), rows)

    def _copies(self) -> str:
        rows = [(_text.short(c.tensor), c.source, c.destination, _text.size(c.nbytes)) for c in self.copies]
        if not rows and all(entry.kernel != LABEL_WITH_COPIES for entry in self.layers):
            return "No copies between backends."
        return _text.table(("copy of", "from", "to", ">size"), rows)


def explain(plan: Plan, shapes: Shapes, obstacle: str | None) -> Explanation:
    """`shapes` are those of the latest inputs."""
    latest = {s: shape[axis] for tensor, shape in zip(plan.graph.inputs.values(), shapes) for axis, s in tensor.finds}
    steps = [step for each in _plans(plan) for step in each.steps]
    constants = {t: t.info.nbytes for layer in all_layers(plan.graph) for t in layer.inputs if t.value is not None}
    entries = tuple(_entries(plan, steps, lambda size: evaluate(size, lambda symbol: latest.get(symbol, symbol.hint))))
    return Explanation(
        {name: _named(tensor.shape) for name, tensor in plan.graph.inputs.items()},
        {entry.placement.backend: plan.devices[entry.placement.backend] for entry in entries},
        entries,
        tuple(
            Transfer(step.tensor.name, step.source.name, step.destination.name, step.tensor.info.nbytes)
            for step in steps
            if isinstance(step, Copy)
        ),
        {memory.name: arena.size for memory, arena in plan.arenas.items()},
        sum(constants.values()),
        tuple(dict.fromkeys(step.backend.name for step in steps if isinstance(step, Stage) and _is_inexact(step))),
        plan.is_open,
        None if latest else obstacle,
    )


def _named(shape: Shape) -> tuple[int | str | None, ...]:
    return tuple(str(size) if isinstance(size, Dim) else size for size in shape)


def _is_inexact(stage: Stage) -> bool:
    layers = stage.subgraph.layers
    return stage.backend.within_one_step and any(t.info.quantization for layer in layers for t in layer.outputs)


def _entries(plan: Plan, steps: Sequence[Stage | Copy], number: Callable[[Dim], int]) -> Iterator[Entry]:
    # A copy takes a number too, as it does among a profile's events.
    groups = [group for step in steps for group in (_whole_groups(step) if isinstance(step, Stage) else [Group(())])]
    run_as = {layer: (place, group.kernel) for place, group in enumerate(groups) for layer in group.layers}
    makers: dict[Tensor, int] = {}
    for index, (layer, record) in enumerate(plan.records()):
        first = layer.outputs[0].info
        reads = tuple(dict.fromkeys(makers[tensor] for tensor in layer.inputs if tensor in makers))
        output = f"{first.dtype} {_text.dimensions(_named(first.shape))}"
        group, kernel = run_as.get(layer, (None, ""))
        macs = (with_numbers(layer, number) if layer.is_open else layer).macs
        yield Entry(record, layer.descriptor.label, output, macs, group, kernel, reads)
        makers.update(dict.fromkeys(layer.outputs, index))


def _some(layers: Sequence[str]) -> str:
    return " ".join(layers[:8]) + (f" and {len(layers) - 8} more" if len(layers) > 8 else "")


def _whole_groups(stage: Stage) -> list[Group]:
    return [Group(stage.in_graph(group.layers), group.kernel) for group in stage.groups]


def _plans(plan: Plan) -> Iterator[Plan]:
    yield plan
    for bodies in plan.bodies.values():
        for body in bodies:
            yield from _plans(body)
