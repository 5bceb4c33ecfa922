"""Building one function: arguments, variables and control flow."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from armlite.sizes import Atom, Dim, Symbol, from_terms
from armlite_cpu.ir.types import I64, U64, Type
from armlite_cpu.ir.values import Listing, Pointer, Value

Index = int | Value


class _Parameter(Symbol):
    def __reduce__(self) -> tuple[object, ...]:
        """Symbols compare by identity, which a kernel that is compiled in another process must not lose."""
        return _parameter, (PARAMETERS.index(self),)


def _parameter(index: int) -> Symbol:
    return PARAMETERS[index]


PARAMETERS: list[Symbol] = [_Parameter(f"size{index}", low=-math.inf) for index in range(128)]
"""What stand for the open sizes in a kernel's fields, so that layers of any sizes share its code."""


class Variable:
    """A value that loops and branches can change. LLVM turns it into a register."""

    def __init__(self, code: Listing, type: Type, slot: str) -> None:
        self._code, self._type, self._slot = code, type, slot

    @property
    def value(self) -> Value:
        return self._code.emit(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, value: Value) -> None:
        self._code.lines.append(f"store {value}, ptr {self._slot}")


class Builder(Listing):
    """Builds `i64 function(ptr record, i64 extra)`, which returns 0 unless it calls `finish` with something else.

    A kernel's record is its arguments, one word each. The open sizes in its fields lie before those, the first nearest.
    """

    def __init__(self) -> None:
        super().__init__()
        self.record = Pointer(self, I64, "%record")
        self.extra = Value(self, I64, "%extra")
        self._head = Listing("s")
        """Open sizes are worked out on entry, so that no loop repeats that."""
        self._sizes: dict[int | Atom, Value] = {}
        self.factor_register: str | None = None
        """If it is set, constant factors share the lanes of a few registers of this class, and free the others."""
        self._factors: dict[Type, list[float]] = {}
        self._slots: list[str] = []
        self._labels = itertools.count()
        self._arguments = itertools.count()

    def integer(self) -> Value:
        """The next argument, an int64."""
        return (self.record + next(self._arguments)).load()

    def pointer(self, element: Type) -> Pointer:
        """The next argument, an address."""
        return Pointer.at(self.integer(), element)

    def size(self, size: Dim) -> Value:
        return Value(self, I64, self._size(size).name)

    def factor(self, type: Type, number: float) -> Value:
        if not self.factor_register or type.kind != "f" or type.lanes * type.bits != 128:
            return self.constant(type, number)
        numbers = self._factors.setdefault(type, [])
        numbers += [] if number in numbers else [number]
        register, lane = divmod(numbers.index(number), type.lanes)
        return Value(self, type, f"%{type.suffix}.{register}").shuffle([lane] * type.lanes)

    @staticmethod
    def floor_divide(a: Value, b: Value) -> Value:
        """As Python does it, but that dividing by 0 gives 0."""
        is_trivial = b.equals(0) | b.equals(-1)  # the lowest number over -1 would trap
        quotient = a // is_trivial.select(1, b)
        rounds_down = (a - quotient * b).differs(0) & ((a < 0) ^ (b < 0))
        return is_trivial.select(a * b, quotient - rounds_down.to(I64))

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def variable(self, initial: Index) -> Variable:
        initial = self.index(initial)
        variable = Variable(self, initial.type, self._allocate(str(initial.type)))
        variable.value = initial
        return variable

    def array(self, element: Type, count: int) -> Pointer:
        """A few hundred bytes at most, on the stack."""
        return Pointer(self, element, self._allocate(f"[{count} x {element}]"))

    def unravel(self, flat: Value, sizes: Sequence[int]) -> list[Value]:
        """The coordinates of a row-major position. The first size is not needed, and is left out of `sizes`."""
        rest, coordinates = flat.to(U64), []
        for size in reversed(sizes):
            coordinates.append((rest % size).to(I64))
            rest = rest // size
        return [rest.to(I64), *reversed(coordinates)]

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            yield self.index(start)
            return
        counter = self.variable(start)
        body = self.label()
        after = self.label()
        self.branch(self.index(start) < stop, body, after)
        self.place(body)
        index = counter.value
        yield index
        counter.value = following = index + step
        # A test for equality lets LLVM count down, or test an address that it steps anyway.
        ends_exactly = type(start) is type(stop) is type(step) is int and not (stop - start) % step
        self.branch(following.differs(stop) if ends_exactly else following < stop, body, after)
        self.place(after)

    @contextmanager
    def when(self, flag: Value) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.branch(flag, body, after)
        self.place(body)
        yield
        self.jump(after)
        self.place(after)

    def cases(self, number: Value, values: Sequence[int]) -> Iterator[int]:
        """Yields each value, for the code that runs if the number has it."""
        labels, after = [self.label() for _ in values], self.label()
        table = " ".join(f"{self.index(int(value))}, label %{label}" for value, label in zip(values, labels))
        self.lines.append(f"switch {number}, label %{after} [{table}]")
        for value, label in zip(values, labels):
            self.place(label)
            yield value
            self.jump(after)
        self.place(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the body until it calls `leave` with the label that is yielded."""
        body, after = self.label(), self.label()
        self.jump(body)
        self.place(body)
        yield after
        self.jump(body)
        self.place(after)

    def leave(self, label: str, flag: Value) -> None:
        stay = self.label()
        self.branch(flag, label, stay)
        self.place(stay)

    def finish(self, status: Index) -> None:
        """Return now. A kernel's status other than 0 is its step's error, or makes its step jump."""
        self.lines.append(f"ret {self.index(status)}")
        self.place(self.label())

    def label(self) -> str:
        return f"block{next(self._labels)}"

    def place(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def branch(self, flag: Value, if_true: str, if_false: str) -> None:
        self.lines.append(f"br {flag}, label %{if_true}, label %{if_false}")

    def module(self, name: str, vector_bytes: int) -> str:
        # A spilt vector that straddles two pages is many times slower, and only in the processes where it happens to.
        aligned = f'alignstack({vector_bytes}) "stackrealign"' if vector_bytes > 16 else ""
        attributes = f'nounwind "no-builtins" "no-jump-tables"="true" {aligned}'
        header = f"define i64 @{name}(ptr %record, i64 %extra) {attributes} {{"
        body = [*self._slots, *self._factor_lines(), *self._head.lines, *self.lines, "ret i64 0"]
        return "\n".join([header, *body, "}", *self.declarations.values()])

    def _factor_lines(self) -> Iterator[str]:
        """LLVM must not see the numbers, or it would spread each over a register again."""
        for type, numbers in self._factors.items():
            for register, first in enumerate(range(0, len(numbers), type.lanes)):
                vector = self.constant(type, [*numbers[first:], *[0] * type.lanes][: type.lanes])
                yield f'%{type.suffix}.{register} = call {type} asm "", "={self.factor_register},0"({vector})'

    def _size(self, size: int) -> Value:
        if not isinstance(size, Dim):
            return self._head.constant(I64, size)
        if size not in self._sizes:
            products = (math.prod(map(self._atom, atoms), start=self._size(n)) for atoms, n in size.terms.items())
            self._sizes[size] = functools.reduce(operator.add, products)
        return self._sizes[size]

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._sizes:
            if isinstance(atom, Symbol):
                place = [each.name for each in PARAMETERS].index(atom.name)  # a kernel may come from another process
                self._sizes[atom] = (Pointer(self._head, I64, "%record") + (-1 - place)).load()
            else:
                function = {"floor": self.floor_divide, "min": Value.min, "max": Value.max}[atom.op]
                self._sizes[atom] = function(*(self._size(from_terms(terms)) for terms in atom.arguments))
        return self._sizes[atom]

    def _allocate(self, type: str) -> str:
        slot = f"%slot{len(self._slots)}"
        self._slots.append(f"{slot} = alloca {type}")
        return slot
