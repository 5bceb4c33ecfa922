"""`armlite bench`."""

from __future__ import annotations

from dataclasses import asdict

import click

from armlite import _text
from armlite.cli import arguments, console
from armlite.errors import ArmliteError
from armlite.tools import benchmark


@click.command("bench")
@arguments.model
@arguments.backends("Time each of these; auto may be one. By default all that can run here.")
@click.option("--peers", type=arguments.names, metavar="A,B", help=f"Time these too: {', '.join(benchmark.PEERS)}.")
@click.option("--seconds", type=click.FloatRange(0), default=2.0, metavar="S", help="How long to run each (2).")
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Or how many times.")
@arguments.inputs
@arguments.as_json
@arguments.takes_request
def command(
    request: arguments.Request, peers: list[str] | None, seconds: float, runs: int | None, as_json: bool
) -> None:
    """Measure loading, the first run, percentiles and peak memory.

    Each backend and peer gets a process of its own and the same inputs. INPUT is as for `armlite run`; without it the
    input is random. A compiled file is timed as it is, under the name of the CPU whose code runs.
    """
    bench: benchmark.Benchmark
    if request.is_compiled:
        arguments.refuse_for_compiled("peers")
        with request.compiled as model:
            names, inputs = [model.cpu], request.one_input() or request.random_input(model)
            bench = benchmark.CompiledBenchmark(request.model, model, inputs, request.options)
    else:
        names = benchmark.contenders(request.backends, peers or ())
        bench = benchmark.Benchmark(
            request.model,
            request.one_input() if request.files else None,
            shapes=request.shapes,
            signature=request.signature,
            threads=request.threads,
            options=request.options,
        )
    timings = []
    for name in names:
        console.remark(f"Timing {name}...")
        timings.append(bench.time(name, seconds, runs))
    if all(timing.problem for timing in timings):
        raise ArmliteError("; ".join(f"cannot time {timing.name!r}: {timing.problem}" for timing in timings))
    shapes = {name: array.shape for name, array in bench.inputs.items()}
    if as_json:
        console.print_json({"threads": bench.threads, "shapes": shapes, "timings": list(map(asdict, timings))})
    else:
        given = ", ".join(f"{name!r} {_text.dimensions(shape)}" for name, shape in shapes.items())
        console.print_text(f"{benchmark.table(timings)}\n\n{_text.plural(bench.threads, 'thread')}; inputs: {given}")
