"""Models on the Hugging Face Hub, named as `hf://owner/repository/path/to/model`."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path, PurePosixPath

from armlite.errors import ArmliteError, did_you_mean, printable, require
from armlite.importers.recognition import file_format

_URL = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<file>.*))?")
_SUFFIXES = (".onnx", ".tflite", ".circle")


def fetch(url: str) -> Path:
    """Download a model and its external data, with progress, unless they are cached. Returns the model's path."""
    if not (match := _URL.fullmatch(url)):
        raise ArmliteError(f"{url!r} does not name a model; write hf://owner/repository[@revision]/path/to/model.onnx")
    require(importlib.util.find_spec("huggingface_hub"), "hf:// needs a further package: pip install huggingface_hub")
    repository, revision, file = match["repository"], match["revision"], match["file"]
    if not file:
        raise ArmliteError(f"{url!r} names no file in the repository{_suggestions(repository, revision, '')}")
    path = _download(repository, revision, file)
    for location in _external_files(path):
        _download(repository, revision, str(PurePosixPath(file).parent / location))
    return path


def _download(repository: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    inside = not PurePosixPath(file).is_absolute() and ".." not in PurePosixPath(file).parts
    require(inside, f"the file {file!r} lies outside the model's folder")
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.LocalEntryNotFoundError:
        problem = "the Hub cannot be reached or refuses it, and it is not cached; check the name and the connection"
    except errors.EntryNotFoundError:
        problem = f"there is no such file{_suggestions(repository, revision, file)}"
    except errors.RepositoryNotFoundError:
        problem = "there is no such repository, or it needs a login; check the name, or run `hf auth login`"
    except Exception as error:  # the client's errors have no common base, and differ between its versions
        problem = printable(str(error).strip().partition("\n")[0]) or type(error).__name__
    raise ArmliteError(f"cannot download {file!r} from {repository!r}: {problem}")


def _suggestions(repository: str, revision: str | None, file: str) -> str:
    from huggingface_hub import list_repo_files

    try:
        models = [name for name in list_repo_files(repository, revision=revision) if name.endswith(_SUFFIXES)]
    except Exception:  # only a hint is lost
        return ""
    return did_you_mean(file, models) or (f"; its models include {', '.join(map(repr, models[:5]))}" if models else "")


def _external_files(path: Path) -> list[str]:
    data = path.read_bytes()
    if file_format(data) != "onnx":
        return []
    from armlite.importers.onnx import external_files

    return external_files(data)
