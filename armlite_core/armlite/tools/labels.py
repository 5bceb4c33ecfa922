"""Label files, as people save them."""

from __future__ import annotations

import ast
import csv
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from armlite import _text
from armlite.errors import ArmliteError

Entries = list[str] | dict[int, str]

_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0+)?")
_NUMBERED = re.compile(r"""["']?(\d{1,9})(?:\.0+)?["']?(?:\s*[,;:|\t]\s*|[.)]?\s+)(.*)""")
_JSON_START = re.compile(r"""\s*(\{|\[\s*(["'“‘\[{]|null\b|\d+\s*,|\Z)|\[[^\]\n]*,)""")
_YAML_NAMES = re.compile(r"""^["']?names["']? *:""", re.MULTILINE)
_TENSORFLOW_ITEM = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)
_BACKGROUND = {"background", "__background__", "_background_", "dummy", "???"}
_NUMBER_HEADINGS = ("index", "id", "classid", "labelid", "number")
_NAME_HEADINGS = ("displayname", "name", "classname", "labelname", "label", "class", "category")
_MAX_TITLE_ROWS = 4
_MAX_UNCOUNTED = 1 << 20
_UNUSED_IN_COCO = (11, 25, 28, 29, 44, 65, 67, 68, 70, 82)
"""COCO numbers 90 classes, here from 0, and has pictures of 80."""


def read_labels(path: str | os.PathLike[str], classes: int | None) -> list[str]:
    """The name of each of a model's classes, from a name on each line, numbered lines, CSV, JSON, YAML or pbtxt.

    The count settles whether numbers start at 0 or 1, and whether there is a background class. A file that still
    does not fit is refused, as labels that are off by one look just like a wrong answer. With `None` for the count,
    the names are numbered as the file has them.
    """
    try:
        text = _cleaned(Path(path).read_bytes().decode("utf-8-sig"))
        return fitted(_entries(text, Path(path).suffix.lower(), classes), classes)
    except OSError as error:
        raise ArmliteError(f"cannot read the labels {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArmliteError(f"cannot read the labels {path}: it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise ArmliteError(f"cannot use the labels in {path}: {error}") from None


def fitted(entries: Entries, classes: int | None) -> list[str]:
    """One name for each class, or a `ValueError` that says why there cannot be."""
    if classes is not None:
        return _by_number(entries, classes) if entries and isinstance(entries, dict) else _in_order([*entries], classes)
    if isinstance(entries, dict) and entries:
        if max(entries) >= _MAX_UNCOUNTED:
            raise ValueError(f"{max(entries)} is too large for the number of a class")
        return [entries.get(number, "") for number in range(max(entries) + 1)]
    names = list(map(str, entries))
    if not any(names):
        raise ValueError("it has no names")
    if not all(names):
        raise ValueError("its blank entries may or may not be classes, and the model does not say; number the names")
    return names


def is_background(name: str) -> bool:
    return name.lower() in _BACKGROUND


def _cleaned(text: str) -> str:
    if "\0" in text:
        raise ValueError("it is not text; save it as UTF-8")
    return re.sub(r"\r*\n|\r", "\n", text).replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a")


def _entries(text: str, suffix: str, classes: int | None) -> Entries:
    if suffix == ".json" or _JSON_START.match(text):
        return _from_data(_parse_json(text))
    if suffix in (".yaml", ".yml") or _YAML_NAMES.search(text):
        return _from_data(_parse_yaml(text))
    if _TENSORFLOW_ITEM.search(text):
        return _from_label_map(text)
    table = _from_table(text)
    return _from_lines(text, classes) if table is None else table


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())  # what Python prints, as in many a list of ImageNet's classes
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ValueError(f"its JSON is malformed: {error}") from None


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key!r:.60} twice")
        found[key] = value
    return found


