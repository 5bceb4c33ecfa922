"""What a lowering writes with: shorthand for adding layers to a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from armlite import layers
from armlite.errors import ArmliteError, NotYetKnown, SizesWanted, require
from armlite.graph import Graph
from armlite.importers.onnx.registry import NEWEST_OPSET
from armlite.layers.checks import axis_index, axis_indices, require_indices
from armlite.layers.elementwise import BinaryOp
from armlite.layers.shapes import size_tensor
from armlite.layers.unary import UnaryOp
from armlite.sizes import Dim
from armlite.tensor import Array, Shape, Tensor, TensorInfo

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Operand = Tensor | Array | float
AddNode = Callable[[Graph, str, int, Sequence[Tensor | None], Mapping[str, Any], int], Sequence[Tensor]]


@dataclass
class Builder:
    """Numbers and arrays that meet a tensor take its type. A step that would change nothing adds no layer."""

    graph: Graph
    kind: str
    opset: int
    outputs: int
    """How many outputs the node has."""
    add_node: AddNode
    expected: Sequence[Shape | None] = ()

    def expect(self, *shapes: Sequence[int | None]) -> None:
        """State the outputs' shapes, as far as they are certain, in case the operator has to be deferred."""
        self.expected = [tuple(shape) for shape in shapes]

    def apply(self, descriptor: layers.Descriptor, *inputs: Tensor | None, output: TensorInfo | None = None) -> Tensor:
        return self.graph.apply(descriptor, *filter(None, inputs), output=output)

    def onnx(self, kind: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """Add another operator, in its newest version. If it has to wait, it does so alone."""
        return self.add_node(self.graph, kind, NEWEST_OPSET, inputs, attributes, 1)[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        if isinstance(value, Dim):
            return self.from_sizes([value], (), dtype)
        if isinstance(value, int | float) and np.dtype(dtype).kind in "iu":
            bounds = np.iinfo(np.dtype(dtype).name)
            require(bounds.min <= value <= bounds.max, f"the type {bounds.dtype} cannot hold {value}")
        with np.errstate(over="ignore", invalid="ignore"):
            return self.graph.constant(np.asarray(value, dtype))

    def from_sizes(
        self, sizes: Sequence[int], shape: Sequence[int] | None = None, dtype: DTypeLike = np.int64
    ) -> Tensor:
        """A tensor of sizes, any of which may be open."""
        return self.cast(size_tensor(self.graph, sizes, shape), dtype)

    def size_in(self, x: Tensor) -> int:
        """The one integer in a tensor that this lowering has computed, as a size."""
        try:
            return one_size(x)
        except SizesWanted as lack:
            if not (read := self.graph.tracer and self.graph.tracer.revealed(self.graph, [x], lack)):
                raise
            return one_size(read[0])

    def unary(self, op: UnaryOp, x: Tensor, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
        return self.apply(layers.Unary(op=op, alpha=alpha, beta=beta), x)

    def binary(self, op: BinaryOp, a: Operand, b: Operand) -> Tensor:
        return self.apply(layers.Elementwise(op=op), *self._alike(a, b))

    def add(self, a: Operand, b: Operand | None) -> Tensor:
        return self._alike(a)[0] if b is None else self.binary("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("sub", a, b)

    def mul(self, a: Tensor, b: Operand) -> Tensor:
        return a if isinstance(b, int | float) and b == 1 else self.binary("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("div", a, b)

    def clamp(self, x: Tensor, low: int, high: int) -> Tensor:
        """Between two sizes."""
        if x.dtype.kind == "f" and Dim not in (type(low), type(high)):
            return self.unary("clamp", x, low, high)
        return self.binary("minimum", self.binary("maximum", x, low), high)

    def select(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        return self.apply(layers.Select(), condition, *self._alike(a, b))

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return x if x.dtype == dtype else self.apply(layers.Cast(dtype=np.dtype(dtype)), x)

    def convert(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """A cast that the model asks for. Arithmetic looks through the last cast to float16, so one precedes that."""
        if x.dtype == np.float32 and np.dtype(dtype) == np.float16:
            x = self.cast(self.cast(x, dtype), x.dtype)
        return self.cast(x, dtype)

    def reduce(self, op: Any, x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
        return self.apply(layers.Reduce(op=op, axes=axis_indices(axes, x.info.rank), keep_dims=keep), x)

    def gather(self, x: Tensor, indices: Tensor | ArrayLike, axis: int = 0) -> Tensor:
        return self.apply(
            layers.Gather(axis=axis), x, indices if isinstance(indices, Tensor) else self.constant(indices)
        )

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.apply(layers.Concat(axis=axis), *parts)

    def split(self, x: Tensor, parts: int | Sequence[int], axis: int) -> tuple[Tensor, ...]:
        return self.graph.apply_all(layers.Split(axis=axis, parts=parts if isinstance(parts, int) else tuple(parts)), x)

    def slice(self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        cuts: list[tuple[int | None, int | None, int]] = [(None, None, 1)] * x.info.rank
        cuts[axis_index(axis, x.info.rank)] = (start, stop, step)
        return self.apply(layers.Slice(slices=tuple(cuts)), x)

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.apply(layers.Broadcast(shape=tuple(shape)), x)

    def transpose(self, x: Tensor, permutation: Iterable[int]) -> Tensor:
        order = tuple(permutation)
        return x if order == tuple(range(x.info.rank)) else self.apply(layers.Transpose(permutation=order), x)

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        order = list(range(x.info.rank))
        order.insert(axis_index(target, x.info.rank), order.pop(axis_index(source, x.info.rank)))
        return self.transpose(x, order)

    def reshape(self, x: Tensor, shape: Sequence[int | None]) -> Tensor:
        """One size may be `None` or -1, for whatever is left."""
        sizes = tuple(-1 if size is None else size for size in shape)
        if None in shape and (sizes.count(-1) > 1 or 0 in sizes):
            raise NotYetKnown(f"the shape {tuple(shape)} is not fully known")
        return x if x.shape == sizes else self.apply(layers.Reshape(shape=sizes), x)

    def unsqueeze(self, x: Tensor, *axes: int) -> Tensor:
        return self.onnx("Unsqueeze", x, self.constant(axes)) if axes else x

    def squeeze(self, x: Tensor, *axes: int) -> Tensor:
        return self.onnx("Squeeze", x, self.constant(axes)) if axes else x

    def positions(self, x: Tensor, axis: int) -> Tensor:
        """0, 1, 2... for each index on an axis of `x`, shaped to broadcast against it."""
        count = self.onnx("Gather", self.onnx("Shape", x), self.constant(axis))
        return self.along(self.count_to(count), axis, x.info.rank)

    def count_to(self, limit: Tensor | int) -> Tensor:
        end = limit if isinstance(limit, Tensor) else self.constant(limit)
        return self.apply(layers.Range(), self.constant(0), end, self.constant(1))

    def steps(self, count: int, step: int, first: int, axis: int, rank: int) -> Tensor:
        """`first`, `first + step` and so on, shaped to broadcast along an axis."""
        return self.along(self.add(self.mul(self.count_to(count), step), first or None), axis, rank)

    def along(self, vector: Tensor, axis: int, rank: int) -> Tensor:
        """A vector, shaped to broadcast along one axis of a tensor of this rank."""
        require(vector.info.rank <= 1, f"expected a vector, not {vector.info}")
        return self.reshape(vector, [*(vector.shape or [1]), *[1] * (rank - 1 - axis_index(axis, rank))])

    def _alike(self, *operands: Operand) -> list[Tensor]:
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Tensor))
        return [operand if isinstance(operand, Tensor) else self.constant(operand, dtype) for operand in operands]


def integers(tensor: Tensor) -> list[int]:
    """The contents of a tensor of axes or the like."""
    require_indices(tensor.info, repr(tensor.name))
    require(tensor.info.rank <= 1 and tensor.contents.size <= 1 << 16, f"expected a short list, not {tensor.info}")
    values: list[int] = tensor.contents.ravel().tolist()
    return values


def sizes_in(tensor: Tensor) -> list[int]:
    """The same, for a lowering that can take open sizes among them."""
    require_indices(tensor.info, repr(tensor.name))
    require(tensor.info.rank <= 1 and int(tensor.info.size) <= 1 << 16, f"expected a short list, not {tensor.info}")
    return tensor.as_sizes


def counted(tensor: Tensor, count: int, what: str) -> list[int]:
    """Sizes, of which there must be this many."""
    values = sizes_in(tensor)
    require(len(values) == count, f"needs {count} {what}, not {values}")
    return values


def one_size(tensor: Tensor) -> int:
    require_indices(tensor.info, repr(tensor.name))
    require(tensor.info.admits((1,) * tensor.info.rank), f"{tensor.name!r} must hold one number, not {tensor.info}")
    return tensor.as_sizes[0]


def number(tensor: Tensor) -> Any:
    """The contents of a tensor that holds one value."""
    if tensor.contents.size != 1 or tensor.dtype.kind == "c":
        raise ArmliteError(f"{tensor.name!r} must hold one real number, not {tensor.info}")
    return tensor.contents.item()


def integer(tensor: Tensor) -> int:
    require_indices(tensor.info, repr(tensor.name))
    return int(number(tensor))


def known(size: int | None) -> int:
    if size is None:
        raise NotYetKnown("a size is not known")
    return size


def unknown(rank: int | None) -> Shape:
    """The shape of which only the rank is known."""
    require(0 <= known(rank) <= 64, f"a tensor cannot have {rank} axes")
    return (None,) * known(rank)
