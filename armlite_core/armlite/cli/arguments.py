"""The arguments and options that several commands share, and the loading that they describe."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
from click.core import ParameterSource

import armlite
from armlite.cli import console
from armlite.compiled.names import names_compiled_file
from armlite.errors import did_you_mean, require
from armlite.execution.samples import random_array
from armlite.runtime.settings import MAX_THREADS
from armlite.tensor import Array
from armlite.tools.input_files import Sample, find_samples
from armlite.tools.ports import Ports

if TYPE_CHECKING:
    from armlite.tools.images import PictureReader, Shown

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"write one number, or one for each channel with commas between, not {text!r}") from None


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = re.split(r"\s*[x,×]\s*", sizes.strip("[](), "))
    if not all(part.isdecimal() for part in parts):
        raise ValueError(f"write it as NAME=1x3x224x224, not {text!r}")
    return name, tuple(map(int, parts))


def pair(form: str) -> Callable[[str], tuple[str, str]]:
    def parse(text: str) -> tuple[str, str]:
        left, _, right = text.rpartition("=")
        if not left or not right:
            raise ValueError(f"write it as {form}, not {text!r}")
        return left, right

    return parse


def _option(text: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(r"([^.=]+)\.([^=]+)=(.*)", text)):
        raise ValueError(f"write it as BACKEND.KEY=VALUE, not {text!r}")
    return match.groups()


def input_for(name: str, inputs: list[str]) -> str:
    """The one that `--shape` means. A sole input needs no name."""
    require(name or len(inputs) == 1, f"the model has the inputs {inputs}; say which, as in --shape NAME=1x128")
    require(not name or name in inputs, f"the model has no input {name!r}{did_you_mean(name, inputs)}")
    return name or inputs[0]


@dataclass(frozen=True)
class Request:
    """The shared part of a command line."""

    model: str
    shape: Sequence[tuple[str, tuple[int, ...]]] = ()
    signature: str | None = None
    backends: Sequence[str] | None = None
    threads: int | None = None
    option: Sequence[tuple[str, str, str]] = ()
    pin: Sequence[tuple[str, str]] = ()
    no_fallback: bool = False
    files: Sequence[str] = ()
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool = False
    letterbox: bool | None = None
    white: float | None = None
    frames: str | None = None
    readers: dict[str, PictureReader] = field(default_factory=dict)
    """For the inputs that have been read from pictures."""
    shown: dict[str, Shown] = field(default_factory=dict)
    """The pictures of the sample that was read last, by input."""

    @property
    def is_compiled(self) -> bool:
        return names_compiled_file(self.model)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]] | None:
        if self.is_compiled:
            return self._admitted_shapes() or None
        shapes = dict(self.shape)
        if "" in shapes:
            shapes[input_for("", list(self.load().inputs))] = shapes.pop("")
        return shapes or None

    @property
    def options(self) -> dict[str, dict[str, str]]:
        options: dict[str, dict[str, str]] = {}
        for backend, key, value in self.option:
            options.setdefault(backend, {})[key] = value
        return options

    def load(self, shapes: Mapping[str, Sequence[int | None]] | None = None) -> armlite.Network:
        problem = f"this command needs the original model, and {self.model!r} is the name of a compiled file"
        require(not self.is_compiled, f"{problem}; run, bench, inspect and generate take those")
        return armlite.load(self.model, shapes, signature=self.signature)

    @functools.cached_property
    def as_saved(self) -> armlite.Network:
        return self.load(None if self.is_compiled else self.shapes)

    @functools.cached_property
    def compiled(self) -> armlite.CompiledModel:
        self.check_options()
        return armlite.load_compiled(self.model, self.threads, options=self.options)

    def check_options(self) -> None:
        """Only a plugin that restores its part of a compiled file reads options."""
        if self.option:
            from armlite.tools.compiled_files import Contents

            plugins = Contents.read(self.model).plugins
            for backend, key, _ in self.option:
                problem = f"--option {backend}.{key} cannot change a compiled file that needs no plugin {backend!r}"
                require(backend in plugins, f"{problem}; give it to armlite compile")

    @functools.cached_property
    def network(self) -> armlite.Network:
        return self.framed(self.as_saved)

    def framed(self, network: armlite.Network) -> armlite.Network:
        if not self.frames:
            return network
        from armlite.tools.frames import with_frames

        return with_frames(network, self.frames, self.mean, self.std, bgr=self.bgr)

    @functools.cached_property
    def ports(self) -> Ports:
        """All that reading inputs and answers needs of the model."""
        if not self.is_compiled:
            return Ports(self.network)
        ports = Ports(self.compiled)
        ports.chosen |= self.shapes or {}
        return ports

    def random_input(self, model: armlite.Model | armlite.CompiledModel, seed: int = 0) -> dict[str, Array]:
        arrays = model.sample_inputs(seed)
        if not self.is_compiled or not self.shapes:
            return arrays
        generator, shapes = np.random.default_rng(seed), {n: a.shape for n, a in arrays.items()} | self.shapes
        return {name: random_array(info.with_shape(shapes[name]), generator) for name, info in model.inputs.items()}

    def remark_on_frames(self) -> None:
        if self.frames:
            from armlite.tools.images import PictureReader

            if scaling := PictureReader(self.as_saved, self.mean, self.std).scaling:
                console.remark(f"The frames became {scaling}; --mean and --std set these.")

    def optimize(self) -> armlite.Model:
        fallback = not self.no_fallback
        return armlite.optimize(self.network, self.backends, self.threads, fallback, self.options, pins=dict(self.pin))

    def samples(self) -> list[Sample]:
        return find_samples(self.files, list(self.ports.inputs)) if self.files else []

    def read(self, sample: Sample) -> dict[str, Array]:
        self.shown.clear()
        return sample.read(list(self.ports.inputs), self._read_picture)

    def one_input(self) -> dict[str, Array] | None:
        samples = self.samples()
        require(len(samples) <= 1, f"this command takes the inputs of one run, not of {len(samples)}")
        return self.read(samples[0]) if samples else None

    def _admitted_shapes(self) -> dict[str, tuple[int, ...]]:
        inputs = self.compiled.inputs
        shapes = {input_for(name, list(inputs)): shape for name, shape in self.shape}
        for name, shape in shapes.items():
            problem = f"--shape cannot change input {name!r} of a compiled file, which is {inputs[name]}"
            require(inputs[name].admits(shape), f"{problem}; give it to armlite compile")
        return shapes

    def _read_picture(self, path: Path, name: str) -> Array:
        from armlite.tools.images import PictureReader

        if name not in self.readers:
            mean, std, bgr = (None, None, False) if self.frames else (self.mean, self.std, self.bgr)
            self.readers[name] = PictureReader(
                self.ports, mean, std, bgr=bgr, letterbox=self.letterbox, white=self.white, input=name
            )
        self.shown[name] = self.readers[name].read(path)
        return self.shown[name].array


def refuse(context: str, *names: str) -> None:
    """Stop if the command line has one of these options. They go by the names of their parameters."""
    given = click.get_current_context()
    for option in given.command.params:
        if option.name in names and given.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[-1]} does not apply to {context}")


def refuse_for_compiled(*others: str) -> None:
    refuse("a compiled file; give it to armlite compile", "signature", "backends", "pin", "frames")
    refuse("a compiled file; use the original model", "no_fallback", *others)


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def takes_request(command: Command) -> Command:
    """Gather the shared options into one `Request`, which the command gets first."""

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        shared: Iterable[str] = given.keys() & {field.name for field in dataclasses.fields(Request)}
        request = Request(**{name: given.pop(name) for name in shared})
        command(request, **given)

    return gather


model = _together(
    click.argument("model"),
    click.option("--shape", type=_shape, multiple=True, metavar="[NAME=]1x3x224x224", help="The sizes of an input."),
    click.option("--signature", metavar="NAME", help="Which signature to use, in a file with several."),
)
scaling = _together(
    click.option("--mean", type=_numbers, metavar="R,G,B", help="Subtract this from a picture's pixels."),
    click.option("--std", type=_numbers, metavar="R,G,B", help="Then divide them by this."),
    click.option("--bgr", is_flag=True, help="The model wants blue, green, red."),
)
inputs = _together(
    click.argument("files", nargs=-1, metavar="[INPUT]..."),
    scaling,
    click.option("--letterbox/--stretch", default=None, help="Keep a picture's proportions, between bars, or not."),
    click.option("--white", type=float, metavar="N", help="The value of white in a picture of more than 8 bits."),
)
frames = click.option(
    "--frames",
    type=click.Choice(["rgb", "bgr"], case_sensitive=False),
    help="Take uint8 frames, channels last, and compile their conversion into the model.",
)
pins = click.option(
    "--pin",
    type=pair("LAYER=BACKEND"),
    multiple=True,
    metavar="LAYER=BACKEND",
    help="Place a layer, or a type of layer.",
)
placement = _together(
    pins, click.option("--no-fallback", is_flag=True, help="Fail if a layer is left for the ref backend.")
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")


def backends(meaning: str = "In order of preference, or auto. By default the CPU backends.") -> Decorator:
    return _together(
        click.option("--backends", type=names, metavar="A,B", help=meaning),
        click.option("--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="By default one a core."),
        click.option("--option", type=_option, multiple=True, metavar="BACKEND.KEY=VALUE", help="A backend's option."),
    )
