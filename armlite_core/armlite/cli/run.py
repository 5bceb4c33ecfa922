"""`armlite run`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import armlite
from armlite import _text
from armlite.cli import arguments, console, results
from armlite.errors import ArmliteError
from armlite.runtime.intermediates import tensors_by_name
from armlite.tensor import Array
from armlite.tools.answers import Answer, AnswerReader
from armlite.tools.input_files import Sample, passed_over, write_arrays
from armlite.tools.ports import Fit, Layout

_MOST_NAMED = 5


@click.command("run")
@arguments.model
@arguments.backends()
@arguments.placement
@click.option("--labels", type=click.Path(dir_okay=False), help="The names of the classes, in place of the model's.")
@click.option("--top", type=click.IntRange(0), metavar="N", help="How many classes (5) or objects (all) to show.")
@click.option("--threshold", type=click.FloatRange(0, 1), metavar="X", help="The least score of an object.")
@click.option("--draw", metavar="FILE", help="Draw the boxes or the mask over the picture; a folder for several.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE.npz", help="Save the outputs.")
@click.option("--tensor", "tensors", multiple=True, metavar="NAME", help="Give a tensor from inside the model too.")
@click.option("--floats", is_flag=True, help="Take and save real numbers where the model is quantised.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For the random input (0).")
@arguments.inputs
@arguments.frames
@arguments.as_json
@arguments.takes_request
def command(
    request: arguments.Request,
    labels: str | None,
    top: int | None,
    threshold: float | None,
    draw: str | None,
    output: Path | None,
    tensors: Sequence[str],
    floats: bool,
    seed: int,
    as_json: bool,
) -> None:
    """Run a model, and show its answers: a classifier's classes, a detector's objects or a segmenter's regions.

    INPUT is a picture, a .npy or .npz file, or a folder of them; each is one run. A model with several inputs takes a
    .npz file, a file for each input in order, or NAME=FILE. Without any, the input is random.

    MODEL may be a compiled file, *.armlite. That is a program, so run only one that you trust.

    A picture is turned upright and resized. Labels, mean and deviation are the model's own, where its file has them.
    Otherwise 8-bit inputs get the pixels, and float inputs get them from -1 to 1, or from 0 to 1 for YOLO.
    """
    if request.is_compiled:
        arguments.refuse_for_compiled("tensors")
    samples = request.samples()
    results.check_archive(output, samples)
    drawings = results.Drawings(draw, samples) if draw else None
    model = request.compiled if request.is_compiled else request.optimize()
    reader = AnswerReader(request.ports, labels, top=top, threshold=threshold)
    inner = {name: t.info for name, t in tensors_by_name(request.network).items()} if tensors else None
    runs: list[dict[str, Any]] = []
    failures, kept = [], dict[str, Array]()
    for sample in _each(samples, show_progress=as_json):
        title = sample.title if sample else f"random input, seed {seed}"
        try:
            inputs = request.read(sample) if sample else request.random_input(model, seed)
            model.reset_state()
            start = time.perf_counter()
            arrays = model.run(inputs, tensors=tensors, floats=floats)
            seconds = time.perf_counter() - start
        except ArmliteError as error:
            if len(samples) < 2:
                raise
            failures.append(_failure(title, error))
            continue
        kept |= {f"{title}/{name}" if len(samples) > 1 else name: a for name, a in arrays.items()} if output else {}
        try:
            answer = reader.read(arrays, _fit(request, inputs), inner)
        except ArmliteError as error:
            if not runs:
                raise  # labels that do not fit would fail every run
            failures.append(_failure(title, error))
            continue
        if not as_json:
            sizes = {name: a.shape for name, a in inputs.items() if _is_open(request, name)}
            console.print_text(results.describe(title, seconds, sizes, answer, arrays))
        if drawings and sample:
            try:
                drawings.write(sample, list(request.shown.values()), answer)
            except ArmliteError as error:
                failures.append(_failure(title, error))
        runs.append(_record(title, seconds, inputs, answer))
    if output and kept:
        write_arrays(output, kept)
        console.remark(f"Wrote {output}")
    _remark_on_inputs(request)
    if not labels and any(each["label"] is None for run in runs for each in run["detections"] or run["segments"] or ()):
        console.remark("The model's file does not name these classes; --labels FILE does.")
    homes = _homes(model) if runs else {}
    if as_json:
        console.print_json({"layers": homes, "runs": runs, "failures": failures})
    elif runs:
        console.print_text("Layers: " + (", ".join(f"{count} on {name}" for name, count in homes.items()) or "none"))
    if failures:
        if len(samples) > 1:
            console.remark(f"{len(failures)} of {len(samples)} inputs failed.")
        raise SystemExit(1)


def _each(samples: Sequence[Sample], show_progress: bool) -> Iterator[Sample | None]:
    """`None` stands for a random input."""
    if not samples:
        yield None
    yield from console.progress(samples, "Running") if show_progress and len(samples) > 1 else samples


def _homes(model: armlite.Model | armlite.CompiledModel) -> dict[str, int]:
    if isinstance(model, armlite.CompiledModel):
        return model.layers
    return Counter(record.backend for record in model.placement)


def _failure(title: str, error: ArmliteError) -> dict[str, str]:
    problem = " ".join(str(error).splitlines())
    console.remark(f"Error: {problem}" if title in problem else f"Error: {title}: {problem}")
    return {"input": title, "problem": problem}


def _is_open(request: arguments.Request, name: str) -> bool:
    return name in request.ports.inputs and not request.ports.inputs[name].is_static


def _fit(request: arguments.Request, inputs: Mapping[str, Array]) -> Fit | None:
    """That of the run's one picture. An array in the shape of a colour picture counts as one that fills its input."""
    if request.shown:
        return next(iter(request.shown.values())).fit if len(request.shown) == 1 else None
    infos = [info.with_shape(inputs[name].shape) for name, info in request.ports.inputs.items() if name in inputs]
    layouts = [Layout.fitting(info) for info in infos if info.rank == 4]
    sizes = [(each.width or 0, each.height or 0) for each in layouts if each and each.channels == 3]
    return Fit.of(sizes[0], sizes[0]) if len(sizes) == 1 else None


def _record(title: str, seconds: float, inputs: Mapping[str, Array], answer: Answer) -> dict[str, Any]:
    found = {"outputs": answer.outputs, "detections": answer.detections, "segments": answer.segments}
    shapes = {name: array.shape for name, array in inputs.items()}
    lists = {key: items and list(map(asdict, items)) for key, items in found.items()}
    return {"input": title, "seconds": seconds, "shapes": shapes, **lists}


def _remark_on_inputs(request: arguments.Request) -> None:
    """A wrong guess at how a model wants its pixels looks just like a poor model."""
    request.remark_on_frames()
    for name, reader in request.readers.items():
        if reader.scaling:
            console.remark(f"Input {name!r} got {reader.scaling}; --mean and --std set these.")
        if reader.letterbox and request.letterbox is None:
            console.remark(f"Input {name!r} got its picture between grey bars; --stretch fills it instead.")
        if _is_open(request, name) and name not in (request.shapes or ()):
            console.remark(f"Input {name!r} can take other sizes; --shape sets one.")
    if others := passed_over(request.files):
        named = ", ".join(map(str, others[:_MOST_NAMED])) + ", ..." * (len(others) > _MOST_NAMED)
        console.remark(
            f"Left out {_text.plural(len(others), 'entry', 'entries')} without an input's extension: {named}"
        )
