"""The values that open sizes have in one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from armlite.errors import ArmliteError
from armlite.sizes.algebra import Dim, Symbol, evaluate
from armlite.sizes.guards import Guards
from armlite.sizes.polynomials import Atom

Record = TypeVar("Record")
_PLAIN = frozenset((int, float, str, bool, type(None)))


class Validated:
    """The base of immutable records whose constructors check their fields."""

    def _field_values(self) -> Mapping[str, Any]:
        return self.__dict__

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated afresh."""
        return type(self)(**{**self._field_values(), **changes})

    def __eq__(self, other: object) -> bool:
        return self._field_values() == other._field_values() if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._field_values().values()))

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"cannot assign to {name!r}; use replace({name}=...) for a changed copy")
        self.__dict__[name] = value


class Misfit(ArmliteError):
    """The sizes of a run break a guard of its plan. The run starts again on another plan."""

    def __init__(self, values: Mapping[Symbol, int]) -> None:
        super().__init__("the sizes do not suit the plan")
        self.observed = {symbol.name: value for symbol, value in values.items() if symbol.from_data}


class RunSizes:
    """The symbols that a run has found so far. `RunSizes.current()` is the one whose `with` block this is."""

    def __init__(self, guards: Iterable[Guards] = (), values: dict[Symbol, int] | None = None) -> None:
        self.values = values or {}
        self._scopes = tuple(guards)

    @staticmethod
    def current() -> RunSizes:
        return _current.get(None) or RunSizes()

    def of(self, record: Record) -> Record:
        """A size, a shape, a `TensorInfo` or a descriptor, with a number in place of each open size."""
        known: dict[Atom, int] = {}
        return mapped(record, lambda size: evaluate(size, self.values.__getitem__, known))

    def find(self, found: Iterable[tuple[Symbol, int]]) -> None:
        """Give symbols their values, and raise `Misfit` if a guard does not hold for them."""
        fresh = dict(found)
        self.values.update(fresh)
        if fresh:
            self.check(fresh.keys())

    def check(self, about: Iterable[Symbol] | None = None) -> None:
        """Check the guards whose symbols are all found, or those of them that hold any of these."""
        known: dict[Atom, int] = {}
        for size in (size for guards in self._scopes for size in guards):
            symbols = size.symbols if isinstance(size, Dim) else frozenset()
            is_due = self.values.keys() >= symbols and (about is None or not symbols.isdisjoint(about))
            if is_due and evaluate(size, self.values.__getitem__, known) < 0:
                raise Misfit(self.values)

    def within(self, guards: Guards) -> RunSizes:
        """The sizes for one run of a body. What it finds is forgotten when it ends."""
        return RunSizes((*self._scopes, guards), dict(self.values))

    def checked(self) -> Self:
        self.check()
        return self

    def __enter__(self) -> None:
        self._outer = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._outer)


_current: ContextVar[RunSizes] = ContextVar("sizes")


def mapped(record: Record, change: Callable[[Dim], int]) -> Record:
    """A copy of tuples and frozen records with each open size changed. What holds none is given back as it is."""
    value: Any = record
    if type(value) in _PLAIN:
        return record
    if isinstance(value, Dim):
        value = change(value)
    elif isinstance(value, tuple):
        if _PLAIN.issuperset(map(type, value)):
            return record
        items = [mapped(item, change) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            value = getattr(type(value), "_make", tuple)(items)
    elif changes := {name: new for name, old in _fields(value) if (new := mapped(old, change)) is not old}:
        value = type(value)(**{**dict(_fields(value)), **changes})
    result: Record = value
    return result


def symbols_in(record: object) -> set[Symbol]:
    """Those of all the open sizes in tuples and frozen records."""
    found: set[Symbol] = set()

    def note(size: Dim) -> int:
        found.update(size.symbols)
        return size

    mapped(record, note)
    return found


def _fields(value: Any) -> Iterable[tuple[str, Any]]:
    """Those of a frozen record: one of armlite's own, a dataclass, or a struct of msgspec."""
    if isinstance(value, Validated):
        return value._field_values().items()
    kind = type(value)
    settings = getattr(kind, "__struct_config__", None) or getattr(kind, "__dataclass_params__", None)
    if settings is None or not settings.frozen:
        return ()
    names = value.__struct_fields__ if hasattr(kind, "__struct_fields__") else value.__dataclass_fields__
    return [(name, getattr(value, name)) for name in names]
