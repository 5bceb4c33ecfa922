"""Branches and loops over known shapes, which stay inside the native call as jumps between steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import Tensor, layers, limits
from armlite.backends import Layer
from armlite.layers.control import Unsuited
from armlite_cpu.kernels.base import Kernel
from armlite_cpu.kernels.control import Always, CountDown, Unless
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import graph_refusal
from armlite_cpu.program import Address, Operation, constant


def _check(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.If | layers.While)
    for body in layer.descriptor.bodies:
        if not all(tensor.info.is_static for tensor in body.results):
            return "the shapes that a body gives depend on data"
        if reason := graph_refusal(body):
            return f"in its body, {reason}"
    return None if any(tensor.info.size for tensor in layer.outputs) else "it gives nothing"


class _Flow:
    """Adds the steps that steer one layer."""

    def __init__(self, lowering: Lowering, layer: Layer) -> None:
        self._lowering, self._layer = lowering, layer

    def label(self) -> Operation:
        """A step with nothing to do, which can be jumped to."""
        return Operation((self._layer,), "branch", 0, 0, lambda *_: None)

    def place(self, label: Operation) -> None:
        self._lowering.operations.append(label)

    def jump_unless(self, flag: Address, label: Operation) -> None:
        self.step(Unless(), flag).jump = label

    def jump(self, label: Operation) -> None:
        self.step(Always()).jump = label

    def step(self, kernel: Kernel, *arguments: Address) -> Operation:
        operation = Operation((self._layer,), "branch", 1, 10, lambda chunk, *_: chunk.call(kernel, *arguments))
        self._lowering.operations.append(operation)
        return operation

    def assign(self, tensors: Sequence[Tensor], values: Sequence[Address]) -> None:
        """Give the tensors new values all at once: a value may lie in any of them."""
        lowering, layer = self._lowering, self._layer
        homes = [lowering.address(tensor) for tensor in tensors]
        changed = [
            (home, value, tensor.info.nbytes)
            for home, value, tensor in zip(homes, values, tensors, strict=True)
            if value.resolved() != home.resolved() and tensor.info.size
        ]
        overwritten = {home.resolved().buffer for home, _, _ in changed}
        for index, (home, value, nbytes) in enumerate(changed):
            if value.resolved().buffer in overwritten:
                changed[index] = home, (saved := lowering.temporary(nbytes)), nbytes
                lowering.copy(layer, value, saved, nbytes)
        for home, value, nbytes in changed:
            lowering.copy(layer, value, home, nbytes)


@LAYERS.register(Unsuited)
def lower_unsuited(lowering: Lowering, layer: Layer) -> None:
    assert isinstance(layer.descriptor, Unsuited)
    _Flow(lowering, layer).step(Always()).error = layer.descriptor.message


@LAYERS.register(layers.If, check=_check)
def lower_if(lowering: Lowering, layer: Layer) -> None:
    descriptor, flow = layer.descriptor, _Flow(lowering, layer)
    assert isinstance(descriptor, layers.If)
    flag, *operands = map(lowering.address, layer.inputs)
    otherwise = flow.label()
    end = flow.label()
    flow.jump_unless(flag, otherwise)
    flow.assign(layer.outputs, lowering.inline(layer, descriptor.then_body, operands))
    flow.jump(end)
    flow.place(otherwise)
    flow.assign(layer.outputs, lowering.inline(layer, descriptor.else_body, operands))
    flow.place(end)


@LAYERS.register(layers.While, check=_check)
def lower_while(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    flow = _Flow(lowering, layer)
    count = len(layer.outputs)
    assert isinstance(descriptor, layers.While)
    values = [lowering.address(tensor) for tensor in (*layer.outputs, *layer.inputs[count:])]
    outer = lowering.turns_left
    start = flow.label()
    end = flow.label()
    limit = limits.loop_iterations
    flow.assign(layer.outputs, [lowering.address(tensor) for tensor in layer.inputs[:count]])
    lowering.turns_left = turns_left = outer or lowering.temporary(8)
    if outer is None:
        lowering.copy(layer, constant(np.array([min(limit, 2**62)], np.int64)), turns_left, 8)
    flow.place(start)
    flow.jump_unless(lowering.inline(layer, descriptor.condition, values)[0], end)
    flow.step(CountDown(), turns_left).error = (
        f"the loop is over the limit of {limit:,} turns; "
        "if the model is sound, raise armlite.limits.loop_iterations and optimize it again"
    )
    flow.assign(layer.outputs, lowering.inline(layer, descriptor.body, values))
    flow.jump(start)
    flow.place(end)
    lowering.turns_left = outer
