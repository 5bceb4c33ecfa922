"""A network with its axes left open, and inputs of many sizes for it."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from armlite.errors import ArmliteError
from armlite.graph import Graph
from armlite.planning.tracing import Axis, require_sound, traced
from armlite.sizes import Misfit, RunSizes, Symbol, hint, symbols_in
from armlite.tensor import Array, TensorInfo
from armlite.testing.draw import Draw

Arrays = Mapping[str, Array]

_AROUND_TILES = (2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129)
_DRAWN_SIZES = 8
_MOST_MISFITS = 2
_MODEST_BYTES = 1 << 18
_VARIED = 64
"""An array of this many values has enough of them to draw another from."""


class Opening:
    """Traces a network for inputs like `arrays`. `prepare` is what is done to the result before a backend sees it.

    The axes in `kept` stay as they are.
    """

    def __init__(
        self,
        network: Graph,
        arrays: Arrays,
        prepare: Callable[[Graph], Graph],
        series: str,
        kept: Collection[Axis] = (),
    ) -> None:
        self._kept = kept
        self._network, self._arrays, self._prepare = network, arrays, prepare
        self._random, self._draw = random.Random(series), Draw(series, 0)

    def opened(self, axes: Collection[Axis]) -> Graph | None:
        """`None` if no model would be compiled with these axes open."""
        shapes = tuple(self._arrays[name].shape for name in self._network.inputs)
        try:
            graph = self._prepare(traced(self._network, shapes, {axis: axis for axis in axes}, {}))
            require_sound(graph)
        except ArmliteError:  # no fault of the backend's, which would get a plan for each shape
            return None
        return graph if any(layer.is_open for layer in graph.layers) else None

    def widest(self, taken: Callable[[Graph], int]) -> Graph | None:
        """Open axes in a random order, each unless fewer open layers are then `taken`. At times, stop early."""
        ties = self._tied_axes()
        axes: set[Axis] = set()
        most = 1 if (graph := self.opened(axes)) is None else max(taken(graph), 1)
        for more in self._random.sample(ties, len(ties)):
            if (wider := self.opened(sorted(axes | more))) and (count := taken(wider)) >= most:
                axes, most = axes | more, count
                if self._random.random() < 0.15:
                    break
        return self.opened(sorted(axes))  # afresh, as asking a backend can leave guards

    def inputs(self, graph: Graph) -> Iterator[tuple[str, Arrays]]:
        """Inputs of other sizes, with a label for each. Nearly all suit the guards that the graph has by now."""
        seen, misfits = {tuple(array.shape for array in self._arrays.values())}, 0
        for values, fits in self._sizes(graph):
            shapes = tuple(RunSizes(values=values).of(tensor.info.sizes) for tensor in graph.inputs.values())
            if shapes in seen or any(size < 0 for shape in shapes for size in shape):
                continue
            seen.add(shapes)
            misfits += not fits
            if fits or misfits <= _MOST_MISFITS:
                arrays = {name: self._resized(name, shape) for name, shape in zip(graph.inputs, shapes)}
                yield f"inputs of the shapes {', '.join(str(list(shape)) for shape in shapes)}", arrays

    def _tied_axes(self) -> list[set[Axis]]:
        """The sets of axes that can only change together."""
        shapes = [tensor.shape for tensor in self._network.inputs.values()]
        axes = [(index, axis) for index, shape in enumerate(shapes) for axis in range(len(shape))]
        axes = [axis for axis in axes if axis not in self._kept]
        if (whole := self.opened(axes)) is None:
            return [{axis} for axis in axes]
        shapes = [tensor.shape for tensor in whole.inputs.values()]
        tied: dict[Symbol, set[Axis]] = {}
        for index, axis in axes:
            for symbol in sorted(symbols_in(shapes[index][axis])):
                tied.setdefault(symbol, set()).add((index, axis))
        return list(tied.values())

    def _sizes(self, graph: Graph) -> Iterator[tuple[dict[Symbol, int], bool]]:
        """All symbols at 1, each in turn at 0 and at 1, and then sizes on either side of the usual tiles."""
        symbols = sorted(symbols_in(tuple(tensor.shape for tensor in graph.inputs.values())))
        wishes = [dict.fromkeys(symbols, 1), *({symbol: size} for symbol in symbols for size in (0, 1))]
        for _ in range(_DRAWN_SIZES):
            wishes.append({s: self._random.choice(_AROUND_TILES) for s in self._random.sample(symbols, len(symbols))})
        self._random.shuffle(wishes)
        extents = [tensor.info.extent for layer in graph.layers for tensor in layer.inputs + layer.outputs]
        extents += (tensor.info.extent for tensor in graph.inputs.values())  # a layer may read only its sizes
        extents = [extent for extent in extents if symbols_in(extent) <= set(symbols)]
        room = max(_MODEST_BYTES, 2 * max(map(hint, extents), default=0))
        for wish in wishes:
            values = {symbol: symbol.hint for symbol in symbols}
            for symbol, size in wish.items():
                tried = values | {symbol: size}
                if max(RunSizes(values=tried).of(tuple(extents)), default=0) > room:
                    continue
                if _fits(graph, tried):
                    values = tried
                else:
                    yield tried, False
            yield values, True

    def _resized(self, name: str, shape: tuple[int, ...]) -> Array:
        array, rng = self._arrays[name], self._draw.rng
        info = TensorInfo(shape, array.dtype, self._network.inputs[name].info.quantization)
        if array.shape == shape:
            return array
        if array.size and array.dtype.kind == "i" and array.itemsize >= 4 and not info.quantization:
            # These may be indices, whose range differs along an axis that stays as it is.
            picks = (
                np.arange(old) if old == new else rng.integers(old, size=new) for old, new in zip(array.shape, shape)
            )
            return np.asarray(array[np.ix_(*picks)])
        if array.size < _VARIED:
            return self._draw.fill(info)
        drawn = rng.choice(array.ravel(), shape)
        if array.dtype.kind == "f" and len(np.unique(array)) == array.size:  # ties would be decided by rounding
            return np.asarray(drawn * rng.uniform(0.9, 1, shape), array.dtype)
        return drawn


def open_axes(network: Graph) -> list[Axis]:
    shapes = [tensor.shape for tensor in network.inputs.values()]
    return [(index, axis) for index, shape in enumerate(shapes) for axis, size in enumerate(shape) if size is None]


def _fits(graph: Graph, values: dict[Symbol, int]) -> bool:
    run = RunSizes(values=values)
    try:
        graph.sizes_for(run.of(tensor.info.sizes) for tensor in graph.inputs.values()).check()
    except Misfit:
        return False
    return True
