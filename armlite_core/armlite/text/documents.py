"""The text files of a language model: beside it, or attached to its compiled file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from armlite.errors import ArmliteError
from armlite.tensor import Array

TOKENIZER = "tokenizer.json"


class Document(NamedTuple):
    title: str
    fetch: Callable[[], bytes]

    def text(self) -> str:
        try:
            return self.fetch().decode("utf-8-sig").replace("\r\n", "\n")
        except OSError as error:
            raise ArmliteError(f"cannot read {self.title!r}: {error.strerror}") from None
        except UnicodeError:
            raise ArmliteError(f"{self.title!r} is not UTF-8; save it as that") from None


class Documents(Protocol):
    title: str

    def document(self, name: str) -> Document | None: ...


class Attached:
    def __init__(self, title: str, attachments: Mapping[str, Array]) -> None:
        self.title, self._attachments = title, attachments

    def document(self, name: str) -> Document | None:
        data = self._attachments.get(name)
        return None if data is None else Document(f"{self.title}/{name}", data.tobytes)


def tokenizer_of(documents: Documents) -> Document:
    if not (tokenizer := documents.document(TOKENIZER)):
        raise ArmliteError(f"{documents.title!r} has no {TOKENIZER}; copy it from the model's own repository")
    return tokenizer
