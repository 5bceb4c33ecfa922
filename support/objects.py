"""ELF objects written in assembly, with every kind of reference that the linker resolves."""

import shutil
import subprocess

X86_64 = """
.globl twice, remainder
.text
remainder:                      # fmod(twice(x), 7) + floor(0.5)
    pushq %rax
    callq twice@PLT
    movsd seven(%rip), %xmm1
    callq fmod@PLT
    movsd %xmm0, (%rsp)
    movsd half(%rip), %xmm0
    callq floor@PLT
    addsd (%rsp), %xmm0
    popq %rax
    retq
.section .rodata
half: .double 0.5
seven: .double 7
"""
X86_64_TWICE = """
.globl twice
twice:
    mulpd two(%rip), %xmm0      # which faults unless the constant is aligned
    retq
.section .rodata.odd, "a"
.byte 1
.section .rodata
.p2align 4
two: .double 2, 2
"""

AARCH64 = """
.globl twice, remainder
.text
.p2align 12
remainder:                      // fmod(twice(x), 7) + floor(0.5), where 7 is gathered in every way there is
    stp x29, x30, [sp, #-32]!
    bl twice
    adrp x0, byte
    ldrb w1, [x0, :lo12:byte]
    b 1f
.org 0xff8                      // where Cortex-A53 cannot be trusted with ADRP
1:  adrp x0, short
    ldrh w2, [x0, :lo12:short]
    add w1, w1, w2
    adrp x0, word
    ldr w2, [x0, :lo12:word]
    add w1, w1, w2
    adrp x0, pair
    ldr q1, [x0, :lo12:pair]
    fmov w2, s1
    add w1, w1, w2
    adrp x0, pointer
    add x0, x0, :lo12:pointer
    ldrsw x2, [x0]
    ldr w2, [x0, x2]
    add w1, w1, w2
    scvtf d1, w1
    bl fmod
    str d0, [sp, #16]
    adrp x0, half
    ldr d0, [x0, :lo12:half]
    bl round_down
    ldr d1, [sp, #16]
    fadd d0, d0, d1
    ldp x29, x30, [sp], #32
    ret
round_down:
    b floor
three: .word 3
.section .rodata
.p2align 4
.space 0x5ff0, 0xff
pair: .quad 1, -1
half: .double 0.5
word: .word 1
pointer: .word three - .
short: .hword 1
.byte 0xff
byte: .byte 1
"""
AARCH64_TWICE = """
.globl twice
twice:
    fadd d0, d0, d0
    ret
"""


PROGRAMS = {"x86_64": (X86_64, X86_64_TWICE), "aarch64": (AARCH64, AARCH64_TWICE)}


def assemble(missing, machine, *sources):
    """By default the objects of `remainder` and `twice`, which take a double and give one."""
    if not shutil.which("llvm-mc"):
        missing("llvm-mc is not installed")
    command = ["llvm-mc", f"-triple={machine}-linux-gnu", "-filetype=obj"]
    texts = sources or PROGRAMS[machine]
    return [subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True).stdout for text in texts]
