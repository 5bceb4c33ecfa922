"""The hooks that a plugin may implement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pluggy

from armlite.backends.contract import Backend

hookspec = pluggy.HookspecMarker("armlite")
hookimpl = pluggy.HookimplMarker("armlite")


@hookspec
def armlite_backends(register: Callable[[type[Backend]], None]) -> None:
    """Call `register` with each backend class that the plugin provides."""


@hookspec
def armlite_operators(register: Callable[[str, str, Callable[..., Any]], None]) -> None:
    """Call `register(format, name, lower)` for each custom operator that the plugin can import.

    `lower(graph, inputs, options, outputs)` adds layers to the graph and returns a tensor for each output. For
    "tflite", `options` is the operator's bytes, and `outputs` has the declared types, without shapes.
    """
