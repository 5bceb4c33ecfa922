"""Graphs whose sizes are expressions. In ONNX such a size is computed from the shapes of tensors, as a run goes."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armlite import layers
from armlite.errors import ArmliteError, ArmliteWarning, NotYetKnown
from armlite.exporter.operators.resize import resize_attributes
from armlite.exporter.values import END, OPSET, NoForm
from armlite.graph import Graph, Layer, State
from armlite.importers.onnx.node import Node
from armlite.layers.control import ControlFlow
from armlite.layers.deferred import Operator
from armlite.layers.elementwise import BinaryOp
from armlite.optimizer.passes import tidy
from armlite.planning.samples import likely_graph
from armlite.planning.tracing import require_sound, traced
from armlite.sizes import Atom, Dim, Misfit, RunSizes, Symbol, from_terms
from armlite.tensor import Tensor, TensorInfo

_OPERATIONS: dict[str, BinaryOp] = {"floor": "floor_div", "min": "minimum", "max": "maximum"}
_VAST = 1 << 24
"""A guard that only keeps sizes below a number this large stands for a limit of armlite's own."""


def for_all_sizes(graph: Graph, without: Sequence[str]) -> Graph:
    """The graph with its waiting operators lowered. Where that took anything for granted, the result checks it."""
    likely = [tensor.info.sizes for tensor in likely_graph(graph).inputs.values()]
    groups = {
        (index, axis): (tensor.axis_names[axis:] or [None])[0] or (index, axis)
        for index, tensor in enumerate(graph.inputs.values())
        for axis, size in enumerate(tensor.shape)
        if size is None
    }

    def attempt(shapes: Sequence[tuple[int, ...]]) -> Graph:
        result = tidy(traced(graph, tuple(shapes), groups, {}), without)
        require_sound(result)
        result.sizes_for(likely).check()
        return result

    # A size of 1 invites conclusions that hold for no other.
    larger = [
        tuple(max(n, 3) if (index, axis) in groups else n for axis, n in enumerate(shape))
        for index, shape in enumerate(likely)
    ]
    try:
        lowered = attempt(larger)
    except (ArmliteError, Misfit):
        lowered = attempt(likely)
    conditions: list[int] = []
    result = without_symbols(lowered, conditions)
    if conditions:
        listed = ", ".join(f"{condition} >= 0" for condition in conditions[:6]) + " and more" * (len(conditions) > 6)
        warnings.warn(
            f"the file takes only sizes for which {listed}; others are an error", ArmliteWarning, stacklevel=2
        )
    return result


def without_symbols(graph: Graph, conditions: list[int] | None = None) -> Graph:
    """The same graph with `None` for each open size.

    Given a list of `conditions`, a run that breaks a guard fails, and those guards are added to the list.
    """
    rebuilt = _Rebuilt(conditions)
    result = Graph()
    result.inputs = {name: rebuilt.enter(tensor) for name, tensor in graph.inputs.items()}
    states = [rebuilt.enter(state.tensor) for state in graph.states]
    result.states = [State(tensor, state.initial, tensor) for tensor, state in zip(states, graph.states)]
    rebuilt.graph = result = result.with_layers(())
    for layer in graph.layers:
        rebuilt.add(layer)
    results = list(map(rebuilt.tensor, graph.results))
    for guard in graph.guards:
        if conditions is not None and results and not _is_formality(guard):
            conditions.append(guard)
            results[0] = rebuilt.checked(results[0], guard)
    result.outputs = dict(zip(graph.outputs, results))
    for state, update in zip(result.states, results[len(graph.outputs) :]):
        state.update = update
    return result


def _is_formality(guard: int) -> bool:
    """Whether it only says that a tensor is not empty, or not vast."""
    if not isinstance(guard, Dim):
        return guard >= 0
    if guard.terms.get((), 0) >= _VAST:
        return True
    varying = {monomial: factor for monomial, factor in guard.terms.items() if monomial}
    is_rising = all(f > 0 and all(isinstance(a, Symbol) and not a.from_data for a in m) for m, f in varying.items())
    return is_rising and RunSizes(values=dict.fromkeys(guard.symbols, 1)).of(guard) >= 0


