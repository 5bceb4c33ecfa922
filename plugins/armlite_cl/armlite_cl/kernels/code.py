"""Writing one OpenCL C kernel. Only numbers and names made here enter the text, never a name from a model."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from armlite import Tensor
from armlite.backends import Array
from armlite.sizes import symbols_in
from armlite_cl.kernels import helpers
from armlite_cl.kernels.sizes import Spelling
from armlite_cl.kernels.tables import RECIPES
from armlite_cl.kernels.target import Target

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
    bits = np.asarray(value, dtype).view(f"u{dtype.itemsize}").item()
    return f"(({c_type(dtype)}){bits:#x}{'UL' if dtype.itemsize == 8 else 'U'})"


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
    image: bool = False
    """Whether it is a 2-D image, of the shape `[height, width, 4]`, rather than a buffer."""


@dataclass(frozen=True, eq=False)
class IndexFault:
    """A flag that a kernel raises on meeting a bad index. The run then ends with the message."""

    message: str


@dataclass(frozen=True)
class Computed:
    """An array that the host makes for each run's sizes, by one of `tables.RECIPES`."""

    recipe: str
    arguments: tuple[int | float | str | None, ...]


Source = Tensor | Constant | IndexFault | Computed


class Reader(ABC):
    """A tensor as a kernel reads it. An index counts elements, and must be a multiple of the number that is read."""

    ctype: str

    @abstractmethod
    def load(self, index: str, width: int = 1) -> str: ...

    def prepare(self, first_row: str, rows: int, group_size: int) -> None:  # noqa: B027
        """A product calls this before it loads from a block of rows, in every work item of its group."""

    def load_halves(self, index: str, width: int) -> str:
        """Floats in the type `half`, for a device that computes in it."""
        return f"convert_{vector_type('half', width)}({self.load(index, width)})"

    def words(self, index: str, count: int) -> str:
        """Elements side by side in `count` words of 32 bits: four bytes in each, or two floats as halves."""
        if self.ctype != "float":
            return pack("uint", [f"as_uint({self.load(f'{index} + {4 * word}', 4)})" for word in range(count)])
        if count == 1:
            return f"pack_halves((float2)({self.load(index)}, {self.load(f'{index} + 1')}))"
        fours = [self.load(f"{index} + {2 * word}", 4) for word in range(0, count, 2)]
        return pack("uint", [f"pack_halves({four}.{part})" for four in fours for part in ("lo", "hi")])


@dataclass(frozen=True)
class Pointer(Reader):
    """A kernel's argument."""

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
            return f"{'vload_half(0, ' if width == 1 else f'read_half{width}('}{self.name} + ({index}))"
        return f"{self.name}[{index}]" if width == 1 else self._load_as(self.ctype, index, width)

    def load_halves(self, index: str, width: int) -> str:
        return self._load_as("half", index, width) if self.half else super().load_halves(index, width)

    def words(self, index: str, count: int) -> str:
        if self.ctype == "float" and not self.half:
            return super().words(index, count)
        return self._load_as("uint", index, count)

    def store(self, index: str, value: str, width: int = 1) -> str:
        place = f"{self.name} + ({index})"
        if self.half:
            return f"vstore_half({value}, 0, {place});" if width == 1 else f"write_half{width}({value}, {place});"
        if width == 1:
            return f"{self.name}[{index}] = {value};"
        return f"*(__global {self.ctype}{width}*)({place}) = {value};"

    def _load_as(self, ctype: str, index: str, width: int) -> str:
        return f"(*(__global const {vector_type(ctype, width)}*)({self.name} + ({index})))"


class Text(NamedTuple):
    """The parts of a kernel's source."""

    before: str
    """The extensions and functions that it needs."""
    arrays: Mapping[str, tuple[str, int]]
    """The type and the length of each in local memory, by name."""
    body: str


@dataclass(frozen=True)
class Kernel:
    label: str
    """For people."""
    name: str
    """Follows from the text, so that layers which are alike share one function."""
    source: str
    text: Text
    arguments: Mapping[Source, Pointer]
    """Each is passed as a buffer and an offset in bytes. So is an image, whose offset is 0."""
    groups: int
    """It may be an open size."""
    group_size: int
    is_tunable: bool = True
    """Whether a timing on zeros, at the sizes at hand, says anything about later runs."""
    macs: int = 0
    """About how many multiplications each work group of a product or an attention does."""


Variants = Mapping[str, Callable[[], Kernel]]
"""Ways to do one launch, by name, the likeliest to be fastest first. Each is written only when it is called."""


def only_when(condition: int, launches: Sequence[Variants]) -> list[Variants]:
    """Launches that a run leaves out where `condition`, an open size, is 0 rather than 1."""

    def write(variant: Callable[[], Kernel]) -> Kernel:
        return replace(kernel := variant(), groups=kernel.groups * condition)

    return [{name: partial(write, variant) for name, variant in variants.items()} for variants in launches]


@dataclass(frozen=True)
class Storage:
    """What the kernels of a subgraph agree on, such as the tensors that do not lie in memory as their type says."""

    halves: frozenset[Tensor] = frozenset()
    """float32 ones that are stored in 16 bits."""
    inlined: Mapping[Tensor, Callable[[Code], Reader]] = field(default_factory=dict)
    """Those that are never stored: each load works its value out."""
    spelling: Spelling = field(default_factory=Spelling)
    prepared: dict[Hashable, Tensor] = field(default_factory=dict)
    """What an earlier job has made of an input, and a later one can use too."""


