"""Reading the documents of a compiled file. Their arrays are views of it."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite.compiled.held_file import HeldFile
from armlite.sizes import Atom, Dim, Symbol
from armlite.sizes.polynomials import Terms
from armlite.tensor import Quantization, TensorInfo


def read_document(file: HeldFile, span: Sequence[int]) -> Any:
    start, length = span
    first, second = file[start : start + length].split(b"\n")
    return json.loads(second, object_hook=_Decoder(file, json.loads(first)).decode)


class _Decoder:
    def __init__(self, file: HeldFile, atoms: Sequence[Sequence[Any]]) -> None:
        self._file = file
        self._atoms: list[Atom] = []
        for op, *rest in atoms:
            if op == "symbol":
                name, high, from_data = rest
                high = math.inf if high is None else high
                self._atoms.append(Symbol(name, low=-math.inf, high=high, from_data=from_data))
            else:
                self._atoms.append(Atom(op, tuple(map(self._terms, rest)), -math.inf, math.inf))

    def decode(self, tagged: dict[str, Any]) -> Any:
        ((kind, value),) = tagged.items()
        match kind:
            case "map":
                return dict(value)
            case "array":
                dtype, shape, start = value
                return np.frombuffer(self._file, dtype, math.prod(shape), start).reshape(shape)
            case "bytes":
                return self._file[value[0] : sum(value)]
            case "size":
                return Dim(self._terms(value))
            case "symbol":
                return self._atoms[value]
            case "quantization":
                return Quantization(*value)
            case _:
                return _info(*value)

    def _terms(self, terms: Sequence[Sequence[int]]) -> Terms:
        return {tuple(sorted(self._atoms[number] for number in atoms)): factor for factor, *atoms in terms}


def _info(shape: Sequence[int | None], dtype: str, quantization: Quantization | None, ranked: bool) -> TensorInfo:
    info = TensorInfo([None if isinstance(size, Dim) else size for size in shape], dtype, quantization, ranked=ranked)
    vars(info)["shape"] = tuple(shape)  # to validate an open size would leave a guard, and the file has that already
    return info
