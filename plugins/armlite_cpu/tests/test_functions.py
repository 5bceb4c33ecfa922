"""The vector functions, against float64, over the whole range of float32."""

import math

import numpy as np
import pytest

import armlite
from armlite import layers

erf = np.vectorize(math.erf)
EXACT = {
    "exp": (np.exp, 2e-38),
    "log": (np.log, 0),
    "tanh": (np.tanh, 0),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 2e-38),
    "softplus": (lambda x: np.logaddexp(x, 0), 2e-38),
    "erf": (erf, 0),
    "gelu": (lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, 4e-7),
}


@pytest.mark.parametrize("op", EXACT)
def test_a_function_is_good_to_a_few_units_in_the_last_place(op):
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 4000), np.linspace(0, 100, 20001), [np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    net = armlite.Network()
    net.output(net.apply(layers.Unary(op=op), net.input("x", x.shape)), "y")
    got = armlite.optimize(net, ["cpu"], fallback=False).run(x)["y"]
    function, floor = EXACT[op]
    with np.errstate(all="ignore"):
        wanted = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, wanted, rtol=5e-7, atol=floor)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", ["auto", "portable"])
def test_every_half_float_converts_both_ways(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    between = (halves[:-1].astype(np.float32) + halves[1:]) / 2
    singles = np.concatenate(
        [between, np.nextafter(between, 0), np.nextafter(between, np.inf), [65520, 1e30]], dtype="f4"
    )
    net = armlite.Network()
    net.output(net.apply(layers.Cast(dtype="float32"), net.input("halves", halves.shape, "float16")))
    net.output(net.apply(layers.Cast(dtype="float16"), net.input("singles", singles.shape)))
    model = armlite.optimize(net, ["cpu"], fallback=False, options={"cpu": {"target": target}})
    widened, narrowed = model.run(halves, singles).values()
    np.testing.assert_array_equal(widened, halves.astype(np.float32))
    np.testing.assert_array_equal(narrowed, singles.astype(np.float16))
