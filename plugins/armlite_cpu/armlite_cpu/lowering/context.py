"""What every layer's lowering works with: the addresses of tensors, and the growing list of operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from armlite import Tensor
from armlite.backends import Graph, Layer, LayerRegistry, Subgraph, derive
from armlite.layers import Elementwise, Pad
from armlite_cpu.kernels.memory import CopyBytes
from armlite_cpu.lowering.order import fusing_order
from armlite_cpu.program import Address, Buffer, Chunk, Operation, constant, padded_copy
from armlite_cpu.targets.base import Target


class Lowering:
    """Lowers one list of layers, in order. A layer may claim later ones, which are then passed over."""

    def __init__(
        self, target: Target, threads: int, registry: LayerRegistry, layers: Sequence[Layer], results: Sequence[Tensor]
    ) -> None:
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
        self.put_off: dict[Tensor, Layer] = {}
        """Outputs of pads that an epilogue may read in place. One is lowered only if its address is asked for."""
        self.delivered: set[Tensor] = set()
        """Tensors that their producers wrote straight into the concatenation that reads them."""
        self.shared: dict[Hashable, Any] = {}
        """Work that one layer did and a later one can use again."""
        self.turns_left: Address | None = None
        """Within a loop, its countdown. Nested loops share it, or each level would multiply the limit."""
        self._pending = {tensor for layer in layers for tensor in layer.outputs}
        self._addresses: dict[Tensor, Address] = {}
        self._borrowed: set[Buffer] = set()

    def address(self, tensor: Tensor) -> Address:
        """Where the tensor is, dense and followed by readable slack."""
        if pad := self.put_off.pop(tensor, None):
            self.registry.factory(pad)(self, pad)
        if tensor not in self._addresses:
            if (value := tensor.value) is None:
                self._addresses[tensor] = self.temporary(tensor.info.nbytes)
            else:
                self._addresses[tensor] = constant(derive("padded", [value], lambda: padded_copy(value)), copy=False)
        return self._addresses[tensor]

    def temporary(self, nbytes: int) -> Address:
        """Arena memory that lives from the first operation that names it to the last."""
        return Address(Buffer(nbytes))

    def alias(self, tensor: Tensor, address: Address) -> None:
        """Make a layer's output a view of bytes that exist already."""
        self._addresses[tensor] = address

    def embed(self, tensor: Tensor, address: Address) -> bool:
        """Try to have a tensor that is already lowered be computed at this address, which saves copying it there."""
        buffer, offset = self.address(tensor).resolved()
        if offset or not buffer.is_free or buffer.size != tensor.info.nbytes or buffer is address.resolved().buffer:
            return False
        if buffer in self._borrowed:
            return False
        buffer.inside = address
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

        self.operations.append(Operation((layer,), "copy", nbytes, nbytes / 16, emit, grain=256))

    def inline(self, layer: Layer, graph: Graph, sources: Sequence[Address]) -> list[Address]:
        """Lower a graph as part of `layer`: a body of it, or simpler layers that it comes down to.

        Gives the addresses of the graph's results, any of which may be a constant or a view of a source.
        """
        inner = Lowering(self.target, self.threads, self.registry, graph.layers, graph.results)
        inner.kept, inner.turns_left = self.kept, self.turns_left
        for tensor, address in zip(graph.sources, sources, strict=True):
            inner.alias(tensor, address)
            inner._borrowed.add(address.resolved().buffer)  # a body may run many times, or never
        inner.run()
        for operation in inner.operations:
            operation.layers = (layer,)
        self.operations += inner.operations
        return [inner.address(tensor) for tensor in graph.results]

    def run(self) -> None:
        for layer in self.positions:
            if _widens_channels(layer) and (reader := self.sole_reader(layer.outputs[0])) and _combines(reader, layer):
                self.put_off[layer.outputs[0]] = layer
            elif layer not in self.claimed and any(tensor.info.size for tensor in layer.outputs):
                self.registry.factory(layer)(self, layer)
            self._pending.difference_update(layer.outputs)


def _widens_channels(layer: Layer) -> bool:
    """Whether it only appends constant channels, few enough that reading as many past the end stays in the slack."""
    pad = layer.descriptor
    source = layer.inputs[0].info if layer.inputs else None
    if not isinstance(pad, Pad) or pad.mode != "constant" or source is None or source.rank < 2 or not source.size:
        return False
    *others, (before, after) = pad.pads
    return set(others) == {(0, 0)} and not before and source.sizes[-1] > 1 and after * source.dtype.itemsize <= 192


def _combines(reader: Layer, pad: Layer) -> bool:
    return isinstance(reader.descriptor, Elementwise) and reader.outputs[0].shape == pad.outputs[0].shape


def lower_subgraph(subgraph: Subgraph, target: Target, threads: int, registry: LayerRegistry) -> Lowering:
    lowering = Lowering(target, threads, registry, subgraph.layers, subgraph.outputs)
    for port, tensor in enumerate(subgraph.inputs):
        lowering.alias(tensor, Address(Buffer(tensor.info.nbytes, port=port)))
    lowering.run()
    producers = {tensor: layer for layer in subgraph.layers for tensor in layer.outputs}
    for port, tensor in enumerate(subgraph.outputs, len(subgraph.inputs)):
        output = Address(Buffer(tensor.info.nbytes, port=port, is_output=True))
        if not lowering.embed(tensor, output):
            lowering.copy(producers[tensor], lowering.address(tensor), output, tensor.info.nbytes)
    return lowering
