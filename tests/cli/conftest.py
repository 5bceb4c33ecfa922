import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from armlite.cli import main


class Terminal:
    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), "", catch_exceptions=False, prog_name="armlite")
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self(*arguments, "--json", status=status).stdout, parse_constant=refuse)

    def error(self, *arguments, status=1):
        result = self(*arguments, status=status)
        (line,) = [line for line in result.stderr.splitlines() if not line.endswith("...")]
        assert line.startswith("Error: ") and not result.stdout
        return line


@pytest.fixture
def armlite(tmp_path, monkeypatch):
    """The command, in a folder that holds the demo's model.tflite, picture.png and labels.txt."""
    shutil.copytree(Path(__file__).parents[2] / "examples/demo", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return Terminal()


@pytest.fixture
def serve(monkeypatch):
    """Makes every MODEL stand for a network that the test has built."""
    return lambda network: monkeypatch.setattr("armlite.load", lambda *_, **__: network)
