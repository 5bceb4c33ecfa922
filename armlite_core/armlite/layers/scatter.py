"""Layers that write updates into a copy of a tensor. A negative index counts from the end; a bad one is an error."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, NotYetKnown, require
from armlite.layers.checks import require_alike, require_indices
from armlite.layers.gather import checked_indices
from armlite.layers.indexing import check_element_indices, element_positions
from armlite.tensor import Array, Shape, TensorInfo

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Scatter(Descriptor):
    """Takes data, indices and updates. Where indices repeat, `op` combines the updates; with "set" the last wins."""

    arity = (3, 3)

    op: Literal["set", "add", "mul", "max", "min"] = "set"

    def update_shape(self, x: TensorInfo, indices: TensorInfo) -> Shape:
        raise NotImplementedError

    def infer(self, inputs: Infos) -> Infos:
        x, indices, updates = inputs
        require_alike(x, updates)
        require(not x.quantization or self.op not in ("add", "mul"), "is not defined for quantised values")
        if not updates.admits(shape := self.update_shape(x, indices)):
            raise ArmliteError(f"the indices call for updates of shape {shape}, not {updates}")
        return [x]

    def write(self, target: Array, rows: Array, updates: Array) -> None:
        if self.op == "set":
            target[rows] = updates
        else:
            _COMBINE[self.op].at(target, rows, updates)


class ScatterNd(Scatter):
    """The last axis of the indices holds coordinates into the data's leading axes."""

    def update_shape(self, x: TensorInfo, indices: TensorInfo) -> Shape:
        require_indices(indices)
        require(indices.rank, "the indices cannot be a scalar")
        if (depth := indices.shape[-1]) is None:
            raise NotYetKnown("the length of a coordinate is not known")
        require(depth <= x.rank, f"coordinates of length {depth} do not fit {x}")
        return (*indices.shape[:-1], *x.shape[depth:])

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, indices, updates = arrays
        depth = indices.shape[-1]
        rows = np.zeros(indices.shape[:-1], np.int64)
        for position, size in enumerate(x.shape[:depth]):
            rows = rows * size + checked_indices(indices[..., position], size)
        result = np.array(x, order="C").reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
        self.write(result, np.ravel(rows), updates.reshape(rows.size, *x.shape[depth:]))
        return [result.reshape(x.shape)]


class ScatterElements(Scatter):
    """One update for each index: along axis 0, `output[indices[i, j], j] = updates[i, j]`."""

    axis: int = 0

    def update_shape(self, x: TensorInfo, indices: TensorInfo) -> Shape:
        check_element_indices(x, indices, self.axis)
        return indices.shape

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        x, indices, updates = arrays
        positions = element_positions(x, indices, self.axis)
        result = x.flatten()
        if indices.size:
            self.write(result, np.ravel(np.ravel_multi_index(positions, x.shape)), updates.ravel())
        return [result.reshape(x.shape)]
