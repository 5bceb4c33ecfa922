"""What all the commands share, and those that only report."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from armlite import Network, optimize
from armlite.cli import COMMANDS
from armlite.tools.page import render
from support.nets import doubler, floats, two_ports
from support.toys import chain

WITH_MODEL = ["run", "inspect", "explain", "profile", "bench", "compare"]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_json(armlite, command):
    assert command in armlite("--help").stdout
    assert "--json" in armlite(command, "--help").stdout


@pytest.mark.parametrize("command", WITH_MODEL)
def test_a_missing_or_foreign_model_is_one_line(armlite, command):
    assert "no file 'absent.tflite'" in armlite.error(command, "absent.tflite", "--json")
    assert "labels.txt" in armlite.error(command, "labels.txt")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["explian"], 2, "did you mean 'explain'"),
        (["run"], 2, "MODEL"),
        (["run", "model.tflite", "--threads", "0"], 2, "--threads"),
        (["run", "model.tflite", "--shape", "big"], 2, "NAME=1x3x224x224"),
        (["run", "model.tflite", "--mean", "grey"], 2, "one for each channel"),
        (["run", "model.tflite", "--pin", "conv1"], 2, "LAYER=BACKEND"),
        (["run", "model.tflite", "--option", "fast"], 2, "BACKEND.KEY=VALUE"),
        (["run", "model.tflite", "--option", "ref.fast=1"], 1, "bad options for backend 'ref'"),
        (["run", "model.tflite", "--backends", "reff"], 1, "did you mean 'ref'"),
        (["run", "model.tflite", "--shape", "imag=1x32x32x3"], 1, "imag"),
        (["explain", "model.tflite", "--html", "no/such/page.html"], 1, "No such file"),
        (["bench", "model.tflite", "--peers", "lite"], 1, "did you mean 'litert'"),
        (["bench", "model.tflite", "--backends", "nothing"], 1, "not installed"),
        (["compare", "model.tflite", "--backends", "ref"], 1, "no backend to compare"),
    ],
)
def test_a_mistake_is_one_line(armlite, arguments, status, message):
    assert message in armlite.error(*arguments, status=status)


def test_a_skipped_backend_is_a_warning_beside_the_json(armlite):
    result = armlite("explain", "model.tflite", "--backends", "gpu9,ref", "--json")
    assert result.stderr.startswith("Warning: backend 'gpu9' is skipped")
    assert json.loads(result.stdout)["devices"] == {"ref": "NumPy"}


def test_python_m_works_and_loads_nothing_that_it_does_not_need(armlite):
    command = [sys.executable, "-X", "importtime", "-m", "armlite", "run", "model.tflite", "--backends", "ref"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "scores: uint8 1x4" in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"PIL", "onnx", "llvmlite", "pyopencl", "ai_edge_litert", "onnxruntime", "openvino"}


def test_backends(armlite):
    assert {"name": "ref", "available": True, "reason": None, "device": "NumPy", "devices": []} in armlite.json(
        "backends"
    )
    assert ["ref", "yes", "NumPy"] in [line.split() for line in armlite("backends").stdout.splitlines()]


def test_inspect(armlite):
    found = armlite.json("inspect", "model.tflite")
    quantization = {"scale": [1 / 128], "zero_point": [128], "axis": None}
    assert found["inputs"] == [
        {"name": "image", "shape": [1, 32, 32, 3], "dtype": "uint8", "quantization": quantization}
    ]
    weights = [16 * 27, 32 * 144, 48 * 288, 4 * 48]
    assert found["parameters"] == sum(weights) + 16 + 32 + 48 + 4
    assert found["macs"] == sum(count * side**2 for count, side in zip(weights, [15, 7, 3, 1]))
    assert "zero point 128" in armlite("inspect", "model.tflite").stdout
    assert "int8[1, 7, 7, 32]" in armlite("inspect", "model.tflite", "--layers").stdout


@pytest.mark.parametrize("shape", ["2x32x32x3", "image=2,32,32,3", "image=[2, 32, 32, 3]"])
def test_shape(armlite, shape):
    assert armlite.json("explain", "model.tflite", "--shape", shape, "--backends", "ref")["shapes"] == {
        "image": [2, 32, 32, 3]
    }


def test_open_sizes_are_stated_and_a_shape_must_say_whose_it_is(armlite, serve):
    serve(doubler())
    assert "Counted for 'x' 1x3" in armlite("inspect", "any").stdout
    serve(two_ports())
    assert "say which" in armlite.error("inspect", "any", "--shape", "2x3")


def test_explain_with_a_pin(armlite):
    layers = armlite.json("explain", "model.tflite", "--backends", "cpu", "--pin", "Softmax=ref")["layers"]
    assert [(layer["backend"], layer["refusals"]) for layer in layers if layer["type"] == "Softmax"] == [
        ("ref", {"cpu": "the layer is pinned to ref"})
    ]


def test_profile_and_its_trace(armlite):
    found = armlite.json("profile", "model.tflite", "picture.png", "--runs", 2, "--trace", "trace.json")
    assert sum(event["macs"] for event in found["events"]) == armlite.json("inspect", "model.tflite")["macs"]
    trace = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [record["name"] for record in trace if record["ph"] == "X"] == [event["name"] for event in found["events"]]
    assert len(armlite("profile", "model.tflite", "--top", 2).stdout.splitlines()) == 1 + 2 + 2


def test_bench_times_a_backend_beside_a_peer(armlite):
    arguments = ["--backends", "ref,absent", "--peers", "litert", "--runs", 3, "--threads", 1]
    ours, absent, peer = armlite.json("bench", "model.tflite", *arguments)["timings"]
    assert (ours["name"], list(ours["layers"]), peer["name"]) == ("ref", ["ref"], "litert")
    assert "not installed" in absent["problem"]
    for timing in (ours, peer):
        assert (timing["problem"], timing["runs"]) == (None, 3)
        assert list(timing["percentiles"].values()) == sorted(timing["percentiles"].values())
        assert timing["peak_bytes"] > 1 << 20 and timing["load"] > 0


def test_bench_says_why_a_peer_cannot_run_the_model(armlite):
    lines = armlite(
        "bench", "model.tflite", "--backends", "ref", "--peers", "onnxruntime", "--runs", 1
    ).stdout.splitlines()
    assert lines[1].startswith("ref") and "MiB" in lines[1]
    assert lines[2].startswith("onnxruntime") and "failed" in lines[2]


HOSTILE = "\x1b]0;x\x07<script>\"'&\r\x9b"


@pytest.mark.parametrize("command", ["run", "inspect", "explain", "profile", "compare"])
def test_names_from_a_model_emit_no_control_codes(armlite, serve, command):
    network = Network()
    network.output(network.tanh(network.input(HOSTILE, (None, 3)), name=HOSTILE))
    serve(network)
    for options in ([], ["--json"]):
        output = armlite(command, "any", *options).output
        assert "<script>" in output and output.replace("\n", "").isprintable()
    assert armlite.error("run", "any", f"{HOSTILE}=absent{HOSTILE}.npy").isprintable()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(armlite, serve):
    names = ['"><script>alert(1)</script>', "' onclick='x", '" onclick="x', "</pre><img src=x>"]
    serve(chain(*names))
    armlite("explain", "<b>any", "--html", "page.html", "--profile", "--backends", "ref")
    page = Page("page.html")
    assert (page.tags.count("circle"), page.tags.count("path")) == (4, 3)
    assert all(name in page.text for name in [*names, "<b>any"])
    assert not {"script", "img", "link", "b"} & set(page.tags) and not {"src", "href", "onclick"} & page.attributes
    assert Path("page.html").read_text(encoding="utf-8").count('style="--heat:') == 4 + 4


def test_the_page_times_a_fused_group_as_one_and_lists_the_slowest_first():
    network = Network()
    x = network.transpose(network.input("x", (1, 3, 8, 8)), (0, 2, 3, 1), name="turn")
    network.output(network.softmax(network.conv2d(x, floats(4, 3, 3, 3), name="heavy"), name="last"))
    model = optimize(network, "ref")
    entries = [replace(entry, group=group) for entry, group in zip(model.explanation.layers, (0, 0, 1), strict=True)]
    profile = model.profile(runs=1)
    events = replace(profile.events[0], seconds=0.001), replace(profile.events[2], seconds=0.003)
    page = render(replace(model.explanation, layers=entries), "title", replace(profile, events=events))
    top, listing = page.split('<div class="layers"')
    rows = [re.findall(">([^<]+)</td>", row)[:6] for row in top.split("<tr>")[2:]]
    assert rows == [
        ["#2", "last", "Softmax", "ref", "3.00 ms", "75.0%"],
        ["#0 to 1", "heavy", "Conv2d + Transpose", "ref", "1.00 ms", "25.0%"],
    ]
    assert re.findall(r'rowspan="(\d)"[^>]*>([^<]+)', listing) == [("2", "1.00 ms for all 2"), ("1", "3.00 ms")]
