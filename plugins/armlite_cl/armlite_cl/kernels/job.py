"""A job: one layer, with the element-by-element layers that are fused into its stores."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from armlite import Tensor
from armlite.backends import Layer
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Kernel, Storage, Variants, c_type, ceil_div, literal, pack
from armlite_cl.kernels.pointwise import VIEWS, formula
from armlite_cl.kernels.target import Target
from armlite_cl.kernels.views import Strided, Walk

Store = Callable[[Code, str, Sequence[str]], None]
"""Finishes and writes neighbouring results, given the index of the first and the value of each."""


@dataclass(frozen=True)
class Job:
    layer: Layer
    followers: tuple[Layer, ...]
    target: Target
    storage: Storage

    def code(self) -> Code:
        return Code(self.target, self.storage)

    def store(self, code: Code, index: str, lanes: Sequence[str]) -> None:
        """Pass elements of the layer's output through the followers, and write what comes out."""
        index = code.let("uint", index, "index")
        tensor = self.layer.outputs[0]
        lanes = [code.let(c_type(tensor.dtype), lane) for lane in lanes]
        for layer in self.followers:
            lanes = apply(code, layer, index, len(lanes), {tensor: lanes})
            tensor = layer.outputs[0]
        write(tensor, code, index, lanes)

    def each(self, label: str, count: int, body: Callable[[Code, str], None]) -> Variants:
        """A launch of `count` work items that need nothing of each other. `body` is given the number of one."""
        code = self.code()
        item = code.let("uint", "get_global_id(0)", "item")
        code.line(f"if ({item} >= {count}) return;")
        body(code, item)
        kernel = code.kernel(label, count, 1, fixed=False)
        preferred = (128, 256, 64, 32, 8, 1) if self.target.large else (64, 128, 32, 256, 8, 1)
        sizes = [size for size in preferred if size <= self.target.largest_group]
        return {f"groups of {size}": functools.partial(_in_groups, kernel, size) for size in sizes}

    def each_output(self, label: str, width: int, compute: Callable[[Code, str], Sequence[str]]) -> Variants:
        """A work item for each `width` outputs. `compute` is given the index of the first, and gives their values."""

        def body(code: Code, item: str) -> None:
            index = code.let("uint", f"{item} * {width}", "first")
            self.store(code, index, compute(code, index))

        return self.each(label, self.layer.outputs[0].info.size // width, body)


def write(tensor: Tensor, code: Code, index: str, lanes: Sequence[str]) -> None:
    """A `Store` that adds nothing, once it is given its tensor."""
    code.line(code.write(tensor).store(index, pack(c_type(tensor.dtype), lanes), len(lanes)))


def apply(code: Code, layer: Layer, index: str, width: int, known: dict[Tensor, list[str]]) -> list[str]:
    """`width` outputs of an element-by-element layer. Inputs that are not `known` are read from memory."""
    output = layer.outputs[0].info
    sizes = layer.inputs[0].info.sizes if isinstance(layer.descriptor, VIEWS) else output.sizes
    operands = [known.get(tensor) or broadcast(code, tensor, sizes, index, width) for tensor in layer.inputs]
    ctype = c_type(output.dtype)
    return [code.let(ctype, f"({ctype})({formula(code, layer, lane)})") for lane in zip(*operands)]


def broadcast(code: Code, tensor: Tensor, sizes: Sequence[int], index: str, width: int) -> list[str]:
    """What a tensor holds for `width` neighbouring elements of a shape that it broadcasts to."""
    if tensor.value is not None and tensor.value.size == 1:
        return [code.let(c_type(tensor.dtype), literal(tensor.value.reshape(()), tensor.dtype))] * width
    return strided(code, tensor, Walk(sizes, indexing.broadcast_strides(tensor.info.sizes, sizes)), index, width)


def strided(code: Code, tensor: Tensor, walk: Walk, index: str, width: int) -> list[str]:
    """`width` elements from number `index` on, in a walk over the tensor."""
    return code.lanes(c_type(tensor.dtype), Strided(tensor, walk, code).load(index, width), width)


def _in_groups(kernel: Kernel, size: int) -> Kernel:
    return dataclasses.replace(kernel, groups=ceil_div(kernel.groups, size), group_size=size)