class Code:
    """The text of a kernel. Its arguments are declared as it first uses them."""

    def __init__(self, target: Target, storage: Storage) -> None:
        self.target, self._storage = target, storage
        self._extensions: dict[str, None] = {}
        self._arguments: dict[Source, Pointer] = {}
        self._readers: dict[Tensor, Reader] = {}
        self._lines: list[str] = []
        self._locals: dict[str, tuple[str, int]] = {}
        self._depth = 1
        self._numbers = itertools.count()
        self._tables: dict[Hashable, Pointer] = {}

    def argument(self, source: Source, ctype: str, *, writable: bool = False, half: bool = False) -> Pointer:
        return self._arguments.setdefault(source, Pointer(f"p{len(self._arguments)}", ctype, writable, half))

    def read(self, tensor: Tensor) -> Reader:
        if tensor in self._storage.inlined:
            if tensor not in self._readers:
                self._readers[tensor] = self._storage.inlined[tensor](self)
            return self._readers[tensor]
        if (value := tensor.value) is not None:
            return self.table(tensor, lambda: value)
        return self.argument(tensor, c_type(tensor.dtype), half=tensor in self._storage.halves)

    def write(self, tensor: Tensor) -> Pointer:
        return self.argument(tensor, c_type(tensor.dtype), writable=True, half=tensor in self._storage.halves)

    def table(self, key: Hashable, make: Callable[[], Array]) -> Pointer:
        """An array that is known now. It is made and passed once for each key, however often it is asked for."""
        if key not in self._tables:
            array = make()
            self._tables[key] = self.argument(Constant("dense", (array,), lambda: array), c_type(array.dtype))
        return self._tables[key]

    def computed(self, table: Computed, dtype: Any) -> Pointer:
        """It is made now, unless it depends on an open size."""
        if symbols_in(table.arguments):
            return self.argument(table, c_type(dtype))
        return self.table(table, lambda: RECIPES[table.recipe](*table.arguments))

    def fail(self, fault: IndexFault) -> None:
        self.line(f"atomic_or({self.argument(fault, 'int', writable=True).name}, 1);")

    def enable(self, extension: str) -> None:
        self._extensions[extension] = None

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

    def array(self, ctype: str, sizes: Sequence[int], hint: str, fill: str | None = None) -> str:
        """Declare a private array. It stays in registers if only unrolled loops index it."""
        name = self.name(hint)
        self.line(f"{ctype} {name}{''.join(f'[{size}]' for size in sizes)};")
        if fill is not None:
            with contextlib.ExitStack() as loops:
                places = [loops.enter_context(self.loop("i", size, unroll=True)) for size in sizes]
                self.line(f"{name}{''.join(f'[{place}]' for place in places)} = {fill};")
        return name

    def shared_array(self, ctype: str, count: int, name: str) -> str:
        """One piece of local memory for all that ask by this name, as large as the most that any needs."""
        self._locals[name] = ctype, max(count, self._locals.get(name, (ctype, 0))[1])
        return name

    def local_array(self, ctype: str, count: int, hint: str) -> str:
        """Memory that a work group shares."""
        return self.shared_array(ctype, count, self.name(hint))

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
    def loop(
        self, hint: str, stop: int | str, start: str = "0", step: int = 1, unroll: int | bool = False
    ) -> Iterator[str]:
        """`unroll` is True to unroll the whole loop, or the number of turns to unroll."""
        name = self.name(hint)
        if unroll:
            self.line("#pragma unroll" + ("" if unroll is True else f" {unroll}"))
        with self.block(f"for (uint {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name

    def kernel(self, label: str, groups: int, group_size: int, *, fixed: bool = True) -> Kernel:
        """`fixed` says that the code relies on the size of its work group."""
        body, sizes = self._storage.spelling.named("\n".join(self._lines))
        if sizes:
            table = self.argument(Computed("numbers", ("int32", *sizes.values())), "int")
            body = "".join(f"  const int {name} = {table.load(str(n))};\n" for n, name in enumerate(sizes)) + body
        parameters, opening, offset = [], [], "ulong" if self.target.longs else "uint"
        for source, p in self._arguments.items():
            if isinstance(source, Constant) and source.image:
                parameters.append(f"    __read_only image2d_t {p.name}, {offset} {p.name}_offset")
                continue
            base = "__global uchar*" if p.writable else "__global const uchar*"
            parameters.append(f"    {base} restrict {p.name}_base, {offset} {p.name}_offset")
            opening.append(f"  {p.type} {p.name} = ({p.type})({p.name}_base + {p.name}_offset);")
        arrays = [f"  __local {ctype} {name}[{count}];" for name, (ctype, count) in self._locals.items()]
        text = "\n".join(["(", ",\n".join(parameters) + ") {", *arrays, *opening, body, "}\n"])
        attribute = f"__attribute__((reqd_work_group_size({group_size}, 1, 1))) " if fixed else ""
        name = f"k{_digest(attribute + text)}"
        before = "".join(f"#pragma OPENCL EXTENSION {extension} : enable\n" for extension in self._extensions)
        before += helpers.definitions(text, self.target)
        whole = f"{before}__kernel {attribute}void {name}{text}"
        return Kernel(label, name, whole, Text(before, self._locals, body), self._arguments, groups, group_size)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
