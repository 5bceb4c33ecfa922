"""Jumps between steps, and the values and sizes that are handed across them."""

from __future__ import annotations

from collections.abc import Sequence

from armlite import Tensor
from armlite.backends import Layer
from armlite_cpu.control.kernels import Always, Unless, WriteNumbers
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.ir.types import I64
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.scheduling.addresses import Address, Argument
from armlite_cpu.scheduling.operations import Operation, marker, single_call


class Flow:
    """Adds the steps that steer one layer."""

    def __init__(self, lowering: Lowering, layer: Layer) -> None:
        self.lowering, self.layer = lowering, layer

    def label(self) -> Operation:
        """A step with nothing to do, which can be jumped to."""
        return marker(self.layer, "branch")

    def place(self, label: Operation) -> None:
        self.lowering.operations.append(label)

    def jump_unless(self, flag: Address, label: Operation) -> None:
        self.step(Unless(), flag).jump = label

    def jump(self, label: Operation) -> None:
        self.step(Always()).jump = label

    def step(self, kernel: Kernel, *arguments: Argument) -> Operation:
        self.place(operation := single_call(self.layer, "branch", kernel, *arguments))
        return operation

    def write(self, address: Address, *numbers: int) -> None:
        """Store int64s."""
        self.step(WriteNumbers(I64, len(numbers)), address, *numbers)

    def assign(self, tensors: Sequence[Tensor], values: Sequence[Address], like: Sequence[Tensor]) -> None:
        """Give the tensors new values all at once: a value may lie in any of them. Their sizes are those of `like`."""
        lowering, layer = self.lowering, self.layer
        homes = [lowering.exact_address(tensor) for tensor in tensors]
        changed = [
            (home, value, tensor.info.nbytes)
            for home, value, tensor in zip(homes, values, like, strict=True)
            if value.resolved() != home.resolved() and (tensor.info.size or home.buffer.grows)
        ]
        overwritten = {home.resolved().buffer for home, _, _ in changed}
        for index, (home, value, nbytes) in enumerate(changed):
            if value.resolved().buffer in overwritten:
                changed[index] = home, (saved := lowering.temporary(nbytes)), nbytes
                lowering.copy(layer, value, saved, nbytes)
        for home, value, nbytes in changed:
            lowering.copy(layer, value, home, nbytes)
            lowering.operations[-1].reserves = [(home.buffer, nbytes)] if home.buffer.grows else ()


class Shapes:
    """The sizes that some tensors find. Each way to them stores its own, to be found where the ways meet."""

    def __init__(self, flow: Flow, tensors: Sequence[Tensor]) -> None:
        self._flow, self._tensors = flow, tensors
        self._symbols = [symbol for tensor in tensors for _, symbol in tensor.finds]
        self.address = flow.lowering.temporary(8 * len(self._symbols))

    def chosen(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """Of a shape for each tensor, the sizes that are stored."""
        return [shape[axis] for tensor, shape in zip(self._tensors, shapes, strict=True) for axis, _ in tensor.finds]

    def store(self, shapes: Sequence[Sequence[int]]) -> None:
        if self._symbols:
            self._flow.write(self.address, *self.chosen(shapes))

    def find(self) -> None:
        if self._symbols:
            self._flow.lowering.find(self._flow.layer, self._symbols, self.address)
