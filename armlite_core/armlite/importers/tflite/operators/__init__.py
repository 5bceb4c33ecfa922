"""The lowering of each operator, a module a family. Importing a module registers its operators."""

from armlite.importers.tflite.lowering import BUILTIN_RULES, CUSTOM_RULES
from armlite.importers.tflite.operators import (  # noqa: F401
    arithmetic,
    circle,
    detection,
    indexing,
    movement,
    random,
    recurrent,
    signal,
    spatial,
    stablehlo,
    weighted,
)

__all__ = ["BUILTIN_RULES", "CUSTOM_RULES"]
