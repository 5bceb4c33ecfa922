"""A tree of winners, which gives scores up from the best down, and of equal ones the first."""

from __future__ import annotations

from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.types import FLAG, I32, I64
from armlite_cpu.ir.values import Pointer, Value

_OUT = -(1 << 63)
_PLACES = (1 << 32) - 1


class Tournament:
    """Node `i` holds the greater of nodes `2 * i` and `2 * i + 1`, and the leaves start at `count`.

    A key is a score's bits, made to order as an integer does, above its place. No step then needs a branch.
    There must be room for `2 * count + lanes` nodes.
    """

    def __init__(self, b: Builder, nodes: Pointer, count: Value, lanes: int) -> None:
        self._b, self._nodes, self._count, self._lanes = b, nodes.cast(I64), count, lanes
        self._levels = 63 - b.call("llvm.ctlz.i64", I64, (2 * count - 1).max(1), b.constant(FLAG, 1))

    def enter(self, first: Value, scores: Value, takes_part: Value | None = None) -> None:
        """A vector of leaves. Lanes past the last place are ignored."""
        bits = (scores + 0.0).bitcast(I32)  # the sum makes -0 equal to 0
        places = self._b.constant(I64.times(self._lanes), range(self._lanes)) + first
        keys = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(I64) << 32) | (_PLACES - places)
        (self._nodes + self._count + first).store(keys if takes_part is None else takes_part.select(keys, _OUT))

    def play(self) -> Value:
        """After all the leaves are entered. Gives the winner."""
        nodes, width = self._nodes, self._lanes // 2
        end = self._b.variable(self._count)
        for piece in (width, 1):
            with self._b.forever() as done:
                self._b.leave(done, end.value < 2 * piece)
                end.value = first = end.value - piece
                pairs = (nodes + 2 * first).load(2 * piece)
                left, right = (pairs.shuffle(range(side, 2 * piece, 2)) for side in (0, 1))
                (nodes + first).store(left.max(right))
        return self._count.equals(0).select(_OUT, (nodes + 1).load())

    def take_out(self, key: Value) -> Value:
        """Gives the next winner."""
        b, nodes = self._b, self._nodes
        at, best = b.variable(self._count + self.place(key)), b.variable(_OUT)
        (nodes + at.value).store(_OUT)
        nodes.store(_OUT)  # a leaf that lies higher than others goes one step past the root, and meets this
        with b.loop(0, self._levels):
            best.value = best.value.intrinsic("smax", (nodes + (at.value ^ 1)).load())
            at.value >>= 1
            (nodes + at.value).store(best.value)
        return best.value

    @staticmethod
    def place(key: Value) -> Value:
        return _PLACES - (key & _PLACES)

    @staticmethod
    def is_out(key: Value) -> Value:
        return key.equals(_OUT)
