"""A tensor of the file, described in the dictionary that LiteRT gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite.importers.tflite import encodings
from armlite.importers.tflite.flatbuffer import Table
from armlite.importers.tflite.tensors import StoredTensor

_HANDLES = ("resource", "variant")


def tensor_details(stored: StoredTensor, shape: Sequence[int], compress: bool) -> dict[str, Any]:
    table = stored.table
    quantization = table["quantization"]
    scales = quantization["scale"].astype(np.float32)
    zero_points = quantization["zero_point"].astype(np.int32)
    shown = zero_points[:1] if compress and len(set(zero_points)) == 1 else zero_points
    return {
        "name": table["name"],
        "index": stored.index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(table["shape_signature"].tolist() or shape, np.int32),
        "dtype": np.object_ if stored.type in _HANDLES else encodings.held_as(stored.type).type,
        "quantization": (float(scales[0]), int(zero_points[0])) if len(scales) == len(zero_points) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": shown if scales.size else zero_points[:0],
            "quantized_dimension": quantization["quantized_dimension"] if scales.size else 0,
            "block_size": 0,
        },
        "sparsity_parameters": _sparsity(table["sparsity"]),
    }


def _sparsity(table: Table) -> dict[str, Any]:
    if not table.has("dim_metadata"):
        return {}
    orders = {name: table[name].astype(np.int32) for name in ("traversal_order", "block_map")}
    return {**orders, "dim_metadata": [_dimension(dimension) for dimension in table["dim_metadata"]]}


def _dimension(table: Table) -> dict[str, Any]:
    if not table["format"]:
        return {"format": 0, "dense_size": table["dense_size"]}
    lists = {name: encodings.index_vector(table, name).astype(np.int32) for name in ("array_segments", "array_indices")}
    return {"format": 1, **lists}
