"""Running a check in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path


def python(*arguments):
    """The fuzzer forks, so it gets a process without the threads and drivers of other tests."""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    process = subprocess.run([sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True)
    assert process.stdout, process.stderr
    return json.loads(process.stdout)
