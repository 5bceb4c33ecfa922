"""TFLite's embedded metadata: a second flatbuffer in one of the model's buffers, and a zip archive after the model.

No fault in either stops a model from loading. It is noted under `metadata.DAMAGED`, for whoever asks for that entry.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.importers import metadata
from armlite.importers.tflite.file import ModelFile
from armlite.importers.tflite.flatbuffer import Damaged, Table

if TYPE_CHECKING:
    from zipfile import ZipFile

_NORMALIZATION = 1
_LABEL_FILES = (2, 3)  # names along an axis, and names for values
_FACTS = {"name": metadata.NAME, "description": metadata.DESCRIPTION, "version": metadata.VERSION}
_FACTS |= {"author": metadata.AUTHOR, "license": metadata.LICENSE}
_SETTINGS = "metadata.json"
"""Where Ultralytics' exporter keeps what it gives an ONNX file as properties."""
_MOST_TEXT = 16 << 20
_LONGEST_ARCHIVE = 256 << 20
_ZIP_END, _ZIP_END_WITHIN = b"PK\5\6", 22 + 0xFFFF


def read_metadata(file: ModelFile, subgraph: int, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """`inputs` and `outputs` are the network's names for those of the subgraph, in its order."""
    reader = _Reader(file)
    with reader.noting(metadata.PRODUCER):
        reader.keep(metadata.PRODUCER, file.description)
    with reader.noting(""):
        reader.read_flatbuffer(subgraph, inputs, outputs)
    with contextlib.suppress(ArmliteError):  # weights can look like the end of an archive
        reader.read_settings()
    return reader.found


class _Reader:
    def __init__(self, file: ModelFile) -> None:
        self.found: dict[str, str] = {}
        self._file = file
        self._unpacked = 0

    def keep(self, key: str, text: str) -> None:
        if text:
            self.found[key] = text

    @contextlib.contextmanager
    def noting(self, key: str) -> Iterator[None]:
        try:
            yield
        except ArmliteError as error:
            problem = f"the metadata is damaged: {error.problem}" if isinstance(error, Damaged) else str(error)
            self.found[metadata.DAMAGED + key] = problem

    def read_flatbuffer(self, subgraph: int, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        if (data := self._file.named_buffer("TFLITE_METADATA")) is None:
            return
        require(data[4:8] == b"M001", "the metadata is damaged, or newer than this armlite")
        root = Table.root(data, "ModelMetadata")
        for field, key in _FACTS.items():
            self.keep(key, root[field])
        for described in root["subgraph_metadata"][subgraph : subgraph + 1]:
            for name, tensor in _paired(inputs, described["input_tensor_metadata"], "inputs"):
                with self.noting(metadata.MEAN + name):
                    self._read_input(name, tensor)
            for name, tensor in _paired(outputs, described["output_tensor_metadata"], "outputs"):
                with self.noting(metadata.LABELS + name):
                    self._read_output(name, tensor)

    def read_settings(self) -> None:
        if not self._archive or _SETTINGS not in self._archive.namelist():
            return
        import json

        with self.noting(metadata.LABELS):
            try:
                settings = json.loads(self._text(_SETTINGS)).items()
            except (ValueError, AttributeError, RecursionError):
                raise ArmliteError(f"{_SETTINGS} is not a JSON object") from None
            for key, value in settings:
                self.found[metadata.key_for(key)] = value if isinstance(value, str) else json.dumps(value)

    def _read_input(self, name: str, tensor: Table) -> None:
        unit = next((unit for unit in tensor["process_units"] if unit["options_type"] == _NORMALIZATION), None)
        if unit:
            options = unit.table("options", "NormalizationOptions")
            mean, std = (", ".join(map(str, options[field])) for field in ("mean", "std"))
            self.found |= {metadata.MEAN + name: mean, metadata.STD + name: std}

    def _read_output(self, name: str, tensor: Table) -> None:
        self.keep(metadata.ROLE + name, tensor["name"])
        # Any after the first are translations.
        if file := next((file for file in tensor["associated_files"] if file["type"] in _LABEL_FILES), None):
            self.keep(metadata.LABELS + name, self._text(file["name"]))

    @functools.cached_property
    def _archive(self) -> ZipFile | None:
        data = self._file.data
        if _ZIP_END not in bytes(data[-_ZIP_END_WITHIN:]):
            return None
        from zipfile import ZipFile

        from armlite.importers.archives import reading

        with reading("the archive after the model"):
            return ZipFile(io.BytesIO(data if isinstance(data, bytes) else data[-_LONGEST_ARCHIVE:]))

    def _text(self, name: str) -> str:
        from armlite.importers.archives import reading, unpacked

        if not self._archive or name not in self._archive.namelist():
            raise ArmliteError(f"the file {name!r} that the metadata names is not packed with the model")
        member = self._archive.getinfo(name)
        self._unpacked += member.file_size
        limits.check("package_bytes", self._unpacked, "the metadata's text")
        require(self._unpacked <= _MOST_TEXT, f"{name!r} takes the metadata's text over {_MOST_TEXT >> 20} MiB")
        with reading("the archive after the model"):
            data = unpacked(self._archive, member)
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ArmliteError(f"{name!r} is not UTF-8 text") from None


def _paired(names: Sequence[str], tensors: Sequence[Table], what: str) -> Iterator[tuple[str, Table]]:
    """Only their order ties them together, so with another count there is no telling which is which."""
    require(len(tensors) in (0, len(names)), f"the metadata describes {len(tensors)} {what}, not {len(names)}")
    return zip(names, tensors)
