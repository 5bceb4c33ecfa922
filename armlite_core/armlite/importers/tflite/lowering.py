"""How one operator becomes layers: the registry of lowering functions, and what each is given to work with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import Struct

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.errors import ArmliteError, SizesWanted, require
from armlite.graph import Graph
from armlite.layers.checks import require_indices
from armlite.layers.deferred import Operator
from armlite.layers.numerics import NO_CLAMP, Clamp
from armlite.layers.shapes import size_tensor
from armlite.sizes import Dim, agree
from armlite.tensor import MAX_RANK, Array, Quantization, Shape, Tensor, TensorInfo

Lowering = Callable[["Call"], Tensor | Sequence[Tensor]]
StartingState = Callable[[dict[str, Any]], Array | None]
PluginLowering = Callable[[Graph, Sequence[Tensor | None], bytes, Sequence[TensorInfo]], Sequence[Tensor]]

CLAMPS: dict[int, Clamp] = {0: NO_CLAMP, 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
TANH = 4


class Rule(Struct, frozen=True):
    lower: Lowering
    options: str | None = None
    """The operator's table in `schema.OPTIONS`."""
    updates: tuple[int, ...] = ()
    """The inputs that it writes to. `lower` returns their new values after the outputs."""
    region: str | None = None
    """The option that names a subgraph which combines two values. Its meaning comes as the option "combination"."""
    state: StartingState | None = None
    """From the options to the start of a value that it keeps between runs, if any: a last input, and a last output."""


BUILTIN_RULES: dict[str, Rule] = {}
CUSTOM_RULES: dict[str, Rule] = {}


def lowers(
    *kinds: str,
    options: str | None = None,
    updates: tuple[int, ...] = (),
    region: str | None = None,
    state: StartingState | None = None,
    custom: bool = False,
) -> Callable[[Lowering], Lowering]:
    """Register the function that lowers these operators."""

    def register(lower: Lowering) -> Lowering:
        rule = Rule(lower, options, updates, region, state)
        (CUSTOM_RULES if custom else BUILTIN_RULES).update(dict.fromkeys(kinds, rule))
        return lower

    return register


