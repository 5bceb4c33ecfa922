"""The graph of layers. Every layer is validated as it enters, since generated code checks no bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np
from msgspec import Struct

from armlite._limits import limits
from armlite._tally import counting_constants
from armlite.descriptor import Descriptor, Infos
from armlite.errors import ArmliteError, NotYetKnown, require
from armlite.execution.edges import CARRIED, TOKENS, Edges
from armlite.execution.edges import State as State
from armlite.layer import Layer as Layer
from armlite.layer import in_layer, infer_outputs
from armlite.sizes import Guards, Symbol
from armlite.tensor import Array, Quantization, Tensor, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Folding = Literal["none", "import", "all"]


class Provisional(Descriptor):
    """A layer type that may give way to something simpler once more is known of its inputs."""

    def simplify(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor] | Descriptor:
        """While a graph is folded: the outputs, if what is known of `inputs` settles them, or a closer descriptor."""
        raise NotImplementedError


class Tracer(Protocol):
    """Gives every size in a graph an expression, as layers enter it."""

    def within(self, guards: Guards) -> AbstractContextManager[None]: ...

    def shown(self, descriptor: Descriptor, inputs: Infos) -> Infos:
        """The inputs, as the layer type can take them."""

    def name_sizes(self, tensor: Tensor) -> None:
        """Put a new symbol in place of each size that is not known."""

    def add(self, graph: Graph, layer: Layer) -> tuple[Tensor, ...]: ...

    def revealed(self, graph: Graph, inputs: Sequence[Tensor], lack: NotYetKnown) -> Sequence[Tensor] | None:
        """The same inputs with more known of them, if there is a way to make up for the lack."""

    def decided(self, graph: Graph, flag: Tensor, likely: bool) -> bool:
        """What a bool from data is in the run at hand, with a guard."""


class OptionalInputs(Struct, frozen=True):
    """Inputs with a default. A graph holds the defaults as constants, so a run that gives others needs another."""

    names: tuple[str, ...]
    graph_taking: Callable[[tuple[str, ...]], Graph]

    def among(self, inputs: Sequence[Any]) -> tuple[str, ...]:
        """Those that the arguments of a run give a value for."""
        by_name = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Mapping) else ()
        return tuple(sorted(name for name in by_name if name in self.names))


class Graph(Edges):
    """Layers in an order in which they can run, with named inputs and outputs."""

    def __init__(self, folding: Folding = "none") -> None:
        super().__init__()
        self.folding = folding
        """Whether a layer with constant inputs is computed as it is added."""
        self.layers: list[Layer] = []
        self.optional_inputs: OptionalInputs | None = None
        self.metadata: dict[str, str] = {}
        """What the file says of itself."""
        self.scope: str | None = None
        """The name for layers that are given none: an importer sets it to the operator's."""
        self.tracer: Tracer | None = None
        self._producers: dict[Tensor, Layer | None] = {}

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
        if self.folding != "none" and isinstance(descriptor, Provisional):
            simpler = self._simplify(descriptor, inputs, name)
            if not isinstance(simpler, Descriptor):
                return tuple(simpler)
            descriptor = simpler
        try:
            given = [tensor.info for tensor in inputs]
            infos = infer_outputs(descriptor, self.tracer.shown(descriptor, given) if self.tracer else given, outputs)
        except ArmliteError as error:
            raise in_layer(error, name, descriptor) from None
        results = tuple(Tensor(f"{name}:{index}" if index else name, info) for index, info in enumerate(infos))
        layer = Layer(name, descriptor, inputs, results)
        if self.folding == "import" and descriptor.folds_on_import and layer.is_foldable:
            return self.fold(layer)
        if self.folding == "all" and all(tensor.value is not None for tensor in inputs):
            return self.fold(layer)
        if self.tracer:
            return self.tracer.add(self, layer)
        self.append(layer)
        return results

    def fold(self, layer: Layer) -> tuple[Tensor, ...]:
        """The outputs of a layer with constant inputs, which count towards the memory limit."""
        layer.check_limits()
        with counting_constants():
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
    def finds(self) -> set[Symbol]:
        """The symbols that its inputs and layers give their values."""
        tensors = (*self.inputs.values(), *(tensor for layer in self.layers for tensor in layer.outputs))
        return {symbol for tensor in tensors for _, symbol in tensor.finds}

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        """A graph with the same tensors at its edges, and these validated layers."""
        graph = self._blank(self.folding)
        graph.tracer, graph.guards = self.tracer, self.guards
        graph.inputs, graph.outputs = dict(self.inputs), dict(self.outputs)
        graph.states = [State(state.tensor, state.initial, state.update, state.patch) for state in self.states]
        graph.optional_inputs = self.optional_inputs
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

    def specialise(
        self, known: Mapping[str, TensorInfo | Tensor], folding: Folding = "import", tracer: Tracer | None = None
    ) -> Self:
        """A copy for inputs of which more is known: their `TensorInfo`, or a constant to use in their place."""
        graph, sources = self._blank(folding), []
        graph.tracer = tracer
        with graph.guarding(), counting_constants():
            for name, old in self.inputs.items():
                given = known.get(name, old.info)
                new = graph.input(name, given.info if isinstance(given, Tensor) else given)
                new.name, new.index = old.name, old.index
                new.stored_shape, new.axis_names = old.stored_shape, old.axis_names
                new.is_carried = CARRIED + name in self.outputs and old.shape[TOKENS:-1] == (None,)
                if tracer:
                    tracer.name_sizes(new)
                if isinstance(given, Tensor):
                    new.entries = given.entries
                sources.append(given if isinstance(given, Tensor) and given.value is not None else new)
            states = [graph.state(s.tensor.name, s.initial, s.tensor.info.quantization) for s in self.states]
            results = graph.inline(self, sources + states)
            graph.outputs = dict(zip(self.outputs, results))
            for state, update in zip(states, results[len(self.outputs) :]):
                graph.update(state, update)
        return graph

    def guarding(self) -> AbstractContextManager[None]:
        """Within this, what is decided about open sizes goes among this graph's guards."""
        return self.tracer.within(self.guards) if self.tracer else nullcontext()

    def evaluate(self, *sources: Array) -> list[Array]:
        """The reference values of `results`, from those of `sources`."""
        values = dict(zip(self.sources, sources, strict=True))

        def value(tensor: Tensor) -> Array:
            return values[tensor] if tensor.value is None else tensor.value

        with self.sizes_for(array.shape for array in sources).checked() if self.tracer else nullcontext():
            for layer in self.layers:
                results = layer.evaluate(*map(value, layer.inputs))
                if self.tracer:
                    layer.settle(results)
                values.update(zip(layer.outputs, results))
        return [value(tensor) for tensor in self.results]

    def _blank(self, folding: Folding) -> Self:
        """An empty graph of this class, whatever arguments a subclass is made with."""
        graph = object.__new__(type(self))
        Graph.__init__(graph, folding)
        graph.metadata = dict(self.metadata)
        return graph

    def _simplify(self, descriptor: Provisional, inputs: Sequence[Tensor], name: str) -> Sequence[Tensor] | Descriptor:
        outer, self.scope = self.scope, name
        try:
            return descriptor.simplify(self, inputs)
        except ArmliteError as error:
            raise in_layer(error, name, descriptor) from None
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


def _declares(layer: Layer) -> bool:
    """Whether the type of an output can be more than what inference gives."""
    return any(tensor.info.quantization for tensor in layer.inputs + layer.outputs)


def _is_writable(array: Any) -> bool:
    """Whether the array, or one that it is a view of, can be written to."""
    while array is not None:
        if isinstance(array, bytearray) or (isinstance(array, np.ndarray) and array.flags.writeable):
            return True
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return False
