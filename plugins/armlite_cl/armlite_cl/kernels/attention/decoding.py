"""What a decoder does to keys before attention reads them: it rotates them, and caches them."""

from __future__ import annotations

from armlite import layers
from armlite.backends import Layer
from armlite.sizes import symbols_in
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, IndexFault, Variants, c_type, literal
from armlite_cl.kernels.job import Job, write
from armlite_cl.kernels.support import MOVABLE, register


def _rotary_refusal(layer: Layer) -> str | None:
    return "the size of its heads is open" if symbols_in(tuple(t.shape[3] for t in layer.inputs)) else None


@register(layers.Rotary, dtypes=["float32"], check=_rotary_refusal)
def rotary(job: Job) -> list[Variants]:
    op, (x, *tables) = job.layer.descriptor, job.layer.inputs
    assert isinstance(op, layers.Rotary)
    sizes, turned = x.info.sizes, tables[0].info.sizes[3]
    apart = 1 if op.interleaved else turned // 2
    width = indexing.vector_width(sizes[3], turned, apart)

    def compute(code: Code, index: str) -> list[str]:
        *outer, at = indexing.coordinates(index, sizes)
        vector = c_type(x.dtype, width)
        value = code.let(vector, code.read(x).load(index, width), "value")
        with code.block(f"if ({at} < {turned})"):
            cos, sin = (
                code.read(t).load(indexing.dot([*outer, at], indexing.broadcast_strides(t.info.sizes, sizes)), width)
                for t in tables
            )
            is_second = code.let("uint", f"{at} / {apart} % 2", "is_second")
            partner = code.let(vector, code.read(x).load(f"{index} + ({is_second} ? -{apart} : {apart})", width))
            code.line(f"{value} = {value} * {cos} + ({is_second} ? {partner} : -{partner}) * {sin};")
        return code.lanes("float", value, width)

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
