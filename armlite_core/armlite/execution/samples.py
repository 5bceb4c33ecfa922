"""Random stand-ins for inputs."""

from __future__ import annotations

import numpy as np

from armlite.tensor import Array, TensorInfo


def random_array(info: TensorInfo, generator: np.random.Generator) -> Array:
    """Wide integers are indices or masks, so they stay 0 or 1."""
    values: Array
    if info.dtype.kind in "fc":
        values = generator.random(info.sizes, np.float32) * 2 - 1
    elif info.dtype.kind != "b" and (info.quantization or info.dtype.itemsize == 1):
        bounds = np.iinfo(info.dtype)
        values = generator.integers(bounds.min, bounds.max, info.sizes, info.dtype, endpoint=True)
    else:
        values = generator.integers(0, 1, info.sizes, np.uint8, endpoint=True)
    return np.asarray(values, info.dtype)
