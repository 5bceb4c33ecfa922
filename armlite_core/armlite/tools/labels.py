"""Label files, as people save them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from armlite.errors import ArmliteError

_NUMBERED = re.compile(r"""["']?(\d{1,9})(?:\.0)?["']?(?:\s*[,;:|\t]\s*|[.)]?\s+)(.*)""")
_BACKGROUND = {"background", "__background__", "_background_", "dummy", "???"}
_NUMBER_HEADINGS = ("index", "id", "classid", "labelid", "number")
_NAME_HEADINGS = ("displayname", "name", "classname", "labelname", "label", "class", "category")
_MAX_TITLE_ROWS = 4
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_labels(path: str | os.PathLike[str], classes: int) -> list[str]:
    """The name of each of a model's classes, from a name on each line, from numbered lines, or from CSV or JSON.

    The count settles whether numbers start at 0 or 1, and whether there is a background class. A file that still
    does not fit is refused, as labels that are off by one look just like a wrong answer.
    """
    try:
        text = _decoded(Path(path).read_bytes())
        entries = _from_json(text) or _from_table(text) or _from_lines(text, classes)
        return _by_number(entries, classes) if isinstance(entries, dict) else _in_order(entries, classes)
    except OSError as error:
        raise ArmliteError(f"cannot read the labels {path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise ArmliteError(f"cannot use the labels in {path}: {error}") from None


def _decoded(data: bytes) -> str:
    for mark, encoding in _ENCODINGS.items():
        if data.startswith(mark):
            return data.decode(encoding)
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows calls ANSI
    if "\0" in text:
        raise ValueError("it is not text; save it as UTF-8")
    return text.replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a")


def _from_json(text: str) -> list[str] | dict[int, str] | None:
    try:
        data = json.loads(text)
    except ValueError:
        return None
    if isinstance(data, list):
        return [_json_name(value) for value in data]
    if not isinstance(data, dict):
        return None
    data = data.get("id2label", data)
    if isinstance(data, dict) and all(key.isdecimal() for key in data):
        return {int(key): _json_name(value) for key, value in data.items()}
    if isinstance(data, dict) and all(isinstance(value, int) for value in data.values()):
        return {number: name for name, number in data.items()}
    raise ValueError("JSON must be a list of names, or map numbers to names")


def _json_name(value: Any) -> str:
    return str(value[-1] if isinstance(value, list) and value else value)


def _from_table(text: str) -> dict[int, str] | None:
    """CSV whose headings say which columns hold the number and the name."""
    for delimiter in ",;\t":
        rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text, None), delimiter=delimiter)]
        rows = [row for row in rows if any(row)]
        for start, row in enumerate(rows[:_MAX_TITLE_ROWS], 1):
            headings = [re.sub("[ _-]", "", cell.lower()) for cell in row]
            number, name = (
                next((headings.index(word) for word in words if word in headings), None)
                for words in (_NUMBER_HEADINGS, _NAME_HEADINGS)
            )
            if number is None or name is None:
                continue
            end = None if name == len(headings) - 1 else name + 1  # a last column may hold unquoted commas
            names = {}
            for cells in rows[start:]:
                if len(cells) <= number or not cells[number].isdecimal() or int(cells[number]) in names:
                    raise ValueError(f"the row {delimiter.join(cells)!r:.60} lacks a number of its own")
                names[int(cells[number])] = f"{delimiter} ".join(filter(None, cells[name:end]))
            return names
    return None


def _from_lines(text: str, classes: int) -> list[str] | dict[int, str]:
    lines = [line.strip() for line in re.split(r"\r*\n|\r", text.strip())]
    rows = [line for line in lines if line.strip(",;\t") and not line.startswith("# ")]
    matches = [_NUMBERED.fullmatch(row.strip("{}")) for row in rows]
    heading = next((index for index, match in enumerate(matches) if match), len(rows))
    numbered = {int(match[1]): match[2] for match in matches[heading:] if match}
    # Names may start with a number too ("10 euros"), but those do not count up from 0 or 1.
    counts_up = len(numbered) > 1 and min(numbered) <= 1 and not len(rows) == classes < max(numbered)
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


def _in_order(lines: Sequence[str], classes: int) -> list[str]:
    names = [line for line in lines if line]
    if len(names) == classes:
        return names
    if len(lines) == classes:
        return list(lines)  # the blank lines are classes without a name
    if len(names) == classes + 1 and names[0].lower() in _BACKGROUND:
        return names[1:]
    if (len(names), classes) == (1000, 1001) and names[0].lower() not in _BACKGROUND:
        return ["background", *names]  # TensorFlow's ImageNet models put it first
    raise ValueError(f"it has {len(names)} names, but the model has {classes} classes; give one name for each")
