"""Tensors stored in a model, or beside it in external data files."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from armlite._limits import limits
from armlite.errors import ArmliteError, require
from armlite.importers.onnx.dtypes import numpy_type
from armlite.importers.onnx.messages import pb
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

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._total = folder, 0

    def dense(self, proto: pb.TensorProto, raw_data: memoryview | None = None) -> Array:
        info = self._admit(proto.name, TensorInfo(list(proto.dims), numpy_type(proto.data_type)))
        try:
            if proto.data_location == pb.TensorProto.EXTERNAL:
                array = _from_bytes(self._external(proto, info.nbytes), info)
            elif raw_data is not None:
                array = _from_bytes(raw_data, info).copy()  # aligned, and free of the file's bytes
            elif proto.HasField("raw_data"):
                array = _from_bytes(proto.raw_data, info)
            else:
                array = _from_numbers(proto, info)
        except (ValueError, TypeError, OverflowError):
            raise ArmliteError(f"the data of tensor {proto.name!r} does not fit {info}; the file is damaged") from None
        array.flags.writeable = False
        return array

    def nibbles(self, proto: pb.TensorProto, raw_data: memoryview | None) -> Array:
        """A tensor of 4-bit integers, widened to 8 bits."""
        dtype = np.int8 if proto.data_type == pb.TensorProto.INT4 else np.uint8
        info = self._admit(proto.name, TensorInfo(list(proto.dims), dtype))
        packed = pb.TensorProto()
        packed.CopyFrom(proto)
        packed.data_type = pb.TensorProto.UINT8
        packed.dims[:] = [(info.size + 1) // 2]
        pairs = self.dense(packed, raw_data).view(dtype)
        return np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).ravel()[: info.size].reshape(info.sizes)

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

    def _external(self, proto: pb.TensorProto, size: int) -> bytes:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        offset = int(entries.get("offset") or 0)
        if self._folder is None:
            raise ArmliteError(f"tensor {proto.name!r} is in the file {location!r}; load the model by its path")
        if offset < 0 or int(entries.get("length") or size) != size:
            raise ValueError
        try:
            with external_path(self._folder, location).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise ArmliteError(f"cannot read the external data {location!r}: {error.strerror}") from None


def external_path(folder: Path, location: str) -> Path:
    """The file that a model names, once it is certain to lie inside the model's folder."""
    try:
        path = (folder / location).resolve()
    except (ValueError, RuntimeError):
        raise ArmliteError(f"the external data {location!r} is not a usable path") from None
    roots = [folder.resolve()]
    # In the Hugging Face cache every file of a snapshot is a link into the repository's own store.
    if not Path(location).is_absolute() and ".." not in Path(location).parts:
        roots += [parent.parent / "blobs" for parent in roots[0].parents if _is_hub_snapshots(parent)]
    if not any(path.is_relative_to(root) for root in roots):
        raise ArmliteError(f"the external data {location!r} lies outside the model's folder; put it beside the model")
    require(path.is_file(), f"the external data {location!r} is missing; put it beside the model")
    return path


def _is_hub_snapshots(folder: Path) -> bool:
    return folder.name == "snapshots" and folder.parent.name.startswith("models--")


def _from_numbers(proto: pb.TensorProto, info: TensorInfo) -> Array:
    field, stored = _NUMBER_FIELDS.get(info.dtype.name, ("int32_data", np.int32))
    numbers: Array = np.array(getattr(proto, field), stored)
    if info.dtype == np.float16:  # these are kept as their bits
        numbers = numbers.astype(np.uint16)
    return (numbers.view(info.dtype) if info.dtype.kind in "fc" else numbers.astype(info.dtype)).reshape(info.sizes)


def _from_bytes(data: bytes | memoryview, info: TensorInfo) -> Array:
    if info.dtype == bool:
        return np.asarray(np.frombuffer(data, np.uint8).reshape(info.sizes) != 0)
    return np.frombuffer(data, info.dtype.newbyteorder("<")).reshape(info.sizes)
