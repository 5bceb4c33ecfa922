"""`armlite quantize`."""

from __future__ import annotations

import os
from typing import Any

import click

import armlite
from armlite._text import plural, size
from armlite.cli import arguments, console
from armlite.errors import require
from armlite.exporter.files import checked_path
from armlite.quantizer import Report, quantize
from armlite.quantizer.pipeline import BLOCKS
from armlite.quantizer.samples import Files
from armlite.runtime.settings import MAX_THREADS
from armlite.tools.input_files import passed_over

_BYTES = click.Choice(["int8", "uint8"])


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise ValueError(f"write it as 0.02 or 2%, not {text!r}") from None


@click.command("quantize")
@arguments.model
@arguments.inputs
@click.option("-o", "--output", required=True, metavar="FILE.onnx", help="The file to write.")
@click.option("--max-error", type=_share, metavar="2%", help="Keep layers wider until the outputs are within this.")
@click.option("--weights", type=click.Choice(["8", "4"]), help="Quantise the weights alone, which needs no samples.")
@click.option("--block", type=click.Choice(list(map(str, BLOCKS))), default="32", help="4-bit weights to a scale (32).")
@click.option("--input-type", type=_BYTES, help="Take bytes in place of floats.")
@click.option("--output-type", type=_BYTES, help="Give bytes in place of floats.")
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="By default one a core.")
@arguments.as_json
@arguments.takes_request
def command(
    request: arguments.Request, output: str, weights: str | None, block: str, as_json: bool, **options: Any
) -> None:
    """Make a float model int8, write it as ONNX, and report its size, speed and error.

    Each INPUT is a sample to calibrate on, as for `armlite run`: a picture, a .npy or .npz file, or a folder of them.
    Give pictures the same --mean and --std that the model is run with.
    """
    target = checked_path(output)  # before the long work
    is_same = os.path.exists(request.model) and target.exists() and target.samefile(request.model)
    require(not is_same, f"{output!r} is the model itself; choose another file")
    found, reports = request.samples(), list[Report]()
    if others := passed_over(request.files):
        console.remark(f"Left out {plural(len(others), 'entry', 'entries')} without an input's extension")
    small = quantize(
        request.network,
        Files(found, request.read) if found else None,
        weights=int(weights) if weights else None,
        block=int(block),
        threads=request.threads,
        report=reports.append,
        progress=console.progress,
        **options,
    )
    files = armlite.save(small, output)
    if as_json:
        console.print_json(reports[0].to_dict())
    else:
        console.print_text(str(reports[0]))
    for file in files:
        console.remark(f"Wrote {file}, {size(os.path.getsize(file))}")
