"""The arguments and options that several commands share, and the loading that they describe."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

import armlite
from armlite.errors import require
from armlite.runtime.samples import likely_graph
from armlite.runtime.settings import MAX_THREADS
from armlite.tensor import Array
from armlite.tools.input_files import Sample, find_samples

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


def _pin(text: str) -> tuple[str, str]:
    layer, _, backend = text.rpartition("=")
    if not layer or not backend:
        raise ValueError(f"write it as LAYER=BACKEND, not {text!r}")
    return layer, backend


def _option(text: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(r"([^.=]+)\.([^=]+)=(.*)", text)):
        raise ValueError(f"write it as BACKEND.KEY=VALUE, not {text!r}")
    return match.groups()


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
    pictures: set[str] = field(default_factory=set)
    """The inputs that have been read from pictures."""

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]] | None:
        shapes = dict(self.shape)
        if "" in shapes:
            inputs = list(armlite.load(self.model, signature=self.signature).inputs)
            require(len(inputs) == 1, f"the model has the inputs {inputs}; say which, as in --shape NAME=1x128")
            shapes[inputs[0]] = shapes.pop("")
        return shapes or None

    @property
    def options(self) -> dict[str, dict[str, str]]:
        options: dict[str, dict[str, str]] = {}
        for backend, key, value in self.option:
            options.setdefault(backend, {})[key] = value
        return options

    @functools.cached_property
    def network(self) -> armlite.Network:
        return armlite.load(self.model, self.shapes, signature=self.signature)

    def optimize(self) -> armlite.Model:
        fallback = not self.no_fallback
        return armlite.optimize(self.network, self.backends, self.threads, fallback, self.options, pins=dict(self.pin))

    def samples(self) -> list[Sample]:
        return find_samples(self.files, list(self.network.inputs)) if self.files else []

    def read(self, sample: Sample) -> dict[str, Array]:
        return sample.read(list(self.network.inputs), self._read_picture)

    def one_input(self) -> dict[str, Array] | None:
        samples = self.samples()
        require(len(samples) <= 1, f"this command takes the inputs of one run, not of {len(samples)}")
        return self.read(samples[0]) if samples else None

    @functools.cached_property
    def _likely_inputs(self) -> Mapping[str, armlite.Tensor]:
        return likely_graph(self.network).inputs

    def _read_picture(self, path: Path, name: str) -> Array:
        from armlite.tools.images import read_image

        self.pictures.add(name)
        return read_image(path, self._likely_inputs[name].info, self.mean, self.std, bgr=self.bgr)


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
inputs = _together(
    click.argument("files", nargs=-1, metavar="[INPUT]..."),
    click.option("--mean", type=_numbers, metavar="R,G,B", help="Subtract this from a picture's pixels."),
    click.option("--std", type=_numbers, metavar="R,G,B", help="Then divide them by this."),
    click.option("--bgr", is_flag=True, help="Give a picture's channels as blue, green, red."),
)
placement = _together(
    click.option("--pin", type=_pin, multiple=True, metavar="LAYER=BACKEND", help="Place a layer, or a type of layer."),
    click.option("--no-fallback", is_flag=True, help="Fail if a layer is left for the ref backend."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")


def backends(meaning: str = "In order of preference, or auto. By default the CPU backends.") -> Decorator:
    return _together(
        click.option("--backends", type=names, metavar="A,B", help=meaning),
        click.option("--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="By default one a core."),
        click.option("--option", type=_option, multiple=True, metavar="BACKEND.KEY=VALUE", help="A backend's option."),
    )
