"""What the files beside a model say of it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from armlite.errors import ArmliteError, require
from armlite.text.documents import Documents

_MODEL_FILES = ("genai_config.json", "generation_config.json", "config.json")
_TEXT_FILES = ("chat_template.json", "tokenizer_config.json", "special_tokens_map.json")
_TEMPLATE_FILE = "chat_template.jinja"
FILES = (*_MODEL_FILES, *_TEXT_FILES, _TEMPLATE_FILE)
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_LONGEST_CONTEXT = 1 << 31
"""A tokenizer that knows no limit states a huge one."""


def _at(*paths: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


class _Config(BaseModel):
    """genai_config.json, generation_config.json or config.json."""

    stop: NonNegativeInt | list[NonNegativeInt] | None = _at(
        "model.eos_token_id", "eos_token_id", "text_config.eos_token_id"
    )
    context: PositiveInt | None = _at("model.context_length", *_CONTEXT_KEYS, "text_config.max_position_embeddings")
    head_size: PositiveInt | None = _at("model.decoder.head_size", "head_dim")
    file: str | None = _at("model.decoder.filename")


class _Token(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    """chat_template.json, tokenizer_config.json or special_tokens_map.json."""

    chat_template: str | list[_NamedTemplate] | None = None
    model_max_length: float | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    sep_token: str | _Token | None = None


@dataclass(frozen=True)
class Settings:
    file: str | None
    stop: tuple[int, ...]
    context: int | None
    head_size: int | None
    template: str | None
    special_tokens: dict[str, str]
    """By the names that templates know them by, such as `bos_token`."""

    @classmethod
    def read(cls, documents: Documents) -> Settings:
        model, text = _merged(_Config, documents, _MODEL_FILES), _merged(_TokenizerConfig, documents, _TEXT_FILES)
        template = text.chat_template
        if own := documents.document(_TEMPLATE_FILE):
            template = own.text()
            require(template.strip(), f"{own.title!r} is empty; fetch it again, or delete it")
        elif isinstance(template, list):
            template = next((each.template for each in template if each.name == "default"), None)
        longest = text.model_max_length or 0
        tokens = {name: token for name, token in text if name.endswith("_token") and token is not None}
        return cls(
            file=model.file,
            stop=(model.stop,) if isinstance(model.stop, int) else tuple(model.stop or ()),
            context=model.context or (int(longest) if 1 <= longest < _LONGEST_CONTEXT else None),
            head_size=model.head_size,
            template=template or None,
            special_tokens={name: token if isinstance(token, str) else token.content for name, token in tokens.items()},
        )


_Record = TypeVar("_Record", bound=BaseModel)


def _merged(kind: type[_Record], documents: Documents, names: tuple[str, ...]) -> _Record:
    """Each field from the first of the files that has it."""
    fields: dict[str, Any] = {}
    for file in filter(None, map(documents.document, reversed(names))):
        try:
            record = kind.model_validate(json.loads(file.text()))
        except ValidationError as error:
            fault = error.errors()[0]
            problem = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault["loc"] else "it is no JSON object"
            raise ArmliteError(f"cannot use {file.title!r}: {problem}; correct it, or fetch it again") from None
        except (ValueError, RecursionError) as error:
            raise ArmliteError(f"{file.title!r} is not JSON: {error}; correct it, or fetch it again") from None
        fields |= {name: value for name, value in record if value is not None}
    return kind.model_construct(**fields)
