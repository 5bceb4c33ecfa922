import hashlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.onnx.models import reals, session
from support.text import write_folder

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("script", "options", "row"),
    [
        ("speed.py", ["--seconds", "0"], r"\| model.tflite \| [\d.]+ \| [\d.]+ \| - \| ([\d.]+|-) \| [\d.]+x \|"),
        ("startup.py", [], r"\| model.tflite( \| [\d.]+ s, \d+ MiB){4} \|"),
    ],
)
def test_a_benchmark_script_gives_its_table(script, options, row):
    command = [sys.executable, f"benchmarks/{script}", "examples/demo/model.tflite", "--rounds", "1", *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.search(row, process.stdout), process.stdout + process.stderr


@pytest.fixture
def fetcher(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("fetch_models")


def test_every_model_of_the_headline_table_can_be_fetched(fetcher, tmp_path):
    section = (ROOT / "docs/performance.md").read_text(encoding="utf-8").split("\n## ")[1]
    measured = set(re.findall(r"^\| (\w+) \| [\d.]+ \|", section, re.MULTILINE))
    assert measured == {Path(name).stem for name in fetcher.recipes(tmp_path)} - {"picture"}


def test_every_model_of_a_stream_can_be_fetched(fetcher, tmp_path):
    known = fetcher.recipes(tmp_path) | fetcher.stream_recipes()
    assert {stream.file for stream in fetcher.STREAMS.values()} <= known.keys()


def test_the_made_detector_finds_enough_boxes_for_its_stream(fetcher, tmp_path):
    name = fetcher.STREAMS["detect"].file
    assert fetcher.main([str(tmp_path), name]) is None
    boxes, scores = session(tmp_path / name).run(None, {"images": reals(1, 3, 320, 320, low=0)})
    assert len(boxes) == len(scores) > 20 and (boxes[:, 2:] > boxes[:, :2]).all()


def test_the_text_benchmark_gives_its_table(tmp_path):
    options = ["--rounds", "1", "--prompts", "9", "--tokens", "2", "--backend", "ref"]
    command = [sys.executable, "benchmarks/generate.py", write_folder(tmp_path), *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.search(r"\| 9 \| armlite( \| [\d.]+){4} \|", process.stdout), process.stdout + process.stderr


def test_the_stream_benchmark_gives_its_table(tmp_path):
    from onnx import parser, save

    decoder = """<ir_version: 8, opset_import: ["": 17]>
        decoder (int64[b, n] input_ids, float[b, 1, p, 1] "past_key_values.0")
        => (float[b, 1, 1] logits, float[b, 1, t, 1] "present.0") {
            ids = Cast <to = 1> (input_ids)
            axes = Constant <value_ints = [1, 3]> ()
            new = Unsqueeze (ids, axes)
            "present.0" = Concat <axis = 2> ("past_key_values.0", new)
            logits = ReduceMean <axes = [2], keepdims = 0> ("present.0")
        }"""
    save(parser.parse_model(decoder), tmp_path / "smollm2_135m_f32.onnx")
    command = [sys.executable, "benchmarks/streams.py", tmp_path, "decode", "--rounds", "1", "--backend", "ref"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert not process.returncode and "| decode | 33 |" in process.stdout, process.stdout + process.stderr


def test_a_download_is_kept_only_if_its_checksum_is_right(fetcher, tmp_path, monkeypatch):
    published = tmp_path / "host/owner/repository/abc/file"
    published.parent.mkdir(parents=True)
    published.write_bytes(b"weights")
    source = {"github": "owner/repository", "commit": "abc", "path": "file"}
    sums = {"bad": "0" * 64, "good": hashlib.sha256(b"weights").hexdigest()}
    monkeypatch.setattr(fetcher, "GITHUB", (tmp_path / "host").as_uri())
    monkeypatch.setattr(fetcher, "SOURCES", {name: source | {"sha256": sums[name]} for name in sums})
    assert fetcher.main([str(tmp_path / "models"), "bad", "good"]).startswith("Not fetched: bad.")
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == ["good", "shapes.json"]
