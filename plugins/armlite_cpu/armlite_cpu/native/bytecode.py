"""The instructions that work out a program's sizes, addresses and calls, and the native loop that runs them.

An instruction is four int32s: an `Op` and three operands. An operand names a word: twice its place among all the
program's words, or one more than twice its place in the step's block, of which each thread may have a copy.
"""

from __future__ import annotations

from enum import IntEnum

from armlite.native import Outcome
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import FLAG, I32, I64
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target

MISFIT, SHORT = int(Outcome.MISFIT), int(Outcome.SHORT)
"""No kernel gives these as its status."""


class Op(IntEnum):
    CALL = 0  # the function in a, with the words from b on as its arguments; a status other than 0 is returned
    RETURN = 1
    ADD = 2  # c = a + b, and likewise for the next five
    MUL = 3
    FLOOR = 4  # by 0 it gives 0
    MIN = 5
    MAX = 6
    SHIFT = 7  # a >> b
    LOAD = 8  # c = the int64 at the address a + b
    BELOW = 9  # go c instructions on if a < b
    NOT_BELOW = 10
    REQUIRE = 11  # return MISFIT if a < b
    ROOM = 12  # return SHORT if a < b


class Field(IntEnum):
    """The words that start a step's block. The arguments of its calls follow."""

    WORDS = 0  # the address of the program's words
    ROUTINE = 1  # the address of the instructions for a share
    START = 2
    LENGTH = 3
    LOCAL = 4  # the address of the thread's own memory
    SETUP = 5  # the address of instructions that run once, before any share; or 0
    COUNT = 6
    GRAIN = 7
    CYCLES = 8
    SHARES = 9  # the most for each thread; 0 keeps the items in order, on one thread
    NEXT = 10  # the place of the next step's block; 0 at the end
    JUMP = 11  # where a kernel's status makes the program go instead; -1 if it is an error
    FIRST_LOCAL = 12
    LOCAL_STRIDE = 13
    BLOCK_WORDS = 14
    SIZE = 15


class Interpreter(Kernel, frozen=True):
    """It is called with a block in place of a record, and with the address of the first instruction."""

    def emit(self, b: Builder, target: Target) -> None:
        block, words = b.record, Pointer.at((b.record + Field.WORDS).load(), I64)
        place = b.variable(b.extra)
        with b.forever():
            instruction = Pointer.at(place.value, I32)
            op, c, *operands = ((instruction + index).load().to(I64) for index in range(4))
            left, right, result = (block.where((n & 1).differs(0), words) + (n >> 1) for n in (*operands, c))
            x, y = left.load(), right.load()
            place.value += 16
            for case in b.cases(op, list(Op)):
                if case == Op.CALL:
                    status = call(x, I64, right, b.index(0))
                    with b.when(status.differs(0)):
                        b.finish(status)
                elif case == Op.RETURN:
                    b.finish(0)
                elif case in (Op.BELOW, Op.NOT_BELOW):
                    with b.when(x < y if case == Op.BELOW else x >= y):
                        place.value += c * 16
                elif case in (Op.REQUIRE, Op.ROOM):
                    with b.when(x < y):
                        b.finish(MISFIT if case == Op.REQUIRE else SHORT)
                else:
                    result.store(_compute(b, Op(case), x, y))


def _compute(b: Builder, op: Op, x: Value, y: Value) -> Value:
    if op in (Op.ADD, Op.MUL):
        return _unless_overflow(b, "sadd" if op == Op.ADD else "smul", x, y)
    if op == Op.FLOOR:
        return b.floor_divide(x, y)
    if op == Op.LOAD:
        return Pointer.at(x + y, I64).load()
    return x >> y if op == Op.SHIFT else x.min(y) if op == Op.MIN else x.max(y)


def _unless_overflow(b: Builder, name: str, x: Value, y: Value) -> Value:
    intrinsic = f"@llvm.{name}.with.overflow.i64"
    b.declarations[intrinsic] = f"declare {{i64, i1}} {intrinsic}(i64, i64)"
    pair = b.assign(f"call {{i64, i1}} {intrinsic}({x}, {y})")
    with b.when(b.emit(FLAG, f"extractvalue {{i64, i1}} {pair}, 1")):
        b.finish(MISFIT)
    return b.emit(I64, f"extractvalue {{i64, i1}} {pair}, 0")


def call(function: Value, result: object, *arguments: Value | Pointer) -> Value:
    callee = function.code.assign(f"inttoptr {function} to ptr")
    return function.code.emit(I64, f"call {result} {callee}({', '.join(map(str, arguments))})")
