"""Seeded random arithmetic with awkward constants and near misses of each pattern, judged by ONNX Runtime.

What ends in a rounding, a cast, a comparison or a size must be the same to the bit. The rest may be only a little
further from the float64 result than the model's own float32 steps are.
"""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import armlite
from armlite.optimizer.passes import tidy
from support.onnx.models import IR_VERSION, load, session

SEEDS = int(os.environ.get("ARMLITE_TEST_SEEDS", "200"))
ROWS, WIDTH = 48, 8
FACTORS = [3, 7, 12, 6, 0.1, 1 / 3, 255, 0.5, 2, -1, -5]
OFFSETS = [1, 5, 3, 0.5, 0.1, -2, 1000, -1000]


class Writer:
    """Writes one ONNX graph for a seed, in either float type but always with float32's constants."""

    def __init__(self, seed, dtype=np.float32):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.nodes, self.count = [], 0

    def __call__(self, kind, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, names, [self.name()], **attributes))
        return self.nodes[-1].output[0]

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def constant(self, value, dtype=None):
        array = np.array(value, dtype) if dtype else np.array(value, np.float32).astype(self.dtype)
        return self("Constant", value=numpy_helper.from_array(array))

    def ints(self, *values):
        return self.constant(values, np.int64)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def about(self, value):
        """Mostly the value itself, and otherwise a near miss."""
        return value * self.pick([1] * 9 + [1.0001, 0.999, -1])

    def channels(self, value):
        return self.pick([value, value, value * self.random.integers(1, 4, WIDTH)])

    def graph(self, build, inputs):
        """`build` gives the names and types of the outputs."""
        outer, self.nodes = self.nodes, []
        outputs = [helper.make_tensor_value_info(name, type, None) for name, type in build()]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, self.name(), [helper.make_tensor_value_info(*each) for each in inputs], outputs)

    def model(self, build, rows=ROWS):
        graph = self.graph(build, [("x", self.type, (rows, WIDTH))])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=IR_VERSION)


def scaled(w, x):
    return w(w.pick(["Mul", "Div"]), x, w.channels(w.pick(FACTORS)))


def rescaled(w, x):
    return w("Div", w("Mul", x, w.pick(FACTORS)), w.pick(FACTORS))


def shifted(w, x):
    return w(w.pick(["Add", "Sub"]), *w.pick([(x, offset := w.channels(w.pick(OFFSETS))), (offset, x)]))


def ramp(w, x):
    return w("Div", w("Clip", w("Add", x, w.about(3)), 0, w.about(6)), w.about(6))


def hard_swish(w, x):
    return w("Mul", x, ramp(w, x))


def moved(w, x):
    turned = w("Reshape", w("Transpose", x), w.ints(WIDTH, 1, -1))
    return w("Transpose", w("Squeeze", w(w.pick(["Neg", "Abs", "Relu"]), turned), w.ints(1)))


def permuted(w, x):
    """A product with one term in each sum, which no order of summing can change."""
    return w("MatMul", x, w.random.permutation(np.eye(WIDTH)) * w.pick([1, 3, 0.1]))


def floored(w, x):
    return w("Floor", x)


def branched(w, x):
    then, otherwise = (w.graph(lambda: [(rescaled(w, x), w.type)], []) for _ in range(2))
    return w("If", w("Less", w("ReduceMax", x, keepdims=0), 100), then_branch=then, else_branch=otherwise)


def looped(w, x):
    turn, going, carried = w.name(), w.name(), w.name()
    inputs = [(turn, TensorProto.INT64, ()), (going, TensorProto.BOOL, ()), (carried, w.type, (None, WIDTH))]
    body = w.graph(lambda: [(w("Identity", going), TensorProto.BOOL), (rescaled(w, carried), w.type)], inputs)
    return w("Loop", w.constant(2, np.int64), w.constant(True, bool), x, body=body)


