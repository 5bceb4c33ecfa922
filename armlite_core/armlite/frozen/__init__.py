"""Immutable, validated records, which describe their own fields."""

from armlite.frozen.record import Frozen, describe
from armlite.frozen.schemas import declared

__all__ = ["Frozen", "declared", "describe"]
