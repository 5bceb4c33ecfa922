"""nnpackages: a folder or zip archive whose `metadata/MANIFEST` names a TFLite or Circle model inside it."""

from __future__ import annotations

import io
import json
import os
import posixpath
import zipfile
from collections.abc import Callable
from pathlib import Path

from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.importers.archives import reading, unpacked
from armlite.importers.recognition import file_format, foreign_file, foreign_package

_MANIFEST = "metadata/MANIFEST"


def from_folder(folder: Path) -> bytes:
    root = Path(os.path.realpath(folder))
    if not (root / _MANIFEST).exists():
        raise ArmliteError(f"the folder {str(folder)!r} {foreign_package(os.listdir(root))}")

    def read(name: str) -> bytes:
        path = Path(os.path.realpath(root / name))
        require(path.is_relative_to(root), f"the package's member {name!r} is a link to a file outside the package")
        require(path.is_file(), f"the package has no file {name!r}")
        limits.check("package_bytes", path.stat().st_size, "the package")
        return path.read_bytes()

    return _model(read)


def from_zip(data: bytes) -> bytes:
    """Nothing is unpacked to disk."""
    with reading("the zip archive"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return _from_archive(archive)


def _from_archive(archive: zipfile.ZipFile) -> bytes:
    members = {posixpath.normpath(member.filename): member for member in archive.infolist()}
    roots = [name.removesuffix(_MANIFEST) for name in members if f"/{name}".endswith(f"/{_MANIFEST}")]
    if not roots:
        raise ArmliteError(f"the zip archive {foreign_package(list(members))}")
    require(len(roots) == 1, f"the zip archive holds {len(roots)} packages; unpack it and load one")
    limits.check("package_bytes", sum(member.file_size for member in members.values()), "the unpacked package")

    def read(name: str) -> bytes:
        member = members.get(roots[0] + name)
        if member is None:
            raise ArmliteError(f"the package has no file {name!r}")
        return unpacked(archive, member)

    return _model(read)


def _model(read: Callable[[str], bytes]) -> bytes:
    manifest = read(_MANIFEST)
    try:
        names = json.loads(manifest)["models"]
    except (ValueError, KeyError, TypeError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ArmliteError(f'the package\'s {_MANIFEST} must be JSON with a list of file names under "models"')
    require(len(names) == 1, f"the package holds {len(names)} models, and armlite takes one; load each by itself")
    name = posixpath.normpath(names[0])
    require(not name.startswith(("/", "../")), f"the package names a model outside itself: {names[0]!r}")
    data = read(name)
    if (found := file_format(data)) != "tflite":
        problem = "is not a TFLite or Circle model" if found else foreign_file(data)
        raise ArmliteError(f"the package's model {name!r} {problem}")
    return data