def size(w, x):
    end = w("Cast", w("ReduceMax", w("Clip", w("Abs", x), 0, 9999), keepdims=0), to=TensorProto.INT64)
    return w("Range", w.constant(0, np.int64), end, w.constant(1, np.int64)), TensorProto.INT64


JUMPS = [
    lambda w, x: (w(w.pick(["Floor", "Ceil", "Round", "Sign"]), x), w.type),
    lambda w, x: (w("Cast", w("Clip", x, -1e9, 1e9), to=TensorProto.INT32), TensorProto.INT32),
    lambda w, x: (w("Cast", x, to=TensorProto.FLOAT16), TensorProto.FLOAT16),
    lambda w, x: (w(w.pick(["Equal", "Less", "GreaterOrEqual"]), x, w("Round", x)), TensorProto.BOOL),
    lambda w, x: (w("Mod", x, 1, fmod=1), w.type),
    lambda w, x: (w("ArgMax", x, axis=1), TensorProto.INT64),
    lambda w, x: (w("Sub", w("Add", x, 1.5 * 2**23), 1.5 * 2**23), w.type),
    size,
]
EXACT_STEPS = [
    scaled,
    rescaled,
    rescaled,
    shifted,
    shifted,
    ramp,
    hard_swish,
    moved,
    permuted,
    floored,
    branched,
    looped,
]


def ending_in_a_jump(w):
    x = w.pick([lambda: "x", lambda: w("MatMul", "x", w.random.integers(-2, 3, (WIDTH, WIDTH)))])()
    for _ in range(w.random.integers(1, 6)):
        x = w.pick(EXACT_STEPS)(w, x)
    return [w.pick(JUMPS)(w, x)]


def masked(w, x):
    hidden = w("Sub", 1, w("Cast", w("Greater", x, -1), to=w.type))
    hidden = w.pick([hidden, w("MatMul", hidden, np.eye(WIDTH))])
    return w("Add", w("Mul", hidden, w.pick([-1e4, -1e9, -3e38])), w.random.normal(size=WIDTH))


def standardised(w, x):
    """Of values whose mean is far above their spread."""
    mean = w.pick([10, 1e4, 1e6])
    x = w("Abs", w("Add", x, mean))
    if w.random.random() < 0.3:
        return w("Div", w("MatMul", x, np.eye(WIDTH) - np.eye(WIDTH)[::-1]), 3)
    y = w("Div", w("Sub", x, mean), w.channels(0.3))
    return w.pick([lambda y: y, lambda y: w("Add", y, 0.1), lambda y: w("Clip", w("Add", y, 0.5), 0, 1)])(y)


def there_and_back(w, x):
    factor = w.pick([1e6, 1e11, 1e15, 1e30]) ** w.pick([1, -1])
    inner = w.pick([lambda w, x: x, product, scaled])
    return w("Div", inner(w, w("Mul", x, factor)), factor)


def product(w, x):
    y = w("MatMul", x, w.random.normal(size=(WIDTH, WIDTH)))
    return w.pick([lambda: y, lambda: w("Add", y, w.random.normal(size=WIDTH))])()


def lopsided_product(w, x):
    """Weights at one end of the range, which folding would push out of it."""
    factor = w.pick([1e-11, 1e11])
    y = w("MatMul", w("Abs", w("Div", x, factor**3)), w.random.normal(size=(WIDTH, WIDTH)) * factor**3)
    return w("Mul", y, factor)


def gated(w, x):
    def erf():
        return w("Add", w("Erf", w("Div", x, w.about(2**0.5))), w.about(1))

    def tanh():
        cubic = w("Add", x, w("Mul", w("Pow", x, 3), w.about(0.044715)))
        return w("Add", w("Tanh", w("Mul", cubic, w.about((2 / np.pi) ** 0.5))), w.about(1))

    def logistic():
        return w("Sigmoid", w("Mul", x, w.about(1)))

    def mish():
        return w("Tanh", w("Mul", w("Softplus", x), w.about(1)))

    return w("Mul", w("Mul", x, w.pick([erf, tanh, logistic, mish])()), w.about(0.5))


