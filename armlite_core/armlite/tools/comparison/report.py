"""What a comparison found, as data and as text."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from armlite import _text
from armlite.errors import printable

Kind = Literal["layer", "fused group", "subgraph", "model", "output", "optimizer"]


@dataclass(frozen=True)
class Check:
    """How far some layers, an output of the whole model, or the optimised model are from the reference."""

    kind: Kind
    backend: str
    names: tuple[str, ...]
    """The layers or the output. For an optimizer at fault, each pass without which the answer is right."""
    type: str
    error: float
    """For integers the largest difference in steps; for floats, that as a share of the largest reference value."""
    allowed: float
    problem: str | None = None
    """What went wrong, if it did not even run."""

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"agrees": self.agrees}


@dataclass(frozen=True, repr=False)
class Comparison:
    backends: tuple[str, ...]
    checks: tuple[Check, ...]
    outputs: tuple[Check, ...]
    """How far each output of the whole model is off. The verdict on them is among the `checks`."""
    optimizer: Check | None
    """The optimised model against the model as it came, both on `ref`; `None` if they cannot be compared."""

    @property
    def faults(self) -> list[Check]:
        return [check for check in self._judged if not check.agrees]

    def to_dict(self) -> dict[str, Any]:
        lists = {"faults": self.faults, "checks": self.checks, "outputs": self.outputs}
        fields = {key: [check.to_dict() for check in checks] for key, checks in lists.items()}
        return {**fields, "optimizer": self.optimizer and self.optimizer.to_dict()}

    def table(self, everything: bool = False) -> str:
        rows = [
            (c.backend, _subject(c), c.type, f"{c.error:.3g}", f"{c.allowed:.3g}", _verdict(c))
            for c in (self._judged if everything else self.faults)
        ]
        outputs = [(c.backend, _text.short(c.names[0]), c.problem or f"{c.error:.3g} {c.type}") for c in self.outputs]
        sections = [
            _text.table(("backend", "layer", "type", ">error", ">allowed", ""), rows),
            _text.table(("backend", "output", "error of the whole model"), outputs),
            "\n".join(map(printable, self._conclusions())),
        ]
        return "\n\n".join(filter(None, sections))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Comparison: {'; '.join(self._conclusions())}>"

    @property
    def _judged(self) -> tuple[Check, ...]:
        return (self.optimizer, *self.checks) if self.optimizer else self.checks

    def _conclusions(self) -> list[str]:
        return [_on_optimizer(self.optimizer), *map(self._on_backend, self.backends)]

    def _on_backend(self, backend: str) -> str:
        checks = [check for check in self.checks if check.backend == backend]
        if fault := next((check for check in checks if not check.agrees), None):
            return f"{backend} is at fault, first in {_place(fault)}"
        if not checks:
            return f"{backend} takes none of the layers"
        layers, groups = (_text.plural(sum(c.kind == kind for c in checks), kind) for kind in ("layer", "fused group"))
        together = "its subgraphs and the whole model" if checks[-1].kind == "model" else "its subgraphs"
        return f"{backend} agrees with ref on {layers} and {groups}, and on {together}"


def _on_optimizer(check: Check | None) -> str:
    if check is None:
        return "the optimizer is not checked, as the model is random, or too large to run unoptimised"
    if check.agrees:
        return "the optimizer keeps the model's answer"
    if not check.names:
        return "the optimizer is at fault, and leaving out any one pass does not cure it"
    return f"the optimizer is at fault: the answer is right without the pass {' or '.join(map(repr, check.names))}"


def _place(fault: Check) -> str:
    names = [repr(_text.short(name)) for name in fault.names]
    if fault.kind == "model":
        return "the whole model, though each part is right alone"
    if len(names) > 4:
        return f"the {len(names)} layers from {names[0]} to {names[-1]}, though each is right alone"
    what = {"layer": "layer", "fused group": "fusion of"}.get(fault.kind, "run of")
    return f"the {what} {', '.join(names)} ({fault.type})"


def _subject(check: Check) -> str:
    if check.kind == "optimizer":
        return ", ".join(check.names)
    return _text.short(check.names[0]) + (f" and {len(check.names) - 1} more" if check.names[1:] else "")


def _verdict(check: Check) -> str:
    return "ok" if check.agrees else check.problem or "differs"
