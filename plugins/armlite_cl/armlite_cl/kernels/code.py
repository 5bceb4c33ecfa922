"""Writing one OpenCL C kernel. Only numbers and names made here enter the text, never a name from a model."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armlite import Tensor
from armlite.backends import Array

_INTEGER_NAMES = {1: "char", 2: "short", 4: "int", 8: "long"}


def c_type(dtype: Any, width: int = 1) -> str:
    """Types that kernels only copy are carried as unsigned integers of their size."""
    dtype = np.dtype(dtype)
    name = "float" if dtype == np.float32 else ("" if dtype.kind == "i" else "u") + _INTEGER_NAMES[dtype.itemsize]
    return vector_type(name, width)


def vector_type(name: str, width: int) -> str:
    return name if width == 1 else f"{name}{width}"


def real(value: Any) -> str:
    """The nearest float32, spelled exactly."""
    with np.errstate(over="ignore"):
        value = float(np.float32(value))
    if math.isfinite(value):
        digits, exponent = value.hex().split("p")
        return f"({digits.rstrip('0').rstrip('.')}p{exponent}f)"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"


def literal(value: Any, dtype: Any) -> str:
    dtype = np.dtype(dtype)
    if dtype == np.float32:
        return real(value)
    return f"(({c_type(dtype)}){np.asarray(value, dtype).view(f'u{dtype.itemsize}').item():#x}UL)"


def pack(name: str, lanes: Sequence[str]) -> str:
    """A vector of the scalar type `name`, from its lanes."""
    return f"({vector_type(name, len(lanes))})({', '.join(lanes)})"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(limit: int) -> int:
    """The greatest that is within the limit, and at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)


@dataclass(frozen=True, eq=False)
class Constant:
    """An array that is put on the device once. It follows from the recipe and the sources alone."""

    recipe: Hashable
    sources: tuple[Array, ...]
    make: Callable[[], Array]


@dataclass(frozen=True, eq=False)
class IndexFault:
    """A flag that a kernel raises on meeting a bad index. The run then ends with the message."""

    message: str


Source = Tensor | Constant | IndexFault


@dataclass(frozen=True)
class Pointer:
    """A kernel's argument. The index of a vector counts elements, and must be a multiple of its width."""

    name: str
    ctype: str
    writable: bool = False
    half: bool = False
    """Whether its floats are stored in 16 bits."""

    @property
    def type(self) -> str:
        return f"__global {'' if self.writable else 'const '}{'half' if self.half else self.ctype}*"

    def load(self, index: str, width: int = 1) -> str:
        if self.half:
            return f"{'vload_half' if width == 1 else f'vloada_half{width}'}(0, {self.name} + ({index}))"
        if width == 1:
            return f"{self.name}[{index}]"
        return f"(*(__global const {self.ctype}{width}*)({self.name} + ({index})))"

    def store(self, index: str, value: str, width: int = 1) -> str:
        if self.half:
            return f"{'vstore_half' if width == 1 else f'vstorea_half{width}'}({value}, 0, {self.name} + ({index}));"
        if width == 1:
            return f"{self.name}[{index}] = {value};"
        return f"*(__global {self.ctype}{width}*)({self.name} + ({index})) = {value};"


@dataclass(frozen=True)
class Kernel:
    label: str
    """For people."""
    name: str
    """Follows from the text, so that layers which are alike share one function."""
    source: str
    arguments: Mapping[Source, Pointer]
    """Each is passed as a buffer and an offset in bytes."""
    groups: int
    group_size: int


Variants = Mapping[str, Callable[[], Kernel]]
"""Ways to do one launch, by name, the likeliest to be fastest first. Each is written only when it is called."""


class Code:
    """The text of a kernel. Its arguments are declared as it first uses them."""

    def __init__(self, halves: frozenset[Tensor] = frozenset()) -> None:
        self._halves = halves
        self._arguments: dict[Source, Pointer] = {}
        self._lines: list[str] = []
        self._declarations: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._tables: dict[Hashable, Pointer] = {}

    def argument(self, source: Source, ctype: str, *, writable: bool = False, half: bool = False) -> Pointer:
        return self._arguments.setdefault(source, Pointer(f"p{len(self._arguments)}", ctype, writable, half))

    def read(self, tensor: Tensor) -> Pointer:
        if (value := tensor.value) is not None:
            return self.table(tensor, lambda: value)
        return self.argument(tensor, c_type(tensor.dtype), half=tensor in self._halves)

    def write(self, tensor: Tensor) -> Pointer:
        return self.argument(tensor, c_type(tensor.dtype), writable=True, half=tensor in self._halves)

    def table(self, key: Hashable, make: Callable[[], Array]) -> Pointer:
        """An array that is known now. It is made and passed once for each key, however often it is asked for."""
        if key not in self._tables:
            array = make()
            self._tables[key] = self.argument(Constant("dense", (array,), lambda: array), c_type(array.dtype))
        return self._tables[key]

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def name(self, hint: str) -> str:
        return f"{hint}_{next(self._numbers)}"

    def let(self, ctype: str, value: str, hint: str = "v") -> str:
        """Declare a variable, and give its name."""
        name = self.name(hint)
        self.line(f"{ctype} {name} = {value};")
        return name

    def lanes(self, ctype: str, value: str, width: int) -> list[str]:
        """The scalars of a vector."""
        name = self.let(vector_type(ctype, width), value)
        return [name] if width == 1 else [f"{name}.s{lane}" for lane in range(width)]

    def local_array(self, ctype: str, count: int, hint: str) -> str:
        """Memory that a work group shares."""
        name = self.name(hint)
        self._declarations.append(f"  __local {ctype} {name}[{count}];")
        return name

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE);")

    @contextlib.contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def loop(self, hint: str, stop: int, start: str = "0", step: int = 1, unroll: int | bool = False) -> Iterator[str]:
        """`unroll` is True to unroll the whole loop, or the number of turns to unroll."""
        name = self.name(hint)
        if unroll:
            self.line("#pragma unroll" + ("" if unroll is True else f" {unroll}"))
        with self.block(f"for (uint {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name

    def kernel(self, label: str, groups: int, group_size: int, *, fixed: bool = True) -> Kernel:
        """`fixed` says that the code relies on the size of its work group."""
        pointers = self._arguments.values()
        parameters = ",\n".join(f"    {_base(p)} restrict {p.name}_base, ulong {p.name}_offset" for p in pointers)
        opening = [f"  {p.type} {p.name} = ({p.type})({p.name}_base + {p.name}_offset);" for p in pointers]
        text = "\n".join([f"(\n{parameters}) {{", *self._declarations, *opening, *self._lines, "}\n"])
        attribute = f"__attribute__((reqd_work_group_size({group_size}, 1, 1))) " if fixed else ""
        name = f"k{_digest(attribute + text)}"
        return Kernel(label, name, f"__kernel {attribute}void {name}{text}", self._arguments, groups, group_size)


def _base(pointer: Pointer) -> str:
    return "__global uchar*" if pointer.writable else "__global const uchar*"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
