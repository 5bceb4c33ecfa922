"""`armlite profile`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from armlite.cli import arguments, console


@click.command("profile")
@arguments.model
@arguments.backends()
@arguments.placement
@arguments.inputs
@arguments.frames
@click.option("--runs", type=click.IntRange(1), default=20, metavar="N", help="Take the median of so many runs (20).")
@click.option("--top", type=click.IntRange(1), metavar="N", help="List only the slowest.")
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Write a trace for Perfetto.")
@arguments.as_json
@arguments.takes_request
def command(request: arguments.Request, runs: int, top: int | None, trace: Path | None, as_json: bool) -> None:
    """Time each layer, fused group and copy.

    INPUT is as for `armlite run`; without it the input is random.
    """
    model, inputs = request.optimize(), request.one_input()
    console.remark(f"Timing {runs} runs...")
    profile = model.profile(inputs or model.sample_inputs(), runs=runs)
    if trace:
        trace.write_text(json.dumps(profile.trace()))
        console.remark(f"Wrote {trace}")
    if as_json:
        console.print_json(profile.to_dict())
    else:
        console.print_text(profile.table(top))
