"""`armlite compile`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path, PurePath

import click

import armlite
from armlite import _text
from armlite.cli import arguments, console
from armlite.compiled.container import SUFFIX
from armlite.compiled.names import names_compiled_file
from armlite.errors import require
from armlite.native import cpus
from armlite.tools.compiled_files import Contents, Named
from armlite.tools.ports import FRAMES

_MODEL_SUFFIXES = (".tflite", ".circle", ".onnx", ".zip")
_TEXT_FILES = ("tokenizer.json", "config.json", "genai_config.json")


def _cpu_names(text: str) -> list[str]:
    names = arguments.names(text) or [text]
    try:
        return [name if name == "native" else cpus.named(name).name for name in names]
    except armlite.ArmliteError as error:
        raise ValueError(str(error)) from None


@click.command("compile")
@arguments.model
@click.option("-o", "--output", metavar=f"FILE{SUFFIX}", help="By default the model's name, in this folder.")
@click.option(
    "--cpu",
    type=_cpu_names,
    multiple=True,
    metavar="NAME",
    help="A core or a board, such as cortex-a76 or raspberry-pi-4; repeat it for several. By default this machine.",
)
@click.option("--fixed", is_flag=True, help="Take only the sizes of --shape. The file is smaller, and made sooner.")
@click.option(
    "--carry",
    type=arguments.pair("OUTPUT=INPUT"),
    multiple=True,
    metavar="OUTPUT=INPUT",
    help="Feed an output to an input of the next run.",
)
@click.option("--text", is_flag=True, help="Compile a .onnx file as a language model, with the tokenizer beside it.")
@arguments.backends("In order of preference. By default the CPU backend.")
@arguments.pins
@arguments.frames
@arguments.scaling
@arguments.as_json
@arguments.takes_request
def command(
    request: arguments.Request,
    output: str | None,
    cpu: Sequence[list[str]],
    fixed: bool,
    carry: Sequence[tuple[str, str]],
    text: bool,
    as_json: bool,
) -> None:
    """Compile a model into one file, which runs with armlite's core alone.

    Sizes that the model leaves open stay open. Those of --shape get code of their own, which is quicker; give it
    several times for several. The file holds machine code, so whoever runs it must trust you.

    MODEL may be a language model's folder or repository, as for `armlite generate`. The file then holds its tokenizer
    and settings too.
    """
    output = output or _name_for(request.model)
    if not names_compiled_file(output):
        raise click.UsageError(f"the name of the output must end in {SUFFIX}, as the commands take no other")
    if not request.frames and (request.mean or request.std or request.bgr):
        raise click.UsageError("--mean, --std and --bgr are compiled in only with --frames")
    if len(dict(carry)) < len(set(carry)):
        raise click.UsageError("--carry feeds each output to one input only")
    cpu_names = [name for names in cpu for name in names] or None
    shared = output, request.backends, request.threads, request.options, cpu_names
    if not request.is_compiled and (text or _is_language_model(request.model)):
        from armlite.text import compile

        others = "shape", "fixed", "signature", "carry", "frames"
        arguments.refuse("a language model's folder; name its .onnx file to compile only that", *others)
        console.remark(f"Loading {request.model}...")
        compile(request.model, *shared, pins=dict(request.pin), progress=_progress)
    else:
        console.remark(f"Loading {request.model}...")
        network, shapes = _network(request, fixed)
        armlite.compile(network, *shared, pins=dict(request.pin), carry=dict(carry), shapes=shapes, progress=_progress)
    request.remark_on_frames()
    contents = Contents.read(output)
    if as_json:
        console.print_json({"file": output} | contents.to_dict())
    else:
        console.print_text(f"Wrote {output}, {_text.size(contents.file_bytes)}.\n\n{contents.summary()}")


def _progress(stage: str) -> None:
    console.remark(f"Compiling {stage.removesuffix(', ...')}...")


def _is_language_model(model: str) -> bool:
    """A repository, or a folder with a tokenizer or settings. Any other folder may be an nnpackage."""
    if model.startswith("hf://"):
        return not model.lower().endswith(_MODEL_SUFFIXES)
    folder = Path(model)
    places = (folder, folder / "..") if folder.name == "onnx" else (folder,)
    has_text = any(os.path.exists(place / name) for place in places for name in _TEXT_FILES)
    return has_text and not os.path.exists(folder / "metadata/MANIFEST")


def _name_for(model: str) -> str:
    path = PurePath(model if model.startswith("hf://") else os.path.abspath(model))
    return (path.stem if path.suffix.lower() in _MODEL_SUFFIXES else path.name) + SUFFIX


def _network(request: arguments.Request, fixed: bool) -> tuple[armlite.Network, list[Named]]:
    """With the sets of sizes that get code of their own."""
    network = request.load()
    sets = _sets(request.shape, list(network.inputs))
    if fixed and len(sets) != 1:
        raise click.UsageError("--fixed needs one --shape for each input with open sizes")
    declared = sets[0] if fixed else _widened(network, sets)
    if declared:
        network = request.load(declared)
    framed = request.framed(network)
    for name in framed.inputs:
        if FRAMES + name in framed.metadata:
            from armlite.tools.frames import frame_shape

            info = network.inputs[name].info
            sets = [each | {name: frame_shape(info, each[name])} if name in each else each for each in sets]
    return framed, sets


def _sets(given: Sequence[tuple[str, tuple[int, ...]]], inputs: list[str]) -> list[Named]:
    """The first shape of each input, then the second, and so on. An input with one shape has it in all."""
    by_input: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in given:
        by_input.setdefault(arguments.input_for(name, inputs), []).append(shape)
    count = max(map(len, by_input.values()), default=0)
    for name, shapes in by_input.items():
        if len(shapes) not in (1, count):
            raise click.UsageError(f"--shape gives {name!r} {len(shapes)} shapes; give it one, or {count} like others")
    return [{name: shapes[index % len(shapes)] for name, shapes in by_input.items()} for index in range(count)]


def _widened(network: armlite.Network, sets: list[Named]) -> dict[str, tuple[int | None, ...]]:
    """New shapes for the inputs whose own rule out some that are wanted."""
    widened = {}
    for name in sets[0] if sets else ():
        info, shapes = network.inputs[name].info, [each[name] for each in sets]
        require(len(set(map(len, shapes))) == 1, f"the shapes of {name!r} must all have the same number of sizes")
        if not all(map(info.admits, shapes)):
            own = dict(enumerate(info.shape))
            widened[name] = tuple(
                sizes[0] if len(set(sizes)) == 1 and own.get(axis, 0) is not None else None
                for axis, sizes in enumerate(zip(*shapes))
            )
    return widened
