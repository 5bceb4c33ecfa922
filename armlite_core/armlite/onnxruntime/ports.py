"""How a session describes its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from armlite.importers import metadata
from armlite.tensor import TensorInfo

Dimension = int | str | None

_NO_VERSION = (1 << 63) - 1
_TYPE_NAMES = {"float32": "float", "float64": "double"}


def type_name(dtype: np.dtype[Any]) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name)})"


class NodeArg:
    """An input or output. An open size is its name, or None."""

    def __init__(self, name: str, info: TensorInfo, declared: list[Dimension] | None) -> None:
        self.name, self.type, self._info = name, type_name(info.dtype), info
        if not info.ranked:
            self._shape = declared or []
        elif declared is None or len(declared) != info.rank:
            self._shape = list(info.shape)
        else:
            self._shape = [own if size is None else size for size, own in zip(info.shape, declared)]

    @property
    def shape(self) -> list[Dimension]:
        """A new list, as programs fill in the open sizes."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self._shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, said: Mapping[str, str]) -> ModelMetadata:
        return cls(
            said.get(metadata.PRODUCER, ""),
            said.get(metadata.GRAPH_NAME, ""),
            said.get(metadata.DOMAIN, ""),
            said.get(metadata.DESCRIPTION, ""),
            said.get(metadata.GRAPH_DESCRIPTION, ""),
            int(said.get(metadata.VERSION, _NO_VERSION)),
            metadata.properties(said),
        )