def normalised(w, x):
    def mean(of):
        return w("ReduceMean", of, axes=[w.pick([1] * 7 + [0])])

    centre = mean(x)
    centred = w.pick([w("Sub", x, centre)] * 3 + [x, w("Sub", centre, x)])
    variance = mean(w("Pow", centred, w.pick([2, 2, 2, 4])))
    if w.random.random() < 0.3:
        variance = w("Relu", w("Sub", variance, w("Pow", mean(centred), 2)))
    root, gain = w("Sqrt", w("Add", variance, w.pick([1e-5, 1e-2, 1]))), w.random.normal(size=WIDTH)
    if w.random.random() < 0.5:
        return w("Mul", w("Div", centred, root), gain)
    factor = w("Mul", w("Reciprocal", root), gain)
    if w.random.random() < 0.5:
        return w("Mul", centred, factor)
    return w("Add", w("Mul", x, factor), w("Sub", w.random.normal(size=WIDTH), w("Mul", centre, factor)))


FIRST_STEPS = [masked, standardised, there_and_back, lopsided_product, product, gated, gated, normalised, normalised]
LATER_STEPS = [scaled, rescaled, shifted, product, ramp, hard_swish, moved]


def smooth(w):
    first = w.pick(FIRST_STEPS)
    x = first(w, "x")
    for _ in range(0 if first is masked else w.random.integers(3)):
        x = w.pick(LATER_STEPS)(w, x)
    return [(x, w.type)]


def results(model, x, seed):
    """Without the passes, with them, and for some seeds compiled too."""
    network = load(model)
    shapes = {"x": armlite.TensorInfo(x.shape)}
    yield network.evaluate(x)[0]
    yield tidy(tidy(network).specialise(shapes)).evaluate(x)[0]
    if seed % 10 == 0:
        yield from armlite.optimize(network, ["cpu", "ref"], 1).run(x).values()


def allowed_error(truth, *others):
    """For each value: a few roundings of it, and of the most that `others` lose on values that are hardly larger."""
    order = np.argsort(np.abs(truth), axis=None)
    sizes = np.abs(truth).ravel()[order]
    lost = np.max([np.abs(other - truth).ravel()[order] for other in others], axis=0)
    lost = np.maximum.accumulate(lost + sizes * 2.0**-23)
    ahead = np.minimum(
        np.maximum(np.arange(truth.size), np.count_nonzero(sizes == 0)) + truth.size // 4, truth.size - 1
    )
    allowed = np.empty(truth.size)
    allowed[order] = 16 * lost[ahead]
    return allowed.reshape(truth.shape)


def check_jump(seed):
    w = Writer(seed)
    model = w.model(lambda: ending_in_a_jump(w), w.pick([ROWS, None]))
    x = w.random.permutation(np.arange(-24, ROWS * WIDTH - 24, dtype=np.float32)).reshape(ROWS, WIDTH)
    (wanted,) = session(model).run(None, {"x": x})
    for got in results(model, x, seed):
        np.testing.assert_array_equal(got, wanted, strict=True)


def check_smooth(seed):
    w, wide = Writer(seed), Writer(seed, np.float64)
    model = w.model(lambda: smooth(w))
    x = (w.random.normal(size=(ROWS, WIDTH)) * 2).astype(np.float32)
    (truth,) = load(wide.model(lambda: smooth(wide))).evaluate(x.astype(np.float64))
    (theirs,) = session(model).run(None, {"x": x})
    plain, *tidied = results(model, x, seed)
    np.testing.assert_array_equal(np.isfinite(plain), np.isfinite(theirs))
    if np.isfinite(plain).all():
        for got in tidied:
            assert (np.abs(got - truth) <= allowed_error(truth, plain, theirs)).all()


@pytest.mark.parametrize("check", [check_jump, check_smooth])
def test_random_arithmetic_keeps_its_results(check):
    for seed in range(SEEDS):
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
