import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("script", "options", "row"),
    [
        ("speed.py", ["--seconds", "0"], r"\| model.tflite \| [\d.]+ \| [\d.]+ \| - \| ([\d.]+|-) \| [\d.]+x \|"),
        ("startup.py", [], r"\| model.tflite( \| [\d.]+ s, \d+ MiB){3} \|"),
    ],
)
def test_a_benchmark_script_gives_its_table(script, options, row):
    command = [sys.executable, f"benchmarks/{script}", "examples/demo/model.tflite", "--rounds", "1", *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.search(row, process.stdout), process.stdout + process.stderr
