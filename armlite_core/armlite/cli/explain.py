"""`armlite explain`."""

from __future__ import annotations

from pathlib import Path

import click

from armlite.cli import arguments, console
from armlite.tools import page


@click.command("explain")
@arguments.model
@arguments.backends()
@arguments.placement
@arguments.frames
@arguments.scaling
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a page with the graph.")
@click.option("--profile", "timed", is_flag=True, help="Time the layers too, and colour the page by it.")
@arguments.as_json
@arguments.takes_request
def command(request: arguments.Request, html: Path | None, timed: bool, as_json: bool) -> None:
    """Show where each layer runs and why, with fusions, copies and memory."""
    model = request.optimize()
    explanation, profile = model.explanation, None
    if timed:
        console.remark("Timing the layers...")
        profile = model.profile()
    if html:
        html.write_text(page.render(explanation, Path(request.model).name, profile), encoding="utf-8")
        console.remark(f"Wrote {html}")
    if as_json:
        console.print_json(explanation.to_dict() | ({"profile": profile.to_dict()} if profile else {}))
    elif html:
        console.print_text(explanation.summary())
    else:
        console.print_text(f"{explanation}\n\n{profile}" if profile else str(explanation))
