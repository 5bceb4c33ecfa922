"""`armlite generate`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from armlite import _text
from armlite.cli import arguments, console
from armlite.errors import ArmliteError, printable, require
from armlite.text import Generator, Usage
from armlite.text.generator import REPLY_TOKENS
from armlite.text.template import Message

# C0 and C1 without tab and newline, and the codes that reorder a line. Joiners, as in emoji and Persian, are text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ENDINGS = {"max_tokens": "; stopped by --max-tokens", "context": "; the context is full"}


@click.command("generate")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="A system message, to go before the others.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@click.option(
    "--max-tokens", type=click.IntRange(1), default=REPLY_TOKENS, metavar="N", help=f"In one reply ({REPLY_TOKENS})."
)
@click.option("--temperature", type=click.FloatRange(0), default=0.0, metavar="T", help="0 takes the likeliest (0).")
@click.option("--top-k", type=click.IntRange(0), metavar="K", help="Draw only from the K likeliest tokens.")
@click.option(
    "--top-p", type=click.FloatRange(0, 1, min_open=True), default=1.0, metavar="P", help="And from this share of them."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Draw the same tokens each time.")
@arguments.backends()
@arguments.as_json
@arguments.takes_request
def command(
    request: arguments.Request, prompt: str | None, system: str | None, raw: bool, as_json: bool, **choice: Any
) -> None:
    """Stream a language model's reply to PROMPT, or chat with it.

    MODEL is a folder or hf://OWNER/REPOSITORY, as optimum or onnxruntime-genai's builder writes it, or one .onnx file
    in either, or a compiled file, *.armlite.

    A PROMPT of - is read from standard input. Without one, each line is a turn of a chat: Ctrl-C stops a
    reply, and Ctrl-D ends it. A model that has no chat template continues the text.
    """
    if request.is_compiled:
        arguments.refuse_for_compiled()
        request.check_options()
    if prompt is None and (raw or as_json):
        raise click.UsageError(f"{'--raw' if raw else '--json'} needs a PROMPT")
    if raw and system is not None:
        raise click.UsageError("--raw takes no --system")
    if not choice["temperature"] and (choice["top_k"] or choice["top_p"] < 1):
        console.remark("--top-k and --top-p change nothing without a --temperature above 0.")
    require(sys.stdin or prompt not in (None, "-"), "standard input is closed; give a PROMPT")
    if prompt == "-":
        prompt = _read(sys.stdin.read)
    if sys.stderr.isatty():
        console.remark(f"Loading {request.model}...")
    with Generator(request.model, request.backends, request.threads, request.options) as generator:
        is_plain = prompt is not None and system is None
        require(generator.has_template or is_plain, "the model has no chat template; give a PROMPT, and no --system")
        messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None:
            _converse(generator, messages, choice)
            return
        if raw or not generator.has_template:
            pieces = generator.complete(prompt, **choice)
        else:
            pieces = generator.chat([*messages, {"role": "user", "content": prompt}], **choice)
        if as_json:
            console.print_json({"text": "".join(pieces)} | asdict(generator.usage))
        else:
            _show(pieces, generator, [])


def _converse(generator: Generator, messages: list[Message], choice: dict[str, Any]) -> None:
    is_typed = sys.stdin.isatty()
    for line in _lines(is_typed):
        turn, reply = {"role": "user", "content": line}, list[str]()
        try:
            _show(generator.chat([*messages, turn], **choice), generator, reply)
        except (KeyboardInterrupt, ArmliteError) as error:
            if not is_typed:
                raise
            console.remark(f"Error: {error}" if isinstance(error, ArmliteError) else "Stopped.")
            if not reply:
                continue
        messages += [turn, {"role": "assistant", "content": "".join(reply)}]


def _lines(is_typed: bool) -> Iterator[str]:
    ask = input
    if is_typed:
        console.remark("Ctrl-C stops a reply, and Ctrl-D ends the chat.")
        if sys.stdout.isatty():
            if sys.platform != "win32":
                import readline  # noqa: F401  (gives `input` editing and a history)
            ask = partial(input, "> ")
    while True:
        try:
            line = _read(ask)
        except (EOFError, KeyboardInterrupt):
            click.echo(err=True, nl=is_typed)
            return
        if line.strip():
            yield line


def _read(source: Callable[[], str]) -> str:
    try:
        return source()
    except UnicodeError:
        raise ArmliteError(f"standard input is not {sys.stdin.encoding} text; convert it") from None


def _show(pieces: Iterator[str], generator: Generator, shown: list[str]) -> None:
    """Print a reply as it comes. `shown` gets its pieces, also if it is interrupted."""
    try:
        for piece in pieces:
            shown.append(piece)
            console.print_text(_CONTROL.sub(lambda code: printable(code[0]), piece.replace("\r", "")), end=False)
    finally:
        console.print_text("")
    console.remark(_speeds(generator.usage))


def _speeds(usage: Usage) -> str:
    read = usage.prompt_tokens - usage.cached_tokens
    prompt = f"Read {_text.plural(read, 'token')} at {read / usage.prompt_seconds:,.0f} tokens/s"
    speed = f" at {usage.steps / usage.step_seconds:,.1f} tokens/s" if usage.steps else ""
    return f"{prompt}, and wrote {usage.tokens:,}{speed}{_ENDINGS.get(usage.ended_by or '', '')}."
