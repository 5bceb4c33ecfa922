"""The code samples of the README and of docs/ run as tests.

The convention, for whoever writes a page:

- All the ```python blocks of one page run in order, as one script, in a process of their own. Use `assert` where a
  sample should show a result.
- They start in a scratch folder that holds `model.tflite` (the demo classifier: uint8[1, 32, 32, 3] "image" to
  uint8[1, 4] "scores"), its `picture.png` and `labels.txt`, and `model.onnx` (float32[batch, 3, height, width]
  "image" to float32[batch, 4] "scores"). The public models and their photos are there too, by their own names,
  and `photos/` holds a few pictures.
- In guide.md and commands.md, each line of a ```sh block that starts with `armlite ` runs too, and must succeed.
- To leave a block out, put `<!-- not run: THE REASON -->` on the line before it.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from armlite.cli import main
from support.samples import blocks, script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def write_onnx_model(path):
    from onnx import TensorProto, helper, numpy_helper, save

    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    nodes = [
        helper.make_node("Conv", ["image", "weights"], ["features"], "conv"),
        helper.make_node("GlobalAveragePool", ["features"], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["scores"], "flatten"),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, "height", "width"])
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 4])
    graph = helper.make_graph(nodes, "sample", [image], [scores], [numpy_helper.from_array(weights, "weights")])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def write_photos(folder):
    folder.mkdir()
    for turn in range(4):
        Image.open(ROOT / "examples/demo/picture.png").rotate(90 * turn).save(folder / f"{turn}.png")


@pytest.fixture
def folder(request, tmp_path, monkeypatch, page):
    for name in ("model.tflite", "picture.png", "labels.txt"):
        shutil.copy(ROOT / "examples/demo" / name, tmp_path)
    if page.stem != "commands":  # which says that its samples run in the demo's folder
        write_onnx_model(tmp_path / "model.onnx")
    code = "".join(block for language in ("python", "sh") for _, block in blocks(page.read_text(), language))
    if "photos" in code:
        write_photos(tmp_path / "photos")
    own = {"model.tflite", "model.onnx", "model_int8.onnx"}
    if set(re.findall(r"[\w.-]+\.(?:tflite|onnx|circle|jpg)\b", code)) - own:
        models = request.getfixturevalue("models")
        for path in (*models.glob("*.*"), *models.glob("inputs/*")):
            (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_blocks_are_found_and_can_be_left_out():
    text = "intro\n```python\na = 1\n```\n<!-- not run: why -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```\n"
    assert script(text) == "\n\na = 1\n" + "\n" * 9 + "d\n"


@pytest.mark.parametrize("page", [page for page in PAGES if script(page.read_text())], ids=lambda page: page.name)
def test_python_samples(page, folder):
    path = folder / f"{page.stem.replace('-', '_')}_md.py"
    path.write_text(script(page.read_text()))
    process = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem in ("guide", "commands")], ids=lambda page: page.name)
def test_command_samples(page, folder):
    lines = [line for _, block in blocks(page.read_text(), "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("armlite ")]
    assert commands
    for arguments in commands:
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.output)
