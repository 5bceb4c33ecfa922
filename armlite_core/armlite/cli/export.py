"""`armlite export`."""

from __future__ import annotations

import os

import click

import armlite
from armlite.cli import arguments, console
from armlite.errors import printable, require


@click.command("export")
@arguments.model
@click.option("-o", "--output", required=True, metavar="FILE.onnx", help="The file to write.")
@click.option("--external-data", is_flag=True, help="Put the weights in FILE.onnx.data, however few.")
@arguments.as_json
@arguments.takes_request
def command(request: arguments.Request, output: str, external_data: bool, as_json: bool) -> None:
    """Write a model as a standard ONNX file. Sizes that --shape does not fix stay open."""
    is_same = os.path.exists(request.model) and os.path.exists(output) and os.path.samefile(request.model, output)
    require(not is_same, f"{output!r} is the model itself; choose another file")
    paths = armlite.save(request.network, output, external_data=external_data or None)
    if as_json:
        console.print_json({"files": [{"path": str(path), "bytes": path.stat().st_size} for path in paths]})
        return
    for path in paths:
        console.print_text(printable(f"Wrote {path}, {path.stat().st_size:,} bytes"))
