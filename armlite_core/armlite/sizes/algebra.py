"""Open sizes: whole numbers that are expressions over symbols, and that compute as `int` does.

Expressions are kept in a normal form, so `==` tells whether two sizes are the same in every run, and the truth of a
size whether it is not always 0. Whatever needs more, as `<` and `int()` do, is answered for the sizes at hand, and
leaves a guard that each run checks. `agree` is equality of that kind.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from armlite.sizes.polynomials import Atom, Terms, bounds, leading, never_negative, quotient, times, total

_VAST = 1 << 20
"""A product of guessed sizes means nothing, so it is taken to stay below a number this large, such as a limit."""
_speller: ContextVar[Callable[[Dim], str] | None] = ContextVar("speller", default=None)


class Witness(Protocol):
    """Keeps the conditions under which the answers that were given about some symbols hold."""

    def assume(self, size: Dim) -> None:
        """`size >= 0`."""

    def equate(self, size: Dim) -> None:
        """`size == 0`."""

    def pin(self, size: Dim) -> int: ...

    def take_as_one(self, size: Dim) -> None: ...

    def resolve(self, atom: Atom) -> int: ...


class Symbol(Atom):
    """A size that an input or a layer supplies. Without a witness, no question about it can be left to a guard."""

    __slots__ = ("from_data", "hint", "is_guess", "name", "witness")

    def __init__(
        self,
        name: str,
        hint: int = 1,
        low: float = 0,
        witness: Witness | None = None,
        *,
        high: float = math.inf,
        from_data: bool = False,
        is_guess: bool = False,
    ) -> None:
        super().__init__("symbol", (), low, high)
        self.name, self.hint, self.witness, self.from_data, self.is_guess = name, hint, witness, from_data, is_guess

    @property
    def size(self) -> int:
        return Dim({(self,): 1})


if TYPE_CHECKING:
    _Whole = int
else:
    _Whole = object  # not `int` itself, whose value C code would read without leaving a guard


def _arithmetic(exact: Callable[[Terms, Terms], int], inexact: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. With anything but whole numbers, the size is taken as it is at hand."""

    def forward(self: Dim, other: Any) -> Any:
        if (terms := _terms(other)) is not None:
            return exact(self.terms, terms)
        return inexact(int(self), other) if isinstance(other, float | np.generic | np.ndarray) else NotImplemented

    def reflected(self: Dim, other: Any) -> Any:
        if (terms := _terms(other)) is not None:
            return exact(terms, self.terms)
        return inexact(other, int(self)) if isinstance(other, float | np.generic | np.ndarray) else NotImplemented

    return forward, reflected


def _comparison(sign: int, margin: int) -> Any:
    """Whether `sign * (self - other) >= margin`."""

    def compare(self: Dim, other: Any) -> Any:
        if isinstance(other, float | np.floating):
            if not math.isfinite(other):
                return sign * other < 0
            other = math.floor(other) if (sign > 0) == bool(margin) else math.ceil(other)
        return NotImplemented if _terms(other) is None else _decide(sign * (self - other) - margin)

    return compare


