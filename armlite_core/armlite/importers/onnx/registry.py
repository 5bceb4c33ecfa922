"""The table of supported operators.

A lowering's signature is its whole declaration. After the builder, its positional parameters are the operator's
inputs, and its keyword-only parameters are the attributes, whose annotations say which values are accepted.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic_core import SchemaValidator, ValidationError

from armlite.errors import printable
from armlite.frozen.fields import Within
from armlite.frozen.schemas import schema
from armlite.importers.onnx.dtypes import Type, Unsupported
from armlite.tensor import Shape, Tensor, TensorInfo

OLDEST_OPSET, NEWEST_OPSET = 7, 29

Flag = Literal[0, 1]
Count = Annotated[int, Within(gt=0)]
Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]

Lower = Callable[..., Any]
Function = TypeVar("Function", bound=Lower)
TypeRule = int | str | Callable[[Sequence[Tensor | None], Mapping[str, Any]], Type]
"""An output's type: the position of the input that shares it, its name, or a function of inputs and attributes."""


class Group:
    """The base of a dataclass of attributes that several operators share. A lowering takes it as one keyword."""


@dataclass(frozen=True)
class Lowering:
    function: Lower
    gives: tuple[TypeRule, ...] = (0,)
    """The type of each output; the last entry stands for any that follow."""
    moved: tuple[str, ...] = ()
    """Inputs that older opsets give as attributes of the same name."""
    as_given: bool = False
    """Whether it takes its inputs as they are, even in float16 or of unknown rank."""

    @functools.cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [parameter for parameter in self._parameters[1:] if parameter.kind != parameter.KEYWORD_ONLY]

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """The annotation of each attribute."""
        accepted = dict.fromkeys(self.moved, float | int | Floats | Ints) | self._keywords
        for name, group in self._groups.items():
            del accepted[name]
            accepted |= typing.get_type_hints(group, include_extras=True)
        return accepted

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())

    @functools.cached_property
    def _keywords(self) -> dict[str, Any]:
        return {each.name: each.annotation for each in self._parameters if each.kind == each.KEYWORD_ONLY}

    @functools.cached_property
    def _groups(self) -> dict[str, Any]:
        return {name: kind for name, kind in self._keywords.items() if Group in getattr(kind, "__mro__", ())}

    def check(self, kind: str, attributes: Mapping[str, Any]) -> None:
        """Refuse attributes that the lowering would not honour."""
        for name, value in attributes.items():
            if name not in self.attributes:
                raise Unsupported(f"{kind} with the attribute {name!r}")
            if not _accepts(self.attributes[name], value):
                raise Unsupported(f"{kind} with {name}={printable(repr(value)):.60}")
        for each in self._parameters:
            needed = each.name in self._keywords and each.name not in self._groups and each.default is each.empty
            if needed and each.name not in attributes:
                raise Unsupported(f"{kind} without the attribute {each.name!r}")

    def keywords(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes as the function takes them."""
        rest = dict(attributes)
        for name, group in self._groups.items():
            rest[name] = group(**{each.name: rest.pop(each.name) for each in fields(group) if each.name in rest})
        return rest

    def output_info(
        self, index: int, shape: Shape | None, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> TensorInfo:
        """What is certain of an output while the operator waits. Without a shape, even its rank is open."""
        rule = self.gives[min(index, len(self.gives) - 1)]
        if isinstance(rule, int):
            partner = inputs[rule]
            assert partner is not None
            return partner.info.replace(shape=shape or (), ranked=shape is not None)
        dtype = rule if isinstance(rule, str) else rule(inputs, attributes)
        return TensorInfo(shape or (), dtype, ranked=shape is not None)


OPERATORS: dict[str, Lowering] = {}
"""By name, which outside the default domain starts with the domain: "com.microsoft.Gelu"."""


def operator(
    *names: str, gives: tuple[TypeRule, ...] = (0,), moved: Strings = (), as_given: bool = False
) -> Callable[[Function], Function]:
    """Register the decorated function as the lowering of these operators."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Lowering(function, gives, moved, as_given)))
        return function

    return register


def _accepts(annotation: Any, value: object) -> bool:
    try:
        _validator(annotation).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


@functools.cache
def _validator(annotation: Any) -> SchemaValidator:
    return SchemaValidator(schema(annotation))
