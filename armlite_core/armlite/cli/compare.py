"""`armlite compare`."""

from __future__ import annotations

import click

from armlite.cli import arguments, console
from armlite.tools.comparison import TOLERANCE, compare


@click.command("compare")
@arguments.model
@arguments.backends("Hold each of these against ref. By default the CPU backends.")
@arguments.inputs
@arguments.frames
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=TOLERANCE,
    metavar="X",
    help=f"The error allowed to floats, as a share of a tensor's largest value ({TOLERANCE}).",
)
@click.option("--all", "everything", is_flag=True, help="List the layers that agree too.")
@arguments.as_json
@arguments.takes_request
def command(request: arguments.Request, tolerance: float, everything: bool, as_json: bool) -> None:
    """Find where a backend, or the optimizer, parts from the reference.

    Each layer, fused group and subgraph runs alone on the reference's inputs, and then the whole model. INPUT is as for
    `armlite run`; without it the input is random. Exits with 1 if anything is at fault.
    """
    comparison = compare(
        request.network,
        request.backends,
        request.one_input(),
        threads=request.threads,
        options=request.options,
        tolerance=tolerance,
        progress=console.progress,
    )
    if as_json:
        console.print_json(comparison.to_dict())
    else:
        console.print_text(comparison.table(everything))
    if comparison.faults:
        raise SystemExit(1)
