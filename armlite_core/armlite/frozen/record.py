"""The base of every immutable, validated record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, dataclass_transform

from pydantic_core import CoreSchema, ValidationError, core_schema

from armlite.errors import ArmliteError
from armlite.frozen.schemas import checker, declared
from armlite.sizes.values import Validated


@dataclass_transform(kw_only_default=True)
class Frozen(Validated):
    """Its annotations are its fields, which are given by keyword and checked as a pydantic model's are."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            vars(self).update(checker(type(self))(fields))
        except ValidationError as error:
            raise ArmliteError(f"invalid {type(self).__name__}: {describe(error)}") from None

    def _field_values(self) -> Mapping[str, Any]:
        own, names = vars(self), declared(type(self))
        return own if len(own) == len(names) else {name: own[name] for name in names}  # a subclass may cache more

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._field_values().items())
        return f"{type(self).__name__}({fields})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        """As the field of another record, it may be given as a dict."""

        def made(value: Any) -> Any:
            return cls(**value) if isinstance(value, dict) else value

        instance = core_schema.custom_error_schema(
            core_schema.is_instance_schema(cls), "model_type", custom_error_context={"class_name": cls.__name__}
        )
        return core_schema.no_info_before_validator_function(made, instance)


def describe(error: ValidationError) -> str:
    """Pydantic's report on one line."""
    problems = []
    for problem in error.errors()[:3]:
        field = ".".join(part for part in map(str, problem["loc"][:2]) if "[" not in part)  # as in a union's labels
        message = problem["msg"].removeprefix("Value error, ")
        shown = "" if problem["type"] == "missing" else f", got {problem['input']!r:.60}"
        problems.append(f"{field}: {message}{shown}" if field else message)
    return "; ".join(problems)
