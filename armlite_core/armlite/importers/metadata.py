"""What a model file says of itself: the keys of `network.metadata`, and the answers that they hold.

A key that the file chose stands as it is. Those that armlite chose start with `@`, so one of the file's that starts
with `@` gets another. This module needs only the standard library, as it serves compiled files too.
"""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from armlite.errors import ArmliteWarning

NAME = "@name"
DESCRIPTION = "@description"
VERSION = "@version"
AUTHOR = "@author"
LICENSE = "@license"
PRODUCER = "@producer"
PRODUCER_VERSION = "@producer_version"
DOMAIN = "@domain"
GRAPH_NAME = "@graph_name"
GRAPH_DESCRIPTION = "@graph_description"
DAMAGED = "@damaged"
"""Why the embedded metadata could not be read. Followed by another key, why that one could not."""

# These are followed by the name of an input or output.
MEAN = "@mean:"
STD = "@std:"
ROLE = "@role:"
LABELS = "@labels:"

_NAME_LISTS = ("names", "id2label", "class_names", "labels")
_LONGEST_LITERAL = 1 << 21
"""Python's parser takes some hundred bytes for each character."""
_MOST_CLASSES = 1 << 22
_PIXEL_RANGES = {"nominalrange_0_255": (0.0, 1.0), "normalized_0_1": (0.0, 255.0), "normalized_1_1": (127.5, 127.5)}


class Normalisation(NamedTuple):
    """The input is `(pixel - mean) / std` for pixels from 0 to 255. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def key_for(own: str) -> str:
    """Where `network.metadata` has a key that the file chose."""
    return f"@{own}" if own.startswith("@") else own


def properties(metadata: Mapping[str, str]) -> dict[str, str]:
    """The entries whose keys the file chose, as it spells them: ONNX's `metadata_props`."""
    return {key.removeprefix("@"): text for key, text in metadata.items() if key[:1] != "@" or key[:2] == "@@"}


def role(metadata: Mapping[str, str], output: str) -> str | None:
    """What the file calls an output, such as "probability", "location", "category" or "score"."""
    return metadata.get(ROLE + output)


def labels(metadata: Mapping[str, str], output: str) -> list[str] | None:
    """The name of each class of an output, by number, or None. Names that cannot be read give a warning and None."""
    try:
        if (text := _entry(metadata, LABELS + output)) is not None:
            if text.lstrip().startswith("{"):  # Ultralytics puts all its settings in the label file
                found = _literal(text)
                return _names(found.get("names", found))
            return [line.strip() for line in text.replace("\r\n", "\n").replace("\r", "\n").rstrip().split("\n")]
        if problem := metadata.get(DAMAGED + LABELS):
            raise ValueError(problem)
        lists = (metadata[key] for key in _NAME_LISTS if metadata.get(key, "").lstrip().startswith(("{", "[")))
        return next((_names(_literal(text)) for text in lists), None)
    except ValueError as error:
        _warn(f"the model's own labels for {output!r} are not used: {error}; give a label file")
        return None


def normalisation(metadata: Mapping[str, str], input: str) -> Normalisation | None:
    """The mean and deviation of an input, or None. Values that cannot be used give a warning and None."""
    try:
        texts = [_entry(metadata, key + input) for key in (MEAN, STD)]
        if texts == [None, None]:
            named = _PIXEL_RANGES.get(metadata.get("Image.NominalPixelRange", "").lower())
            return Normalisation(named[:1], named[1:]) if named else None
        mean, std = (tuple(map(float, (text or "").replace(",", " ").split())) for text in texts)
        paired = mean and std and (len(mean) == len(std) or 1 in (len(mean), len(std)))
        if not paired or not all(map(math.isfinite, mean + std)) or 0 in std:
            raise ValueError(f"they are {mean!r:.60} and {std!r:.60}")
        return Normalisation(mean, std)
    except ValueError as error:
        _warn(f"the model's own mean and deviation for {input!r} are not used: {error}; give others")
        return None


def _entry(metadata: Mapping[str, str], key: str) -> str | None:
    if key not in metadata and (problem := metadata.get(DAMAGED + key) or metadata.get(DAMAGED)):
        raise ValueError(problem)
    return metadata.get(key)


def _literal(text: str) -> Any:
    """A list or a dict, as JSON or as Python prints it."""
    import json

    for parse in (json.loads, ast.literal_eval)[: 1 if len(text) > _LONGEST_LITERAL else 2]:
        try:
            if isinstance(found := parse(text.strip()), list | dict):
                return found
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError(f"{text!r:.60} is neither a list of names nor a map from numbers to names")


def _names(found: object) -> list[str]:
    if not isinstance(found, list | dict) or not found:
        raise ValueError(f"{found!r:.60} holds no names")
    names = {}
    for number, name in found.items() if isinstance(found, dict) else enumerate(found):
        if not str(number).isdecimal() or int(number) >= _MOST_CLASSES or type(name) not in (str, int):
            raise ValueError(f"the entry {number!r:.30}: {name!r:.30} is not a class's number and its name")
        names[int(number)] = str(name)
    return [names.get(number, "") for number in range(max(names) + 1)]


def _warn(problem: str) -> None:
    warnings.warn(problem, ArmliteWarning, stacklevel=3)
