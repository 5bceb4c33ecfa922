"""Sizes that are known only in a run: their algebra, the guards on them, and their values."""

from armlite.errors import NotYetKnown
from armlite.sizes.algebra import (
    Dim,
    Symbol,
    agree,
    at_least,
    evaluate,
    from_terms,
    greatest,
    hint,
    least,
    spelled_by,
    surely_at_least,
)
from armlite.sizes.guards import Assumptions, Guards, no_new_guards
from armlite.sizes.polynomials import Atom
from armlite.sizes.values import Misfit, RunSizes, mapped, symbols_in

__all__ = [
    "Assumptions",
    "Atom",
    "Dim",
    "Guards",
    "Misfit",
    "NotYetKnown",
    "RunSizes",
    "Symbol",
    "agree",
    "at_least",
    "evaluate",
    "from_terms",
    "greatest",
    "hint",
    "least",
    "mapped",
    "no_new_guards",
    "spelled_by",
    "surely_at_least",
    "symbols_in",
]
