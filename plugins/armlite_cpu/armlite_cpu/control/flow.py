"""If and While. A value whose shape depends on the way that a run takes lies in memory that grows."""

from __future__ import annotations

from collections.abc import Sequence

from armlite import Tensor, layers, limits
from armlite.backends import Graph, Layer
from armlite.layers import Unsuited
from armlite.sizes import Symbol, least
from armlite_cpu.control.kernels import Always, CountDown, Differs
from armlite_cpu.control.steering import Flow, Shapes
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rewriting import graph_refusal
from armlite_cpu.scheduling.addresses import Address


def _check(layer: Layer) -> str | None:
    assert isinstance(layer.descriptor, layers.If | layers.While)
    for body in layer.descriptor.bodies:
        if not all(tensor.info.is_static for tensor in (*body.sources, *body.results)):
            return "the shapes that a body takes or gives depend on data"
        if reason := graph_refusal(body):
            return f"in its body, {reason}"
    return None


@LAYERS.register(Unsuited, open_sizes=True, takes_empty=True)
def lower_unsuited(lowering: Lowering, layer: Layer) -> None:
    assert isinstance(layer.descriptor, Unsuited)
    Flow(lowering, layer).step(Always()).error = layer.descriptor.message


@LAYERS.register(layers.If, check=_check, open_sizes=True, takes_empty=True)
def lower_if(lowering: Lowering, layer: Layer) -> None:
    descriptor, flow = layer.descriptor, Flow(lowering, layer)
    assert isinstance(descriptor, layers.If)
    flag, *operands = map(lowering.exact_address, layer.inputs)
    otherwise, end, shapes = flow.label(), flow.label(), Shapes(flow, layer.outputs)
    for tensor in layer.outputs:
        if tensor.finds:  # the branches differ in its shape
            lowering.alias(tensor, lowering.growing())

    def take(body: Graph) -> None:
        flow.assign(layer.outputs, lowering.inline(layer, body, operands), like=body.results)
        shapes.store(_sizes(body.results))

    flow.jump_unless(flag, otherwise)
    take(descriptor.then_body)
    flow.jump(end)
    flow.place(otherwise)
    take(descriptor.else_body)
    flow.place(end)
    shapes.find()


@LAYERS.register(layers.While, check=_check, open_sizes=True, takes_empty=True)
def lower_while(lowering: Lowering, layer: Layer) -> None:
    descriptor, flow = layer.descriptor, Flow(lowering, layer)
    assert isinstance(descriptor, layers.While)
    count, condition, body = descriptor.carried, descriptor.condition, descriptor.body
    # The condition, the body and the layers after the loop each have their own symbols for the sizes that vary.
    views = condition.sources[:count], body.sources[:count], layer.outputs[:count]
    tested, entering, leaving = shapes = [Shapes(flow, tensors) for tensors in views]
    for *inner, tensor in zip(*views):
        if any(each.finds for each in (*inner, tensor)):
            lowering.alias(tensor, lowering.growing())

    def carry(addresses: Sequence[Address], like: Sequence[Tensor]) -> None:
        flow.assign(layer.outputs[:count], addresses, like)
        for each in shapes:
            each.store(_sizes(like))

    carry([lowering.exact_address(tensor) for tensor in layer.inputs[:count]], layer.inputs[:count])
    values = [lowering.address(tensor) for tensor in (*layer.outputs[:count], *layer.inputs[count:])]
    stacks = _Stacks(flow, layer.outputs[count:], body.results[count:])
    start, end, outer, limit = flow.label(), flow.label(), lowering.turns_left, limits.loop_iterations
    lowering.turns_left = turns_left = outer or lowering.temporary(8)
    if outer is None:
        flow.write(turns_left, min(limit, 2**62))
    flow.place(start)
    tested.find()
    flow.jump_unless(lowering.inline(layer, condition, values)[0], end)
    flow.step(CountDown(), turns_left).error = (
        f"the loop is over the limit of {limit:,} turns; "
        "if the model is sound, raise armlite.limits.loop_iterations and optimize it again"
    )
    entering.find()
    results = lowering.inline(layer, body, values)
    stacks.push(results[count:])
    carry(results[:count], body.results[:count])
    flow.jump(start)
    flow.place(end)
    leaving.find()
    stacks.shapes.find()
    lowering.turns_left = outer


class _Stacks:
    """The outputs of a loop that have an item from each turn. Making them adds the steps that empty them."""

    def __init__(self, flow: Flow, outputs: Sequence[Tensor], items: Sequence[Tensor]) -> None:
        self._flow, self._outputs, self._items = flow, outputs, items
        self.shapes = Shapes(flow, outputs)
        for tensor in outputs:
            flow.lowering.alias(tensor, home := flow.lowering.growing())
            flow.place(emptied := flow.label())
            emptied.reserves = [(home.buffer, 0)]
        self.shapes.store([[0] * tensor.info.rank for tensor in outputs])

    def push(self, addresses: Sequence[Address]) -> None:
        if not self._outputs:
            return
        lowering, layer, turn = self._flow.lowering, self._flow.layer, Symbol("turn")
        lowering.find(layer, [turn], self.shapes.address)  # the first size of the first stack
        if any(len(tensor.finds) > 1 for tensor in self._outputs):
            before = self.shapes.chosen([(turn.size, *shape) for shape in _sizes(self._items)])
            check = self._flow.step(Differs(len(before)), self.shapes.address, *before)
            check.error, check.needed = "a stacked value changes shape between turns", least(turn.size, 1)
        for tensor, item, address in zip(self._outputs, self._items, addresses):
            home, nbytes = lowering.exact_address(tensor), item.info.nbytes
            lowering.copy(layer, address, home + turn.size * nbytes, nbytes)
            lowering.operations[-1].reserves = [(home.buffer, (turn.size + 1) * nbytes)]
        self.shapes.store([(turn.size + 1, *shape) for shape in _sizes(self._items)])


def _sizes(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tensor.info.sizes for tensor in tensors]
