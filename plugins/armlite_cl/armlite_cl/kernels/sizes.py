"""Open sizes in kernels. One stands in the text wherever a number can, and is read from a table as the kernel starts.

A generator may ask `size % 4` and `a == b`, which hold for every run or else say no. It chooses tiles by `hint`.
"""

from __future__ import annotations

import math
import re

from armlite.sizes import Dim, greatest, hint, least, surely_at_least

FEW = 4
"""Up to so many rows or queries get a kernel of their own, as a decoder has one for most runs and many for some."""
_USUAL = 32


class Spelling:
    """Marks each open size that goes into a string."""

    def __init__(self) -> None:
        self._marks: dict[Dim, str] = {}
        self._sizes: dict[str, Dim] = {}

    def __call__(self, size: Dim) -> str:
        mark = self._marks.setdefault(size, f"${len(self._marks)}$")
        self._sizes[mark] = size
        return mark

    def named(self, text: str) -> tuple[str, dict[str, Dim]]:
        """A kernel's text with a name for each mark, and the size that each name stands for."""
        names: dict[str, str] = {}

        def name(found: re.Match[str]) -> str:
            mark, unsigned = found.groups()
            given = names.setdefault(mark, f"size{len(names)}")
            return f"((uint){given})" if unsigned else given

        return re.sub(r"(\$\d+\$)(u?)", name, text), {given: self._sizes[mark] for mark, given in names.items()}


def common_factor(*sizes: int) -> int:
    """The greatest number that is sure to divide them all."""
    return math.gcd(
        *(factor for size in sizes for factor in (size.terms.values() if isinstance(size, Dim) else [size]))
    )


def usual(size: int) -> int:
    """A number to fit tiles to. An open size that is small at hand is unlikely to stay so."""
    return max(hint(size), _USUAL) if isinstance(size, Dim) else size


def may_exceed(size: int, limit: int) -> bool:
    return not surely_at_least(limit, size)


def beyond_few(size: int) -> int:
    """1 in the runs where the size is more than `FEW`, and 0 in the others."""
    return least(greatest(size - FEW, 0), 1)
