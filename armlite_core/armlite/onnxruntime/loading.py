"""An ONNX file as a network, with what a session's options change in it."""

from __future__ import annotations

import os
import random
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from armlite._tally import counting_constants
from armlite.errors import ArmliteError
from armlite.importers import head_of, open_model, whole
from armlite.importers.onnx import wire
from armlite.importers.onnx.messages import pb
from armlite.importers.onnx.reader import Reader
from armlite.importers.onnx.records import Body
from armlite.importers.onnx.scope import build_network
from armlite.importers.recognition import file_format, foreign_file
from armlite.network import Network
from armlite.onnxruntime import errors
from armlite.onnxruntime.environment import defaults
from armlite.onnxruntime.options import SessionOptions
from armlite.onnxruntime.ports import Dimension, NodeArg
from armlite.storage import FileSpan
from armlite.tensor import TensorInfo

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class Loaded:
    network: Network
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    optional: list[NodeArg]
    """The inputs that have a default."""


def load(source: str | bytes, options: SessionOptions) -> Loaded:
    if isinstance(source, str) and not source.startswith("hf://") and not os.path.exists(source):
        raise errors.NoSuchFile(f"there is no file {source!r}; check the path")
    with errors.reported_as(errors.Fail), open_model(source) as (data, path), counting_constants():
        with errors.reported_as(errors.InvalidProtobuf):
            if (found := file_format(head := head_of(data))) != "onnx":
                what = "is a TFLite or Circle model; open it with armlite.load" if found else foreign_file(head)
                raise ArmliteError(f"{repr(str(path)) if path else 'the data'} {what}")
            given = options._entries.get(_DATA_FOLDER)
            folder = Path(given) if given else path.parent if path else None
            reader = _Reader(data, folder)
        loaded = reader.loaded(options)
        if options.optimized_model_filepath:
            _save_copy(data, path, folder if reader.has_external_data else None, Path(options.optimized_model_filepath))
        return loaded


class _Reader(Reader):
    def read(self) -> Body:
        # Notes that `armlite.save` left would hide a state's input and output, which ONNX Runtime shows.
        self._model.graph.ClearField("metadata_props")
        self._body_read = body = super().read()
        if defaults.seed is not None:
            _seed(body, random.Random(defaults.seed))
        return body

    @property
    def has_external_data(self) -> bool:
        return any(True for _ in wire.external_tensors(self._model))

    def loaded(self, options: SessionOptions) -> Loaded:
        graph = self._model.graph
        inputs, outputs = ({port.name: _dimensions(port, options) for port in p} for p in (graph.input, graph.output))
        stored = {tensor.name for tensor in graph.initializer}
        overridden = {
            port.name: [size if isinstance(size, int) else None for size in sizes]
            for port in graph.input
            if (sizes := inputs[port.name]) and port.name not in stored and sizes != _dimensions(port, SessionOptions())
        }
        network = build_network(self, overridden)
        body = self._body_read
        return Loaded(
            network,
            _described({name: tensor.info for name, tensor in network.inputs.items()}, inputs),
            _described({name: tensor.info for name, tensor in network.outputs.items()}, outputs),
            _described({name: body.declared[name] for name in body.optional}, inputs),
        )


def _described(infos: Mapping[str, TensorInfo], declared: Mapping[str, list[Dimension] | None]) -> list[NodeArg]:
    return [NodeArg(name, info, declared.get(name)) for name, info in infos.items()]


def _dimensions(port: pb.ValueInfoProto, options: SessionOptions) -> list[Dimension] | None:
    def size(dim: pb.TensorShapeProto.Dimension) -> Dimension:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        given = options._sizes_by_name.get(dim.dim_param, options._sizes_by_denotation.get(dim.denotation.lower()))
        return (dim.dim_param or None) if given is None else given

    tensor = port.type.tensor_type
    return [size(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None


def _seed(body: Body, seeds: random.Random) -> None:
    for record in body.records:
        if record.kind in _RANDOM:
            record.attributes.setdefault("seed", float(seeds.getrandbits(24)))
        inner = [value for value in record.attributes.values() if isinstance(value, Body)]
        for part in (*inner, *(part for part in getattr(record.function, "args", ()) if isinstance(part, Body))):
            _seed(part, seeds)


def _save_copy(data: bytes | FileSpan, path: Path | None, data_folder: Path | None, target: Path) -> None:
    """Programs load this file the next time. armlite optimises as it compiles, so the model itself will do."""
    problem = f"cannot write optimized_model_filepath {str(target)!r}"
    if target.suffix == ".ort":
        raise errors.NotImplemented(f"{problem}: armlite writes no .ort files; name an .onnx file")
    if data_folder and data_folder.resolve() != target.parent.resolve():
        raise errors.NotImplemented(f"{problem}: the model's data is in other files; name a file beside them")
    try:
        if path is None or not path.is_file():
            target.write_bytes(whole(data))
        elif not (target.exists() and target.samefile(path)):
            shutil.copyfile(path, target)
    except OSError as error:
        raise errors.Fail(f"{problem}: {error.strerror}") from None
