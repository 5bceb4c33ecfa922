import re
from dataclasses import fields
from pathlib import Path

import pytest
from click.testing import CliRunner

from armlite.cli import main
from armlite.text import Usage
from support.text import CONTEXT, decoder, write_folder

REF = ["--backends", "ref"]


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", decoder(":né"))


def test_the_reply_and_then_the_speed(armlite, folder):
    result = armlite("generate", folder, "Hi", "--system", "Be", *REF)
    assert result.stdout == "né\n"
    assert re.fullmatch(r"Read 15 tokens at [\d,]+ tokens/s, and wrote 3 at [\d,.]+ tokens/s\.\n", result.stderr)
    assert "stopped by --max-tokens" in armlite("generate", folder, "Hi", "--max-tokens", 1, *REF).stderr


def test_json_has_the_keys_that_are_listed(armlite, folder):
    found = armlite.json("generate", folder, "n", "--raw", *REF)
    assert (found["text"], found["ended_by"]) == ("é", "stop")
    keys = ", ".join(f"`{key}`" for key in found)
    assert f"| `generate` | | {keys} |" in (Path(__file__).parents[2] / "docs/commands.md").read_text("utf-8")
    assert len(found) == 1 + len(fields(Usage))


def test_a_chat_reads_only_each_new_turn(folder):
    result = CliRunner().invoke(main, ["generate", str(folder), *REF], "Hi\n\nMore\n")
    assert (result.exit_code, result.stdout) == (0, "né\nné\n")
    assert re.findall(r"Read (\d+)", result.stderr) == ["9", "12"]


def test_a_prompt_from_standard_input(folder):
    assert CliRunner().invoke(main, ["generate", str(folder), "-", "--raw", *REF], "a\nn").stdout == "é\n"


def test_control_codes_do_not_reach_the_terminal(armlite, tmp_path):
    write_folder(tmp_path, decoder(":\x1b]0\a\r\n\t\x9b\u202ez"))
    assert armlite("generate", tmp_path, "Hi", *REF).stdout == "\\x1b]0\\x07\n\t\\x9b\\u202ez\n"


def test_a_model_without_a_template_continues_the_text(armlite, tmp_path):
    write_folder(tmp_path, decoder("abc"), tokenizer_config=None)
    assert armlite("generate", tmp_path, "a", *REF).stdout == "bc\n"
    assert "no chat template; give a PROMPT" in armlite.error("generate", tmp_path, *REF)


def test_mistakes(armlite, folder):
    assert "context holds 400" in armlite.error("generate", folder, "a" * CONTEXT, *REF)
    assert "no decoder" in armlite.error("generate", "model.tflite", "Hi")
    assert "needs a PROMPT" in armlite.error("generate", folder, "--json", status=2)
