"""Models on the Hugging Face Hub, named as `hf://owner/repository/path/to/model`."""

from __future__ import annotations

import dataclasses
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from armlite.errors import ArmliteError, did_you_mean, printable, require
from armlite.importers.recognition import file_format

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_SUFFIXES = (".onnx", ".tflite", ".circle")
_NO_REPOSITORY = "there is no such repository, or it needs a login; check the name, or run `hf auth login`"


def fetch(url: str) -> Path:
    """Download a model and its external data, with progress, unless they are cached. Returns the model's path."""
    name = _parse(url)
    if not (file := name.path_in_repo):
        raise ArmliteError(f"{url!r} names no file in the repository{_suggestions(name, '')}")
    path = _download(name, file)
    for location in _external_files(path):
        _download(name, str(PurePosixPath(file).parent / location))
    return path


def listing(url: str) -> tuple[str, str, list[str]]:
    """The URL of a repository, the place in it that `url` names, and its files: with no connection, the cached ones."""
    name = _parse(url.rstrip("/"))
    from huggingface_hub import errors, list_repo_files

    try:
        files = list_repo_files(name.id, repo_type=name.type, revision=name.revision)
    except Exception as error:  # the client's errors have no common base
        if not (files := _cached_files(name)):
            is_unknown = isinstance(error, errors.RepositoryNotFoundError)
            problem = _NO_REPOSITORY if is_unknown else f"{_first_line(error)}; check the name and the connection"
            raise ArmliteError(f"cannot list the files of {name.id!r}: {problem}") from None
    return dataclasses.replace(name, path_in_repo="").to_uri(), name.path_in_repo, files


def _cached_files(name: HfUri) -> list[str]:
    from huggingface_hub import errors, scan_cache_dir

    try:
        repositories = [
            each for each in scan_cache_dir().repos if (each.repo_id, each.repo_type) == (name.id, name.type)
        ]
    except errors.CacheNotFound:
        return []
    return [
        file.file_path.relative_to(revision.snapshot_path).as_posix()
        for repository in repositories
        for revision in repository.revisions
        if (name.revision or "main") in (revision.commit_hash, *revision.refs)
        for file in revision.files
    ]


def _first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0]) or type(error).__name__


def _parse(url: str) -> HfUri:
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        raise ArmliteError("hf:// needs a further package: pip install --upgrade huggingface_hub") from None
    try:
        if (name := parse_hf_uri(url)).type != "bucket":
            return name
    except ValueError:
        pass
    raise ArmliteError(f"{url!r} does not name a model; write hf://owner/repository[@revision]/path/to/model.onnx")


def _download(name: HfUri, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    inside = not PurePosixPath(file).is_absolute() and ".." not in PurePosixPath(file).parts
    require(inside, f"the file {file!r} lies outside the model's folder")
    try:
        return Path(hf_hub_download(name.id, file, repo_type=name.type, revision=name.revision))
    except errors.LocalEntryNotFoundError:
        problem = "the Hub cannot be reached or refuses it, and it is not cached; check the name and the connection"
    except errors.EntryNotFoundError:
        problem = f"there is no such file{_suggestions(name, file)}"
    except errors.RepositoryNotFoundError:
        problem = _NO_REPOSITORY
    except Exception as error:  # the client's errors have no common base, and differ between its versions
        problem = _first_line(error)
    raise ArmliteError(f"cannot download {file!r} from {name.id!r}: {problem}")


def _suggestions(name: HfUri, file: str) -> str:
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(name.id, repo_type=name.type, revision=name.revision)
    except Exception:  # only a hint is lost
        return ""
    models = [found for found in files if found.endswith(_SUFFIXES)]
    return did_you_mean(file, models) or (f"; its models include {', '.join(map(repr, models[:5]))}" if models else "")


def _external_files(path: Path) -> list[str]:
    data = path.read_bytes()
    if file_format(data) != "onnx":
        return []
    from armlite.importers.onnx import external_files

    return external_files(data)
