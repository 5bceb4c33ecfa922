"""Values and pointers. Python's operators on them emit instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from armlite.sizes import Dim
from armlite_cpu.ir.types import FLAG, I32, I64, Type


class Listing:
    """The text of one function, as it grows."""

    def __init__(self, prefix: str = "v") -> None:
        self._prefix = prefix
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}

    def assign(self, instruction: str) -> str:
        name = f"%{self._prefix}{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit(self, type: Type, instruction: str) -> Value:
        return Value(self, type, self.assign(instruction))

    def size(self, size: Dim) -> Value:
        """An open size, as an int64."""
        raise NotImplementedError

    def constant(self, type: Type, number: float | Sequence[float]) -> Value:
        """A number in every lane, or one number for each."""
        if isinstance(number, Dim):
            return self.size(number).to(type.element).splat(type.lanes)
        if isinstance(number, Sequence):
            return Value(self, type, "<" + ", ".join(f"{type.element} {type.literal(n)}" for n in number) + ">")
        text = type.literal(number)
        return Value(self, type, text if type.lanes == 1 else f"splat ({type.element} {text})")

    def factor(self, type: Type, number: float) -> Value:
        """A constant that is only to be multiplied by."""
        return self.constant(type, number)

    def call(self, name: str, result: Type | None, *arguments: Value | Pointer) -> Value:
        """Call an intrinsic. One that the target lacks aborts the process, so only targets may name their own."""
        kinds = ", ".join("ptr" if isinstance(a, Pointer) else str(a.type) for a in arguments)
        self.declarations[name] = f"declare {result or 'void'} @{name}({kinds})"
        instruction = f"call {result or 'void'} @{name}({', '.join(map(str, arguments))})"
        if result is not None:
            return self.emit(result, instruction)
        self.lines.append(instruction)
        return self.constant(I32, 0)


def _operator(on_floats: str, on_signed: str, on_unsigned: str = "", *, swapped: bool = False) -> _Method:
    def method(self: Value, other: Value | float) -> Value:
        a, b = self.pair(other)[:: -1 if swapped else 1]
        opcode = {"f": on_floats, "i": on_signed}.get(a.type.kind, on_unsigned or on_signed)
        result = FLAG.times(a.type.lanes) if "cmp" in opcode else a.type
        return self.code.emit(result, f"{opcode} {a}, {b.name}")

    return method


_Method = Callable[["Value", "Value | float"], "Value"]


class Value:
    """A number or a vector. A Python number or a scalar that meets a vector is spread over its lanes."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: Listing, type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swapped=True)
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", swapped=True)
    __floordiv__ = _operator("", "sdiv", "udiv")  # truncates, as `%` does
    __mod__ = _operator("frem", "srem", "urem")
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return self.code.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth while the kernel is generated; use Builder.when or select")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Value | float) -> Value:
        """`other`, with this value's type and lanes."""
        if not isinstance(other, Value):
            return self.code.constant(self.type, other)
        assert other.type.bits == self.type.bits, f"{other.type} meets {self.type}"
        return other.splat(self.type.lanes)

    def pair(self, other: Value | float) -> tuple[Value, Value]:
        if isinstance(other, Value) and other.type.lanes > self.type.lanes:
            return other.like(self), other
        return self, self.like(other)

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        """Choose by this flag. Two Python numbers give an int64."""
        if isinstance(if_true, Value):
            a, b = if_true.pair(if_false)
        else:
            b = if_false if isinstance(if_false, Value) else self.code.constant(I64, if_false)
            a = b.like(if_true)
        if self.type.lanes > 1:
            a, b = a.splat(self.type.lanes), b.splat(self.type.lanes)
        return self.code.emit(a.type, f"select {self}, {a}, {b}")

    def max(self, other: Value | float) -> Value:
        """The greater. If either is NaN, the result is `self`."""
        return (self < other).select(other, self)

    def min(self, other: Value | float) -> Value:
        """The lesser. If either is NaN, the result is `self`."""
        return (self > other).select(other, self)

    def within(self, size: int | Value) -> Value:
        """Whether `0 <= self < size`."""
        return self.bitcast(Type("u", self.type.bits)) < size

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """A generic LLVM intrinsic whose operands and result all have this type, such as "sqrt"."""
        return self.code.call(f"llvm.{name}.{self.type.suffix}", self.type, self, *map(self.like, others))

    def mul_add(self, factor: Value | float, addend: Value | float) -> Value:
        """`self * factor + addend`, fused where the CPU can. Plain `*` and `+` are never fused."""
        factor = factor if isinstance(factor, Value) else self.code.factor(self.type, factor)
        return self.intrinsic("fmuladd", factor, addend) if self.type.kind == "f" else self * factor + addend

    def updated_by(self, instruction: str, register_class: str, *others: Value) -> Value:
        """The result of an instruction that changes this value in its register: `$0` in it; `others` are from `$2`."""
        constraints = ",".join([f"={register_class},0", *[register_class] * len(others)])
        operands = ", ".join(map(str, (self, *others)))
        return self.code.emit(
            self.type, f'call {self.type} asm sideeffect "{instruction}", "{constraints}"({operands})'
        )

    def to(self, element: Type) -> Value:
        """Convert each lane, as C does. A float must be in the range of an integer type that it goes to."""
        old, new = self.type, element.times(self.type.lanes)
        if old.bits == new.bits and (old.kind == "f") == (new.kind == "f"):
            return Value(self.code, new, self.name)
        if old.kind == "f":
            opcode = {"f": "fpext" if new.bits > old.bits else "fptrunc", "i": "fptosi", "u": "fptoui"}[new.kind]
        elif new.kind == "f":
            if old.bits < 32 <= new.bits:
                return self.to(I32).to(element)
            opcode = "sitofp" if old.kind == "i" else "uitofp"
        else:
            opcode = "trunc" if new.bits < old.bits else "sext" if old.kind == "i" else "zext"
        return self.code.emit(new, f"{opcode} {self} to {new}")

    def bitcast(self, element: Type) -> Value:
        """The same bits, as however many lanes of `element` they make."""
        new = element.times(self.type.bits * self.type.lanes // element.bits)
        if str(new) == str(self.type):
            return Value(self.code, new, self.name)
        return self.code.emit(new, f"bitcast {self} to {new}")

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        assert self.type.lanes == 1, f"{self.type} meets {lanes} lanes"
        return vector([self], lanes).shuffle([0] * lanes)

    def lane(self, index: int | Value) -> Value:
        if self.type.lanes == 1:
            return self
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.code.emit(self.type.element, f"extractelement {self}, {position}")

    def shuffle(self, indices: Iterable[int | None], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`. `None` is a lane whose value does not matter."""
        picks = list(indices)
        if other is None and picks == list(range(self.type.lanes)):
            return self
        if self.type.lanes == 1:
            return vector([other if pick and other is not None else self for pick in picks])
        if len(picks) == 1:
            source = self if other is None or (picks[0] or 0) < self.type.lanes else other
            return source.lane((picks[0] or 0) % self.type.lanes)
        mask = ", ".join("i32 poison" if pick is None else f"i32 {pick}" for pick in picks)
        second = f"{self.type} poison" if other is None else other
        return self.code.emit(
            self.type.times(len(picks)), f"shufflevector {self}, {second}, <{len(picks)} x i32> <{mask}>"
        )

    def part(self, start: int, count: int) -> Value:
        return self.shuffle(range(start, start + count))

    def any(self) -> Value:
        """Whether any lane of these flags is set."""
        if self.type.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.type.suffix}", FLAG, self)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes, a power of two of them, to a scalar."""
        value = self
        while (half := value.type.lanes // 2) > 0:
            value = combine(value.part(0, half), value.part(half, half))
        return value


def vector(scalars: Sequence[Value], lanes: int | None = None) -> Value:
    """A vector whose first lanes are these scalars."""
    type = scalars[0].type.times(lanes or len(scalars))
    code = scalars[0].code
    if type.lanes == 1:
        return scalars[0]
    result = Value(code, type, "poison")
    for index, scalar in enumerate(scalars):
        result = code.emit(type, f"insertelement {result}, {scalar}, i32 {index}")
    return result


def join(vectors: Sequence[Value]) -> Value:
    """Vectors of one type, end to end. The last is repeated to make their number a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [a.shuffle(range(2 * a.type.lanes), b) for a, b in pairs]
    return vectors[0]


class Pointer:
    """An address with an element type. Adding to it counts in elements. No access needs alignment."""

    __slots__ = ("_base", "_bytes", "code", "type")

    def __init__(self, code: Listing, type: Type, base: str, offset_bytes: int = 0) -> None:
        self.code, self.type, self._base, self._bytes = code, type, base, offset_bytes

    def __add__(self, count: int | Value) -> Pointer:
        if isinstance(count, Dim):
            offset = count.terms.get((), 0)
            return self + self.code.size(Dim({k: n for k, n in count.terms.items() if k})) + offset
        if not isinstance(count, Value):  # kept apart, so that it ends up in the addressing mode
            return Pointer(self.code, self.type, self._base, self._bytes + int(count) * self.type.itemsize)
        moved = self.code.assign(f"getelementptr {self.type}, ptr {self._base}, {count.to(I64)}")
        return Pointer(self.code, self.type, moved, self._bytes)

    def __str__(self) -> str:
        if not self._bytes:
            return f"ptr {self._base}"
        return "ptr " + self.code.assign(f"getelementptr i8, ptr {self._base}, i64 {self._bytes}")

    @property
    def address(self) -> Value:
        return self.code.emit(I64, f"ptrtoint {self} to i64")

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.code, element, self._base, self._bytes)

    def load(self, lanes: int = 1) -> Value:
        type = self.type.times(lanes)
        return self.code.emit(type, f"load {type}, {self}, align 1")

    def broadcast(self, lanes: int) -> Value:
        return self.load().splat(lanes)

    def read_by(self, instruction: str, register_class: str, lanes: int) -> Value:
        """The vector that an instruction makes of the element here: `$0` in it is the result, and `$1` the address."""
        type, element = self.type.times(lanes), str(self).replace("ptr", f"ptr elementtype({self.type})", 1)
        return self.code.emit(type, f'call {type} asm sideeffect "{instruction}", "={register_class},*m"({element})')

    def store(self, value: Value | float, count: int | None = None) -> None:
        """Store the value, or only its first `count` lanes."""
        value = value if isinstance(value, Value) else self.code.constant(self.type, value)
        assert value.type.bits == self.type.bits, f"storing {value.type} through a pointer to {self.type}"
        self.code.lines.append(f"store {value if count is None else value.part(0, count)}, {self}, align 1")

    def prefetch(self, first_level: bool = False) -> None:
        """Ask for the line in the second-level cache, or the first. Any address is allowed."""
        read, locality, data = (self.code.constant(I32, number) for number in (0, 2 + first_level, 1))
        self.code.call("llvm.prefetch.p0", None, self, read, locality, data)

    def where(self, flag: Value, otherwise: Pointer) -> Pointer:
        return Pointer(self.code, self.type, self.code.assign(f"select {flag}, {self}, {otherwise}"))

    @classmethod
    def at(cls, address: Value, element: Type) -> Pointer:
        return cls(address.code, element, address.code.assign(f"inttoptr {address} to ptr"))
