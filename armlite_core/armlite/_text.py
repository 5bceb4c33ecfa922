"""Tables and figures for people. Whatever passes through `table` is free of control codes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from armlite.errors import printable

MAX_NAME = 44


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. One whose heading starts with ">" is set to the right, and an empty one is left out."""
    cells = [[heading.lstrip(">") for heading in headings], *([printable(str(cell)) for cell in row] for row in rows)]
    columns = []
    for heading, column in zip(headings, zip(*cells)):
        if any(column[1:]):
            width = max(map(len, column))
            columns.append([cell.rjust(width) if heading.startswith(">") else cell.ljust(width) for cell in column])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns))


def short(name: str, width: int = MAX_NAME) -> str:
    """Exporters put what tells names apart at the end, so the start is what gets cut."""
    return name if len(name) <= width else "..." + name[3 - width :]


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def size(nbytes: float) -> str:
    for unit, step in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= step:
            return f"{nbytes / step:.1f} {unit}"
    return f"{nbytes:.0f} B"


def dimensions(shape: Sequence[int | str | None]) -> str:
    """An open size comes as text, beside which an x would be hard to read."""
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"[{', '.join(sizes)}]" if any(isinstance(size, str) for size in shape) else "x".join(sizes) or "scalar"
