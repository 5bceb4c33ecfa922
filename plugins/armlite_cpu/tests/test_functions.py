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
    **{name: (getattr(np, name), 0) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{name: (getattr(np, f"arc{name[1:]}"), 0) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "gelu": (lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, 4e-7),
}


@pytest.mark.parametrize("op", EXACT)
def test_a_function_is_good_to_a_few_units_in_the_last_place(op):
    near_one = 1 + np.arange(-99, 100) * 2.0**-24
    sizes = np.concatenate(
        [np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 100, 20001), np.arange(4000) * np.pi / 2, near_one, [np.nan]]
    )
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    net = armlite.Network()
    net.output(net.apply(layers.Unary(op=op), net.input("x", x.shape)), "y")
    got = armlite.optimize(net, ["cpu"], fallback=False).run(x)["y"]
    function, floor = EXACT[op]
    with np.errstate(all="ignore"):
        wanted = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, wanted, rtol=5e-7, atol=floor)


@pytest.mark.parametrize("alpha", [0.5, -2.0])
def test_celu_keeps_its_digits_near_zero_with_either_sign_of_scale(alpha):
    sizes = np.concatenate([np.geomspace(1e-30, 160, 2000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    net = armlite.Network()
    net.output(net.apply(layers.Unary(op="celu", alpha=alpha), net.input("x", x.shape)), "y")
    got = armlite.optimize(net, ["cpu"], fallback=False).run(x)["y"]
    np.testing.assert_allclose(got, np.where(x < 0, alpha * np.expm1(x.astype(np.float64) / alpha), x), rtol=5e-7)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integer_powers_and_shifts_wrap_as_the_reference_does(dtype):
    bounds = np.iinfo(dtype)
    values = np.array([*range(max(bounds.min, -3), 67), bounds.min, bounds.max], dtype)
    net = armlite.Network()
    a, b = net.input("a", (len(values), 1), dtype), net.input("b", values.shape, dtype)
    for op in ("pow", "shift_left", "shift_right"):
        net.output(net.apply(layers.Elementwise(op=op), a, b), op)
    got, wanted = (
        armlite.optimize(net, [name], fallback=False).run(values[:, None], values) for name in ("cpu", "ref")
    )
    np.testing.assert_equal(dict(got), dict(wanted))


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
