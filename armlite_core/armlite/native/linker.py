"""A linker for the ELF objects that LLVM writes for x86-64 and AArch64 Linux. It runs on any machine."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from armlite.errors import ArmliteError, require

SLOT_BYTES = 8

_MACHINES = {62: "x86_64", 183: "aarch64"}
_CACHE_LINE = 64
_STUB_BYTES = 8
_SYMBOLS, _RELOCATIONS = 2, 4
_WRITABLE, _LOADED = 1, 2


class Image(NamedTuple):
    """Code and its constants. They are never written to, and run at any multiple of 4 KiB."""

    machine: str
    code: bytes
    symbols: Mapping[str, int]
    """The offset of each function."""
    imports: tuple[str, ...]
    """Functions of the C library. Their addresses go in a table that ends where the code begins, so that the two
    are on different pages whatever a page's size."""


def link(objects: Iterable[bytes]) -> Image:
    """Lay objects end to end, after one stub for each function that they import."""
    parsed = [_Object(data) for data in objects]
    machines = {each.machine for each in parsed}
    require(len(machines) == 1, f"cannot link code for {len(machines)} architectures; compile for one")
    (machine,) = machines
    names = {(symbol.name, symbol.section > 0) for each in parsed for symbol in each.symbols if symbol.is_global}
    imports = tuple(sorted(name for name, _ in names if (name, True) not in names))
    stubs = {name: index * _STUB_BYTES for index, name in enumerate(imports)}
    code = bytearray().join(_stub(machine, at, (n - len(imports)) * SLOT_BYTES) for n, at in enumerate(stubs.values()))
    starts = [each.append_to(code) for each in parsed]
    symbols = {
        symbol.name: start[symbol.section] + symbol.offset
        for each, start in zip(parsed, starts)
        for symbol in each.symbols
        if symbol.is_global and symbol.section
    }
    known = symbols | stubs
    for each, start in zip(parsed, starts):
        for section, offset, kind, symbol, addend in each.relocations():
            if section in start:
                target = start[symbol.section] + symbol.offset if symbol.section else known[symbol.name]
                place = start[section] + offset
                (word,) = struct.unpack_from("<I", code, place)
                struct.pack_into("<I", code, place, _relocated(word, kind, place, target + addend))
    return Image(machine, bytes(code), symbols, imports)


def _stub(machine: str, place: int, slot: int) -> bytes:
    """A jump to the address that a slot of the table holds."""
    if machine == "x86_64":
        return struct.pack("<2si2s", b"\xff\x25", slot - (place + 6), b"\xcc\xcc")  # jmp [rip + distance]
    return struct.pack("<2I", 0x58000010 | _field((slot - place) >> 2, 19) << 5, 0xD61F0200)  # ldr x16, slot; br x16


def _relocated(word: int, kind: int, place: int, target: int) -> int:
    """The word at `place`, made to refer to `target`. The two architectures' numbers for kinds do not overlap."""
    if kind in (2, 4, 261):  # X86_64_PC32 and PLT32, AARCH64_PREL32
        return _field(target - place, 32)
    if kind in (282, 283):  # JUMP26, CALL26
        return word | _field((target - place) >> 2, 26)
    if kind == 275:  # ADR_PREL_PG_HI21
        distance = (target >> 12) - (place >> 12)
        # Cortex-A53's erratum 843419 can strike an ADRP in the last two words of a page. ADR gives the same address.
        if place & 0xFFF >= 0xFF8 and abs(target - place) < (1 << 20) - 4096:
            word, distance = word & ~(1 << 31), (target & ~0xFFF) - place
        distance = _field(distance, 21)
        return word | (distance & 3) << 29 | (distance >> 2) << 5
    shifts = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD_ABS_LO12_NC, and LDST8 to LDST128_ABS_LO12_NC
    if kind in shifts:
        return word | (target & 0xFFF) >> shifts[kind] << 10
    raise ArmliteError(f"cannot link a relocation of kind {kind}; code may use only its own constants, and calls")


def _field(distance: int, bits: int) -> int:
    if not -(1 << bits - 1) <= distance < 1 << bits - 1:
        raise ArmliteError("there is too much code to link in one piece; split the model")
    return distance & (1 << bits) - 1


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    applies_to: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int
    """0 where the object only uses the symbol."""
    offset: int


class _Object:
    def __init__(self, data: bytes) -> None:
        self._data = data
        require(data.startswith(b"\x7fELF\2\1"), "only 64-bit little-endian ELF objects can be linked")
        machine, headers, count = struct.unpack_from("<18xH20xQ12xH", data)
        require(machine in _MACHINES, f"cannot link code for ELF machine {machine}, only for x86-64 and AArch64")
        self.machine = _MACHINES[machine]
        self._sections = [_Section(*struct.unpack_from("<4xIQ8xQQIIQ", data, headers + 64 * n)) for n in range(count)]
        table = next(section for section in self._sections if section.type == _SYMBOLS)
        text = self._sections[table.link].offset
        self.symbols = [
            _Symbol(data[text + name : data.index(0, text + name)].decode(), info >> 4 > 0, section, offset)
            for name, info, section, offset in self._entries(table, "<IBxHQ8x")
        ]

    def append_to(self, code: bytearray) -> dict[int, int]:
        """Add the sections that a run needs, and give where each starts, by its number."""
        starts = {}
        for number, section in enumerate(self._sections):
            if section.flags & _LOADED:
                require(not section.flags & _WRITABLE, "cannot link code with variables; pass memory as an argument")
                code += bytes(-len(code) % max(section.alignment, _CACHE_LINE))
                starts[number] = len(code)
                code += self._data[section.offset : section.offset + section.size]
        return starts

    def relocations(self) -> Iterator[tuple[int, int, int, _Symbol, int]]:
        for section in self._sections:
            if section.type == _RELOCATIONS:
                for offset, kind, symbol, addend in self._entries(section, "<QIIq"):
                    yield section.applies_to, offset, kind, self.symbols[symbol], addend

    def _entries(self, section: _Section, layout: str) -> Iterator[tuple[Any, ...]]:
        return struct.iter_unpack(layout, self._data[section.offset : section.offset + section.size])
