"""hf:// names. One test uses the Hub itself; the others put a folder in its place."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

import armlite
from support.onnx.external import assert_has_weights, saved_with_external_data

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that downloads come from. They land in the Hub's cache layout: links from a snapshot into a store."""
    remote, cache = tmp_path / "remote", tmp_path / "models--owner--name"

    def download(repository, file, repo_type, revision):
        assert (repository, repo_type, revision) == ("owner/name", "model", "v1")
        if not (remote / file).exists():
            raise errors.EntryNotFoundError(file)
        blob, link = cache / "blobs" / file.replace("/", "-"), cache / "snapshots" / revision / file
        stored = blob if file.endswith(".onnx") else tmp_path / "blobs" / "ab" / blob.name  # shared by all repositories
        for path in (blob, link, stored):
            path.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes((remote / file).read_bytes())
        if stored != blob:
            blob.symlink_to(stored)
        link.symlink_to(blob)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["README.md", "onnx/model.onnx"])
    return remote


def test_external_data_is_downloaded_too(repository):
    saved_with_external_data(repository / "onnx")
    assert_has_weights(armlite.load("hf://owner/name@v1/onnx/model.onnx"))


@pytest.mark.parametrize(
    ("url", "kind", "revision", "file"),
    [
        ("hf://owner/name/a@b/model.onnx", "model", None, "a@b/model.onnx"),
        ("hf://owner/name@refs/pr/3/onnx/model.onnx", "model", "refs/pr/3", "onnx/model.onnx"),
        ("hf://models/owner/name@fix%2Fpads/model.onnx", "model", "fix/pads", "model.onnx"),
        ("hf://spaces/owner/name/model.onnx", "space", None, "model.onnx"),
    ],
)
def test_names_mean_what_they_do_to_the_hub(tmp_path, monkeypatch, url, kind, revision, file):
    download = mock.Mock(return_value=saved_with_external_data(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_has_weights(armlite.load(url))
    assert download.call_args_list[0] == mock.call("owner/name", file, repo_type=kind, revision=revision)


def test_a_model_cannot_name_files_outside_its_folder(repository):
    saved_with_external_data(repository / "onnx", "../secret")
    with pytest.raises(armlite.ArmliteError, match="outside the model's folder"):
        armlite.load("hf://owner/name@v1/onnx/model.onnx")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://owner", "write hf://owner/repository"),
        ("hf://buckets/owner/name/model.onnx", "write hf://owner/repository"),
        ("hf://owner/name@v1", "its models include 'onnx/model.onnx'"),
        ("hf://owner/name@v1/onnx/modle.onnx", "did you mean 'onnx/model.onnx'"),
    ],
)
def test_wrong_names(repository, url, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        armlite.load(url)


def example(name, *arguments):
    finished = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()


def test_the_sentence_similarity_example(missing):
    try:
        huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except errors.LocalEntryNotFoundError:
        missing("the Hugging Face Hub cannot be reached")
    best, worst = example("sentence_similarity.py", "A dog is barking.", "Shares fell today.", "The puppy barks.")
    assert best.endswith("The puppy barks.") and float(best.split()[0]) > float(worst.split()[0]) + 0.3


def test_the_photo_classification_example(models):
    arguments = "mobilenet_v2_224_uint8.tflite", "inputs/imagenet_labels.txt", "inputs/parrot.jpg"
    assert example("classify_photo.py", *(models / name for name in arguments))[0].endswith("macaw")
