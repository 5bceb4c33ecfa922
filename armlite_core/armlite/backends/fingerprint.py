"""Digests of what some layers compute, and of source code. They are the same in every process."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from armlite.frozen import Frozen, declared
from armlite.graph import Graph, Layer
from armlite.sizes import Dim
from armlite.storage import release
from armlite.tensor import Quantization, Tensor, TensorInfo

_PLAIN = (type(None), int, float, complex, Dim, str, bytes, np.dtype)
_COMPILING = "backends decompositions execution frozen layers native planning sizes"
"""The folders of core that a tidy graph's plan and its kernels can depend on."""


def fingerprint(layers: Iterable[Layer], inputs: Sequence[Tensor], *ports: Sequence[Tensor]) -> str:
    """Covers descriptors, bodies, wiring, types and weights, and which tensors are in each of `ports`; no names."""
    numbers = {tensor: number for number, tensor in enumerate(inputs)}

    def source(tensor: Tensor) -> object:
        return numbers[tensor] if tensor.value is None else (tensor.info, tensor.value)

    parts: list[object] = [[tensor.info for tensor in inputs]]
    for layer in layers:
        parts.append((layer.descriptor, list(map(source, layer.inputs)), layer.output_infos))
        for tensor in layer.outputs:
            numbers[tensor] = len(numbers)
    parts += [list(map(source, tensors)) for tensors in ports]
    return hashlib.sha256(_spelling(parts).encode()).hexdigest()


def graph_fingerprint(graph: Graph) -> str:
    return fingerprint(graph.layers, graph.sources, graph.results)


@functools.cache
def core_digest() -> str:
    """Stands for all of core that compiling a tidy graph can use."""
    core = os.path.dirname(os.path.dirname(__file__))
    folders = (source_digest(os.path.join(core, name)) for name in _COMPILING.split())
    return hashlib.sha256(" ".join([source_digest(core, nested=False), *folders]).encode()).hexdigest()


@functools.cache
def source_digest(path: str, nested: bool = True) -> str:
    """That of a file, or of the Python files in a folder, as they were when it was first asked for."""
    digest = hashlib.sha256()
    for each in sorted(_sources(path, nested)) if os.path.isdir(path) else [path] * os.path.isfile(path):
        with open(each, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


def _sources(folder: str, nested: bool) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield entry.path
        elif nested and entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
            yield from _sources(entry.path, nested)


def _spelling(value: Any) -> str:
    """Text that differs wherever the values do. A `repr` would shorten arrays, round scales, and shuffle sets."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(_spelling, value))}]"
    if isinstance(value, Frozen):
        kind = type(value)
        fields = [getattr(value, name) for name in declared(kind)]
        return f"{kind.__module__}.{kind.__qualname__}{_spelling(fields)}"
    if isinstance(value, TensorInfo):
        return f"{value.shape}{value.dtype.str}{_spelling(value.quantization)}{value.ranked}"
    if isinstance(value, Quantization):  # a scale for each channel is slow to spell
        return hashlib.sha256(pickle.dumps((value.scale, value.zero_point, value.axis), protocol=5)).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        digest = hashlib.sha256(np.ravel(value).data).hexdigest()
        release(np.asarray(value))
        return f"{value.dtype.descr}{value.shape}{digest}"
    if isinstance(value, Graph):
        return f"<{graph_fingerprint(value)}>"
    if isinstance(value, Mapping | Set):
        return f"{{{','.join(sorted(map(_spelling, value.items() if isinstance(value, Mapping) else value)))}}}"
    return repr(pickle.dumps(value, protocol=5))  # descriptors pickle, as models do
