"""The base of every immutable, validated record."""

from __future__ import annotations

import sys
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from armlite._locks import fork_safe
from armlite.errors import ArmliteError

# Pydantic builds each schema under this lock, here on first use, which may be in any thread.
if _schema_lock := getattr(sys.modules[BaseModel.__module__], "_rebuild_lock", None):
    fork_safe(_schema_lock)


class Frozen(BaseModel):
    # Building each schema on first use keeps `import armlite` quick.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, arbitrary_types_allowed=True)

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise ArmliteError(f"invalid {type(self).__name__}: {describe(error)}") from None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated afresh."""
        return type(self)(**{**self.__dict__, **changes})


def describe(error: ValidationError) -> str:
    """Pydantic's report on one line."""
    problems = []
    for problem in error.errors()[:3]:
        field = ".".join(map(str, problem["loc"][:2]))
        message = problem["msg"].removeprefix("Value error, ")
        shown = "" if problem["type"] == "missing" else f", got {problem['input']!r:.60}"
        problems.append(f"{field}: {message}{shown}" if field else message)
    return "; ".join(problems)
