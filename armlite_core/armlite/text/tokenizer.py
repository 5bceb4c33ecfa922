"""Text to token ids, and a stream of ids back to text."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Iterator, Sequence

from armlite.errors import ArmliteError
from armlite.text.documents import Document


def require_packages(*names: str) -> None:
    if absent := [name for name in names if not importlib.util.find_spec(name)]:
        raise ArmliteError(f"generating text needs armlite's extra `text`: pip install {' '.join(absent)}")


class Tokenizer:
    def __init__(self, file: Document) -> None:
        import tokenizers

        text = file.text()
        try:
            settings = tokenizers.Tokenizer.from_str(text)
            settings.padding = settings.truncation = None
            self._compiled = settings.compile()
        except ValueError as error:
            raise ArmliteError(f"cannot use the tokenizer {file.title!r}: {error}; fetch it again") from None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            return list(self._compiled.encode(text, add_special_tokens=add_special_tokens).ids)
        except UnicodeError:
            raise ArmliteError("the text holds bytes that are no characters; give it as UTF-8") from None
        except ValueError as error:
            raise ArmliteError(f"cannot turn the text into tokens: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode(ids)

    def id_of(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    def stream(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Whole characters, as soon as they are known. What comes `before` decides whether a space leads."""
        stream, waiting = self._compiled.decode_stream(before or None, skip_special_tokens=True), []
        for token in ids:
            waiting.append(token)
            try:
                text = stream.step(token)
            except ValueError:  # a stray byte has spoilt a run of bytes, of which some were given out already
                stream = self._compiled.decode_stream(skip_special_tokens=True)
                text = stream.step(waiting)
            if text:
                waiting.clear()
                yield text
        # The last token may hold whole characters as well as the start of another.
        if text := self.decode(waiting).rstrip("\ufffd"):
            yield text