class Dim(_Whole):
    """A size that may differ from run to run. Arithmetic gives a plain `int` wherever the symbols cancel."""

    __slots__ = ("_hash", "_symbols", "terms")
    __array_ufunc__ = None
    terms: Terms

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._symbols: frozenset[Symbol] | None = None

    if TYPE_CHECKING:

        def __new__(cls, terms: Terms) -> Dim: ...

    __add__, __radd__ = _arithmetic(lambda a, b: from_terms(total(a, b)), operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: from_terms(total(a, b, -1)), operator.sub)
    __mul__, __rmul__ = _arithmetic(lambda a, b: from_terms(times(a, b)), operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _floor(a, b), operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: from_terms(a) - from_terms(b) * _floor(a, b), operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: _ratio(a, b), operator.truediv)
    __ge__, __gt__, __le__, __lt__ = _comparison(1, 0), _comparison(1, 1), _comparison(-1, 0), _comparison(-1, 1)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __neg__(self) -> int:
        return from_terms(total({}, self.terms, -1))

    def __abs__(self) -> int:
        return greatest(self, -self)

    def __eq__(self, other: object) -> bool:
        return type(other) is Dim and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __index__(self) -> int:
        return self.witness.pin(self)

    def __float__(self) -> float:
        return float(int(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec.replace(",", "").replace("d", ""))

    def __repr__(self) -> str:
        return spell(self) if (spell := _speller.get()) else _text(self.terms)

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            self._symbols = frozenset(atom for atom in atoms(self.terms) if isinstance(atom, Symbol))
        return self._symbols

    @property
    def witness(self) -> Witness:
        witness = next(iter(self.symbols)).witness
        if witness is None or any(symbol.witness is not witness for symbol in self.symbols):
            raise TypeError(f"{self} is known only in a run, and no guard can stand for it")
        return witness


@contextmanager
def spelled_by(spell: Callable[[Dim], str]) -> Iterator[None]:
    """For a generator of source code: within this, an open size in a string is what `spell` makes of it."""
    outer = _speller.set(spell)
    try:
        yield
    finally:
        _speller.reset(outer)


def from_terms(terms: Terms) -> int:
    return Dim(terms) if len(terms) > (() in terms) else terms.get((), 0)


def atoms(terms: Terms) -> set[Atom]:
    """All that occur in the terms, however deep."""
    found: set[Atom] = set()
    pending = [terms]
    while pending:
        fresh = {atom for monomial in pending.pop() for atom in monomial} - found
        found |= fresh
        pending += (argument for atom in fresh for argument in atom.arguments)
    return found


def least(*sizes: int) -> int:
    """`min`, as an expression that needs no guard."""
    return _extreme("min", sizes)


def greatest(*sizes: int) -> int:
    """`max`, as an expression that needs no guard."""
    return _extreme("max", sizes)


def surely_at_least(a: int, b: int) -> bool:
    """Whether `a >= b` can be proved for every run. It leaves no guard."""
    difference = a - b
    return never_negative(difference.terms) if isinstance(difference, Dim) else difference >= 0


def agree(a: int, b: int) -> bool:
    """Whether two sizes are equal for the sizes at hand, with a guard. A size that is only guessed is taken to be."""
    difference = a - b
    if not isinstance(difference, Dim):
        return bool(difference == 0)
    if surely_at_least(difference, 1) or surely_at_least(-1, difference):
        return False
    if not _is_guess(difference) and (at_hand := hint(difference)):
        return not _decide(difference - 1 if at_hand > 0 else -1 - difference)
    difference.witness.equate(difference)
    return True


def at_least(a: int, b: int) -> bool:
    """`a >= b`, where anything else is an error. A size that is only guessed is taken to suit."""
    difference = a - b
    if isinstance(difference, Dim) and _is_guess(difference) and not surely_at_least(-1, difference):
        difference.witness.assume(difference)
        _guess_again(difference)
        return True
    return difference >= 0


def guess_filled(size: int) -> None:
    """Few tensors are empty, so move a guess that makes an axis look so. This leaves no guard."""
    if isinstance(size, Dim) and _is_guess(size) and hint(size) < 1:
        _guess_again(size - 1)


def _guess_again(size: Dim) -> None:
    """Move a guess as little as keeps the size from being negative, since costs and tiles are worked out from it."""
    for symbol in sorted((symbol for symbol in size.symbols if symbol.is_guess), reverse=True):
        first = symbol.hint
        for guess in (first, *(value for shift in range(1, 17) for value in (first >> shift, first << shift))):
            symbol.hint = guess
            if hint(size) >= 0:
                return
        symbol.hint = first


def _is_guess(size: Dim) -> bool:
    return any(symbol.is_guess for symbol in size.symbols)


def hint(size: int) -> int:
    """The size as it is at hand, with no guard: for choices that are right either way, such as the shape of a tile."""
    return evaluate(size, operator.attrgetter("hint"))


def evaluate(size: int, value_of: Callable[[Symbol], int], known: dict[Atom, int] | None = None) -> int:
    """The size, with a number or another size in place of each symbol. `known` remembers the atoms met so far."""
    return _evaluate(size.terms, value_of, {} if known is None else known) if isinstance(size, Dim) else size


def _evaluate(terms: Terms, value_of: Callable[[Symbol], int], known: dict[Atom, int]) -> int:
    result = 0
    for monomial, product in terms.items():
        for atom in monomial:
            if atom not in known:
                operands = (_evaluate(argument, value_of, known) for argument in atom.arguments)
                known[atom] = value_of(atom) if isinstance(atom, Symbol) else _OPERATIONS[atom.op](*operands)
            product = product * known[atom]
        result = result + product
    return result


_OPERATIONS: dict[str, Callable[..., int]] = {
    "floor": lambda a, b: a // b if b else 0,
    "min": least,
    "max": greatest,
}
_compounds: weakref.WeakValueDictionary[Hashable, Atom] = weakref.WeakValueDictionary()


def _terms(value: object) -> Terms | None:
    if type(value) is Dim:
        return value.terms
    if isinstance(value, int | np.integer):
        return {(): int(value)} if value else {}
    return None


def _decide(size: int) -> bool:
    """Whether `size >= 0` for the sizes at hand."""
    if not isinstance(size, Dim):
        return size >= 0
    opposite = -1 - size
    assert isinstance(opposite, Dim)
    for answer, claim in ((True, size), (False, opposite)):
        if never_negative(claim.terms):
            return answer
    offset = size.terms.get((), 0)
    answer = offset > 0 if abs(offset) >= _VAST and _is_guess(size) else hint(size) >= 0
    size.witness.assume(size if answer else opposite)
    return answer


def _ratio(a: Terms, b: Terms) -> Any:
    return int(from_terms(a)) / int(from_terms(b))


def _compound(op: str, a: Terms, b: Terms, low: float, high: float) -> int:
    """There is one atom for each expression, so that atoms compare by identity."""
    if low == high:
        return int(low)
    operands = frozenset(a.items()), frozenset(b.items())
    key = (op, operands if op == "floor" else frozenset(operands))
    atom = _compounds.setdefault(key, Atom(op, (a, b), low, high))
    size = Dim({(atom,): 1})
    witness = next(iter(size.symbols)).witness
    return witness.resolve(atom) if witness else size


def _extreme(op: str, sizes: Iterable[int]) -> int:
    pick: Any = min if op == "min" else max
    result, *others = sizes
    for other in others:
        if type(result) is not Dim and type(other) is not Dim:
            result = pick(result, other)
        elif surely_at_least(result, other):
            result = other if op == "min" else result
        elif surely_at_least(other, result):
            result = result if op == "min" else other
        else:
            a, b = _terms(result) or {}, _terms(other) or {}
            result = _compound(op, a, b, *map(pick, bounds(a), bounds(b)))
    return result


def _floor(a: Terms, b: Terms) -> int:
    """Dividing by an open size that turns out to be 0 gives a number that means nothing."""
    if not isinstance(from_terms(b), Dim):
        if not b:
            raise ZeroDivisionError("a size is divided by zero")
        return _floor_by(a, b[()])
    factor = math.gcd(*b.values())
    if (exact := quotient(a, {monomial: value // factor for monomial, value in b.items()})) is not None:
        return _floor_by(exact, factor)
    (low, high), (smallest, _) = bounds(a), bounds(b)
    return _compound("floor", a, b, *((0, high) if low >= 0 and smallest >= 0 else (-math.inf, math.inf)))


def _floor_by(a: Terms, divisor: int) -> int:
    if divisor < 0:
        return _floor_by(total({}, a, -1), -divisor)
    whole = {monomial: value // divisor for monomial, value in a.items() if monomial and not value % divisor}
    rest = {monomial: value for monomial, value in a.items() if monomial and value % divisor}
    carried, offset = divmod(a.get((), 0), divisor)
    outside = from_terms(whole) + carried
    if not rest:
        return outside
    if rest[leading(rest)] < 0:
        return outside - _floor_by(total({(): divisor - 1 - offset}, rest, -1), divisor)
    factor = math.gcd(divisor, *rest.values())
    divisor, inside = divisor // factor, total({}, {(): offset // factor})
    inside |= {monomial: value // factor for monomial, value in rest.items()}
    for monomial, value in inside.items():
        inner = monomial[0].arguments if value == 1 and len(monomial) == 1 and monomial[0].op == "floor" else None
        if inner and inner[1].keys() == {()}:  # halving twice is dividing by four
            others = total(inside, {monomial: 1}, -1)
            return outside + _floor_by(total(inner[0], others, inner[1][()]), divisor * inner[1][()])
    low, high = (bound // divisor if math.isfinite(bound) else bound for bound in bounds(inside))
    return outside + _compound("floor", inside, {(): divisor}, low, high)


def _text(terms: Terms) -> str:
    text = ""
    for monomial, value in sorted(terms.items(), key=lambda term: (term[1] < 0, not term[0], term[0])):
        alone = len(monomial) == 1 and value == 1
        factors = [str(abs(value))] * (abs(value) != 1 or not monomial) + [_name(a, alone) for a in monomial]
        text += (" - " if value < 0 else " + ") + "*".join(factors)
    return ("-" + text[3:] if text.startswith(" -") else text[3:]) or "0"


def _name(atom: Atom, alone: bool) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    a, b = map(_text, atom.arguments)
    if atom.op != "floor":
        return f"{atom.op}({a}, {b})"
    text = "//".join(side if side.replace("_", "").isalnum() else f"({side})" for side in (a, b))
    return text if alone else f"({text})"
