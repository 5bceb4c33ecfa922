"""`armlite inspect`."""

from __future__ import annotations

import click

from armlite.cli import arguments, console
from armlite.tools.inspection import inspect


@click.command("inspect")
@arguments.model
@click.option("--layers", is_flag=True, help="List every layer and tensor, not only each type.")
@arguments.as_json
@arguments.takes_request
def command(request: arguments.Request, layers: bool, as_json: bool) -> None:
    """Show a model's inputs, outputs, quantisation, layers, parameters and arithmetic."""
    inspection = inspect(request.network)
    if as_json:
        console.print_json(inspection.to_dict())
    else:
        console.print_text(inspection.table(layers))
