"""Finding a model and its settings, on disk and in a folder that stands for the Hub."""

from functools import partial

import huggingface_hub
import pytest

from armlite import ArmliteError
from armlite.text import Generator
from armlite.text.folder import Folder
from armlite.text.settings import Settings
from support.onnx.models import parsed
from support.text import decoder, greedy, write_folder

HELLO = [{"role": "user", "content": "Hello"}]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("files", "given", "found"),
    [
        (["onnx/model_q4.onnx", "onnx/model.onnx"], "", "onnx/model.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], "onnx", "onnx/model.onnx"),
        (["onnx/model_q4.onnx", "onnx/model.onnx"], "onnx/model_q4.onnx", "onnx/model_q4.onnx"),
        (["decoder_model.onnx", "decoder_model_merged.onnx"], "", "decoder_model_merged.onnx"),
        (["mine.onnx"], "", "mine.onnx"),
    ],
)
def test_which_model_is_used(tmp_path, files, given, found):
    touch(tmp_path, "tokenizer.json", *files)
    folder = Folder(tmp_path / given)
    assert (folder.model(None), folder.find("tokenizer.json")) == (tmp_path / found, tmp_path / "tokenizer.json")


@pytest.mark.parametrize(
    ("files", "stated", "message"),
    [
        (["onnx/a.onnx", "onnx/b.onnx"], None, "one of these to the name: onnx/a.onnx, onnx/b.onnx"),
        (["model.safetensors"], None, "has no .onnx file; export one"),
        (["model.onnx", "../outside.onnx"], "../outside.onnx", "lacks the model"),
        ([], None, "there is no folder"),
    ],
)
def test_no_model_can_be_chosen(tmp_path, files, stated, message):
    touch(tmp_path / "folder", *files)
    with pytest.raises(ArmliteError, match=message):
        Folder(tmp_path / "folder").model(stated)


def test_which_file_settles_a_setting(tmp_path):
    def read(**files):
        return Settings.read(Folder(write_folder(tmp_path, **files)))

    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    found = read(config={"n_positions": 9, "eos_token_id": 0}, tokenizer_config={"chat_template": named})
    assert (found.context, found.stop, found.template) == (9, (0,), "b")
    assert read(config={}, tokenizer_config={"model_max_length": 1e30}).context is None
    assert read(generation_config={"eos_token_id": [3, 4]}).stop == (3, 4)
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\n".encode())
    found = read(genai_config={"model": {"eos_token_id": 5, "context_length": 7, "decoder": {"filename": "m.onnx"}}})
    assert (found.context, found.stop, found.file, found.template) == (7, (5,), "m.onnx", "é\n")


def test_the_tokenizer_may_say_where_to_stop(tmp_path):
    assert "".join(Generator(write_folder(tmp_path, decoder("abc"), config=None), "ref").complete("a", 9)) == "bc"


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", b"{", "config.json' is not JSON"),
        ("config.json", b"[]", "no JSON object"),
        ("config.json", b'{"max_position_embeddings": 0}', "max_position_embeddings: Input should be greater than 0"),
        ("chat_template.jinja", b"\xe9", "not UTF-8"),
        ("chat_template.jinja", b"", "is empty"),
        ("tokenizer.json", b"{}", "cannot use the tokenizer"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer_config.json", None, "has no chat template"),
    ],
)
def test_a_bad_or_missing_file(tmp_path, name, contents, message):
    path = write_folder(tmp_path) / name
    path.unlink() if contents is None else path.write_bytes(contents)
    with pytest.raises(ArmliteError, match=message):
        Generator(tmp_path, "ref").chat(HELLO)


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        ("int64[b, n] input_ids", "last_hidden_state", "does not take 'input_ids' and give 'logits'"),
        ("int64[b, n] input_ids", "logits", "keeps no cache"),
        ("int64[b, n] input_ids, float[b, 3] encoder_hidden_states", "logits", "also needs the input 'encoder_hidden"),
    ],
)
def test_a_model_that_is_no_decoder(tmp_path, inputs, output, message):
    model = parsed(f"g ({inputs}) => (float[b, n] {output}) {{ {output} = Cast <to = 1> (input_ids) }}")
    with pytest.raises(ArmliteError, match=f"is no decoder of text, as it {message}"):
        Generator(write_folder(tmp_path, model))


def test_only_what_is_used_is_downloaded_and_then_no_connection_is_needed(tmp_path, monkeypatch):
    commit, fetched = "0" * 40, []
    snapshot = tmp_path / "models--owner--name/snapshots" / commit
    for file in ("onnx/model.onnx", "onnx/model_fp16.onnx"):
        write_folder(snapshot / "cpu", file=file)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/v1").write_text(commit)

    def download(repository, file, repo_type, revision):
        assert (repository, revision) == ("owner/name", "v1")
        fetched.append(file)
        return str(snapshot / file)

    def unreachable(*_, **__):
        raise OSError("no route")

    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", partial(huggingface_hub.scan_cache_dir, tmp_path))
    for listing in (lambda *_, **__: names), unreachable:
        monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
        assert list(Generator("hf://owner/name@v1/cpu/", "ref").tokens([1], 1, ())) == greedy([1], 1)
    assert set(fetched) == {"cpu/config.json", "cpu/tokenizer_config.json", "cpu/tokenizer.json", "cpu/onnx/model.onnx"}
    with pytest.raises(ArmliteError, match=r"did you mean 'cpu/onnx/model\.onnx'"):
        Generator("hf://owner/name@v1/cpu/onnx/modle.onnx")
    with pytest.raises(ArmliteError, match="cannot list the files of 'owner/other': no route"):
        Generator("hf://owner/other")
