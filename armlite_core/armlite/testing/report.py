"""What the conformance kit found."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

_SHOWN_FAILURES = 10


@dataclass(frozen=True)
class Failure:
    type: str
    index: int
    problem: str
    layers: tuple[str, ...]
    """The network, a line for each layer."""
    reproduce: str
    """Python that runs this case alone."""

    def __str__(self) -> str:
        lines = [f"{self.type} case {self.index}: {self.problem}", *self.layers, f"to reproduce: {self.reproduce}"]
        return "\n    ".join(lines)


@dataclass
class Tally:
    """The cases of one type. A network of several layers counts as refused if the backend takes none of them."""

    passed: int = 0
    refused: int = 0
    failed: int = 0
    open: int = 0
    """How many of those that passed were compiled with open sizes."""
    reasons: Counter[str] = field(default_factory=Counter)
    """How often each reason for a refusal was given."""


@dataclass
class Report:
    backend: str
    types: dict[str, Tally] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    @property
    def passed(self) -> int:
        return sum(tally.passed for tally in self.types.values())

    @property
    def ok(self) -> bool:
        """Nothing failed, and something was checked: to refuse every case is not to pass."""
        return not self.failures and self.passed > 0

    def raise_for_failures(self) -> None:
        if not self.ok:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        taken = {name: tally for name, tally in self.types.items() if tally.passed or tally.failed}
        columns = ["passed", "failed", "refused"] + ["open"] * any(tally.open for tally in taken.values())
        rows = {"type": columns} | {name: [getattr(t, column) for column in columns] for name, t in taken.items()}
        lines = [f"{name:<19}" + "".join(f"{cell:>9}" for cell in row) for name, row in rows.items()] if taken else []
        if others := [name for name in self.types if name not in taken]:
            lines.append(f"not taken: {', '.join(others)}")
        lines += map(str, self.failures[:_SHOWN_FAILURES])
        if len(self.failures) > _SHOWN_FAILURES:
            lines.append(f"and {len(self.failures) - _SHOWN_FAILURES} more failures")
        if taken:
            lines.append(f"backend {self.backend!r}: {self.passed} cases passed, {len(self.failures)} failed")
        else:
            reasons = sum((tally.reasons for tally in self.types.values()), Counter[str]())
            commonest = "; ".join(reason for reason, _ in reasons.most_common(3))
            lines.append(f"backend {self.backend!r} took no case, so nothing was checked ({commonest})")
        return "\n".join(lines)

    __repr__ = __str__
