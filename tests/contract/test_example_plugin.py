"""The example plugin, installed as a user would install it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend_plugin"

SCRIPT = """
import json, numpy as np, armlite
network = armlite.Network()
hidden = network.fully_connected(network.input("x", (1, 2)), [[1, 2], [3, 4]], name="dense")
network.output(network.softmax(hidden, name="softmax"))
model = armlite.optimize(network, ["blas", "ref"])
print(json.dumps({
    "usable": [status.name for status in armlite.available_backends() if status.available],
    "homes": {record.layer: record.backend for record in model.placement},
    "result": model.run(np.float32([[1, -1]]))["softmax"].tolist(),
}))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with the plugin installed, and parses what it prints."""
    target = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--no-cache-dir", "--target", target, EXAMPLE], check=True)
    environment = {**os.environ, "PYTHONPATH": str(target)}
    return lambda *arguments: json.loads(subprocess.check_output([sys.executable, *arguments], env=environment))


def test_it_is_short():
    assert len((EXAMPLE / "armlite_blas.py").read_text().splitlines()) < 60


def test_it_is_discovered_and_preferred(python):
    seen = python("-c", SCRIPT)
    assert "blas" in seen["usable"]
    assert seen["homes"] == {"dense": "blas", "softmax": "ref"}
    assert seen["result"] == [[0.5, 0.5]]


def test_it_passes_check_backend(python):
    report = python("-c", "from armlite.cli import main; main()", "check-backend", "blas", "--cases", "4", "--json")
    assert report["ok"]
    assert report["types"]["FullyConnected"]["passed"] == 8
    assert report["types"]["Unary"]["passed"] == 32
    assert report["types"]["Conv2d"]["passed"] == 0
