"""Sums of products of atoms, as plain dictionaries, and what can be proved of them."""

from __future__ import annotations

import itertools

_serials = itertools.count()
_PROOF_DEPTH = 4


class Atom:
    """A whole number that sums and products cannot take apart: a symbol, or `op` of two polynomials."""

    __slots__ = ("__weakref__", "arguments", "high", "low", "op", "serial")

    def __init__(self, op: str, arguments: tuple[Terms, ...], low: float, high: float) -> None:
        self.op, self.arguments, self.low, self.high = op, arguments, low, high
        self.serial = next(_serials)

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial


Monomial = tuple[Atom, ...]
"""A product, oldest atom first. The empty one is 1."""
Terms = dict[Monomial, int]
"""The coefficient of each product. None is 0."""


def total(a: Terms, b: Terms, factor: int = 1) -> Terms:
    """`a + factor * b`."""
    result = dict(a)
    for monomial, coefficient in b.items():
        if value := result.get(monomial, 0) + factor * coefficient:
            result[monomial] = value
        else:
            result.pop(monomial, None)
    return result


def times(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for (left, x), (right, y) in itertools.product(a.items(), b.items()):
        monomial = tuple(sorted(left + right)) if left and right else left or right
        result[monomial] = result.get(monomial, 0) + x * y
    return {monomial: coefficient for monomial, coefficient in result.items() if coefficient}


def leading(terms: Terms) -> Monomial:
    return max(terms, key=lambda monomial: (len(monomial), monomial[::-1]))


def quotient(a: Terms, b: Terms) -> Terms | None:
    """`a / b`, if nothing remains."""
    divisor, result = leading(b), {}
    while a:
        top = leading(a)
        rest = list(top)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if a[top] % b[divisor]:
            return None
        result[tuple(rest)] = factor = a[top] // b[divisor]
        a = total(a, times({tuple(rest): factor}, b), -1)
    return result


def bounds(terms: Terms) -> tuple[float, float]:
    """The least and the greatest value, with each atom taken as free within its own bounds."""
    least: float = 0
    most: float = 0
    for monomial, coefficient in terms.items():
        low = high = coefficient
        for atom in monomial:
            corners = [x * y if x and y else 0 for x in (low, high) for y in (atom.low, atom.high)]
            low, high = min(corners), max(corners)  # type: ignore[assignment]
        least, most = least + low, most + high
    return least, most


def never_negative(terms: Terms, depth: int = _PROOF_DEPTH) -> bool:
    """Whether that can be proved, by putting bounds in place of the latest quotients, minima and maxima."""
    if bounds(terms)[0] >= 0:
        return True
    linear = [monomial[0] for monomial in terms if len(monomial) == 1 and monomial[0].arguments]
    if not depth or not linear:
        return False
    atom = max(linear)
    factor, (a, b) = terms[atom,], atom.arguments
    rest = {monomial: coefficient for monomial, coefficient in terms.items() if monomial != (atom,)}
    if atom.op != "floor":
        either = any if (factor > 0) == (atom.op == "max") else all
        return either(never_negative(total(rest, side, factor), depth - 1) for side in (a, b))
    if b.keys() != {()}:
        return False
    # The quotient lies between (a - divisor + 1) / divisor and a / divisor, and a whole number above -1 is at least 0.
    divisor = b[()]
    slack = divisor - 1 - max(factor, 0) * (divisor - 1)
    return never_negative(total(total({(): slack} if slack else {}, rest, divisor), a, factor), depth - 1)
