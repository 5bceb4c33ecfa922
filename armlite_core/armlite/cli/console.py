"""Results go to standard output; progress and remarks go to standard error."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import click

from armlite.errors import printable

Item = TypeVar("Item")


def print_text(text: str, end: bool = True) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a name need not be one that the terminal can spell
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), nl=end)


def print_json(data: object) -> None:
    click.echo(json.dumps(_finite(data), indent=2))


def remark(text: str) -> None:
    click.echo(printable(text), err=True)


def progress(work: Iterable[Item], title: str) -> Iterator[Item]:
    """A bar on a terminal; elsewhere only its title."""
    with click.progressbar(work, label=printable(title), file=sys.stderr, show_pos=True) as bar:
        yield from bar


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
