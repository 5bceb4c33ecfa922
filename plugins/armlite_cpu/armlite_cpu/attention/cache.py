"""Appending tokens to a cache. One that the model carries, with room to spare, is written where it lies."""

from __future__ import annotations

from armlite import layers
from armlite.backends import Layer
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import I32, I64, U8
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.movement.byte_kernel import copy_bytes
from armlite_cpu.movement.strided import Copy, add_copies, byte_strides
from armlite_cpu.movement.strided_kernel import Axis
from armlite_cpu.scheduling.addresses import Address, constant, padded
from armlite_cpu.scheduling.operations import Operation, calling, filled, scaled
from armlite_cpu.targets.base import Target


@LAYERS.register(layers.Append, dtypes=["float32", "float16"], open_sizes=True, takes_empty=True)
def lower_append(lowering: Lowering, layer: Layer) -> None:
    (cache, new, positions), (result,) = layer.inputs, layer.outputs
    if cache.spare:
        lowering.alias(result, lowering.exact_address(cache))
        lowering.in_place.add(result)
    elif result not in lowering.prefilled:
        _pad(lowering, layer, lowering.address(result))
    (batch, heads, length, size), tokens = result.info.sizes, new.info.sizes[-2]
    kernel = WriteTokens(heads, size * result.dtype.itemsize, new.info.rank == 4, positions.shape != (1,))
    emit = calling(kernel, tokens, length, *map(lowering.exact_address, (new, positions, result)))
    count = batch * tokens * filled(result.info.size)
    lowering.add(Operation((layer,), "append", count, scaled(new.info.size, 0.3), emit, error=layers.Append.NO_ROOM))
    for reader in lowering.readers[result] if cache.spare else ():
        if _widens_for_attention(lowering, reader):
            lowering.alias(reader.outputs[0], lowering.exact_view(result))
            lowering.in_place.add(reader.outputs[0])
            lowering.claimed.add(reader)


def _widens_for_attention(lowering: Lowering, layer: Layer) -> bool:
    """Attention reads halves as they are."""
    if not isinstance(layer.descriptor, layers.Cast) or (wide := layer.outputs[0]) in lowering.results:
        return False
    return wide.dtype == "float32" and all(isinstance(r.descriptor, layers.Attention) for r in lowering.readers[wide])


def _pad(lowering: Lowering, layer: Layer, output: Address) -> None:
    cache, result, item = layer.inputs[0], layer.outputs[0], layer.outputs[0].dtype.itemsize
    (batch, heads, held, size), length, writes = cache.info.sizes, result.info.sizes[2], byte_strides(result)
    past = Copy(
        lowering.exact_address(cache), output, list(map(Axis, cache.info.sizes, byte_strides(cache), writes)), item
    )
    margin = [Axis(count, 0, write) for count, write in zip((batch, heads, length - held, size), writes)]
    add_copies(
        lowering, layer, "pad", [past, Copy(constant(padded((1,), "float32")), output + held * writes[2], margin, item)]
    )


class WriteTokens(Kernel, frozen=True):
    """An item is a new token, counted over the whole batch. It fails if the tokens do not fit at their position.

    The arguments are the first and the end item; the numbers of tokens that are new and that the cache has room for;
    the new tokens, their positions, and the cache.
    """

    heads: int
    size: int
    """Of a head, in bytes."""
    heads_first: bool
    by_item: bool
    """Whether each item of the batch has a position of its own."""

    def emit(self, b: Builder, target: Target) -> None:
        start, stop, tokens, length = (b.integer() for _ in range(4))
        new, positions, cache = b.pointer(U8), b.pointer(I32), b.pointer(U8)
        with b.loop(start, stop) as index:
            item, token = index // tokens, index % tokens
            position = (positions + (item if self.by_item else 0)).load().to(I64)
            with b.when((position < 0) | (position + tokens > length)):
                b.finish(1)
            with b.loop(0, self.heads) as head:
                own = item * self.heads + head
                source = new + (own * tokens + token if self.heads_first else index * self.heads + head) * self.size
                copy_bytes(b, target, source, cache + (own * length + position + token) * self.size, self.size)
