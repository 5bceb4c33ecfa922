"""`Generator`: prompts in, and streams of tokens or text out."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from armlite.compiled.model import CompiledModel, load_compiled
from armlite.compiled.names import names_compiled_file
from armlite.errors import ArmliteError, require
from armlite.text.cache import HandedBack
from armlite.text.decoder import Decoder
from armlite.text.documents import TOKENIZER, Attached, Documents, tokenizer_of
from armlite.text.folder import Folder
from armlite.text.ports import LOGITS, Ports
from armlite.text.sampling import Sampler, require_count
from armlite.text.settings import Settings
from armlite.text.template import Message, render
from armlite.text.tokenizer import Tokenizer, require_packages

if TYPE_CHECKING:
    from armlite.runtime.model import Model
    from armlite.runtime.settings import Choice

REPLY_TOKENS = 1024


@dataclass
class Usage:
    """What a stream has done so far. Its times leave out those of its reader."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt that did not have to be read again."""
    prompt_seconds: float = 0.0
    """Until the first token was chosen."""
    tokens: int = 0
    steps: int = 0
    """The runs after the prompt, each of one token."""
    step_seconds: float = 0.0
    ended_by: Literal["stop", "max_tokens", "context"] | None = None


class Generator:
    """A language model in a folder, at `hf://owner/repository`, or in a local compiled file named `*.armlite`.

    The other arguments are those of `optimize`, or of `load_compiled`.
    It keeps the keys and values of the latest text, and reads only what a prompt adds to that.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        backends: Choice | Sequence[Choice] | None = None,
        threads: int | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self.model: Model | CompiledModel
        """For `explain` and the like. Running it would spoil the cache."""
        if names_compiled_file(source):
            require(backends is None, "a compiled file has its backends already; name them when you compile it")
            require_packages("tokenizers", "jinja2")
            self._restore(source, threads, options)
        else:
            from armlite.text.preparing import Prepared  # a compiled file needs none of the compiler

            require_packages("onnx", "tokenizers", "jinja2")
            prepared = Prepared.read(folder := Folder(source))
            self._title, self._settings, self._tokenizer_file = folder.title, prepared.settings, tokenizer_of(folder)
            self.model = prepared.optimize(backends, threads, options)
            self._decoder = Decoder(self.model, prepared.ports, self.model.metadata)
        logits = self.model.outputs[LOGITS]
        self._vocabulary = logits.shape[-1] if logits.ranked and logits.rank else None
        self.context = self._settings.context
        """The most tokens that the model can read, if its settings say."""
        self.has_template = self._settings.template is not None
        self.usage = Usage()
        """That of the stream that was made last."""

    def _restore(
        self, path: str | os.PathLike[str], threads: int | None, options: Mapping[str, Mapping[str, Any]] | None
    ) -> None:
        """A file with a tokenizer is complete, so whatever lies beside it may be another model's."""
        self._title = title = os.fsdecode(path)
        self.model = model = load_compiled(path, threads, options=options)
        documents: Documents = Attached(title, model.attachments) if TOKENIZER in model.attachments else Folder(path)
        self._settings = Settings.read(documents)
        ports = Ports.of(model.inputs, model.outputs, model.carried, title, self._settings.head_size)
        advice = f"put the model's {TOKENIZER} and settings beside it, or compile its whole folder"
        require(documents.document(TOKENIZER), f"{title!r} holds no tokenizer; {advice}")
        self._tokenizer_file = tokenizer_of(documents)
        self._decoder = Decoder(HandedBack(model, ports.carry) if ports.carry else model, ports, model.metadata)

    def tokens(
        self,
        ids: Iterable[int],
        max_tokens: int | None = 64,
        stop: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The ids that follow these, up to one in `stop`, which is left out. By default those are the model's own.

        At `temperature` 0 each is the likeliest. Above it they are drawn, from the `top_k` likeliest and then from the
        fewest that have the probability `top_p` together.
        """
        prompt, sampler = _ids("ids", ids), Sampler(temperature, top_k, top_p, seed)
        require_count("max_tokens", max_tokens)
        require(prompt, "the prompt is empty; give at least one token")
        if self.context and len(prompt) > self.context:
            raise ArmliteError(
                f"the prompt has {len(prompt):,} tokens, but the model's context holds {self.context:,}; shorten it"
            )
        size = self._vocabulary
        if size and max(prompt) >= size:
            raise ArmliteError(f"the token {max(prompt)} is not among the model's {size:,}; use its own tokenizer")
        ends = frozenset(self._own_stop if stop is None else _ids("stop", stop))
        self.usage = usage = Usage(len(prompt))
        return self._stream(prompt, max_tokens, ends, sampler, usage)

    def chat(self, messages: Sequence[Message], max_tokens: int | None = REPLY_TOKENS, **choice: Any) -> Iterator[str]:
        """The reply to a whole conversation, in pieces of text. The keywords are those of `tokens`."""
        if (template := self._settings.template) is None:
            raise ArmliteError(f"{self._title!r} has no chat template, so it can only continue a text; use complete")
        prompt = render(template, messages, self._settings.special_tokens)
        ids = self._tokenizer.encode(prompt, add_special_tokens=False)  # the template has put them in
        return self._tokenizer.stream(self.tokens(ids, max_tokens, **choice))

    def complete(self, text: str, max_tokens: int | None = REPLY_TOKENS, **choice: Any) -> Iterator[str]:
        """What follows a text, in pieces. The keywords are those of `tokens`."""
        ids = self.encode(text)
        return self._tokenizer.stream(self.tokens(ids, max_tokens, **choice), before=ids)

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer starts a text with."""
        require(isinstance(text, str), f"expected text, not {text!r:.60}")
        return self._tokenizer.encode(text, add_special_tokens=True)

    def decode(self, ids: Iterable[int]) -> str:
        """Without special tokens."""
        return self._tokenizer.decode(_ids("ids", ids))

    def close(self) -> None:
        """Free the model and its cache. Any later token is an error."""
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """Not before it is needed, as it takes a good share of a small model's memory."""
        return Tokenizer(self._tokenizer_file)

    @cached_property
    def _own_stop(self) -> tuple[int, ...]:
        token = self._settings.special_tokens.get("eos_token")
        if self._settings.stop or token is None:
            return self._settings.stop
        return () if (found := self._tokenizer.id_of(token)) is None else (found,)

    def _stream(
        self, ids: list[int], max_tokens: int | None, stop: frozenset[int], sampler: Sampler, usage: Usage
    ) -> Iterator[int]:
        # Each step names the whole text, so a stream does not mind what others have done to the cache meanwhile.
        while usage.tokens != max_tokens:
            if self.context and len(ids) > self.context:
                usage.ended_by = "context"
                return
            start = time.perf_counter()
            logits, cached = self._decoder.logits_after(ids)
            token = sampler(logits)
            seconds = time.perf_counter() - start
            if usage.tokens:
                usage.steps, usage.step_seconds = usage.steps + 1, usage.step_seconds + seconds
            else:
                usage.cached_tokens, usage.prompt_seconds = cached, seconds
            if token in stop:
                usage.ended_by = "stop"
                return
            ids.append(token)
            usage.tokens += 1
            yield token
        usage.ended_by = "max_tokens"


def _ids(name: str, given: Iterable[int]) -> list[int]:
    try:
        ids = list(map(operator.index, given))
    except TypeError:
        ids = [-1]
    is_valid = not isinstance(given, str | bytes) and all(0 <= token < 1 << 31 for token in ids)
    require(is_valid, f"{name} must be a flat list of token ids, such as encode gives, not {given!r:.60}")
    return ids
