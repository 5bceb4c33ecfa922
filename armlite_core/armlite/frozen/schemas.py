"""Validators for annotated fields. Pydantic's core does the checking, and words the problems.

The rest of pydantic takes as long to import as NumPy. So the few kinds of annotation that armlite has are handed to the
core directly, and pydantic is imported only for a class that has others.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic_core import CoreSchema, SchemaValidator, core_schema

from armlite._locks import import_whole
from armlite.errors import ArmliteError

Result = TypeVar("Result")
REQUIRED: Any = ...
_SCALARS: dict[Any, Callable[[], CoreSchema]] = {
    Any: core_schema.any_schema,
    bool: core_schema.bool_schema,
    int: core_schema.int_schema,
    float: core_schema.float_schema,
    str: core_schema.str_schema,
}


class Declared(NamedTuple):
    hint: Any
    default: Any


class Note:
    """A remark in `Annotated`, in the form that pydantic takes too."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Callable[[Any], CoreSchema]) -> CoreSchema:
        raise NotImplementedError


class _NeedsPydantic(Exception):
    pass


def _per_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    return functools.cache(function)  # mypy doubts that a class with `__hash__` is itself hashable


@_per_class
def declared(kind: type) -> dict[str, Declared]:
    """The fields of a class, its bases' first."""
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except NameError as error:
        raise ArmliteError(f"cannot read the fields of {kind.__name__}: {error}; define it in the module") from None
    return {
        name: Declared(hint, _default(kind, name))
        for name, hint in hints.items()
        if name[0] != "_" and ClassVar not in (hint, typing.get_origin(hint))
    }


@_per_class
def checker(kind: type) -> Callable[[Any], Mapping[str, Any]]:
    """Gives every field of the class from those that are given, or raises `ValidationError`."""
    if not _borrowed(kind):
        with contextlib.suppress(_NeedsPydantic):
            fields = {name: core_schema.typed_dict_field(_of_field(each)) for name, each in declared(kind).items()}
            return SchemaValidator(core_schema.typed_dict_schema(fields, extra_behavior="forbid")).validate_python
    return by_pydantic(kind)


def by_pydantic(kind: type) -> Callable[[Any], Mapping[str, Any]]:
    """The same for any annotations, and for pydantic's `Field` and validators."""
    fields = declared(kind)
    model = import_whole("pydantic").create_model(
        kind.__name__,
        __config__={"extra": "forbid", "arbitrary_types_allowed": True},
        __module__=kind.__module__,
        __validators__={name: each for name, each in _borrowed(kind).items() if name not in fields},
        **{name: tuple(each) for name, each in fields.items()},
    )
    return lambda given: vars(model.model_validate(given))


def schema(hint: Any) -> CoreSchema:
    """For scalars, literals, tuples, unions, notes, and the classes of armlite and NumPy."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated and isinstance(arguments[-1], Note):
        inner = Annotated[arguments[:-1]] if len(arguments) > 2 else arguments[0]
        return arguments[-1].__get_pydantic_core_schema__(inner, schema)
    if origin is Literal:
        return core_schema.literal_schema(list(arguments))
    if origin in (typing.Union, types.UnionType):
        choices = [schema(each) for each in arguments if each is not types.NoneType]
        either = core_schema.union_schema([*choices]) if len(choices) > 1 else choices[0]
        return core_schema.nullable_schema(either) if types.NoneType in arguments else either
    if origin is tuple and arguments:
        items = [schema(each) for each in arguments if each is not ...]
        return core_schema.tuple_schema(items, variadic_item_index=0 if arguments[-1] is ... else None)
    if isinstance(kind := origin or hint, type):
        if kind in _SCALARS:
            return _SCALARS[kind]()
        if kind.__module__.partition(".")[0] in ("armlite", "numpy"):
            own = getattr(kind, "__get_pydantic_core_schema__", None)
            return own(kind, schema) if own else core_schema.is_instance_schema(kind)
    raise _NeedsPydantic(hint)


def _of_field(field: Declared) -> CoreSchema:
    checked = schema(field.hint)
    return checked if field.default is REQUIRED else core_schema.with_default_schema(checked, default=field.default)


def _default(kind: type, name: str) -> Any:
    """Nothing is inherited from beyond the class that declares the field."""
    owner = next(base for base in kind.__mro__ if name in vars(base) or name in inspect.get_annotations(base))
    return vars(owner).get(name, REQUIRED)


def _members(kind: type) -> dict[str, Any]:
    return {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}


def _borrowed(kind: type) -> dict[str, Any]:
    return {name: each for name, each in _members(kind).items() if type(each).__module__.startswith("pydantic")}
