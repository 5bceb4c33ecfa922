"""Bounds on fields, and the types of fields that hold sizes and number types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, cast

import numpy as np
from pydantic_core import CoreSchema, core_schema

from armlite.frozen.schemas import Note
from armlite.sizes import Dim, at_least
from armlite.tensor import number_type

Handler = Callable[[Any], CoreSchema]


class Within(Note):
    """Bounds on a number or on the length of a tuple, with the keywords of pydantic's `Field`."""

    def __init__(self, **bounds: float) -> None:
        vars(self).update(bounds)

    def __get_pydantic_core_schema__(self, source: Any, handler: Handler) -> CoreSchema:
        return cast(CoreSchema, {**handler(source), **vars(self)})


class _OrOpen(Note):
    def __init__(self, suits: Callable[[Dim], bool]) -> None:
        self._suits = suits

    def __get_pydantic_core_schema__(self, source: Any, handler: Handler) -> CoreSchema:
        return core_schema.no_info_wrap_validator_function(self._or_open, handler(source))

    def _or_open(self, value: Any, check: Callable[[Any], int]) -> int:
        return value if type(value) is Dim and self._suits(value) else check(value)


class _NumberType(Note):
    def __get_pydantic_core_schema__(self, source: Any, handler: Handler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(number_type)


DType = Annotated[np.dtype[Any], _NumberType()]
Size = Annotated[int, Within(ge=0)]
OR_OPEN = _OrOpen(lambda size: at_least(size, 0))
"""Lets a field hold an open size. Any other field takes one as the number that it is at hand, with a guard."""
Length = Annotated[Size, OR_OPEN]
Position = Annotated[int, _OrOpen(lambda size: True)]
