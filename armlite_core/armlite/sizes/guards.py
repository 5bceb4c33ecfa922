"""The conditions under which a graph with open sizes means what it was traced to mean."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from armlite.errors import NotYetKnown
from armlite.sizes.algebra import Dim, Symbol, atoms, evaluate, from_terms, hint
from armlite.sizes.polynomials import Atom, never_negative, total

_GUESS = 64
_may_assume = ContextVar("may_assume", default=True)


class Guards:
    """Sizes that must not be negative, before a graph runs or as soon as it has found their symbols."""

    def __init__(self) -> None:
        self._margins: dict[int, int] = {}
        self._sizes: tuple[int, ...] | None = ()

    def add(self, size: int) -> None:
        """Of guards that differ only in a constant, the strictest is kept."""
        if not self.covers(size):
            varying, margin = _split(size)
            self._margins[varying], self._sizes = margin, None

    def covers(self, size: int) -> bool:
        """Whether it has this guard, or a stricter one."""
        varying, margin = _split(size)
        return self._margins.get(varying, math.inf) <= margin

    @property
    def sizes(self) -> tuple[int, ...]:
        """The same object for as long as no guard is added."""
        if self._sizes is None:
            self._sizes = tuple(varying + margin for varying, margin in self._margins.items())
        return self._sizes

    def __iter__(self) -> Iterator[int]:
        return iter(self.sizes)


def _split(size: int) -> tuple[int, int]:
    """The part of a guard that varies, in its lowest terms, and the constant."""
    if not isinstance(size, Dim):
        return 0, size
    terms = {monomial: value for monomial, value in size.terms.items() if monomial}
    factor = math.gcd(*terms.values())
    return from_terms({monomial: value // factor for monomial, value in terms.items()}), size.terms.get((), 0) // factor


@contextmanager
def no_new_guards() -> Iterator[None]:
    """For steps that can be left out: within this, a question that would leave a guard raises `NotYetKnown`."""
    outer = _may_assume.set(False)
    try:
        yield
    finally:
        _may_assume.reset(outer)


class Assumptions:
    """All that one plan takes for granted about its sizes.

    An equality also replaces one of its atoms by the others from then on. Sizes made earlier still hold that atom,
    so the graph is traced again until no new equality turns up.
    """

    def __init__(self, observed: Mapping[str, int] | None = None) -> None:
        self.observed = observed or {}
        """Values that sizes from data had in a run, by name. Other such sizes are guessed."""
        self.replaces = True
        """Turned off once the graph is traced, or equal sizes would come to look different."""
        self._replacements: dict[Atom, int] = {}
        self._facts: list[int] = []
        """The guards that replacements and the bounds of symbols rest on."""
        self._found: dict[str, Symbol] = {}
        self.restart()

    def restart(self) -> None:
        self.is_settled = True
        """Whether nothing has been learnt since the start that would change a size."""
        self.is_sound = True
        """False once an open size has been taken for a constant in a way that only its replacement makes right."""
        self._scopes: list[Guards] = []
        self._counts: Counter[str] = Counter()
        self._extremes: set[Atom] = set()

    @contextmanager
    def within(self, guards: Guards) -> Iterator[None]:
        """Leave guards with a graph. A body has its own, as it need not suit a run that does not enter it."""
        for size in () if self._scopes else self._facts:
            guards.add(size)
        self._scopes.append(guards)
        try:
            yield
        finally:
            self._scopes.pop()

    def from_data(self, name: str, low: float = 0, high: float = math.inf, known: int | None = None) -> Symbol:
        """A symbol for a size that a layer finds. Each tracing of one graph gets the same symbols in the same order."""
        self._counts[name] += 1
        if (count := self._counts[name]) > 1:
            name = f"{name}#{count}"
        if name not in self._found:
            known = self.observed.get(name, known)
            # Guesses differ, so that no stretch from one to a later one looks empty.
            value = _GUESS + 32 * (len(self._found) % 8) if known is None else known
            self._found[name] = Symbol(name, value, low, self, high=high, from_data=True, is_guess=known is None)
        if high < math.inf:
            self._scopes[-1].add(int(high) - self._found[name].size)
        return self._found[name]

    def assume(self, size: Dim) -> None:
        assert self._scopes, f"a question about {size} came after its plan was made"
        if never_negative(size.terms):
            return
        if _may_assume.get():
            self._scopes[-1].add(size)
            if self.replaces and self._scopes[-1] is self._scopes[0]:
                self._raise_bounds(size)
        elif not any(guards.covers(size) for guards in self._scopes):
            raise NotYetKnown(f"{size} may be negative")

    def equate(self, size: Dim) -> None:
        for side in (size, Dim(total({}, size.terms, -1))):
            self.assume(side)
        if self._scopes[-1] is self._scopes[0]:
            self._replace_within(size)

    def pin(self, size: Dim) -> int:
        if any(symbol.from_data for symbol in size.symbols):
            raise NotYetKnown(f"the size {size} depends on data")
        value = hint(size)
        self.equate(Dim(total(size.terms, {(): value}, -1)))
        return value

    def take_as_one(self, size: Dim) -> None:
        """An axis broadcasts only where its size is the number 1, so a guard alone will not do."""
        self.is_sound = False
        if not any(symbol.from_data for symbol in size.symbols):
            self._replace_within(Dim(total(size.terms, {(): 1}, -1)))

    def resolve(self, atom: Atom) -> int:
        """What stands for the atom."""
        if atom.op in ("min", "max"):
            self._extremes.add(atom)
        if atom not in self._replacements:
            return Dim({(atom,): 1})
        return evaluate(self._replacements[atom], self.resolve)

    def _raise_bounds(self, size: Dim) -> None:
        """Learn the least that a symbol can be. A minimum or maximum that was made of it may then be needless."""
        (monomial, factor), *others = (term for term in size.terms.items() if term[0])
        least = -(size.terms.get((), 0) // factor)
        if others or factor < 0 or (len(monomial) > 1 and (least < 1 or any(atom.low < 0 for atom in monomial))):
            return
        low = least if len(monomial) == 1 else 1
        for symbol in monomial:
            if isinstance(symbol, Symbol) and symbol.low < low <= symbol.high:
                symbol.low = low
                self._facts.append(symbol.size - low)
                self._scopes[0].add(symbol.size - low)
                self.is_settled &= not any(symbol in atoms({(atom,): 1}) for atom in self._extremes)

    def _replace_within(self, zero: Dim) -> None:
        size = evaluate(zero, self.resolve)
        if not self.replaces or not isinstance(size, Dim):
            return
        size = Dim({monomial: value // math.gcd(*size.terms.values()) for monomial, value in size.terms.items()})
        # A size from data can stand for no size that is needed before it is found.
        latest = max((symbol for symbol in size.symbols if symbol.from_data), default=None)
        choices = []
        for monomial, value in size.terms.items():
            rest = total({monomial: 1}, size.terms, -value)
            is_free = len(monomial) == 1 and abs(value) == 1 and monomial[0] not in atoms(rest)
            if is_free and (latest is None or latest in atoms({monomial: 1})):
                choices.append((never_negative(rest), monomial[0], rest))
        if choices:
            _, atom, rest = max(choices, key=lambda choice: choice[:2])
            self._replacements[atom], self.is_settled = from_terms(rest), False
            self._facts += size, -size
