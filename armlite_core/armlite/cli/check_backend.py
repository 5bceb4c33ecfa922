"""`armlite check-backend`: the conformance kit on the command line."""

from __future__ import annotations

import dataclasses
import json

import click


def _parse_options(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"write it as KEY=VALUE, not {malformed[0]!r}")
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs)}


@click.command("check-backend")
@click.argument("name")
@click.option("--types", metavar="A,B", help="Only these layer types or kinds of network, such as Conv2d,residual.")
@click.option("--cases", type=click.IntRange(1), default=12, show_default=True, help="Cases to run of each type.")
@click.option("--large/--no-large", default=None, help="Add cases with one long axis. On from 12 cases up.")
@click.option(
    "--open-sizes/--fixed-sizes", default=None, help="Run only the cases with open sizes, or only the others."
)
@click.option("--seed", type=int, default=0, show_default=True, help="Another seed gives other cases.")
@click.option("--threads", type=click.IntRange(1), default=1, show_default=True, help="Threads for the backend.")
@click.option(
    "--option", "options", metavar="KEY=VALUE", multiple=True, callback=_parse_options, help="A backend option."
)
@click.option("--tolerance", type=click.FloatRange(0), default=1e-4, show_default=True, help="Relative float error.")
@click.option("--guarded", is_flag=True, help="Put every host buffer against guard pages.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def command(
    name: str,
    types: str | None,
    cases: int,
    large: bool | None,
    open_sizes: bool | None,
    seed: int,
    threads: int,
    options: dict[str, str],
    tolerance: float,
    guarded: bool,
    as_json: bool,
) -> None:
    """Hold everything that a backend claims to support against the reference.

    Exits with 1 if a case fails, or if the backend takes none.
    """
    from armlite.testing import CASE_TYPES, check_backend

    chosen = CASE_TYPES if types is None else tuple(dict.fromkeys(part.strip() for part in types.split(",")))

    def progress(kind: str, index: int) -> None:
        if not index:
            click.echo(f"[{chosen.index(kind) + 1}/{len(chosen)}] {kind}", err=True)

    report = check_backend(
        name,
        options or None,
        threads,
        chosen,
        cases,
        seed,
        large=large,
        open_sizes=open_sizes,
        guarded=guarded,
        tolerance=tolerance,
        progress=progress,
    )
    if as_json:
        tallies = {kind: vars(tally) for kind, tally in report.types.items()}
        failures = [dataclasses.asdict(failure) for failure in report.failures]
        click.echo(json.dumps({"backend": name, "ok": report.ok, "types": tallies, "failures": failures}, indent=2))
    else:
        click.echo(report)
    if not report.ok:
        raise SystemExit(1)
