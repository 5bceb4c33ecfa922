"""`armlite backends`."""

from __future__ import annotations

from dataclasses import asdict

import click

import armlite
from armlite import _text
from armlite.cli import arguments, console


@click.command("backends")
@arguments.as_json
def command(as_json: bool) -> None:
    """List the installed backends: on what device each runs, or why it cannot."""
    statuses = armlite.available_backends()
    if as_json:
        console.print_json([asdict(status) for status in statuses])
        return
    rows: list[tuple[str, str, str | None]] = []
    for status in statuses:
        rows.append((status.name, "yes", status.device) if status.available else (status.name, "no", status.reason))
        rows += [("", "", f"or {device}") for device in status.devices if len(status.devices) > 1]
    console.print_text(_text.table(("backend", "usable", "device, or why not"), rows))
