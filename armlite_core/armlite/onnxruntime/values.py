"""`OrtValue`, which here is always an array on the host."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armlite.errors import needs_memory
from armlite.importers.onnx.dtypes import Unsupported, numpy_type, type_code
from armlite.onnxruntime.errors import CannotRun
from armlite.onnxruntime.ports import type_name
from armlite.tensor import Array


def require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise CannotRun(f"armlite takes and gives arrays on the host, not on {device_type!r}; use the device 'cpu'")


def element_dtype(element_type: Any) -> np.dtype[Any]:
    """From ONNX's number for a type, or from what NumPy takes for one."""
    try:
        return numpy_type(element_type if isinstance(element_type, int) else type_code(np.dtype(element_type)))
    except (Unsupported, KeyError, TypeError) as error:
        what = error if isinstance(error, Unsupported) else f"the type {element_type!r:.60}"
        raise CannotRun(f"armlite does not support {what}; use bool or one of NumPy's number types") from None


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The caller's own memory, which they keep alive."""
    if element_type is None or shape is None or min(shape, default=0) < 0:
        raise CannotRun("a buffer_ptr needs an element_type, and a shape with no negative size")
    dtype = element_dtype(element_type)
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise CannotRun("buffer_ptr is null; give the address of the array's data")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


@dataclass(frozen=True)
class OrtDevice:
    """The host."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_host(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return 0


class OrtValue:
    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is contiguous."""
        require_host(device_type)
        array = np.asarray(numpy_obj, order="C")
        element_dtype(array.dtype)
        return cls(array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        dtype = element_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise CannotRun(f"an array of {data.dtype} cannot be read as {dtype}; give one whose values are as wide")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_host(device_type)
        with needs_memory("make an OrtValue"):
            return cls(np.zeros(shape, element_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        array, own = np.asarray(data), self._array
        if (array.dtype, array.size) != (own.dtype, own.size):
            raise CannotRun(f"the value is {own.dtype}{list(own.shape)}, not {array.dtype}{list(array.shape)}")
        own[...] = array.reshape(own.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return type_code(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()
