"""What a validated record says of its own fields, for `help` and for the reference of layer types."""

from __future__ import annotations

import inspect
import itertools
import textwrap
import types
import typing
from abc import ABCMeta
from typing import Annotated, Any, Literal, NamedTuple

from armlite.frozen.schemas import REQUIRED, declared

_BOUNDS = {"gt": "> {}", "ge": ">= {}", "lt": "< {}", "le": "<= {}", "min_length": "of {} or more"}


class Field(NamedTuple):
    name: str
    allowed: str
    default: str | None
    meaning: str


class Documented(ABCMeta):
    """Makes `help` show every field, inherited ones too, and leave out the machinery."""

    def __dir__(cls) -> list[str]:
        """The methods and properties that have a docstring."""
        members = ((name, value) for base in ancestry(cls) for name, value in vars(base).items())
        kinds = (types.FunctionType, staticmethod, classmethod, property)
        return sorted(
            {name for name, value in members if name[0] != "_" and isinstance(value, kinds) and value.__doc__}
        )

    def _with_fields(cls) -> str:
        lines = [
            f"{field.name}: {field.allowed}{f' = {field.default}' if field.default else ''}. {field.meaning}"
            for field in fields(cls)
        ]
        listing = "\n".join(textwrap.fill(line, 110, initial_indent="  ", subsequent_indent="      ") for line in lines)
        return "\n\n".join(filter(None, [*map(own_text, ancestry(cls)), listing and f"Fields:\n{listing}"]))

    # Worked out when it is read, as it needs the source code.
    __doc__ = property(_with_fields, vars(type)["__doc__"].__set__)


def ancestry(kind: type) -> list[type]:
    """The class and its bases, without those that every layer type has. They say nothing of this one."""
    documented: list[type] = [base for base in kind.__mro__ if isinstance(base, Documented)]
    return documented[:-1] or documented or [kind]


def own_text(kind: type) -> str:
    return inspect.cleandoc(vars(kind).get("__doc__") or "")


def fields(kind: Any) -> list[Field]:
    meanings = {name: text for base in reversed(ancestry(kind)) for name, text in attribute_texts(base).items()}
    return [
        Field(
            name, _allowed(hint), None if value is REQUIRED else repr(value).replace("'", '"'), meanings.get(name, "")
        )
        for name, (hint, value) in declared(kind).items()
    ]


def attribute_texts(owner: Any) -> dict[str, str]:
    """The string that follows each assignment in a class or a module."""
    import ast

    try:
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(owner)))
    except (OSError, TypeError, SyntaxError):  # it was typed at a prompt
        return {}
    texts = {}
    for statement, following in itertools.pairwise(tree.body[0].body if inspect.isclass(owner) else tree.body):
        match statement, following:
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                texts[name] = " ".join(text.split())
    return texts


def _allowed(hint: Any, constraints: typing.Sequence[Any] = ()) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _allowed(arguments[0], [each for note in arguments[1:] for each in getattr(note, "metadata", [note])])
    if origin is Literal:
        return " | ".join(f'"{value}"' for value in arguments)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_allowed, arguments))
    if origin is tuple:
        name = f"({', '.join(map(_allowed, arguments))})"
    else:
        name = {...: "...", type(None): "None"}.get(hint) or getattr(origin or hint, "__name__", str(hint))
    bounds = [
        text.format(_number(getattr(each, key)))
        for each in constraints
        for key, text in _BOUNDS.items()
        if hasattr(each, key)
    ]
    return " ".join([name, " and ".join(bounds)]).strip()


def _number(bound: Any) -> str:
    is_large_power = isinstance(bound, int) and bound > 1024 and bound.bit_count() == 1
    return f"2**{bound.bit_length() - 1}" if is_large_power else str(bound)