def _loosened(info: TensorInfo) -> TensorInfo:
    return info.with_shape([None if isinstance(size, Dim) else size for size in info.shape]) if info.is_open else info


@dataclass(eq=False)
class _Unsaid(Operator):
    """Stands for a layer whose open sizes cannot be put in ONNX, so that it is listed with any others."""

    kind: str

    def lower(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        raise NotYetKnown("its sizes are open")


class _Rebuilt:
    graph: Graph

    def __init__(self, conditions: list[int] | None) -> None:
        self._conditions = conditions
        self._tensors: dict[Tensor, Tensor] = {}
        self._places: dict[int, tuple[Tensor, int, bool]] = {}
        """For a size: a tensor that shows it, its axis or entry there, and whether it is an entry."""
        self._computed: dict[int, Tensor] = {}

    def tensor(self, old: Tensor) -> Tensor:
        return self._tensors.get(old, old)

    def enter(self, old: Tensor, new: Tensor | None = None) -> Tensor:
        """Note what stands for a tensor, and which sizes it shows."""
        new = self._tensors[old] = new or Tensor(old.name, _loosened(old.info))
        for place, symbol in old.finds:
            self._places.setdefault(symbol.size, (new, place, old.entries is not None))
        for axis, size in enumerate(old.shape):
            if isinstance(size, Dim):
                self._places.setdefault(size, (new, axis, False))
        return new

    def add(self, layer: Layer) -> None:
        op, inputs = layer.descriptor, tuple(map(self.tensor, layer.inputs))
        results = tuple(_loosened(tensor.info) for tensor in layer.outputs)
        self.graph.scope = layer.name
        if isinstance(op, ControlFlow):
            op = op.with_bodies(functools.partial(without_symbols, conditions=self._conditions))
        elif isinstance(op, layers.Deferred | layers.Unsuited):
            op = op.replace(results=results)
        elif op.symbols:
            with contextlib.suppress(NoForm):
                for old, new in zip(layer.outputs, self._opened(layer, inputs, results), strict=True):
                    self.enter(old, new).name = old.name
                return
            op = layers.Deferred(operator=_Unsaid(op.label), results=results)
        self.graph.append(Layer(layer.name, op, inputs, tuple(map(self.enter, layer.outputs))))

    def checked(self, x: Tensor, guard: int) -> Tensor:
        """`x`, by way of a lookup that is out of range if the guard is negative."""
        self.graph.scope = f"the model was saved for {guard} >= 0"
        index = self._binary("mul", self._binary("minimum", self._size(guard), self._size(0)), self._size(2))
        zero = self.graph.apply(layers.Gather(), self._size(0), index)
        shape = self._binary("add", self.graph.apply(layers.ShapeOf(), x), zero)
        return self._operator("Reshape", [x, shape], [x.info], allowzero=1)[0]

    def _opened(self, layer: Layer, inputs: Sequence[Tensor], results: Sequence[TensorInfo]) -> Sequence[Tensor]:
        """As an ONNX operator that takes the sizes as inputs."""
        apply, y = self.graph.apply, results[0]

        def operator(kind: str, *lists: Sequence[int], **attributes: Any) -> Sequence[Tensor]:
            return self._operator(kind, [inputs[0], *map(self._sizes, lists)], results, **attributes)

        match op := layer.descriptor:
            case layers.Reshape() if y.shape.count(None) == 1 and 0 not in y.shape:
                return [apply(layers.Reshape(shape=tuple(size or -1 for size in y.shape)), *inputs)]
            case layers.Reshape():
                return operator("Reshape", layer.outputs[0].info.sizes, allowzero=1)
            case layers.Broadcast():
                return operator("Expand", op.shape)
            case layers.Tile():
                return operator("Tile", op.repeats)
            case layers.Split():
                return operator("Split", [tensor.info.sizes[op.axis] for tensor in layer.outputs], axis=op.axis)
            case layers.Slice():
                starts = [(0 if step > 0 else -1) if start is None else start for start, _, step in op.slices]
                stops = [(END if step > 0 else -END) if stop is None else stop for _, stop, step in op.slices]
                return operator("Slice", starts, stops, range(len(starts)), [cut[2] for cut in op.slices])
            case layers.Pad() if op.mode != "symmetric":
                amounts = self._sizes([pair[side] for side in (0, 1) for pair in op.pads])
                fill = None if y.dtype.kind == "c" else self.graph.constant(op.fill(y))
                return self._operator("Pad", [*inputs, amounts, fill], results, mode=op.mode)
            case layers.TopK():
                wide = [y, TensorInfo(y.shape, np.int64)]
                attributes = {"axis": op.axis, "largest": int(op.largest)}
                values, indices = self._operator("TopK", [*inputs, self._size(op.k)], wide, **attributes)
                return [values, apply(layers.Cast(dtype=op.dtype), indices)]
            case layers.Resize() if not any(op.scales) and (how := resize_attributes(op)):
                x = apply(layers.Dequantize(), *inputs) if y.quantization else inputs[0]
                sizes = self._sizes(layer.outputs[0].info.sizes)
                (x,) = self._operator("Resize", [x, None, None, sizes], [x.info.with_shape(y.shape)], **how)
                return [apply(layers.Quantize(dtype=y.dtype, quantization=y.quantization), x) if y.quantization else x]
            case layers.SizeList():
                return [
                    apply(layers.Cast(dtype=op.dtype), apply(layers.Reshape(shape=op.shape), self._sizes(op.values)))
                ]
        raise NoForm("its sizes are open")

    def _operator(
        self, kind: str, inputs: Sequence[Tensor | None], results: Sequence[TensorInfo], **attributes: Any
    ) -> Sequence[Tensor]:
        node = Node(kind, OPSET, attributes, tuple(tensor is not None for tensor in inputs), len(results))
        return self.graph.apply_all(layers.Deferred(operator=node, results=tuple(results)), *filter(None, inputs))

    def _sizes(self, sizes: Sequence[int]) -> Tensor:
        if not any(isinstance(size, Dim) for size in sizes):
            return self.graph.constant(np.array(sizes, np.int64))
        return self.graph.apply(layers.Concat(axis=0), *map(self._size, sizes))

    def _size(self, size: int) -> Tensor:
        """As int64 `[1]`."""
        if not isinstance(size, Dim):
            return self.graph.constant(np.array([size], np.int64))
        if size not in self._computed:
            self._computed[size] = self._read(size) if size in self._places else self._sum(size)
        return self._computed[size]

    def _read(self, size: int) -> Tensor:
        x, place, is_entry = self._places[size]
        if is_entry:
            x = self.graph.apply(
                layers.Cast(dtype=np.dtype(np.int64)), self.graph.apply(layers.Reshape(shape=(-1,)), x)
            )
        return self.graph.apply(
            layers.Gather(), x if is_entry else self.graph.apply(layers.ShapeOf(), x), self._size(place)
        )

    def _sum(self, size: Dim) -> Tensor:
        terms = []
        for monomial, factor in size.terms.items():
            factors = [*map(self._atom, monomial), *([self._size(factor)] if factor != 1 or not monomial else [])]
            terms.append(functools.reduce(functools.partial(self._binary, "mul"), factors))
        return functools.reduce(functools.partial(self._binary, "add"), terms)

    def _atom(self, atom: Atom) -> Tensor:
        if (alone := Dim({(atom,): 1})) in self._places:
            return self._size(alone)
        for size in self._places:  # a subgraph may see only a multiple of it, or a padded length
            if isinstance(size, Dim) and size.terms.keys() - {()} == {(atom,)}:
                shifted = self._binary("sub", self._size(size), self._size(size.terms.get((), 0)))
                return self._binary("div", shifted, self._size(size.terms[atom,]))
        if isinstance(atom, Symbol):
            raise NoForm("no tensor shows one of its sizes")
        a, b = (self._size(from_terms(argument)) for argument in atom.arguments)
        return self._binary(_OPERATIONS[atom.op], a, b)

    def _binary(self, op: BinaryOp, a: Tensor, b: Tensor) -> Tensor:
        return self.graph.apply(layers.Elementwise(op=op), a, b)