@dataclass(eq=False)
class Node(Operator):
    """An operator, with all that its lowering needs from the file."""

    kind: str
    rule: Rule
    options: dict[str, Any]
    present: tuple[bool, ...]
    """Which of the file's inputs are given."""
    outputs: tuple[TensorInfo, ...]
    """The type and quantisation of each output, then of each input that it updates."""
    intermediates: tuple[Quantization | None, ...] = ()
    custom_options: bytes = field(default=b"", repr=False)
    input_shapes: tuple[Shape | None, ...] = ()
    """As the file declares them, for the inputs that are given."""
    output_shapes: tuple[Shape | None, ...] = ()

    def lower(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        given = iter(inputs)
        call = Call(self, graph, [next(given) if present else None for present in self.present])
        lowered = self.rule.lower(call)
        results = [lowered] if isinstance(lowered, Tensor) else lowered
        require(len(results) == len(self.outputs), f"it gives {len(results)} outputs, not {len(self.outputs)}")
        return [conform(graph, result, declared) for result, declared in zip(results, self.outputs)]


def conform(graph: Graph, tensor: Tensor, declared: TensorInfo) -> Tensor:
    """Read stored values with the declared quantisation, as operators that only copy bytes do."""
    if tensor.dtype != declared.dtype:
        raise ArmliteError(f"it gives {tensor.dtype}, but the file declares {declared.dtype}")
    if tensor.info.quantization == declared.quantization:
        return tensor
    return graph.apply(layers.Bitcast(dtype=declared.dtype, quantization=declared.quantization), tensor)


class Call:
    """An operator that is being lowered: `call[i]` is an input, and the methods add layers."""

    def __init__(self, node: Node, graph: Graph, inputs: Sequence[Tensor | None]) -> None:
        self.node, self.graph, self.inputs = node, graph, inputs
        self.kind = node.kind
        self.options = node.options
        self.output = node.outputs[0]

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise ArmliteError(f"input {index} is missing")
        return tensor

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def all_inputs(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.inputs) or 1)]

    def declared_outputs(self) -> list[TensorInfo]:
        """The outputs with the file's shapes. Those hold only as long as the inputs have the file's shapes too."""
        node = self.node
        hold = all(
            shape is None or (len(shape) == x.info.rank and all(a is None or a == b for a, b in zip(shape, x.shape)))
            for x, shape in zip(filter(None, self.inputs), node.input_shapes)
        )
        return [
            TensorInfo(shape, info.dtype, info.quantization) if hold and shape is not None else info
            for info, shape in zip(node.outputs, node.output_shapes)
        ]

    def integers(self, index: int, count: int | None = None) -> list[int]:
        """An input that holds a few axes or steps. The operator waits until it is a constant."""
        self._require_few(index, count)
        return [int(value) for value in self[index].contents.ravel()]

    def positions(self, index: int, count: int | None = None) -> list[int]:
        """As `integers`, for a caller that can take open sizes."""
        self._require_few(index, count)
        return self[index].as_sizes

    def sizes_or_rest(self, index: int, count: int | None = None) -> list[int]:
        """An input that holds sizes, in which -1 stands for what is left."""
        return [-1 if size < 0 and agree(size, -1) else size for size in self.positions(index, count)]

    def sizes(self, index: int, count: int | None = None) -> list[int]:
        """An input that holds a shape."""
        sizes = self.positions(index, count)
        require(len(sizes) <= MAX_RANK and all(n >= 0 for n in sizes), f"input {index} is no shape: {sizes[:9]}")
        return sizes

    def size_in(self, tensor: Tensor) -> int:
        """The one integer in a tensor that this operator has made."""
        if tensor.value is None and self.graph.tracer:
            (tensor,) = self.graph.tracer.revealed(self.graph, [tensor], SizesWanted("", tensor)) or [tensor]
        return tensor.as_sizes[0]

    def _require_few(self, index: int, count: int | None) -> None:
        info = self[index].info
        require_indices(info.replace(quantization=None), f"input {index}")
        size = int(info.size)
        require(size <= 1 << 16 and count in (None, size), f"input {index} holds {size} values, not {count or 'a few'}")

    def scalar(self, index: int) -> Tensor:
        return self.reshape(self[index], ())

    def constant(self, value: Array | float | Sequence[float], dtype: Any) -> Tensor:
        """A single number may be an open size."""
        if isinstance(value, Dim):
            return size_tensor(self.graph, [value], (), dtype)
        return self.graph.constant(np.asarray(value).astype(dtype))

    def apply(self, descriptor: Descriptor, *inputs: Tensor | None) -> Tensor:
        """Add a layer, leaving out the inputs that are `None`."""
        return self.graph.apply(descriptor, *(tensor for tensor in inputs if tensor is not None))

    def finish(self, descriptor: Descriptor, *inputs: Tensor | None) -> Tensor:
        """Add a layer that computes in the declared output's type and quantisation."""
        return self.graph.apply(descriptor, *(tensor for tensor in inputs if tensor is not None), output=self.output)

    def binary(self, op: Any, a: Tensor, b: Tensor | float) -> Tensor:
        return self.apply(layers.Elementwise(op=op), a, b if isinstance(b, Tensor) else self.constant(b, a.dtype))

    def within(self, x: Tensor, low: int, high: int) -> Tensor:
        """Integers, clamped to bounds that may be open."""
        if isinstance(low, Dim) or isinstance(high, Dim):
            return self.binary("minimum", self.binary("maximum", x, low), high)
        return self.apply(layers.Unary(op="clamp", alpha=low, beta=high), x)

    def reshape(self, x: Tensor, shape: Sequence[int | None]) -> Tensor:
        """One size may be -1, or `None` for the same."""
        if list(shape).count(None) + list(shape).count(-1) > 1:
            _ = x.info.sizes
        if tuple(shape) == x.shape and x.info.is_static:
            return x
        return self.apply(layers.Reshape(shape=tuple(-1 if size is None else size for size in shape)), x)

    def transpose(self, x: Tensor, *permutation: int) -> Tensor:
        return self.apply(layers.Transpose(permutation=permutation), x)

    def cut(self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """A slice along one axis."""
        slices = [(start, stop, step) if index == axis else (None, None, 1) for index in range(x.info.rank)]
        return self.apply(layers.Slice(slices=tuple(slices)), x)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return self.plain(x) if x.dtype == dtype else self.apply(layers.Cast(dtype=dtype), self.plain(x))

    def plain(self, x: Tensor) -> Tensor:
        """The stored values, without their quantisation."""
        return self.apply(layers.Bitcast(dtype=x.dtype), x) if x.info.quantization else x

    def like(self, x: Tensor, other: Tensor) -> Tensor:
        """The stored values, read with another tensor's quantisation."""
        return conform(self.graph, x, other.info)

    def real(self, x: Tensor) -> Tensor:
        """Floats for a quantised tensor. A constant is converted at once."""
        if not x.info.quantization:
            return x
        if x.value is not None:
            return self.graph.constant(layers.numerics.to_real(x.value, x.info), name=x.name)
        return self.apply(layers.Dequantize(), x)

    def stored(self, x: Tensor, declared: TensorInfo | None = None) -> Tensor:
        """Real or quantised values, brought to the declared quantisation: by default the output's."""
        declared = declared or self.output
        if declared.quantization is None or (x.dtype, x.info.quantization) == (declared.dtype, declared.quantization):
            return x
        return self.apply(layers.Quantize(dtype=declared.dtype, quantization=declared.quantization), x)

    @property
    def clamp(self) -> Clamp:
        """The fused activation of an operator that takes only the clamping ones."""
        activation = self.options.get("fused_activation_function", 0)
        require(activation in CLAMPS, f"the fused activation number {activation} is not supported here")
        return CLAMPS[activation]

    def activate(self, x: Tensor) -> Tensor:
        """Apply the fused activation as a layer of its own."""
        if self.options["fused_activation_function"] == TANH:
            return self.apply(layers.Unary(op="tanh"), x)
        low, high = self.clamp
        return x if (low, high) == NO_CLAMP else self.apply(layers.Unary(op="clamp", alpha=low, beta=high), x)
