"""Cases for layers that hold graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from armlite import layers
from armlite.network import Network
from armlite.tensor import Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.draw import Draw


def _body(operands: Sequence[Tensor], build: Callable[..., Sequence[Tensor]]) -> Network:
    body = Network()
    for result in build(body, *(body.input(tensor.name, tensor.info) for tensor in operands)):
        body.output(result)
    return body


@generates(layers.If)
def _if(draw: Draw) -> None:
    flag = draw.input(TensorInfo((), bool), np.array(True), np.array(False))
    x = draw.tensor(draw.pick("float32", "int32"))
    doubled = _body([x], lambda net, x: [net.add(x, x)])
    squared = _body([x], lambda net, x: [net.mul(x, x)])
    draw.add(layers.If(then_body=doubled, else_body=squared), flag, x)


@generates(layers.While)
def _while(draw: Draw) -> None:
    turns = draw.input(TensorInfo((), np.int32), np.array(draw.pick(1, 2, 5), np.int32), np.array(0, np.int32))
    operands = [turns, draw.tensor(draw.pick("float32", "int32"))]
    greater = layers.Elementwise(op="greater")
    condition = _body(operands, lambda net, left, _: [net.apply(greater, left, net.constant(np.int32(0)))])
    body = _body(operands, lambda net, left, x: [net.sub(left, 1), net.add(x, x)])
    draw.add(layers.While(condition=condition, body=body), *operands)
