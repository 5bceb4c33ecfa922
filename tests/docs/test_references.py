"""What the reference pages say of JSON keys and of arguments is current."""

import inspect
import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import armlite
from armlite.backends import derive, hookimpl, register_plugin, unregister_plugin
from armlite.cli import main
from armlite.tools import answers, benchmark, comparison, frames, images, labels, page
from support.floats import classifier
from support.toys import PlanarMemory, spoiling, toy

ROOT = Path(__file__).parents[2]
MODEL = str(ROOT / "examples/demo/model.tflite")
ARGUMENTS = {
    "run": [MODEL],
    "compile": [MODEL],
    "inspect": [MODEL],
    "explain": [MODEL, "--backends", "device"],
    "profile": [MODEL, "--backends", "ref", "--runs", "1"],
    "bench": [MODEL, "--backends", "ref", "--runs", "1"],
    "compare": [MODEL, "--backends", "faulty"],
    "quantize": ["float.onnx", str(ROOT / "examples/demo/picture.png"), "-o", "model.onnx"],
    "export": [MODEL, "-o", "model.onnx"],
    "backends": [],
    "check-backend": ["faulty", "--types", "Pad", "--cases", "1"],
}


@pytest.fixture(scope="module")
def toys():
    """Backends that make copies and faults, so that no list is empty."""

    class Plugin:
        @hookimpl
        def armlite_backends(self, register):
            register(toy("device", memory=PlanarMemory("device")))
            register(spoiling(lambda array: array * 0, lambda *_: True))

    register_plugin(plugin := Plugin())
    yield
    unregister_plugin(plugin)


def documented():
    """For each command its rows: the names of an object, with none for the outermost, and its keys."""
    text = (ROOT / "docs/commands.md").read_text(encoding="utf-8").partition("\n## JSON\n")[2]
    rows = {}
    for line in re.findall(r"^\|.*`.*\|$", text, re.MULTILINE):
        command, names, keys = (re.findall("`(.+?)`", cell) for cell in line.split("|")[1:4])
        rows.setdefault(command[0] if command else list(rows)[-1], []).append((names or [""], keys))
    return rows


def test_every_command_has_its_keys_listed():
    assert set(documented()) == set(main.list_commands(None))


@pytest.mark.parametrize("command", ARGUMENTS)
def test_the_keys_of_the_json_are_those_listed(command, toys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if command == "quantize":
        armlite.save(classifier(), "float.onnx")
    rows, met = documented()[command], set()
    keys_of = {name: keys for names, keys in rows for name in names}

    def visit(name, value):
        for item in value.values() if name.endswith("{}") else value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                met.add(name)
                assert list(item) == [key.rstrip("[]{}") for key in keys_of[name]], name
                for key, inner in zip(keys_of[name], item.values()):
                    visit(key, inner)

    visit("", json.loads(CliRunner().invoke(main, [command, *ARGUMENTS[command], "--json"]).stdout))
    assert all(met.intersection(names) for names, _ in rows)


@pytest.mark.parametrize(
    "function",
    [
        armlite.load,
        armlite.optimize,
        armlite.quantize,
        armlite.save,
        derive,
        benchmark.Benchmark,
        comparison.compare,
        images.read_image,
        images.PictureReader,
        answers.AnswerReader,
        frames.with_frames,
        labels.read_labels,
        page.render,
    ],
)
def test_arguments_have_the_names_that_are_shown(function):
    text = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "writing-a-backend.md"))
    shown = re.search(rf"(?:## |\| )`[\w.]*\b{function.__name__}\((.+?)\)", text)[1]
    names, real = re.findall(r"(?:^|, )(\w+)", shown), inspect.signature(function).parameters
    assert names == [name for name in real if name in names]
