"""Drawing a random network, with the values that flow through it."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite.descriptor import Descriptor
from armlite.layers import numerics
from armlite.network import Network
from armlite.tensor import Array, Quantization, Tensor, TensorInfo

# A format is the name of a NumPy type, with a "q" in front if it is quantised.
COMMON = ("float32", "qint8", "float32", "quint8")
REAL = (*COMMON, "qint8", "qint16", "float32", "float16")
NUMBERS = (*REAL, "int32", "int64", "uint8")
ANY = (*COMMON, "qint8", "qint16", "int32", "int64", "bool", "float16", "uint16", "complex64")

CHANNELS = (1, 3, 4, 5, 8, 16, 17, 24, 32, 33, 64, 70)
CLAMPS = (numerics.NO_CLAMP, numerics.NO_CLAMP, (0.0, math.inf), (0.0, 6.0), (-1.0, 1.0))
# The sizes of a large case's one long axis. They are odd, and past the powers of two at which buffers tend to end.
MANY = 1031
ROWS = 301

_FLAVOURS = ("ordinary",) * 7 + ("ties",) * 2 + ("extreme scales",) * 2 + ("empty",)
_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33, 70)
_SHORT = 24
_PLAIN_CASES = 15  # a convolution's five axes, in each of the commonest formats
_COMMONEST = ("float32", "qint8", "quint8")
_NON_FINITE = (math.nan, math.inf, -math.inf)
_AWKWARD = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 6.0, 1e-20, 20.0, -20.0, 90.0, -110.0, 3e9, -3e9)
_PROBE = TensorInfo((), np.int32, Quantization(2.0**-14), ranked=False)


class Draw:
    """The choices for case `index` of a series. It keeps each tensor's value, to fit output scales to them.

    A case with a negative index is a large one: one of its axes is long, and the others are kept short.
    """

    def __init__(self, series: str, index: int, attempt: int = 0) -> None:
        self.large = index < 0
        self._series = f"{series}/{attempt}" + ("/large" if self.large else "")
        self.index = index = ~index if self.large else index
        self.plain = self.large and index < _PLAIN_CASES
        """The first large cases keep to everyday choices, so that a refusal does not leave a long axis untried."""
        self._axes = 0
        """Among how many axes the long one was chosen, once it has been."""
        self._picks: Counter[str] = Counter()
        self.random = random.Random(f"{self._series}/{index}")
        self.rng = np.random.default_rng(self.random.getrandbits(64))
        self.network = Network()
        self.kept_axes: list[tuple[int, int]] = []
        self.values: dict[Tensor, Array] = {}
        self.edges: dict[Tensor, Array] = {}
        """For each input, a value made to hurt: the ends of its range, zeros, NaN and infinity."""
        self.flavour = "ordinary" if self.large else self.pick(*_FLAVOURS)

    def pick(self, *options: Any) -> Any:
        """Deals from a shuffled deck, a card for each case, so that a few cases already show every option."""
        deck = repr(options)
        self._picks[deck] += 1
        turn, card = divmod(self.index, len(options))
        return random.Random(f"{self._series}/{deck}/{self._picks[deck]}/{turn}").sample(options, len(options))[card]

    def one_in(self, count: int) -> bool:
        return bool(self.pick(True, *(False,) * (count - 1)))

    def sweep(self, ops: Sequence[Any], formats: Sequence[str]) -> tuple[Any, str]:
        """Every operator in turn, each time round with the next format."""
        turn, position = divmod(self.index, len(ops))
        return ops[position], formats[(position + turn) % len(formats)]

    def enlarged(self, sizes: Sequence[int], long: Sequence[int]) -> tuple[int, ...]:
        """The sizes as they are or, in a large case, with each in turn replaced by its counterpart in `long`."""
        if not self.large:
            return tuple(sizes)
        self._axes = len(sizes)
        chosen = self.index % len(sizes)
        return tuple(long[axis] if axis == chosen else min(size, _SHORT) for axis, size in enumerate(sizes))

    def form(self, formats: Sequence[str]) -> str:
        """One of the formats. Large cases first try each of their long axes with each of the commonest."""
        turn = self.index // self._axes if self._axes else len(_COMMONEST)
        return _COMMONEST[turn] if turn < len(_COMMONEST) else str(self.pick(*formats))

    def shape(self, least_rank: int = 0, most_rank: int = 5, elements: int = 4000) -> tuple[int, ...]:
        """Any shape. The first that a large case draws has its long axis, unless it has to be tiny."""
        if self.large and not self._axes and elements > 100:
            rank = min(max(self.pick(1, 2, 2, 3, 4), least_rank), most_rank)
            return self.enlarged(self.random.choices((1, 2, 3), k=rank), [self.pick(MANY, 4 * MANY)] * rank)
        ranks = [rank for rank in (0, 1, 2, 2, 3, 3, 4, 4, 4, 5, 6, 7, 8) if least_rank <= rank <= most_rank]
        sizes = [self.random.choice(_SIZES) for _ in range(self.pick(*ranks))]
        elements *= 16 if self.one_in(7) else 1  # enough work to be shared among threads
        while math.prod(sizes) > elements:
            axis = self.random.randrange(len(sizes))
            sizes[axis] = (sizes[axis] + 1) // 2
        if sizes and self.flavour == "empty":
            sizes[self.random.randrange(len(sizes))] = 0
        return tuple(sizes)

    def batch(self) -> int:
        return 0 if self.flavour == "empty" else int(self.pick(1, 1, 1, 2, 3))

    def axis(self, rank: int) -> int:
        return -1 if self.one_in(3) else self.random.randrange(-rank, rank)

    def narrowed(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A shape that broadcasts to the one given."""
        some = tuple(self.random.choice((size, 1)) for size in shape)
        return [tuple(shape), tuple(shape[-1:]), (), some, some[1:]][int(self.pick(0, 0, 1, 1, 2, 3, 3, 4))]

    def scale(self, natural: float) -> float:
        if self.flavour == "ties":  # with powers of two, many results fall halfway between steps
            return float(2.0 ** round(math.log2(natural)))
        if self.flavour == "extreme scales" and self.random.random() < 0.4:
            return self.random.choice((1e-35, 1e-35, 1e-12, 1e12))
        return natural

    def info(self, shape: Sequence[int], form: str) -> TensorInfo:
        if not form.startswith("q"):
            return TensorInfo(shape, form)
        bounds = np.iinfo(form[1:])
        levels, middle = bounds.max - bounds.min, (bounds.min + bounds.max + 1) // 2
        zero_points = [middle, middle + self.random.randint(-60, 60), middle + self.random.randint(-60, 60)]
        zero_point = self.random.choice([*zero_points, bounds.min, bounds.max] if bounds.bits == 8 else [0, 0, 9])
        return TensorInfo(shape, form[1:], Quantization(self.scale(self.random.uniform(3, 9) / levels), zero_point))

    def fill(self, info: TensorInfo, spread: float = 1.5) -> Array:
        """Ordinary values."""
        if info.dtype.kind in "fc":
            real, imaginary = self.rng.standard_normal((2, *info.sizes)) * spread
            return np.asarray(real + 1j * imaginary if info.dtype.kind == "c" else real, info.dtype)
        if info.dtype.kind == "b":
            return np.asarray(self.rng.random(info.sizes) < 0.5)
        bounds = np.iinfo(info.dtype)
        whole = info.quantization or info.dtype.itemsize == 1
        low, high = (bounds.min, bounds.max) if whole else (max(bounds.min, -40), 40)
        return np.asarray(self.rng.integers(low, high, info.sizes, info.dtype, endpoint=True))

    def input(self, info: TensorInfo, value: Array | None = None, edges: Array | None = None) -> Tensor:
        tensor = self.network.input(f"x{len(self.network.inputs)}", info)
        self.values[tensor] = self.fill(info) if value is None else value
        self.edges[tensor] = self._edges(info) if edges is None else edges
        return tensor

    def tensor(self, form: str, least_rank: int = 0, most_rank: int = 5) -> Tensor:
        """An input of any shape."""
        return self.input(self.info(self.shape(least_rank, most_rank), form))

    def pointwise(self, info: TensorInfo) -> Tensor:
        """An input whose elements do not meet each other, so that half of them can be awkward."""
        edges = self._edges(info)
        if info.dtype.kind == "f":
            with np.errstate(over="ignore"):
                awkward = self.rng.choice(_AWKWARD + _NON_FINITE, info.sizes).astype(info.dtype)
            edges = np.where(self.rng.random(info.sizes) < 0.5, awkward, edges)
        return self.input(info, edges=edges)

    def constant(self, info: TensorInfo, value: Array | None = None) -> Tensor:
        return self.network.constant(self.fill(info) if value is None else value, info.quantization)

    def operand(self, info: TensorInfo) -> Tensor:
        """A constant or a further input."""
        return self.constant(info) if self.one_in(3) else self.input(info)

    def value(self, tensor: Tensor) -> Array:
        return self.values[tensor] if tensor.value is None else tensor.value

    def add(self, descriptor: Descriptor, *inputs: Tensor, output: TensorInfo | None = None) -> tuple[Tensor, ...]:
        results = self.network.apply_all(descriptor, *inputs, outputs=None if output is None else [output])
        self.values.update(zip(results, self.network.layers[-1].evaluate(*map(self.value, inputs))))
        return results

    def rescaled(self, descriptor: Descriptor, *inputs: Tensor, dtype: Any = None) -> Tensor:
        """Add a layer whose output, if the input is quantised, has a scale that suits its values."""
        if not inputs[0].info.quantization:
            return self.add(descriptor, *inputs)[0]
        (probe,) = self.add(descriptor, *inputs, output=_PROBE)
        self.network.truncate(len(self.network.layers) - 1)
        steps = self.values.pop(probe).astype(np.float64)
        dtype = inputs[0].dtype if dtype is None else dtype
        quantization = self.fitted(steps[np.abs(steps) < 2**31 - 1] * _PROBE.scale, dtype)
        return self.add(descriptor, *inputs, output=TensorInfo((), dtype, quantization, ranked=False))[0]

    def fitted(self, real: Array, dtype: Any) -> Quantization:
        """A quantisation under which the values spread over the type's range, and a few saturate."""
        low, high = np.percentile(real, (1, 99)) if real.size else (-1.0, 1.0)
        low, high = (min(low, 0.0), max(high, 0.0)) if max(-low, high) > 1e-9 else (-1.0, 1.0)
        bounds = np.iinfo(dtype)
        if bounds.bits > 8:
            return Quantization(self.scale(max(-low, high) * self.random.uniform(1, 1.3) / bounds.max))
        scale = (high - low) * self.random.uniform(1, 1.3) / 255
        spare = 255 - (high - low) / scale
        return Quantization(self.scale(scale), bounds.min + round(-low / scale + self.random.uniform(0, spare)))

    def _edges(self, info: TensorInfo) -> Array:
        values = self.fill(info)
        if info.dtype.kind == "f" and values.size:  # so few that most results stay finite, and worth comparing
            for special in self.random.sample(_NON_FINITE, self.random.randint(1, 3)):
                values.flat[self.random.randrange(values.size)] = special
        elif info.dtype.kind in "iu":
            bounds = np.iinfo(info.dtype)
            ends = np.array([bounds.min, bounds.max, info.zero_point, max(bounds.min, -1), 1], info.dtype)
            chosen = self.rng.choice(ends[: self.random.choice((1, 2, 5, 5))], info.sizes)
            values = np.where(self.rng.random(info.sizes) < 0.7, chosen, values)
        return values


def format_of(tensor: Tensor) -> str:
    return ("q" if tensor.info.quantization else "") + tensor.dtype.name
