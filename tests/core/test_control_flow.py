import numpy as np
import pytest

import armlite
from armlite import ArmliteError, Network, TensorInfo, layers
from armlite.optimizer.passes import tidy


def body(function, *infos):
    n = Network()
    results = function(n, *(n.input(f"x{index}", info) for index, info in enumerate(infos)))
    for index, tensor in enumerate(results if isinstance(results, tuple) else [results]):
        n.output(tensor, f"y{index}")
    return n


ROW, FLAG, COUNT = TensorInfo((None,)), TensorInfo((), bool), TensorInfo((), "int32")
DOUBLE = body(lambda n, x: n.mul(x, 2), ROW)
REPEAT = body(lambda n, x: n.concat([x, x], 0), ROW)
CHOICE = layers.If(then_body=DOUBLE, else_body=REPEAT)


def loop(step):
    """While `count < limit`: add one to the count and take a step."""
    infos = COUNT, ROW, COUNT
    return layers.While(
        condition=body(lambda n, count, _, limit: n.apply(layers.Elementwise(op="less"), count, limit), *infos),
        body=body(lambda n, count, x, _: (n.add(count, 1), *n.inline(step, [x])), *infos),
    )


def looping(step):
    return body(lambda n, x, limit: n.apply_all(loop(step), n.constant(np.int32(0)), x, limit), TensorInfo((2,)), COUNT)


@pytest.mark.parametrize(("flag", "wanted"), [(True, [2, 4]), (False, [1, 2, 1, 2])])
def test_if_takes_one_branch(flag, wanted):
    n = body(lambda n, flag, x: n.apply(CHOICE, flag, x), FLAG, TensorInfo((2,)))
    assert tidy(n).outputs["y0"].shape == (None,)
    assert armlite.optimize(n, ["ref"]).run(np.array(flag), np.float32([1, 2]))["y0"].tolist() == wanted


def test_a_constant_condition_leaves_only_its_branch():
    n = body(lambda n, x: n.apply(CHOICE, n.constant(False), x), TensorInfo((2,)))
    assert [(layer.type, layer.outputs[0].shape) for layer in tidy(n).layers] == [("Concat", (4,))]


@pytest.mark.parametrize(
    ("step", "turns", "shape", "wanted"),
    [(DOUBLE, 3, (2,), [8, 16]), (DOUBLE, 0, (2,), [1, 2]), (REPEAT, 2, (None,), [1, 2] * 4)],
)
def test_while_carries_values_whose_shapes_hold_or_grow(step, turns, shape, wanted):
    n = looping(step)
    assert tidy(n).outputs["y1"].shape == shape
    count, values = armlite.optimize(n, ["ref"]).run(np.float32([1, 2]), np.array(turns, np.int32)).values()
    assert (count, values.tolist()) == (turns, wanted)


def test_an_endless_loop_meets_its_limit(monkeypatch):
    monkeypatch.setattr(armlite.limits, "loop_iterations", 5)
    with pytest.raises(ArmliteError, match=r"limits\.loop_iterations"):
        looping(DOUBLE).evaluate(np.float32([1, 2]), np.array(6, np.int32))


@pytest.mark.parametrize(
    ("descriptor", "infos", "cause"),
    [
        (CHOICE, (COUNT, ROW), "one bool"),
        (CHOICE, (TensorInfo((2,), bool), ROW), "one bool"),
        (CHOICE, (FLAG, ROW, ROW), "takes 1 inputs"),
        (CHOICE, (FLAG, TensorInfo((2, 2))), "a body takes"),
        (CHOICE.replace(else_body=body(lambda n, x: (x, x), ROW)), (FLAG, ROW), "1 and 2 outputs"),
        (CHOICE.replace(else_body=body(lambda n, x: n.constant(1), ROW)), (FLAG, ROW), "share a type"),
        (CHOICE.replace(else_body=body(lambda n, x: n.state("s", np.float32([0])), ROW)), (FLAG, ROW), "state"),
        (layers.While(condition=DOUBLE, body=DOUBLE), (ROW,), "one bool"),
        (loop(body(lambda n, x: n.reshape(x, (1, -1)), ROW)), (COUNT, ROW, COUNT), "a body takes"),
    ],
)
def test_bodies_that_do_not_fit_are_refused(descriptor, infos, cause):
    with pytest.raises(ArmliteError, match=cause):
        body(lambda n, *inputs: n.apply_all(descriptor, *inputs), *infos)
