"""Chat templates. One is a stranger's program, and Jinja's sandbox bounds neither its time nor its memory."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from armlite.errors import ArmliteError, printable, require

SECONDS = 10.0
_SCRIPT = Path(__file__).with_name("sandbox.py")

Message = Mapping[str, Any]


def render(template: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """The prompt for the reply to these messages, made in a process of its own."""
    _require_messages(messages)
    values = {"messages": list(map(dict, messages)), "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        request = json.dumps([template, {**special_tokens, **values}]).encode()
    except (TypeError, ValueError) as error:
        raise ArmliteError(f"messages may hold only what JSON can: {error}") from None
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    command = [sys.executable, "-S", "-P", str(_SCRIPT)]
    try:
        done = subprocess.run(command, input=request, capture_output=True, env=environment, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise ArmliteError(f"the model's chat template was stopped after {SECONDS:g} s; use another") from None
    except OSError as error:
        raise ArmliteError(f"cannot start {sys.executable!r} to render the chat template: {error.strerror}") from None
    if done.returncode:
        problem = done.stderr.decode(errors="replace").strip() or f"it ended with status {done.returncode}"
        raise ArmliteError(f"the model's chat template fails on these messages: {printable(problem[-300:])}")
    prompt: str = json.loads(done.stdout)
    return prompt


def _require_messages(messages: object) -> None:
    form = "messages must be a list such as [{'role': 'user', 'content': 'Hello'}]"
    if not isinstance(messages, list | tuple) or not messages:
        raise ArmliteError(f"{form}, not {messages!r:.60}")
    for message in messages:
        is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        require(is_message and message.keys() & {"content", "tool_calls"}, f"{form}, but one is {message!r:.60}")
