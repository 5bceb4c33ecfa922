"""The errors that a model, an input or an option can cause."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable, Iterator


class ArmliteError(Exception):
    """Something is wrong with a model, an input or an option. The message names the cause and the remedy."""


class LimitError(ArmliteError):
    """A model asks for more than `armlite.limits` allows."""


class OutOfMemory(LimitError, MemoryError):
    """The system refused memory, though the model is within `armlite.limits`."""

    @classmethod
    def trying_to(cls, action: str) -> OutOfMemory:
        return cls(f"there is not enough memory to {action}; free some, or use a smaller model or smaller inputs")


class TimedOut(ArmliteError):
    """A run took longer than its `timeout`."""


class NotYetKnown(ArmliteError):
    """A size or value is needed that only the actual inputs will tell."""


class SizesWanted(NotYetKnown):
    """The values of a tensor are needed as sizes, so that symbols for them would do."""

    def __init__(self, problem: str, tensor: object = None) -> None:
        super().__init__(problem)
        self.tensor = tensor


class ArmliteWarning(UserWarning):
    """armlite carried on, but not in the way it was asked to."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ArmliteError(problem)


@contextlib.contextmanager
def needs_memory(action: str) -> Iterator[None]:
    """Explain a failure to allocate, wherever it happens within a block or a decorated function."""
    try:
        yield
    except OutOfMemory:
        raise
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise OutOfMemory.trying_to(action) from error


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name, or nothing when no choice is near."""
    import difflib

    nearest = difflib.get_close_matches(str(name), list(choices), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def printable(text: str) -> str:
    """Escape control codes, so that a name from a model cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