def _parse_yaml(text: str) -> Any:
    import yaml

    def plain(node: Any, depth: int = 0) -> Any:
        """Every scalar as it is spelled, since YAML would make `False` of a class called "no"."""
        if node is None or depth > 3 or node.tag.endswith(":null"):
            return None
        if isinstance(node, yaml.MappingNode):
            return _without_repeats((str(key.value), plain(value, depth + 1)) for key, value in node.value)
        return [plain(item, depth + 1) for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value

    try:
        return plain(yaml.compose(text, yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise ValueError(f"its YAML is malformed: {' '.join(str(error).split()):.200}") from None


def _from_data(data: Any) -> Entries:
    for key in ("id2label", "names", "categories", "labels", "classes"):
        if isinstance(data, dict) and isinstance(data.get(key), dict | list):
            data = data[key]
            break
    if isinstance(data, list) and data and all(isinstance(item, dict) for item in data):
        return _from_records(data)
    if isinstance(data, list):
        names = list(map(_name, data))
        return names if all(names) else dict(enumerate(names))
    if isinstance(data, dict) and all(_number(key) is not None for key in data):
        return _without_repeats((_number(key), _name(value)) for key, value in data.items())
    if isinstance(data, dict) and all(_number(value) is not None for value in data.values()):
        return _without_repeats((_number(value), _name(key)) for key, value in data.items())
    raise ValueError("it must be a list of names or map numbers to names, by itself or under `names` or `id2label`")


def _from_records(records: Sequence[dict[Any, Any]]) -> Entries:
    pairs = []
    for position, record in enumerate(records):
        number, name = _columns(list(map(str, record)))
        cells = list(record.values())
        key = position if number is None else _number(cells[number])
        if name is None or key is None:
            raise ValueError(f"the entry {record!r:.60} lacks a name or a number")
        pairs.append((key, _name(cells[name])))
    return _without_repeats(pairs)


def _from_label_map(text: str) -> Entries:
    """TensorFlow's `item { id: 1 name: "cat" }`."""
    field = re.compile(r"""(\w+)\s*:\s*(?:"([^"\n]*)"|'([^'\n]*)'|([\w.]+))""")
    items = [field.findall(item)[::-1] for item in _TENSORFLOW_ITEM.split(text)[1:]]  # reversed, so that the first wins
    return _from_records([{key: "".join(value) for key, *value in item} for item in items])


def _number(value: Any) -> int | None:
    match = _NUMBER.fullmatch(str(value).strip()) if isinstance(value, str | int | float) else None
    return int(match[1]) if match else None


def _name(value: Any) -> str:
    name = value[-1] if isinstance(value, list | tuple) and value else value
    if isinstance(name, dict) and (column := _columns(list(map(str, name)))[1]) is not None:
        name = list(name.values())[column]
    if isinstance(name, dict | list | tuple):
        raise ValueError(f"{name!r:.60} is not a name")
    return "" if name is None else str(name).strip()


def _columns(headings: Sequence[str]) -> tuple[int | None, int | None]:
    """Which of them stand for a class's number, and for its name."""
    plain = [re.sub("[ _-]", "", heading.lower()) for heading in headings]
    number, name = (
        next((plain.index(word) for word in words if word in plain), None)
        for words in (_NUMBER_HEADINGS, _NAME_HEADINGS)
    )
    return number, name


def _from_table(text: str) -> dict[int, str] | None:
    """CSV whose headings say which columns hold the number and the name."""
    for delimiter in ",;\t":
        rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text, None), delimiter=delimiter)]
        rows = [row for row in rows if any(row)]
        for start, row in enumerate(rows[:_MAX_TITLE_ROWS], 1):
            number, name = _columns(row)
            if number is None or name is None:
                continue
            end = None if name == len(row) - 1 else name + 1  # a last column may hold unquoted commas
            names = {}
            for cells in rows[start:]:
                key = _number(cells[number]) if number < len(cells) else None
                if key is None or key in names:
                    raise ValueError(f"the row {delimiter.join(cells)!r:.60} lacks a number of its own")
                names[key] = f"{delimiter} ".join(filter(None, cells[name:end]))
            return names
    return None


def _from_lines(text: str, classes: int | None) -> Entries:
    lines = [line.strip() for line in text.strip().split("\n")]
    if len(lines) == 1 and classes != 1:  # the names are side by side
        return [name.strip() for name in next(csv.reader(lines, skipinitialspace=True), [])]
    rows = [line for line in lines if line.strip(",;\t") and not line.startswith("# ")]
    matches = [_NUMBERED.fullmatch(row.strip("{}")) for row in rows]
    heading = next((index for index, match in enumerate(matches) if match), len(rows))
    numbered = {int(match[1]): match[2] for match in matches[heading:] if match}
    # Names may start with a number too ("10 euros"), but those do not count up from 0 or 1.
    counts_up = len(numbered) > 1 and min(numbered) <= 1 and not (len(rows) == classes and len(rows) < max(numbered))
    if not counts_up or heading >= _MAX_TITLE_ROWS or len(numbered) * 2 <= len(rows) - heading:
        return [_unquoted(line) for line in lines if not line.startswith("# ")]
    seen = set()
    for row, match in zip(rows[heading:], matches[heading:]):
        if not match or int(match[1]) in seen:
            raise ValueError(f"the line {row!r:.60} lacks a number of its own, unlike the others")
        seen.add(int(match[1]))
    return {number: _unquoted(name) for number, name in numbered.items()}


def _unquoted(name: str) -> str:
    name = name.rstrip(",;\t ")
    quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "\"'"
    return name[1:-1].replace('""', '"').strip() if quoted else name


def _by_number(names: dict[int, str], classes: int) -> list[str]:
    first, last = min(names), max(names)
    if first == 0 and last == len(names) - 1:
        return _in_order([names[number] for number in range(len(names))], classes)
    if last == classes and first == 1:
        return [names.get(number + 1, "") for number in range(classes)]
    if last >= classes or first < 0:
        raise ValueError(f"its numbers run from {first} to {last}, but the model has {classes} classes")
    return [names.get(number, "") for number in range(classes)]


def _in_order(lines: Sequence[Any], classes: int) -> list[str]:
    names = [line for line in lines if line]
    if len(names) == classes:
        return names
    if len(lines) == classes:
        return list(lines)  # the blank lines are classes without a name
    if len(names) == classes + 1 and is_background(names[0]):
        return names[1:]
    if len(lines) == classes + 1 and is_background(lines[0]):
        return list(lines[1:])
    if (len(names), classes) == (1000, 1001) and not is_background(names[0]):
        return ["background", *names]  # TensorFlow's ImageNet models put it first
    if (len(names), classes) == (80, 90) and (names[0].lower(), names[-1].lower()) == ("person", "toothbrush"):
        left = iter(names)
        return ["" if number in _UNUSED_IN_COCO else next(left) for number in range(classes)]
    count = _text.plural(len(names), "name")
    raise ValueError(f"it has {count}, but the model has {classes} classes; give one name for each")
