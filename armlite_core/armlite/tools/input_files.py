"""Input files: pictures, .npy and .npz, singly or by the folder."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from armlite.errors import ArmliteError, did_you_mean, require
from armlite.tensor import Array

PICTURE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo", ".jp2", ".png", ".apng", ".gif", ".webp", ".avif"),
    *(".bmp", ".dib", ".tga", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".qoi", ".heic", ".heif"),
}
_NPY, _ZIP = b"\x93NUMPY", b"PK"


@dataclass(frozen=True)
class Sample:
    """The files for one run."""

    files: dict[str | None, Path]
    """By input name. A .npz file that holds every input comes under `None`."""

    @property
    def title(self) -> str:
        return ", ".join(map(str, self.files.values()))

    def read(self, names: Sequence[str], read_picture: Callable[[Path, str], Array]) -> dict[str, Array]:
        """The arrays by input name. `read_picture` is given the file and the name of its input."""
        arrays: dict[str, Array] = {}
        for name, path in self.files.items():
            if _start(path).startswith((_NPY, _ZIP)):
                arrays |= _read_arrays(path, names if name is None else [name])
            else:
                arrays[name or names[0]] = read_picture(path, name or names[0])
        return arrays


def find_samples(arguments: Sequence[str], names: Sequence[str]) -> list[Sample]:
    """One run for each file, or for each file in a folder; or one run from a file for each input, as NAME=FILE or in
    input order."""
    require(names, "the model takes no inputs")
    named = [_named(argument, names) for argument in arguments]
    if any(name for name, _ in named):
        require(all(name for name, _ in named), "give every input as NAME=FILE, or none")
        require(len(dict(named)) == len(named), "an input is given twice")
        return [Sample(dict(named))]
    paths = [file for _, path in named for file in (_listing(path) if path.is_dir() else [path])]
    if len(names) == 1 or all(_start(path).startswith(_ZIP) for path in paths):
        return [Sample({None: path}) for path in paths]
    if len(paths) != len(names):
        raise ArmliteError(f"the model takes {', '.join(map(repr, names))}; give a file for each, or a .npz with all")
    return [Sample(dict(zip(names, paths)))]


def passed_over(arguments: Sequence[str]) -> list[Path]:
    """What the folders among these hold that `find_samples` does not take, hidden files aside."""
    return [
        path for folder in map(Path, arguments) if folder.is_dir() for path in _visible(folder) if not _is_input(path)
    ]


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """A .npz file. `np.savez` would refuse an output named "file", and change the file's name."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _named(argument: str, names: Sequence[str]) -> tuple[str | None, Path]:
    if "=" not in argument or os.path.exists(argument):
        return None, Path(argument)
    for name in names:
        if argument.startswith(f"{name}="):
            return name, Path(argument[len(name) + 1 :])
    name = argument.partition("=")[0]
    raise ArmliteError(f"{argument} is not a file, and there is no input {name!r}{did_you_mean(name, names)}")


def _listing(folder: Path) -> list[Path]:
    files = list(filter(_is_input, _visible(folder)))
    require(files, f"the folder {folder} holds no pictures, .npy or .npz files")
    return files


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _is_input(path: Path) -> bool:
    return path.suffix.lower() in {".npy", ".npz", *PICTURE_SUFFIXES} and (path.is_file() or not path.exists())


def _start(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(len(_NPY))
    except OSError as error:
        raise ArmliteError(f"cannot read the input {path}: {error.strerror}") from None


def _read_arrays(path: Path, names: Sequence[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # NumPy, zipfile and zlib each have their own for a damaged file
        raise ArmliteError(f"cannot read the arrays in {path}: {error}") from None
    unnamed = [f"arr_{index}" for index in range(len(names))]  # as np.savez calls them
    if arrays.keys() == set(unnamed):
        return {name: arrays[key] for name, key in zip(names, unnamed)}
    return arrays
