"""What a decoder does to keys before attention reads them: it rotates them, and caches them."""

from __future__ import annotations

from armlite import layers
from armlite.backends import Layer
from armlite.sizes import symbols_in
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, IndexFault, Reader, Variants, c_type, literal, pack, vector_type
from armlite_cl.kernels.job import Job, write
from armlite_cl.kernels.support import MOVABLE, register


def _rotary_refusal(layer: Layer) -> str | None:
    return "the size of its heads is open" if symbols_in(tuple(t.shape[3] for t in layer.inputs)) else None


class Rotated(Reader):
    """The output of a rotary embedding."""

    ctype = "float"

    def __init__(self, layer: Layer, code: Code) -> None:
        self._code, self._layer = code, layer

    def load(self, index: str, width: int = 1) -> str:
        code, (x, *tables), (turned, apart) = self._code, self._layer.inputs, _pairing(self._layer)
        if _rotary_width(self._layer) % width:
            return pack("float", [self.load(f"{index} + {lane}") for lane in range(width)])
        index, sizes, vector = code.let("uint", index, "index"), x.info.sizes, vector_type("float", width)
        *outer, at = indexing.coordinates(index, sizes)
        is_second = f"{at} / {apart} % 2"
        cos, sin = (
            code.read(t).load(indexing.dot([*outer, at], indexing.broadcast_strides(t.info.sizes, sizes)), width)
            for t in tables
        )
        value = code.read(x).load(index, width)
        partner = code.read(x).load(f"{index} + ({is_second} ? -{apart} : {apart})", width)
        rotated = f"({value} * {cos} + {partner} * ({vector})({is_second} ? 1 : -1) * {sin})"
        return rotated if turned == sizes[3] else f"({at} < {turned} ? {rotated} : {value})"


def _pairing(layer: Layer) -> tuple[int, int]:
    """How many values of each head are turned, and how far apart those of a pair lie."""
    assert isinstance(layer.descriptor, layers.Rotary)
    turned = layer.inputs[1].info.sizes[3]
    return turned, 1 if layer.descriptor.interleaved else turned // 2


def _rotary_width(layer: Layer) -> int:
    return indexing.vector_width(layer.inputs[0].info.sizes[3], *_pairing(layer))


@register(layers.Rotary, dtypes=["float32"], check=_rotary_refusal)
def rotary(job: Job) -> list[Variants]:
    width = _rotary_width(job.layer)

    def compute(code: Code, index: str) -> list[str]:
        return code.lanes("float", Rotated(job.layer, code).load(index, width), width)

    return [job.each_output("rotary", width, compute)]


def is_in_place(layer: Layer) -> bool:
    """Whether it appends to a cache that has room, and so gives the very bytes of its input."""
    return isinstance(layer.descriptor, layers.Append) and layer.inputs[0].spare is not None


@register(layers.Append, dtypes=MOVABLE)
def append(job: Job) -> list[Variants]:
    (cache, new, positions), (output,) = job.layer.inputs, job.layer.outputs
    (batch, heads, length, size), held, count = output.info.sizes, cache.info.sizes[2], new.info.sizes[-2]
    width, ctype = indexing.vector_width(size), c_type(output.dtype)
    fault = IndexFault(f"layer {job.layer.name!r}: {layers.Append.NO_ROOM}")
    by_head, by_token = (count * size, size) if new.info.rank == 4 else (size, heads * size)

    def start(code: Code, item: str) -> str:
        at = code.let("uint", code.read(positions).load("0" if positions.shape == (1,) else item), "start")
        with code.block(f"if ({count} && ((int){at} < 0 || (int){at} > {length - count}))"):
            code.fail(fault)
            code.line("return;")
        return at

    def new_value(code: Code, *place: str) -> str:
        return code.read(new).load(indexing.dot(place, (heads * count * size, by_head, by_token, 1)), width)

    def in_place(code: Code, number: str) -> None:
        item, head, token, at = indexing.coordinates(f"{number} * {width}", (batch, heads, count, size))
        place = (item, head, f"({start(code, item)} + {token})", at)
        lanes = code.lanes(ctype, new_value(code, item, head, token, at), width)
        write(output, code, indexing.dot(place, indexing.dense_strides(output.info.sizes)), lanes)

    def copy(code: Code, index: str) -> list[str]:
        item, head, token, at = place = indexing.coordinates(index, output.info.sizes)
        among_new = code.let("uint", f"{token} - {start(code, item)}", "among_new")
        old = f"({c_type(output.dtype, width)})({literal(cache.info.zero_point, output.dtype)})"
        if held:
            index = indexing.dot(place, indexing.dense_strides(cache.info.sizes))
            old = f"{token} < {held} ? {code.read(cache).load(index, width)} : {old}"
        value = f"{among_new} < {count} ? {new_value(code, item, head, among_new, at)} : {old}"
        return code.lanes(ctype, value, width)

    if is_in_place(job.layer):
        return [job.each("append in place", new.info.size // width, in_place)]
    return [job.each_output("append", width, copy)]
