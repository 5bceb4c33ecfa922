"""One subgraph of a file as LiteRT presents it: tensors by index, which are resized, allocated, set and read."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from armlite.errors import ArmliteError, OutOfMemory
from armlite.graph import Graph
from armlite.importers.tflite import build_network
from armlite.importers.tflite.file import ModelFile
from armlite.importers.tflite.tensors import StoredTensor
from armlite.importers.tflite.variables import Variable
from armlite.litert.details import tensor_details
from armlite.litert.errors import BadValue, CannotRun, reported_as
from armlite.planning.plan import check_sizes
from armlite.runtime.model import Model
from armlite.tensor import Array, Shape, Tensor

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class _Built:
    forced: dict[str, Shape]
    """The input shapes that the file does not allow for, with `None` for a size that has changed again."""
    network: Graph
    variables: list[Variable]
    model: Model

    def resources(self) -> dict[Variable, Array]:
        """The memory of each resource variable."""
        return {v: buffer for v, buffer in zip(self.variables, self.model._state_buffers()) if v.is_resource}


class Session:
    def __init__(
        self, file: ModelFile, index: int, optimize: Callable[[Graph], Model], keep_all: bool, compress: bool
    ) -> None:
        self.subgraph = file.subgraph(index)
        self._optimize = optimize
        self._keep_all = keep_all
        self._compress = compress
        """Whether details give equal zero points as one."""
        self._signature = next((key for key, one in file.signatures.items() if one.subgraph == index), None)
        self._requested: dict[int, Sizes] = {}
        """The inputs that were resized."""
        self._allocated: dict[int, Sizes] = {}
        self._values: dict[int, Array] = {}
        self._inputs: list[Array] = []
        self._outputs: list[int] = []
        self._ready = False
        self._built: _Built | None = None

    def details(self, index: Any) -> dict[str, Any]:
        stored = self._stored(index)
        with reported_as(BadValue):
            return tensor_details(stored, self._shape(stored.index), self._compress)

    def resize(self, index: Any, shape: Any, strict: bool = False) -> None:
        stored = self._stored(index)
        sizes = tuple(int(size) for size in np.ravel(shape))
        if stored.index not in self.subgraph.inputs:
            raise BadValue(f"tensor {stored.index} is not an input; only inputs can be resized")
        if min(sizes, default=0) < 0:
            raise CannotRun(f"the shape {sizes} for input {stored.name!r} has a negative size")
        if strict and not stored.info.admits(sizes):
            raise CannotRun(f"input {stored.name!r} is {stored.info}, so strict=True does not allow the shape {sizes}")
        if sizes != self._shape(stored.index):
            self._requested[stored.index], self._ready = sizes, False

    def allocate(self) -> None:
        if self._ready:
            return
        with reported_as(CannotRun):
            shapes = {name: self._shape(index) for name, index in zip(self._as_saved[0].inputs, self.subgraph.inputs)}
            network = self._build(shapes)
            sized = network.specialise({name: t.info.with_shape(shapes[name]) for name, t in network.inputs.items()})
            check_sizes(sized)
            self._allocated = {t.index: t.info.sizes for t in _made(sized) if t.index is not None and t.info.is_static}
            outputs = dict(zip(self._outputs, sized.outputs.values()))
            self._values = {i: _zeros(tensor) for i, tensor in outputs.items() if i in self.subgraph.outputs}
            self._inputs = [_zeros(tensor) for tensor in sized.inputs.values()]
        self._values.update(zip(self.subgraph.inputs, self._inputs))
        self._ready = True

    def set(self, index: Any, value: Any) -> None:
        buffer, array = self.buffer(index), np.asarray(value)
        if array.dtype != buffer.dtype or array.shape != buffer.shape or index not in self.subgraph.inputs:
            stored = self._stored(index)
            if stored.index not in self.subgraph.inputs:
                raise BadValue(f"Cannot set tensor {stored.index}, {stored.name!r}: only inputs can be set")
            remedy = "convert it" if array.dtype != buffer.dtype else "reshape it, or call resize_tensor_input"
            wanted = stored.info.with_shape(buffer.shape)
            raise BadValue(
                f"Cannot set tensor: input {stored.index}, {stored.name!r}, wants {wanted}, "
                f"but got {array.dtype}{list(array.shape)}; {remedy}"
            )
        buffer[...] = array

    def buffer(self, index: Any) -> Array:
        if self._ready and (known := self._values.get(_whole(index))) is not None:
            return known
        stored = self._stored(index)
        with reported_as(BadValue):
            if stored.index not in self.subgraph.inputs and stored.contents is not None:
                return stored.contents
        if not self._ready:
            raise BadValue(f"tensor {stored.name!r} has no memory yet; call allocate_tensors() first")
        remedy = "pass experimental_preserve_all_tensors=True"
        if self._keep_all:
            remedy = "call invoke() first" if stored.index in self._outputs else "the importer has merged it away"
        raise BadValue(f"tensor {stored.name!r} is inside the network, and its value is not kept; {remedy}")

    def copy(self, index: Any) -> Array:
        try:
            return self.buffer(index).copy()
        except MemoryError:
            raise OutOfMemory.trying_to("copy a tensor") from None

    def invoke(self) -> None:
        if not self._ready or not self._built:
            raise CannotRun("the model is not ready; call allocate_tensors() before invoke(), and after any resize")
        try:
            results = self._built.model.run(*self._inputs)
        except ArmliteError as error:
            raise CannotRun(str(error)) from None
        self._values.update(zip(self._outputs, results.values()))
        self._values.update(zip(self.subgraph.inputs, self._inputs))  # an input can be an output too

    def reset(self) -> None:
        if self._built:
            self._built.model.reset_state()

    @cached_property
    def _as_saved(self) -> tuple[Graph, list[Variable]]:
        return self._import({})

    def _import(self, shapes: Mapping[str, Shape]) -> tuple[Graph, list[Variable]]:
        return build_network(self.subgraph.file, shapes, self._signature if self.subgraph.index else None)

    def _build(self, shapes: dict[str, Sizes]) -> Graph:
        """One model serves every shape that the file allows. Any other needs the file imported afresh.

        Either way, as in LiteRT, resource variables keep their values and all other state starts again.
        """
        kept = {v: buffer.copy() for v, buffer in self._built.resources().items()} if self._built else {}
        if not self._built or not _admits(self._built.network, shapes):
            self._built = self._rebuilt(shapes)
        self.reset()
        for variable, buffer in self._built.resources().items():
            if variable in kept and kept[variable].shape == buffer.shape:
                buffer[...] = kept[variable]
        return self._built.network

    def _rebuilt(self, shapes: dict[str, Sizes]) -> _Built:
        """A program that resizes twice will do so again, so the sizes that it has changed are then left open."""
        saved = self._as_saved[0].inputs
        forced: dict[str, Shape] = {name: shape for name, shape in shapes.items() if not saved[name].info.admits(shape)}
        if self._built and self._built.forced:
            earlier = self._built.network.inputs
            with suppress(ArmliteError):  # some models need every size, as for a variable
                return self._compiled({name: _either(earlier[name].shape, shape) for name, shape in shapes.items()})
        return self._compiled(forced)

    def _compiled(self, forced: dict[str, Shape]) -> _Built:
        network, variables = self._import(forced) if forced else self._as_saved
        network = network.with_layers(network.layers)
        outputs = dict(zip(self.subgraph.outputs, network.outputs.values()))
        if self._keep_all:
            outputs |= {tensor.index: tensor for tensor in _made(network) if tensor.index is not None}
        network.outputs = {str(index): tensor for index, tensor in outputs.items()}
        built = _Built(forced, network, variables, self._optimize(network))
        self._outputs = list(outputs)
        return built

    def _shape(self, index: int) -> Sizes:
        if index in self._requested:
            return self._requested[index]
        if index in self._values:
            return tuple(self._values[index].shape)
        return self._allocated.get(index, tuple(1 if size < 0 else size for size in self.subgraph.tensor(index).shape))

    def _stored(self, index: Any) -> StoredTensor:
        if not 0 <= (number := _whole(index)) < self.subgraph.tensor_count:
            raise BadValue(f"there is no tensor {number}; the model has {self.subgraph.tensor_count}")
        with reported_as(BadValue):
            return self.subgraph.tensor(number)


def _whole(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        raise BadValue(f"a tensor is named by the 'index' in its details, not by {index!r:.60}") from None


def _admits(network: Graph, shapes: dict[str, Sizes]) -> bool:
    return all(tensor.info.admits(shapes[name]) for name, tensor in network.inputs.items())


def _either(old: Shape, new: Sizes) -> Shape:
    return tuple(a if a == b else None for a, b in zip(old, new)) if len(old) == len(new) else new


def _made(graph: Graph) -> Sequence[Tensor]:
    return [tensor for layer in graph.layers for tensor in layer.outputs]


def _zeros(tensor: Tensor) -> Array:
    return np.zeros([size or 0 for size in tensor.shape], tensor.dtype)
