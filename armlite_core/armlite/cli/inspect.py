"""`armlite inspect`."""

from __future__ import annotations

import click

from armlite.cli import arguments, console
from armlite.tools.compiled_files import Contents
from armlite.tools.inspection import inspect


@click.command("inspect")
@arguments.model
@click.option("--layers", is_flag=True, help="List every layer and tensor, not only each type.")
@arguments.frames
@arguments.as_json
@arguments.takes_request
def command(request: arguments.Request, layers: bool, as_json: bool) -> None:
    """Show a model's inputs, outputs, quantisation, metadata, layers, parameters and arithmetic.

    Of a compiled file it shows the CPUs and sizes in place of the layers, and runs none of its code.
    """
    if request.is_compiled:
        arguments.refuse_for_compiled("layers", "shape")
    inspection = Contents.read(request.model) if request.is_compiled else inspect(request.network)
    if as_json:
        console.print_json(inspection.to_dict())
    else:
        console.print_text(str(inspection) if isinstance(inspection, Contents) else inspection.table(layers))
