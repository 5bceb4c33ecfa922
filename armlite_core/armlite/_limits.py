"""Bounds on what a model may ask for, checked before anything is allocated."""

from __future__ import annotations

from dataclasses import dataclass

from armlite.errors import LimitError


@dataclass(slots=True)
class Limits:
    """The process-wide limits. Assign to a field of `armlite.limits` to change one."""

    tensor_bytes: int = 4 << 30
    memory_bytes: int = 16 << 30
    layers: int = 200_000
    subgraph_depth: int = 32
    loop_iterations: int = 1_000_000
    package_bytes: int = 4 << 30

    def check(self, limit: str, amount: int, subject: str) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(
                f"{subject} needs {amount:,}, over the limit of {allowed:,}; "
                f"if the model is sound, raise armlite.limits.{limit}"
            )


limits = Limits()
