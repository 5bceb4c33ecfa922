"""Tensors stored in a model, or beside it in external data files."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from armlite import storage
from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.importers.onnx.dtypes import bits_of, numpy_type
from armlite.importers.onnx.messages import pb
from armlite.importers.onnx.wire import LeftOut
from armlite.layers.gather import checked_indices
from armlite.tensor import Array, TensorInfo

_NUMBER_FIELDS: dict[str, tuple[str, type]] = {
    **dict.fromkeys(("float32", "complex64"), ("float_data", np.float32)),
    **dict.fromkeys(("float64", "complex128"), ("double_data", np.float64)),
    **dict.fromkeys(("uint32", "uint64"), ("uint64_data", np.uint64)),
    "int64": ("int64_data", np.int64),
}


class Tensors:
    """Reads tensors as read-only arrays, and keeps their total within the limits."""

    def __init__(self, folder: Path | None, left_out: LeftOut, external: Iterator[pb.TensorProto]) -> None:
        self._folder, self._left_out, self._total, self._external_total = folder, left_out, 0, 0
        self._untotalled = external
        """All of the model's external tensors. They are totalled before the first one is read."""

    def dense(self, proto: pb.TensorProto) -> Array:
        info = self._admit(proto.name, TensorInfo(list(proto.dims), numpy_type(proto.data_type)))
        if proto.data_location == pb.TensorProto.EXTERNAL:
            array = _from_bytes(proto, self._external(proto, info), info)
        elif proto.HasField("raw_data"):
            data = self._left_out.get(proto.raw_data, proto.raw_data)
            _require_fits(len(data) == info.nbytes, proto, info)
            # A copy is aligned, and free of the rest of the model's bytes.
            array = _from_bytes(proto, data.snapshot() if isinstance(data, storage.FileSpan) else bytes(data), info)
        else:
            array = _from_numbers(proto, info)
        array.flags.writeable = False
        return array

    def nibbles(self, proto: pb.TensorProto) -> Array:
        """A tensor of 4-bit integers, widened to 8 bits."""
        dtype = np.int8 if proto.data_type == pb.TensorProto.INT4 else np.uint8
        info = self._admit(proto.name, TensorInfo(list(proto.dims), dtype))
        packed = pb.TensorProto()
        packed.CopyFrom(proto)
        packed.data_type = pb.TensorProto.UINT8
        packed.dims[:] = [(info.size + 1) // 2]
        pairs = self.dense(packed).view(dtype)
        wide = storage.set_aside(np.stack([pairs << 4 >> 4, pairs >> 4], axis=1), [pairs])
        return wide.ravel()[: info.size].reshape(info.sizes)

    def sparse(self, proto: pb.SparseTensorProto) -> Array:
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        info = self._admit(proto.values.name, TensorInfo(list(proto.dims), values.dtype))
        fits = values.ndim == 1 and indices.shape in (values.shape, (len(values), info.rank))
        require(
            fits and indices.dtype.kind == "i", f"the indices of tensor {proto.values.name!r} do not fit its values"
        )
        array = np.zeros(info.sizes, info.dtype)
        if indices.ndim == 1:
            array.reshape(-1)[checked_indices(indices, array.size)] = values
        else:
            array[tuple(map(checked_indices, indices.T, array.shape))] = values
        array.flags.writeable = False
        return array

    def _admit(self, name: str, info: TensorInfo) -> TensorInfo:
        limits.check("tensor_bytes", info.extent, repr(name))
        self._total += info.nbytes
        limits.check("memory_bytes", self._total, "the model's data")
        return info

    def _external(self, proto: pb.TensorProto, info: TensorInfo) -> bytes | memoryview:
        self._external_total += sum(
            math.prod(max(size, 0) for size in each.dims) * bits_of(each.data_type) // 8 for each in self._untotalled
        )
        limits.check("memory_bytes", self._external_total, "the model's external data")
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        offset, length = entries.get("offset") or "0", entries.get("length") or str(info.nbytes)
        if self._folder is None:
            raise ArmliteError(f"tensor {proto.name!r} is in the file {location!r}; load the model by its path")
        are_numbers = all(isinstance(text, str) and re.fullmatch("[0-9]{1,18}", text) for text in (offset, length))
        _require_fits(are_numbers and int(length) == info.nbytes, proto, info)
        require(isinstance(location, str), f"the external data {location!r} is not a usable path")
        try:
            with external_path(self._folder, location).open("rb") as file:
                _require_fits(
                    not info.nbytes or int(offset) + info.nbytes <= os.fstat(file.fileno()).st_size, proto, info
                )
                data = storage.FileSpan(file, int(offset), info.nbytes)
                return data.snapshot() if self._external_total >= storage.LARGE_MODEL_BYTES else bytes(data)
        except OSError as error:
            raise ArmliteError(f"cannot read the external data {location!r}: {error.strerror}") from None


def external_path(folder: Path, location: str) -> Path:
    """The file that a model names, once it is certain to lie inside the model's folder."""
    try:
        path = (folder / location).resolve()
    except (ValueError, RuntimeError):
        raise ArmliteError(f"the external data {location!r} is not a usable path") from None
    roots = [folder.resolve()]
    # In the Hugging Face cache a snapshot's files are links into its repository's store, or into a shared one.
    if not Path(location).is_absolute() and ".." not in Path(location).parts:
        for snapshots in filter(_is_hub_snapshots, roots[0].parents):
            roots += [owner / "blobs" for owner in snapshots.parents[:2]]
    if not any(path.is_relative_to(root) for root in roots):
        raise ArmliteError(f"the external data {location!r} lies outside the model's folder; put it beside the model")
    require(path.is_file(), f"the external data {location!r} is missing; put it beside the model")
    return path


def _is_hub_snapshots(folder: Path) -> bool:
    return folder.name == "snapshots" and folder.parent.name.startswith(("models--", "datasets--", "spaces--"))


def _require_fits(fits: bool, proto: pb.TensorProto, info: TensorInfo) -> None:
    if not fits:
        raise ArmliteError(f"the data of tensor {proto.name!r} does not fit {info}; the file is damaged")


def _from_numbers(proto: pb.TensorProto, info: TensorInfo) -> Array:
    field, stored = _NUMBER_FIELDS.get(info.dtype.name, ("int32_data", np.int32))
    numbers: Array = np.array(getattr(proto, field), stored)
    _require_fits(numbers.size == info.size * (2 if info.dtype.kind == "c" else 1), proto, info)
    if info.dtype == np.float16:  # these are kept as their bits
        numbers = numbers.astype(np.uint16)
    return (numbers.view(info.dtype) if info.dtype.kind in "fc" else numbers.astype(info.dtype)).reshape(info.sizes)


def _from_bytes(proto: pb.TensorProto, data: bytes | memoryview, info: TensorInfo) -> Array:
    _require_fits(len(data) == info.nbytes, proto, info)
    if info.dtype == bool:
        return np.asarray(np.frombuffer(data, np.uint8).reshape(info.sizes) != 0)
    return np.frombuffer(data, info.dtype.newbyteorder("<")).reshape(info.sizes)
