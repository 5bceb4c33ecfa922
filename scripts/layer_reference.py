"""Writes docs/layers.md from what `armlite.layers` exports.

Run `python -m scripts.layer_reference` in the repository's root.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from armlite import layers
from armlite.decompositions.search import _RULES
from armlite.execution import quantised
from armlite.frozen import Frozen, declared, manual

PAGE = Path(__file__).resolve().parent.parent / "docs" / "layers.md"

INTRODUCTION = """\
# Layer types

<!-- Written by `python -m scripts.layer_reference`. Change the docstrings, not this page. -->

Everything in `armlite.layers`. A layer's `descriptor` is a frozen instance of one of these types, and its weights are
constant inputs. In the helpers, `inputs` is `layer.input_infos`, and `source` and `output` are the `info` of a tensor.
`help(layers.Conv2d)` gives one entry at a prompt. [Operators](operators.md#layers) says which backend takes which type.
"""


def cell(text: str) -> str:
    return text.replace("|", "\\|")


def first_paragraph(thing: Any) -> str:
    return " ".join(inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0].split())


def call(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    shown = (p.name + ("" if p.default is p.empty else f"={p.default!r}") for p in parameters if p.name != "self")
    return f"`{name}({', '.join(shown)})`"


def members(owner: Any, hidden: set[str]) -> Iterator[str]:
    """A line for each function, property and constant of a class or a module that has a docstring."""
    homes = manual.ancestry(owner) if inspect.isclass(owner) else [owner]
    if owner is layers.numerics:
        homes.append(quantised)
    texts = {name: text for home in reversed(homes) for name, text in manual.attribute_texts(home).items()}
    names = {name for home in homes for name in vars(home) if not name.startswith("_") and hasattr(owner, name)}
    for name in sorted(names - hidden):
        value = getattr(owner, name)
        if name in texts:
            yield f"- `{name}` {texts[name]}"
        elif isinstance(value, property) and (text := summary(homes, name)):
            yield f"- `{name}` {text}"
        elif callable(value) and is_own(owner, value) and (text := summary(homes, name)):
            yield f"- {call(name, value)} {text}"


def is_own(owner: Any, value: Any) -> bool:
    return (
        inspect.isclass(owner) or value.__module__ == owner.__name__ or value.__name__ in getattr(owner, "__all__", ())
    )


def summary(homes: list[Any], name: str) -> str:
    """A method that says nothing keeps the docstring of the one that it overrides."""
    return next(filter(None, (first_paragraph(getattr(home, name)) for home in homes if name in vars(home))), "")


def field_table(kind: type) -> str:
    rows = [
        f"| `{field.name}` | `{cell(field.allowed)}` | {f'`{field.default}`' if field.default else 'required'} "
        f"| {cell(field.meaning)} |"
        for field in manual.fields(kind)
    ]
    return "\n".join(["| Field | Values | Default | Meaning |", "| --- | --- | --- | --- |", *rows]) if rows else ""


def facts(kind: type[layers.Descriptor]) -> str:
    least, most = kind.arity
    count = least if least == most else f"{least} or more" if most is None else f"{least} to {most}"
    notes = [f"Inputs: {count}."]
    if kind.per_channel_inputs:
        notes.append(f"Those that may have a scale for each channel: {', '.join(map(str, kind.per_channel_inputs))}.")
    if kind.rescales:
        notes.append("A quantised output may have a scale, zero point and type of its own.")
    own = (rule for rule in _RULES.get(kind, ()) if rule.__module__.startswith("armlite."))
    if rules := sorted({rule.__name__.replace("_", " ") for rule in own}):
        notes.append(f"Decompositions: {'; '.join(rules)}.")
    return " ".join(notes)


def descriptor_entry(kind: type[layers.Descriptor]) -> list[str]:
    """A base that has an entry of its own is linked to. Any other has its text repeated."""
    bases = manual.ancestry(kind)
    linked = [base for base in bases[1:] if base.__name__ in layers.__all__]
    texts = [manual.own_text(base) for base in bases if base not in linked]
    texts += [f"See also [{base.__name__}](#{base.__name__.lower()}), its base." for base in linked]
    protocol = set() if kind is layers.Descriptor else set(vars(layers.Descriptor))
    helpers = members(kind, {*dir(Frozen), *protocol, *declared(kind)})
    return [*texts, facts(kind) * (kind is not layers.Descriptor), field_table(kind), "\n".join(helpers)]


def entry(name: str) -> str:
    thing = getattr(layers, name)
    if inspect.isclass(thing) and issubclass(thing, layers.Descriptor):
        blocks = descriptor_entry(thing)
    elif inspect.isclass(thing) and issubclass(thing, Frozen):
        blocks = [manual.own_text(thing), field_table(thing)]
    elif inspect.isclass(thing):
        names = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        listed = f"Fields: {', '.join(f'`{name}`' for name in names)}." if names else call(name, thing)
        blocks = [manual.own_text(thing), listed, "\n".join(members(thing, {*names}))]
    elif inspect.ismodule(thing):
        blocks = [inspect.cleandoc(thing.__doc__ or ""), "\n".join(members(thing, set()))]
    elif callable(thing):
        blocks = [f"{call(name, thing)} {first_paragraph(thing)}"]
    else:
        modules = (module for key, module in sorted(sys.modules.items()) if key.startswith("armlite.layers"))
        texts = (manual.attribute_texts(module).get(name) for module in modules if name in vars(module))
        blocks = [f"{thing}. " * isinstance(thing, int) + next(filter(None, texts), "")]
    return "\n\n".join(filter(None, [f"### `{name}`", *blocks]))


def page() -> str:
    others = sorted(set(layers.__all__) - layers.TYPES.keys(), key=str.lower)
    index = " · ".join(f"[{name}](#{name.lower()})" for name in layers.TYPES)
    sections = [index, "## Types", *map(entry, layers.TYPES), "## Bases and helpers", *map(entry, others)]
    return INTRODUCTION + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
