"""What every layer's lowering works with: the addresses of tensors, and the growing list of operations."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from armlite import Tensor
from armlite.backends import Graph, Layer, Subgraph, decompose, derive
from armlite.layers import Elementwise, If, Pad, Unsuited, While
from armlite.sizes import Dim, Guards, Symbol, least, symbols_in
from armlite_cpu.fusion.layer_order import fusing_order
from armlite_cpu.ir.types import F16, Type
from armlite_cpu.lowering.precision import Precision
from armlite_cpu.lowering.registry import Registry, has_outputs
from armlite_cpu.lowering.views import Homes, View, channels_of
from armlite_cpu.movement.byte_kernel import ConvertRows, CopyBytes
from armlite_cpu.scheduling.addresses import Address, Buffer, constant, padded_copy
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import Operation, filled, marker
from armlite_cpu.targets.base import Target


class Lowering:
    """Lowers one list of layers, in order. A layer may claim later ones, which are then passed over."""

    def __init__(
        self,
        target: Target,
        threads: int,
        registry: Registry,
        layers: Sequence[Layer],
        results: Sequence[Tensor],
        half: Sequence[Tensor] | None = (),
    ) -> None:
        """`half` has the sources that are in half precision, and the results that are to be; `None` rules it out."""
        self.target, self.threads, self.registry = target, threads, registry
        self.operations: list[Operation] = []
        self.kept: list[object] = []
        """What must live as long as the workload, such as results of `derive` that other plans should find."""
        self.claimed: set[Layer] = set()
        self.positions = {layer: index for index, layer in enumerate(fusing_order(layers))}
        self.results = set(results)
        self.readers: defaultdict[Tensor, list[Layer]] = defaultdict(list)
        for layer in layers:
            for tensor in layer.inputs:
                self.readers[tensor].append(layer)
        self._may_round = target.has_half and half is not None
        wide = self.results.difference(half or ())
        self.precision = Precision(layers if self._may_round else (), self.readers, wide, half or ())
        self.homes = Homes(layers, self.readers, self.results, self.precision.tensors)
        self.put_off: dict[Tensor, Layer] = {}
        """Outputs of pads that an epilogue may read in place. One is lowered only if its address is asked for."""
        self.in_place: set[Tensor] = set()
        """Tensors that are written over an input which allows that."""
        self.prefilled: dict[Tensor, Buffer] = {}
        """Outputs of the subgraph that hold a cache when a run starts, and so need only its new tokens."""
        self.shared: dict[Hashable, Any] = {}
        """Work that one layer did and a later one can use again."""
        self.turns_left: Address | None = None
        """Within a loop, its countdown. Nested loops share it, or each level would multiply the limit."""
        self.ports: list[Buffer] = []
        self.found: dict[Symbol, int] = {}
        """The sizes from data that the program has found so far, each with its number."""
        self._unfound = {symbol for layer in layers for symbol in layer.finds}
        self._padded: dict[Buffer, Address] = {}
        self._scopes: tuple[Guards, ...] = ()
        self._copies: list[Operation] = []
        self._layer: Any = None
        self._is_done = False
        self._producers = {tensor: layer for layer in layers for tensor in layer.outputs}
        self._pending = set(self._producers)
        self._views: dict[Tensor, View] = {}
        self._converted: dict[tuple[Tensor, Type], Address] = {}
        self._borrowed: set[Buffer] = set()

    def address(self, tensor: Tensor) -> Address:
        """Where the tensor is, dense, in its own type, and followed by readable slack."""
        return self.with_slack(self.exact_address(tensor))

    def exact_address(self, tensor: Tensor) -> Address:
        """For kernels that read nothing past the tensor's end. They can have a caller's array where it lies."""
        return self.dense(tensor, Type.of(tensor.dtype)).address

    def view(self, tensor: Tensor) -> View:
        """The tensor as it lies, for kernels that take any pitch and either precision."""
        return self.readable(self.exact_view(tensor))

    def exact_view(self, tensor: Tensor) -> View:
        if pad := self.put_off.pop(tensor, None):
            self._lower(pad)
        if tensor not in self._views:
            if (value := tensor.value) is None:
                self.alias(tensor, self.temporary(tensor.info.nbytes))
            else:
                self.alias(tensor, constant(derive("padded", [value], lambda: padded_copy(value)), copy=False))
        return self._views[tensor]

    def readable(self, view: View) -> View:
        return view._replace(address=self.with_slack(view.address))

    def dense(self, tensor: Tensor, type: Type | None = None) -> View:
        """The tensor with no gaps, in this type or else the one that it has. It is copied if need be."""
        view = self.exact_view(tensor)
        type = type or view.type
        if (view.type, view.pitch) == (type, channels_of(tensor)):
            return view
        if (tensor, type) not in self._converted:
            self._converted[tensor, type] = self._convert(tensor, view, type)
        return View.dense(tensor, self._converted[tensor, type], type)

    def destination(self, result: Tensor, type: Type | None = None, *, spaced: bool = True) -> View:
        """Where to write a result: in this type or else the one that suits it, and if `spaced` in a concatenation."""
        if result not in self._views:
            type = type or self.stored_type(result)
            home = self.homes.joined.get(result)
            if home and spaced and type == self.stored_type(home.tensor) and self.knows(home.tensor):
                self._views[result] = self.destination(home.tensor).moved(home.first)
            else:
                self._views[result] = View.dense(result, self.temporary(result.info.size * type.itemsize), type)
        return self._views[result]

    def stored_type(self, tensor: Tensor) -> Type:
        return F16 if tensor in self.precision.tensors else Type.of(tensor.dtype)

    def _convert(self, tensor: Tensor, view: View, type: Type) -> Address:
        assert not self._is_done, "an address is asked for while its operation is recorded"
        size, channels = tensor.info.size, channels_of(tensor)
        output, is_flat = self.temporary(size * type.itemsize), view.pitch == channels
        length, widest = 1 if is_flat else channels, 4 * self.target.lanes

        def emit(chunk: Chunk, start: int, stop: int) -> None:
            box = (1, stop - start) if is_flat else (stop - start, channels)
            source = view.moved(start if is_flat else start * view.pitch).address
            for width in chunk.fitting(box[1], widest, 1):
                kernel = ConvertRows(view.type, type, width)
                chunk.call(kernel, *box, source, view.pitch, output + start * length * type.itemsize)

        count = size if is_flat else math.prod(tensor.info.sizes[:-1])
        layer = self._producers.get(tensor, self._layer)
        operation = Operation((layer,), "copy", count, size // 4, emit, grain=256 if is_flat else 1)
        operation.needed = filled(*tensor.info.sizes)
        self.operations.append(operation)
        self._copies.append(operation)
        return output

    def with_slack(self, address: Address) -> Address:
        """An input of open size is the caller's own array, so it is copied for kernels that may read past its end."""
        buffer, offset = address
        if buffer.has_slack:
            return address
        if buffer not in self._padded:
            assert not self._is_done, "an address is asked for while its operation is recorded"
            self._padded[buffer] = self.temporary(buffer.size)
            self.copy(self._layer, Address(buffer), self._padded[buffer], buffer.size)
            self._copies.append(self.operations[-1])
        return self._padded[buffer] + offset

    def temporary(self, nbytes: int) -> Address:
        """Memory that lives from the first operation that names it to the last."""
        return Address(Buffer(nbytes, found=len(self.found)))

    def growing(self) -> Address:
        """Memory that operations `reserve` as they go, for a tensor that is written before its size is found."""
        return Address(Buffer(0, grows=True))

    def find(self, layer: Layer, symbols: Sequence[Symbol], values: Address) -> None:
        """Have symbols take the int64s at an address. Later operations may then have sizes that hold them."""
        self.operations.append(operation := marker(layer, "sizes"))
        operation.finds = symbols, values
        self.found.update({symbol: len(self.found) + number for number, symbol in enumerate(symbols, 1)})

    def knows(self, tensor: Tensor) -> bool:
        """Whether its sizes are known by now, so that it can be written."""
        return all(symbol in self.found or symbol not in self._unfound for symbol in symbols_in(tensor.shape))

    def alias(self, tensor: Tensor, place: Address | View) -> None:
        """Make a layer's output a view of bytes that exist already."""
        self._views[tensor] = place if isinstance(place, View) else View.dense(tensor, place)

    def embed(self, source: Address, nbytes: int, address: Address) -> bool:
        """Try to have a tensor that is already lowered be computed at this address, which saves copying it there."""
        buffer, offset = source.resolved()
        host, at = address.resolved()
        if offset or not buffer.is_free or buffer.size != nbytes or buffer is host:
            return False
        if buffer in self._borrowed or buffer in (copy.buffer for copy in self._padded.values()):
            return False
        if any(self.found.get(symbol, 0) > buffer.found for symbol in symbols_in((host.size, at))):
            return False
        buffer.inside, host.found = address, min(host.found, buffer.found)
        return True

    def is_ready(self, tensor: Tensor) -> bool:
        """Whether the operations so far have computed it."""
        return tensor not in self._pending

    def sole_reader(self, tensor: Tensor) -> Layer | None:
        readers = self.readers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.results else None

    def add(self, operation: Operation) -> None:
        self.operations.append(operation)
        self.claimed.update(operation.layers)
        for layer in operation.layers:
            self._pending.difference_update(layer.outputs)

    def copy(self, layer: Layer, source: Address, output: Address, nbytes: int) -> None:
        def emit(chunk: Chunk, start: int, stop: int) -> None:
            chunk.call(CopyBytes(), stop - start, source + start, output + start)

        self.operations.append(Operation((layer,), "copy", nbytes, nbytes // 16, emit, grain=256))

    def inline(self, layer: Layer, graph: Graph, sources: Sequence[Address]) -> list[Address]:
        """Lower a graph as part of `layer`: a body of it, or simpler layers that it comes down to.

        Gives the addresses of the graph's results, any of which may be a constant or a view of a source.
        """
        views = [View.dense(*pair) for pair in zip(graph.sources, sources, strict=True)]
        return [view.address for view in self.inline_views(layer, graph, views, half_results=False)]

    def inline_views(self, layer: Layer, graph: Graph, sources: Sequence[View], half_results: bool) -> list[View]:
        """As `inline`, for sources that lie in any way. The results are dense, and in half if that is asked."""
        with graph.guarding():
            return self._inline(layer, graph, sources, half_results)

    def _inline(self, layer: Layer, graph: Graph, sources: Sequence[View], half_results: bool) -> list[View]:
        parts = [part for whole in graph.layers for part in decompose(whole, self.registry.refusal) or [whole]]
        half = [tensor for tensor, view in zip(graph.sources, sources) if view.type != Type.of(tensor.dtype)]
        half += graph.results if half_results else ()
        may_round = layer in self.precision.layers or (self._may_round and isinstance(layer.descriptor, If | While))
        inner = Lowering(self.target, self.threads, self.registry, parts, graph.results, half if may_round else None)
        inner.kept, inner.turns_left, inner.found = self.kept, self.turns_left, self.found
        inner._padded, inner._scopes, inner._layer = dict(self._padded), self._scopes, layer
        inner._unfound |= self._unfound
        if graph.tracer:
            inner._scopes += (graph.guards,)
            inner.operations.append(marker(layer, "branch"))  # its guards are checked even if it has no work
        for tensor, view in zip(graph.sources, sources, strict=True):
            inner.alias(tensor, view)
            inner._borrowed.add(view.address.resolved().buffer)  # a body may run many times, or never
        inner.run()
        results = [inner.dense(t, F16 if half_results else Type.of(t.dtype)) for t in graph.results]
        for operation in inner.operations:
            operation.layers, operation.scopes = (layer,), operation.scopes or inner._scopes
        self.operations += inner.operations
        return results if graph.tracer else list(map(self.readable, results))

    def run(self) -> None:
        for layer in self.positions:
            if _widens_channels(layer) and (reader := self.sole_reader(layer.outputs[0])) and _combines(reader, layer):
                self.put_off[layer.outputs[0]] = layer
            elif layer not in self.claimed and _has_effect(layer):
                self._lower(layer)
            self._pending.difference_update(layer.outputs)

    def finish(self) -> None:
        self._is_done = True

    def _lower(self, layer: Layer) -> None:
        first, outer, self._layer = len(self.operations), self._layer, layer
        self.registry.factory(layer)(self, layer)
        self._layer = outer or layer
        if not self.registry.takes_empty(layer) and isinstance(needed := has_outputs(layer), Dim):
            for operation in self.operations[first:]:
                if operation not in self._copies:  # later layers may read those too
                    operation.needed = least(operation.needed, needed)


def _has_effect(layer: Layer) -> bool:
    """A body can fail even if it gives no values."""
    may_fail = isinstance(layer.descriptor, If | While | Unsuited)
    return may_fail or bool(layer.finds) or any(tensor.info.size for tensor in layer.outputs)


def _widens_channels(layer: Layer) -> bool:
    """Whether it only appends constant channels, few enough that reading as many past the end stays in the slack."""
    pad = layer.descriptor
    source = layer.inputs[0].info if layer.inputs else None
    if not isinstance(pad, Pad) or pad.mode != "constant" or source is None or source.rank < 2 or not source.size:
        return False
    *others, (before, after) = pad.pads
    if isinstance(source.shape[-1], Dim) or isinstance(after, Dim):
        return False
    return set(others) == {(0, 0)} and not before and source.sizes[-1] > 1 and after * source.dtype.itemsize <= 192


def _combines(reader: Layer, pad: Layer) -> bool:
    return isinstance(reader.descriptor, Elementwise) and reader.outputs[0].shape == pad.outputs[0].shape


def lower_subgraph(subgraph: Subgraph, target: Target, threads: int, registry: Registry) -> Lowering:
    lowering = Lowering(target, threads, registry, subgraph.layers, subgraph.outputs)
    for port, tensor in enumerate(subgraph.inputs):
        lowering.ports.append(Buffer(tensor.info.nbytes, port=port))
        lowering.alias(tensor, Address(lowering.ports[-1]))
    for port, tensor in enumerate(subgraph.outputs, len(subgraph.inputs)):
        if tensor.is_prefilled:
            lowering.prefilled[tensor] = Buffer(tensor.info.nbytes, port=port)  # as an input is, it is in use all along
            lowering.alias(tensor, Address(lowering.prefilled[tensor]))
    lowering.run()
    producers = {tensor: layer for layer in subgraph.layers for tensor in layer.outputs}
    for port, tensor in enumerate(subgraph.outputs, len(subgraph.inputs)):
        source = lowering.exact_address(tensor)
        output = Buffer(tensor.info.nbytes, port=port, is_output=True)
        if tensor in lowering.in_place:
            output = Buffer(0, port=port, is_output=True, inside=source)
        elif source.buffer is lowering.prefilled.get(tensor):
            output = source.buffer
        elif source.buffer.grows and source.buffer.port is None and not source.offset and tensor.info.is_open:
            output = source.buffer
            output.port, output.is_output = port, True
        elif not lowering.embed(source, tensor.info.nbytes, Address(output)):
            lowering.copy(producers[tensor], source, Address(output), tensor.info.nbytes)
        lowering.ports.append(output)
    lowering.finish()
    return lowering
