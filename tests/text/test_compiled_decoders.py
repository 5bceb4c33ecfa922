"""Language models in compiled files, judged by ONNX Runtime reading the whole text each time."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import armlite
import armlite.text
from armlite import ArmliteError
from armlite.cli import main
from armlite.text import Generator
from armlite.text.decoder import PIECE
from support.text import CONTEXT, VOCABULARY, decoder, greedy, write_folder

LONG = np.random.default_rng(1).integers(0, 256, PIECE + 9).tolist()
CARRY = {f"present.0.{kind}": f"past_key_values.0.{kind}" for kind in ("key", "value")}


def check_tokens(generator):
    for prompt in ([7], LONG[::-1], LONG, LONG[:40]):
        assert list(generator.tokens(prompt, 4, stop=())) == greedy(prompt, 4)
    assert generator.usage.cached_tokens == 39 and generator.context == CONTEXT


@pytest.mark.parametrize("merged", [False, True])
def test_one_file_holds_all(tmp_path, merged):
    folder = write_folder(tmp_path / "model", decoder(merged=merged))
    armlite.text.compile(folder, tmp_path / "chat.armlite")
    shutil.rmtree(folder)
    (tmp_path / "generation_config.json").write_text("another model's")
    generator = Generator(tmp_path / "chat.armlite", threads=1)
    check_tokens(generator)
    assert generator.has_template and generator.decode(generator.encode("héllo")) == "héllo"
    assert generator.model.outputs["logits"].shape[-1] == VOCABULARY and list(generator.model.outputs) == ["logits"]


@pytest.mark.parametrize("carried", [0, 1, 2])
def test_a_file_of_the_plain_network(tmp_path, carried):
    folder, carry = write_folder(tmp_path), dict([*CARRY.items()][:carried])
    armlite.compile(armlite.load(folder / "model.onnx"), folder / "model.armlite", carry=carry)
    (folder / "model.onnx").unlink()
    check_tokens(Generator(folder / "model.armlite", threads=1))
    with pytest.raises(ArmliteError, match="name that itself"):
        Generator(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ArmliteError, match="holds no tokenizer"):
        Generator(folder / "model.armlite")


def test_the_commands_chat_without_onnx_or_a_compiler(tmp_path):
    folder, file = write_folder(tmp_path / "model", decoder(":Hi!")), str(tmp_path / "chat.armlite")
    assert not CliRunner().invoke(main, ["compile", str(folder), "-o", file]).exit_code
    absent = ["llvmlite", "onnx", "huggingface_hub", "armlite_cpu", "armlite_neon", "armlite_cl"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from armlite.cli import main; main()"
    command = [sys.executable, "-c", script, "generate", file, "Hello", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    assert json.loads(done.stdout)["text"] == "Hi!"

    # Settings that name the file do not make it run.
    write_folder(tmp_path, genai_config={"model": {"decoder": {"filename": "chat.armlite"}}})
    with pytest.raises(ArmliteError, match="holds machine code"):
        Generator(tmp_path)
    with pytest.raises(ArmliteError, match="has its backends already"):
        Generator(file, "cpu")
    refused = CliRunner().invoke(main, ["compile", str(folder / "model.onnx"), "--text", "--shape", "1x4"])
    assert "--shape does not apply" in refused.stderr


def test_what_would_make_a_useless_file(tmp_path):
    folder = write_folder(tmp_path, tokenizer={"model": 3})
    with pytest.raises(ArmliteError, match=r"must end in \.armlite"):
        armlite.text.compile(folder, tmp_path / "chat.bin")
    with pytest.raises(ArmliteError, match="cannot use the tokenizer"):
        armlite.text.compile(folder, tmp_path / "chat.armlite")
    assert not list(tmp_path.glob("chat.*"))
    with pytest.raises(ArmliteError, match="never fetched"):
        Generator("hf://owner/name/chat.armlite")
