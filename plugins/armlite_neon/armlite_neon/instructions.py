"""AArch64 instructions that plain IR has no sure way to ask for. Vectors are 128 bits unless a docstring says not."""

from __future__ import annotations

from collections.abc import Sequence

from armlite_cpu.generator import I32, Pointer, Type, Value, join


def _call(name: str, result: Type, *arguments: Value) -> Value:
    return arguments[0].code.call(f"llvm.aarch64.neon.{name}", result, *arguments)


def pin(vector: Value, register: int | None = None) -> Value:
    """The same vector, computed before any later load or pin, in this register or any. It costs no instruction.

    LLVM would otherwise start loads and products so early, or finish sums so late, that the registers run out.
    """
    place = "w" if register is None else f"{{v{register}}}"
    return vector.code.emit(vector.type, f'call {vector.type} asm sideeffect "", "={place},0"({vector})')


def hidden(address: Pointer) -> Pointer:
    """The same address. LLVM can no longer tell how it relates to others, and so uses it as it is."""
    return Pointer(address.code, address.type, address.code.assign(f'call ptr asm "", "=r,0"({address})'))


def split(vector: Value, lanes: int) -> list[Value]:
    return [vector.part(start, lanes) for start in range(0, vector.type.lanes, lanes)]


def spread(vector: Value, index: int, bits: int, width: int = 128) -> Value:
    """One `bits`-wide lane, repeated over `width` bits. An instruction with a by-lane form absorbs this."""
    lanes = vector.bitcast(Type("i", bits)) if bits != vector.type.bits else vector
    return lanes.shuffle([index] * (width // bits)).bitcast(vector.type.element)


def interleave(a: Value, b: Value, bits: int) -> list[Value]:
    """ZIP1 and ZIP2, on lanes of `bits`."""
    first, second = a.bitcast(Type("i", bits)), b.bitcast(Type("i", bits))
    count = first.type.lanes
    order = [lane + side * count for lane in range(count) for side in (0, 1)]
    return [first.shuffle(picks, second).bitcast(a.type.element) for picks in (order[:count], order[count:])]


def smull(a: Value, b: Value) -> Value:
    """The products of two 64-bit vectors, in lanes twice as wide. Added to something, it becomes SMLAL."""
    result = Type("i", 2 * a.type.bits, a.type.lanes)
    return _call(f"smull.{result.suffix}", result, a, b)


def sadalp(total: Value, halves: Value) -> Value:
    """Add each pair of neighbouring int16 to an int32."""
    return total + _call("saddlp.v4i32.v8i16", total.type, halves)


def add_quads(a: Value, b: Value) -> Value:
    """The int32 sum of each four neighbouring int16, from one vector and then from the other."""
    pairs = [_call("saddlp.v4i32.v8i16", I32.times(4), halves) for halves in (a, b)]
    return _call("addp.v4i32", I32.times(4), *pairs)


def sdot(total: Value, a: Value, b: Value) -> Value:
    """Add four products of int8 to each int32."""
    return _call("sdot.v4i32.v16i8", total.type, total, a, b)


def smmla(total: Value, a: Value, b: Value) -> Value:
    """Add `a @ b.T` to a 2×2 matrix of int32, where both are 2×8 matrices of int8."""
    return _call("smmla.v4i32.v16i8", total.type, total, a, b)


def fcvtns(x: Value) -> Value:
    """Round half to even, and saturate to int32."""
    return _call("fcvtns.v4i32.v4f32", I32.times(4), x)


def saturating_narrow(vectors: Sequence[Value], element: Type) -> Value:
    """One or two signed vectors as one with lanes half as wide: SQXTN, or SQXTUN for an unsigned result."""
    result = element.times(vectors[0].type.lanes)
    name = f"{'sqxtun' if element.kind == 'u' else 'sqxtn'}.{result.suffix}"
    halves = [_call(name, result, vector) for vector in vectors]
    return join(halves) if len(halves) == 2 else halves[0].shuffle([*range(result.lanes), *[None] * result.lanes])


def table_lookup(indices: Value, table: Sequence[Value], otherwise: Value | None) -> Value:
    """Look bytes up in four vectors. An index of 64 or more gives `otherwise` (TBX), or else 0 (TBL)."""
    if otherwise is None:
        return _call("tbl4.v16i8", indices.type, *table, indices)
    return _call("tbx4.v16i8", indices.type, otherwise, *table, indices)
