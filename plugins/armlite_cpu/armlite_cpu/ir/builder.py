"""Building one function: arguments, variables and control flow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from armlite_cpu.ir.types import I64, U64, Type
from armlite_cpu.ir.values import Listing, Pointer, Value

Index = int | Value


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
    """Builds `i64 function(ptr record, i64 local)`, which returns 0 unless it calls `finish` with something else.

    A kernel's record is a mask and then its arguments, one word each. Where the mask has an argument's bit set, the
    argument is an offset into `local`, the memory of the thread that runs the call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.record = Pointer(self, I64, "%record")
        self.local = Value(self, I64, "%local")
        self._slots: list[str] = []
        self._labels = itertools.count()
        self._arguments = itertools.count()

    def integer(self) -> Value:
        """The next argument, an int64."""
        return (self.record + (1 + next(self._arguments))).load()

    def pointer(self, element: Type) -> Pointer:
        """The next argument, an address."""
        position = next(self._arguments)
        is_local = ((self.record.load() >> position) & 1).differs(0)
        return Pointer.at((self.record + (1 + position)).load() + is_local.select(self.local, 0), element)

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
        self.branch(following < stop, body, after)
        self.place(after)

    @contextmanager
    def when(self, flag: Value) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.branch(flag, body, after)
        self.place(body)
        yield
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
        header = f'define i64 @{name}(ptr %record, i64 %local) nounwind "no-builtins" {aligned} {{'
        return "\n".join([header, *self._slots, *self.lines, "ret i64 0", "}", *self.declarations.values()])

    def _allocate(self, type: str) -> str:
        slot = f"%slot{len(self._slots)}"
        self._slots.append(f"{slot} = alloca {type}")
        return slot
