"""The files of a language model, on disk or on the Hub."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from armlite.compiled.container import SUFFIX
from armlite.errors import ArmliteError, did_you_mean, require
from armlite.importers import hub
from armlite.text.documents import Document

_USUAL_MODELS = ("model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")
_INNER = "onnx"
"""Where repositories keep the models, with the settings and the tokenizer one level up."""


class Folder:
    """`source` is the folder, or one of the models in it. Only what is asked for is downloaded."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        require(isinstance(source, str | os.PathLike), f"name a folder or hf://owner/repository, not {source!r:.60}")
        self.title = os.fsdecode(source)
        self._names, given, self._fetch = (_remote if self.title.startswith("hf://") else _local)(self.title)
        self._chosen = given if given in self._names else None
        here = given.parent if self._chosen else given
        self._places = [here, here.parent] if here.name == _INNER else [here]
        if not any(here in name.parents for name in self._names) and here.name:
            raise ArmliteError(f"there is no {self.title!r}{did_you_mean(given, map(str, self._names))}")

    def find(self, name: str) -> Path | None:
        found = next((place / name for place in self._places if place / name in self._names), None)
        return self._fetch(found) if found else None

    def document(self, name: str) -> Document | None:
        return Document(str(path), path.read_bytes) if (path := self.find(name)) else None

    def model(self, stated: str | None) -> Path:
        """The decoder's file. `stated` is its name, if the settings have one."""
        if self._chosen:
            return self._fetch(self._chosen)
        if stated:
            if path := self.find(stated):
                return path
            raise ArmliteError(f"{self.title!r} lacks the model {stated!r} that its genai_config.json names")
        here = self._places[0]
        models = sorted(name for name in self._names if name.suffix == ".onnx" and here in name.parents)
        near = [name for name in models if name.parent in (here, here / _INNER)]
        if (
            usual := [name for wanted in _USUAL_MODELS for name in near if name.name == wanted]
            or near[: len(near) == 1]
        ):
            return self._fetch(usual[0])
        if models:
            listed = ", ".join(str(name.relative_to(here)) for name in models[:12])
            raise ArmliteError(
                f"say which model of {self.title!r} to use, by adding one of these to the name: {listed}"
            )
        if not self.title.startswith("hf://") and any(name.suffix == SUFFIX for name in self._names):
            raise ArmliteError(f"{self.title!r} has no .onnx file; if you trust its {SUFFIX} file, name that itself")
        raise ArmliteError(
            f"{self.title!r} has no .onnx file; export one, as with "
            "`optimum-cli export onnx --task text-generation-with-past --model NAME FOLDER`"
        )


_Listing = tuple[set[PurePosixPath], PurePosixPath, Callable[[PurePosixPath], Path]]
"""The files below some root, the place that was named, and the way to get a file."""


def _remote(url: str) -> _Listing:
    repository, place, names = hub.listing(url)
    return set(map(PurePosixPath, names)), PurePosixPath(place), lambda name: hub.fetch(f"{repository}/{name}")


def _local(source: str) -> _Listing:
    path = Path(os.path.abspath(source))  # links stay, as the Hub's cache is made of them
    require(os.path.exists(path), f"there is no folder {source!r}; check the path, or write hf://owner/repository")
    root = path if path.is_dir() else path.parent
    root = root.parent if root.name == _INNER else root
    files = [file for pattern in ("*", f"{_INNER}/*") for file in root.glob(pattern) if os.path.isfile(file)]
    *names, given = (PurePosixPath(each.relative_to(root).as_posix()) for each in (*files, path))
    return set(names), given, root.joinpath
