"""Bounds on what a model may ask for, checked before anything is allocated."""

from __future__ import annotations

from dataclasses import dataclass

from armlite.errors import LimitError

STEP_OPERATIONS = 1 << 16
"""What one NumPy call counts for at least, in a layer whose reference makes one for each tap or time step."""


@dataclass(slots=True, eq=False)
class Limits:
    """The process-wide limits. Assign to a field of `armlite.limits` to change one."""

    tensor_bytes: int = 4 << 30
    memory_bytes: int = 16 << 30
    operations: int = 1 << 42
    """The work of one layer, counted in multiply-accumulates."""
    layers: int = 200_000
    subgraph_depth: int = 32
    loop_iterations: int = 1_000_000
    """The turns of a loop, with those of the loops inside it."""
    package_bytes: int = 4 << 30

    def check(self, limit: str, amount: int, subject: str) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(
                f"{subject} needs {amount:,}, over the limit of {allowed:,}; "
                f"if the model is sound, raise armlite.limits.{limit}"
            )


limits = Limits()
