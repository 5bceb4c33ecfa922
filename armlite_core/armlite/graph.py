"""The graph of layers. Every layer is validated as it enters, since generated code checks no bounds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from armlite._limits import limits
from armlite.constants import derive
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, NotYetKnown, require
from armlite.tensor import Array, Quantization, Tensor, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Folding = Literal["none", "import", "all"]

_MODEST_BYTES = 32 << 20
_MODEST_GROWTH = 8


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Layer:
    """One operation in a graph."""

    name: str
    descriptor: Descriptor
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origins: tuple[str, ...] = ()
    """The names of the layers that the optimizer folded into this one."""

    @property
    def type(self) -> str:
        return type(self.descriptor).__name__

    @property
    def input_infos(self) -> list[TensorInfo]:
        return [tensor.info for tensor in self.inputs]

    @property
    def output_infos(self) -> list[TensorInfo]:
        return [tensor.info for tensor in self.outputs]

    @property
    def is_static(self) -> bool:
        return all(tensor.info.is_static for tensor in self.inputs + self.outputs)

    @property
    def macs(self) -> int:
        return self.descriptor.macs(self.input_infos, self.output_infos) if self.is_static else 0

    def evaluate(self, *arrays: Array) -> list[Array]:
        """The reference answer for these inputs."""
        inputs, outputs = self.input_infos, self.output_infos
        try:
            if not self.is_static:
                inputs = [info.with_shape(array.shape) for info, array in zip(inputs, arrays)]
                outputs = _infer(self.descriptor, inputs, outputs)
            _check_limits(self.descriptor, inputs, outputs)
            with np.errstate(all="ignore"):
                results = [np.asarray(result) for result in self.descriptor.evaluate(arrays, inputs, outputs)]
            for result, info in zip(results, outputs, strict=True):
                if result.dtype != info.dtype or not info.admits(result.shape):
                    raise ArmliteError(f"gave {result.dtype}{list(result.shape)} where {info} was declared")
        except ArmliteError as error:
            raise _in_layer(error, self.name, self.descriptor) from None
        except MemoryError:
            problem = ArmliteError("there is not enough memory to compute it; free some, or use smaller inputs")
            raise _in_layer(problem, self.name, self.descriptor) from None
        return results

    def check_limits(self) -> None:
        """Refuse a layer that is too large, or that would take too long."""
        try:
            _check_limits(self.descriptor, self.input_infos, self.output_infos)
        except ArmliteError as error:
            raise _in_layer(error, self.name, self.descriptor) from None

    @property
    def is_foldable(self) -> bool:
        """Whether the inputs are constants, and the outputs are not too large to keep in their place."""
        for tensor in self.inputs:
            if tensor.value is None:
                return False
        if not self.descriptor.is_repeatable:
            return False
        size = sum(tensor.info.nbytes for tensor in self.outputs if tensor.info.is_static)
        if size <= _MODEST_BYTES or self.descriptor.gives_views:
            return True
        return size <= _MODEST_GROWTH * sum(_stored_bytes(tensor.contents) for tensor in self.inputs)

    def fold(self) -> tuple[Tensor, ...]:
        """The outputs as constants, for a layer whose inputs are constants."""
        arrays = [tensor.contents for tensor in self.inputs]
        values: Arrays
        if len(self.outputs) == 1 and any(array.size > 4096 for array in arrays):
            recipe = (self.descriptor, *self.input_infos, self.outputs[0].info)
            values = [derive(recipe, arrays, lambda: self.evaluate(*arrays)[0])]
        else:
            values = self.evaluate(*arrays)
        for value in values:
            value.flags.writeable = False
        return tuple(Tensor(t.name, t.info.with_shape(v.shape), v, t.index) for t, v in zip(self.outputs, values))

    def __repr__(self) -> str:
        return f"<Layer {self.name!r} {self.descriptor.label}>"


@dataclass(eq=False, slots=True)
class State:
    """A value carried between runs: a run reads `tensor`, and leaves `update` for the next."""

    tensor: Tensor
    initial: Array
    update: Tensor


class Graph:
    """Layers in an order in which they can run, with named inputs and outputs."""

    def __init__(self, folding: Folding = "none") -> None:
        self.folding = folding
        """Whether a layer with constant inputs is computed as it is added."""
        self.layers: list[Layer] = []
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.states: list[State] = []
        self.scope: str | None = None
        """The name for layers that are given none: an importer sets it to the operator's."""
        self._producers: dict[Tensor, Layer | None] = {}
        self._folded_bytes = 0

    def input(
        self,
        name: str,
        shape: Sequence[int | None] | TensorInfo,
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Add an input. `None` in the shape is a size that may differ from run to run."""
        require(name not in self.inputs, f"there is already an input named {name!r}; choose another name")
        tensor = Tensor(name, shape if isinstance(shape, TensorInfo) else TensorInfo(shape, dtype, quantization))
        self.inputs[name], self._producers[tensor] = tensor, None
        return tensor

    def constant(self, value: ArrayLike, quantization: Quantization | None = None, name: str = "constant") -> Tensor:
        """Make a constant. An array that could still be written to is copied."""
        array = np.asarray(value)
        info = TensorInfo(array.shape, array.dtype, quantization)
        if _is_writable(array) or array.dtype != info.dtype or not array.flags.aligned:
            array = array.astype(info.dtype)
            array.flags.writeable = False
        return Tensor(name, info, array)

    def state(self, name: str, initial: ArrayLike, quantization: Quantization | None = None) -> Tensor:
        """Add a value that is carried from run to run; `update` says what the next run gets."""
        start = self.constant(initial, quantization)
        tensor = Tensor(name, start.info)
        self.states.append(State(tensor, start.contents, tensor))
        self._producers[tensor] = None
        return tensor

    def update(self, state: Tensor, value: Tensor) -> None:
        record = next((record for record in self.states if record.tensor is state), None)
        if record is None:
            raise ArmliteError(f"{state!r} is not a state of this network; make one with state()")
        self._require_own([value])
        same = (value.dtype, value.info.quantization) == (state.dtype, state.info.quantization)
        require(same and value.info.admits(state.shape), f"state {state.name!r} is {state.info}, not {value.info}")
        record.update = value

    def output(self, tensor: Tensor, name: str | None = None) -> None:
        self._require_own([tensor])
        name = tensor.name if name is None else name
        require(name not in self.outputs, f"there is already an output named {name!r}; choose another name")
        self.outputs[name] = tensor

    def apply(
        self,
        descriptor: Descriptor,
        *inputs: Tensor,
        name: str | None = None,
        output: TensorInfo | Quantization | None = None,
    ) -> Tensor:
        """Add a layer with one output. `output` declares that output, or only its quantisation."""
        if isinstance(output, Quantization):
            self._require_own(inputs)
            output = TensorInfo((), inputs[0].dtype, output, ranked=False)
        results = self.apply_all(descriptor, *inputs, name=name, outputs=None if output is None else [output])
        require(len(results) == 1, f"{descriptor.label} has {len(results)} outputs; use apply_all")
        return results[0]

    def apply_all(
        self, descriptor: Descriptor, *inputs: Tensor, name: str | None = None, outputs: Infos | None = None
    ) -> tuple[Tensor, ...]:
        """Add a layer. An unranked entry of `outputs` declares a type and quantisation, and leaves the shape free."""
        if not isinstance(descriptor, Descriptor):
            raise ArmliteError(f"expected a layer descriptor such as armlite.layers.Softmax(), got {descriptor!r:.60}")
        self._require_own(inputs)
        name = name or self.scope or f"{type(descriptor).__name__.lower()}_{len(self.layers)}"
        if self.folding != "none":
            simpler = self._simplify(descriptor, inputs, name)
            if not isinstance(simpler, Descriptor):
                return tuple(simpler)
            descriptor = simpler
        try:
            infos = _infer(descriptor, [tensor.info for tensor in inputs], outputs)
        except ArmliteError as error:
            raise _in_layer(error, name, descriptor) from None
        results = tuple(Tensor(f"{name}:{index}" if index else name, info) for index, info in enumerate(infos))
        layer = Layer(name, descriptor, inputs, results)
        if self.folding == "import" and descriptor.folds_on_import and layer.is_foldable:
            return self.fold(layer)
        if self.folding == "all" and all(tensor.value is not None for tensor in inputs):
            return self.fold(layer)
        self.append(layer)
        return results

    def fold(self, layer: Layer) -> tuple[Tensor, ...]:
        """The outputs of a layer with constant inputs. All that one graph folds counts towards the memory limit."""
        layer.check_limits()
        if not layer.descriptor.gives_views:
            self._folded_bytes += sum(tensor.info.extent for tensor in layer.outputs)
            limits.check("memory_bytes", self._folded_bytes, "computing the model's constants")
        return layer.fold()

    def append(self, layer: Layer) -> None:
        """Add a layer that is already validated."""
        limits.check("layers", len(self.layers) + 1, "the network")
        self.layers.append(layer)
        for tensor in layer.outputs:
            self._producers[tensor] = layer

    def truncate(self, count: int) -> None:
        """Take back all but the first `count` layers."""
        for layer in self.layers[count:]:
            for tensor in layer.outputs:
                del self._producers[tensor]
        del self.layers[count:]

    def producer(self, tensor: Tensor) -> Layer | None:
        return self._producers.get(tensor)

    @property
    def sources(self) -> list[Tensor]:
        """What a run starts from: the inputs, then the states."""
        return [*self.inputs.values(), *(state.tensor for state in self.states)]

    @property
    def results(self) -> list[Tensor]:
        """What a run must compute: the outputs, then the states' updates."""
        return [*self.outputs.values(), *(state.update for state in self.states)]

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        """A graph with the same tensors at its edges, and these validated layers."""
        graph = self._blank(self.folding)
        graph.inputs, graph.outputs = dict(self.inputs), dict(self.outputs)
        graph.states = [State(state.tensor, state.initial, state.update) for state in self.states]
        graph._producers = dict.fromkeys(self.sources)
        for layer in layers:
            graph.append(layer)
        return graph

    def inline(self, body: Graph, sources: Sequence[Tensor]) -> list[Tensor]:
        """Add the layers of `body`, fed from `sources` and inferred afresh, and return its results."""
        copies = dict(zip(body.sources, sources, strict=True))
        for layer in body.layers:
            inputs = [copies.get(tensor, tensor) for tensor in layer.inputs]
            count = len(self.layers)
            types = [t.info.replace(ranked=False) for t in layer.outputs] if _declares(layer) else None
            results = self.apply_all(layer.descriptor, *inputs, name=layer.name, outputs=types)
            added = self.layers[count:]
            if layer.origins and added:
                last = self.layers.pop()
                self.append(Layer(last.name, last.descriptor, last.inputs, last.outputs, layer.origins))
            fresh = {tensor for new in added for tensor in new.outputs}
            for old, new in zip(layer.outputs, results, strict=True):
                copies[old] = new
                if new in fresh:
                    new.name, new.index = old.name, old.index
        return [copies.get(tensor, tensor) for tensor in body.results]

    def specialise(self, known: Mapping[str, TensorInfo | Tensor], folding: Folding = "import") -> Self:
        """A copy for inputs of which more is known: their `TensorInfo`, or a constant to use in their place."""
        graph, sources = self._blank(folding), []
        for name, old in self.inputs.items():
            given = known.get(name, old.info)
            new = graph.input(name, given.info if isinstance(given, Tensor) else given)
            new.name, new.index, new.stored_shape = old.name, old.index, old.stored_shape
            sources.append(given if isinstance(given, Tensor) and given.value is not None else new)
        states = [graph.state(s.tensor.name, s.initial, s.tensor.info.quantization) for s in self.states]
        results = graph.inline(self, sources + states)
        graph.outputs = dict(zip(self.outputs, results))
        for state, update in zip(states, results[len(self.outputs) :]):
            graph.update(state, update)
        return graph

    def evaluate(self, *sources: Array) -> list[Array]:
        """The reference values of `results`, from those of `sources`."""
        values = dict(zip(self.sources, sources, strict=True))

        def value(tensor: Tensor) -> Array:
            return values[tensor] if tensor.value is None else tensor.value

        for layer in self.layers:
            values.update(zip(layer.outputs, layer.evaluate(*map(value, layer.inputs))))
        return [value(tensor) for tensor in self.results]

    def _blank(self, folding: Folding) -> Self:
        """An empty graph of this class, whatever arguments a subclass is made with."""
        graph = object.__new__(type(self))
        Graph.__init__(graph, folding)
        return graph

    def _simplify(self, descriptor: Descriptor, inputs: Sequence[Tensor], name: str) -> Sequence[Tensor] | Descriptor:
        outer, self.scope = self.scope, name
        try:
            return descriptor.simplify(self, inputs)
        except ArmliteError as error:
            raise _in_layer(error, name, descriptor) from None
        finally:
            self.scope = outer

    def _require_own(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise ArmliteError(f"expected a tensor, got {type(tensor).__name__}; wrap arrays with constant()")
            if tensor.value is None and tensor not in self._producers:
                raise ArmliteError(f"tensor {tensor.name!r} belongs to another network; use one made by this network")

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {tensor.info}" for name, tensor in ports.items())
            for ports in (self.inputs, self.outputs)
        )
        return f"<{type(self).__name__} of {len(self.layers)} layers: {inputs} -> {outputs}>"


def _infer(descriptor: Descriptor, inputs: Infos, declared: Infos | None) -> list[TensorInfo]:
    least, most = descriptor.arity
    if len(inputs) < least or (most is not None and len(inputs) > most):
        wanted = least if least == most else f"{least} or more" if most is None else f"{least} to {most}"
        raise ArmliteError(f"takes {wanted} inputs, not {len(inputs)}")
    for index, info in enumerate(inputs):
        if not info.ranked and not descriptor.takes_unranked:
            raise NotYetKnown(f"the rank of input {index} depends on data")
        if info.quantization and info.quantization.axis is not None:
            require(index in descriptor.per_channel_inputs, f"input {index} must have one scale, not one a channel")
    inferred = list(descriptor.infer(inputs))
    if declared is None:
        return inferred
    require(len(declared) == len(inferred), f"has {len(inferred)} outputs, but {len(declared)} are declared")
    for index, (found, stated) in enumerate(zip(inferred, declared)):
        if found.ranked and not stated.admits(found.shape):
            raise ArmliteError(f"gives {found}, but its output is declared as {stated}")
        if (found.dtype, found.quantization) != (stated.dtype, stated.quantization):
            inferred[index] = found.replace(dtype=stated.dtype, quantization=stated.quantization)
            descriptor.check_output(inputs, found, inferred[index])
    return inferred


def _check_limits(descriptor: Descriptor, inputs: Infos, outputs: Infos) -> None:
    for info in outputs:
        if info.extent > limits.tensor_bytes:
            limits.check("tensor_bytes", info.extent, f"an output of {info}")
    if all(info.is_static for info in (*inputs, *outputs)):
        limits.check("operations", descriptor.operations(inputs, outputs), "the work")


def _declares(layer: Layer) -> bool:
    """Whether the type of an output can be more than what inference gives."""
    return any(tensor.info.quantization for tensor in layer.inputs + layer.outputs)


def _stored_bytes(array: Array) -> int:
    """The memory behind an array, which is less than its size where it is broadcast."""
    return array.itemsize * math.prod(size for size, stride in zip(array.shape, array.strides) if stride)


def _is_writable(array: Any) -> bool:
    """Whether the array, or one that it is a view of, can be written to."""
    while array is not None:
        if isinstance(array, bytearray) or (isinstance(array, np.ndarray) and array.flags.writeable):
            return True
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return False


def _in_layer(error: ArmliteError, name: str, descriptor: Descriptor) -> ArmliteError:
    if str(error).startswith(f"layer {name!r}"):
        return error
    return type(error)(f"layer {name!r} ({descriptor.label}): {error}")
