"""The errors that a model, an input or an option can cause."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class ArmliteError(Exception):
    """Something is wrong with a model, an input or an option. The message names the cause and the remedy."""


class LimitError(ArmliteError):
    """A model asks for more than `armlite.limits` allows."""


class NotYetKnown(ArmliteError):
    """A size or value is needed that only the actual inputs will tell."""


class ArmliteWarning(UserWarning):
    """armlite carried on, but not in the way it was asked to."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ArmliteError(problem)


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name, or nothing when no choice is near."""
    nearest = difflib.get_close_matches(str(name), list(choices), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def printable(text: str) -> str:
    """Escape control codes, so that a name from a model cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
