"""A module for each family of layers. Importing one registers its functions."""

from armlite.exporter.operators import (  # noqa: F401
    arithmetic,
    attention,
    control,
    deferred,
    detection,
    indexing,
    movement,
    packed,
    recurrent,
    resize,
    statistics,
    weighted,
    windows,
)
