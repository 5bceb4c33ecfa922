"""Small functions that kernels call. A kernel's source carries those that it names."""

from __future__ import annotations

import re

from armlite_cl.kernels.target import Target

_PORTABLE = {
    "add_up": "int add_up(int16 v) { int4 s = v.lo.lo + v.lo.hi + v.hi.lo + v.hi.hi; return s.x + s.y + s.z + s.w; }",
    "low_halves": "uint low_halves(uint a, uint b) { return (a & 0xffffu) | b << 16; }",
    "high_halves": "uint high_halves(uint a, uint b) { return a >> 16 | (b & 0xffff0000u); }",
    "rough_exp": "float rough_exp(float x) { return native_exp(x); }",
    "pack_halves": "uint pack_halves(float2 v) { uint bits; vstore_half2(v, 0, (half*)&bits); return bits; }",
    "unpack_halves": "float2 unpack_halves(uint bits) { return vload_half2(0, (const half*)&bits); }",
    "widen4": "float4 widen4(uint2 bits) { return (float4)(unpack_halves(bits.x), unpack_halves(bits.y)); }",
    "read_half4": "float4 read_half4(__global const half* p) { return vloada_half4(0, p); }",
    "write_half4": "void write_half4(float4 v, __global half* p) { vstorea_half4(v, 0, p); }",
}
# NVIDIA's vloada_half4 is four loads, and its vstorea_half4 two stores.
_PTX = _PORTABLE | {
    "rough_exp": """float rough_exp(float x) {
  x *= M_LOG2E_F;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}""",
    "low_halves": """uint low_halves(uint a, uint b) {
  asm("prmt.b32 %0, %0, %1, 0x5410;" : "+r"(a) : "r"(b));
  return a;
}""",
    "high_halves": """uint high_halves(uint a, uint b) {
  asm("prmt.b32 %0, %0, %1, 0x7632;" : "+r"(a) : "r"(b));
  return a;
}""",
    "pack_halves": """uint pack_halves(float2 v) {
  uint bits;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(v.x), "f"(v.y));
  return bits;
}""",
    "unpack_halves": """float2 unpack_halves(uint bits) {
  float x, y;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(x), "=f"(y) : "r"(bits));
  return (float2)(x, y);
}""",
    "read_half4": "float4 read_half4(__global const half* p) { return widen4(*(__global const uint2*)p); }",
    "write_half4": """void write_half4(float4 v, __global half* p) {
  *(__global uint2*)p = (uint2)(pack_halves(v.lo), pack_halves(v.hi));
}""",
}


def definitions(text: str, target: Target) -> str:
    """What must stand before the text. Each is guarded, as a program is its kernels end to end."""
    found = ""
    for name, source in reversed((_PTX if target.matrix_unit == "ptx" else _PORTABLE).items()):
        if re.search(rf"\b{name}\(", text + found):
            found = f"#ifndef HAS_{name}\n#define HAS_{name}\nstatic inline {source}\n#endif\n{found}"
    return found
