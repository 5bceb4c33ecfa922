"""A script that renders a chat template as transformers would. JSON comes in and goes out; it imports no armlite."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY_BYTES = 512 << 20
_CPU_SECONDS = 20  # for when its parent is gone, and cannot stop it
_MOST_ADDED = 1 << 20
"""By how many characters a prompt may exceed a few times its messages."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(problem: str) -> NoReturn:
    raise TemplateError(problem)


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _limit_resources() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has them, and lower ones stay
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))


def main() -> None:
    request = sys.stdin.buffer.read()
    template, values = json.loads(request)
    _limit_resources()
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _as_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    try:
        prompt = environment.from_string(template).render(values)
    except MemoryError:
        sys.exit("it takes too much memory")
    except Exception as error:  # it can raise whatever Python's operators do
        sys.exit(f"{error!s:.250}" or type(error).__name__)
    if len(prompt) > 4 * len(request) + _MOST_ADDED:
        sys.exit(f"it makes a prompt of {len(prompt):,} characters")
    sys.stdout.write(json.dumps(prompt))


if __name__ == "__main__":
    main()
