"""`armlite run`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import click

import armlite
from armlite import _text
from armlite.cli import arguments, console
from armlite.errors import ArmliteError, printable
from armlite.runtime.intermediates import tensors_by_name
from armlite.tensor import Array, Shape
from armlite.tools import answers
from armlite.tools.input_files import write_arrays
from armlite.tools.labels import read_labels


@dataclass(frozen=True)
class _Output:
    name: str
    dtype: str
    shape: Shape
    statistics: dict[str, float]
    top: list[answers.Score]


@click.command("run")
@arguments.model
@arguments.backends()
@arguments.placement
@click.option("--labels", type=click.Path(dir_okay=False), help="The names of the classes.")
@click.option("--top", type=click.IntRange(0), default=5, metavar="N", help="How many classes to show (5).")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE.npz", help="Save the outputs.")
@click.option("--tensor", "tensors", multiple=True, metavar="NAME", help="Give a tensor from inside the model too.")
@click.option("--floats", is_flag=True, help="Take and save real numbers where the model is quantised.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For the random input (0).")
@arguments.inputs
@arguments.as_json
@arguments.takes_request
def command(
    request: arguments.Request,
    labels: str | None,
    top: int,
    output: Path | None,
    tensors: Sequence[str],
    floats: bool,
    seed: int,
    as_json: bool,
) -> None:
    """Run a model, and show its answers.

    INPUT is a picture, a .npy or .npz file, or a folder of them; each is one run. A model with several inputs takes a
    .npz file, a file for each input in order, or NAME=FILE. Without any, the input is random.

    A picture is turned upright and resized. 8-bit inputs get its pixels, and float inputs get them from -1 to 1,
    unless --mean or --std says otherwise.
    """
    model = request.optimize()
    known = tensors_by_name(request.network)
    names_for = cache(partial(read_labels, labels)) if labels else None
    runs, kept = [], {}
    for title, inputs in _inputs(request, model, seed, show_progress=as_json):
        model.reset_state()
        start = time.perf_counter()
        results = model.run(inputs, tensors=tensors, floats=floats)
        seconds = time.perf_counter() - start
        outputs = _summarise({n: (array, known[n].info) for n, array in results.items()}, top, names_for)
        runs.append({"input": title, "seconds": seconds, "outputs": list(map(asdict, outputs))})
        if output:
            kept[title] = results
        if not as_json:
            console.print_text(f"{printable(title)}  ({_text.duration(seconds)})\n{_show(outputs)}\n")
    if output:
        write_arrays(output, {n if len(kept) == 1 else f"{t}/{n}": a for t in kept for n, a in kept[t].items()})
        console.remark(f"Wrote {output}")
    _remark_on_pictures(request)
    homes = Counter(record.backend for record in model.placement)
    if as_json:
        console.print_json({"layers": homes, "runs": runs})
    else:
        console.print_text("Layers: " + (", ".join(f"{count} on {name}" for name, count in homes.items()) or "none"))


def _inputs(
    request: arguments.Request, model: armlite.Model, seed: int, show_progress: bool
) -> Iterator[tuple[str, dict[str, Array]]]:
    if not (samples := request.samples()):
        yield f"random input, seed {seed}", model.sample_inputs(seed)
    for sample in console.progress(samples, "Running") if show_progress and len(samples) > 1 else samples:
        yield sample.title, request.read(sample)


def _summarise(
    results: Mapping[str, tuple[Array, armlite.TensorInfo]], top: int, names_for: Callable[[int], list[str]] | None
) -> list[_Output]:
    outputs, problems, labelled = [], [], False
    for name, (array, info) in results.items():
        values, names = answers.real_values(array, info), None
        if (classes := answers.class_count(values)) and names_for:
            try:
                names, labelled = names_for(classes), True
            except ArmliteError as problem:
                problems.append(problem)  # they may be meant for another output
        scores = answers.top_scores(values, top, names) if classes else []
        outputs.append(_Output(name, array.dtype.name, array.shape, answers.statistics(values), scores))
    if names_for and not labelled:
        raise problems[0] if problems else ArmliteError("no output is a row of class scores; leave out --labels")
    return outputs


def _show(outputs: Sequence[_Output]) -> str:
    lines = []
    for output in outputs:
        figures = ", ".join(f"{key} {value:.4g}" for key, value in output.statistics.items())
        lines.append(printable(f"  {output.name}: {output.dtype} {_text.dimensions(output.shape)}; {figures}"))
        lines += [printable(f"    {s.score:9.4f}  {s.index:5}  {s.label or ''}").rstrip() for s in output.top]
    return "\n".join(lines)


def _remark_on_pictures(request: arguments.Request) -> None:
    """A model does not say how it wants its pixels, and a wrong guess looks just like a poor model."""
    for name in sorted(request.pictures):
        from armlite.tools.images import normalisation

        if normal := normalisation(request.network.inputs[name].info, request.mean, request.std):
            mean, std = (",".join(f"{value:g}" for value in values) for values in normal)
            console.remark(f"Input {name!r} got (pixel - {mean}) / {std}; --mean and --std set these.")
