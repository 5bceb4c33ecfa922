"""What exporters write for sizes, through one model at many sizes, judged by ONNX Runtime."""

import numpy as np
import pytest

from armlite.layers.control import inner_graphs
from support.onnx import models, open_sizes

CONSTANTS = (
    "int64 i0 = {0}, int64 i1 = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1},"
    "int64[1] four = {4}, float half = {0.5}, float three = {3}, bool yes = {1}"
)
START = "s = Shape(x) n = Slice(s, zero, one) w = Slice(s, one, two) count = Gather(s, i0)"
ROWS = "sums = ReduceSum<keepdims=0>(x, one) good = Greater(sums, half) rows = Compress<axis=0>(x, good)"

FROM_SHAPES = {
    "reshape": "t = Concat<axis=0>(w, rest) y = Reshape(x, t)",
    "pad to a multiple": """
        over = Mod(w, four) lack = Sub(four, over) more = Mod(lack, four) p = Concat<axis=0>(zero, zero, zero, more)
        padded = Pad(x, p) t = Concat<axis=0>(n, rest, four) y = Reshape(padded, t)""",
    "halved in float": """
        f = Cast<to=1>(w) h = Mul(f, half) down = Floor(h) e = Cast<to=7>(down) y = Slice(x, zero, e, one)""",
    "thirds rounded up": """
        f = Cast<to=1>(s) h = Div(f, three) up = Ceil(h) t = Cast<to=7>(up) y = ConstantOfShape(t)""",
    "exact float quotient": """
        all = Mul(n, w) a = Cast<to=1>(all) b = Cast<to=1>(w) q = Div(a, b) e = Cast<to=7>(q)
        t = Concat<axis=0>(rest, e) y = Reshape(x, t)""",
    "resize by two": "k = Constant<value_floats=[1.0, 2.0]>() y = Resize(x, , k)",
    "triangle": "y = Trilu(x)",
    "diagonal": 'g = Gemm<transB=1>(x, x) y = Einsum<equation="ii->i">(g)',
    "pad with a value from data": """
        v = ReduceMax<keepdims=0>(x) p = Concat<axis=0>(zero, n, one, zero) y = Pad(x, p, v)""",
}
FROM_DATA = {
    "resize by a fraction": "k = Constant<value_floats=[1.0, 1.7]>() y = Resize(x, , k)",
    "mask": f"{ROWS} y = Relu(rows)",
    "best of the mask": f"{ROWS} r = Shape<end=1>(rows) k = Min(r, two) y, at = TopK<axis=0>(rows, k)",
    "k from data": """
        top = ReduceMax(x) f = Mul(top, three) k2 = Cast<to=7>(f) k = Reshape(k2, one) y, at = TopK(x, k)""",
    "split by data": """
        top = ReduceMax(x) f = Mul(top, three) k2 = Cast<to=7>(f) k = Reshape(k2, one) left = Sub(w, k)
        parts = Concat<axis=0>(k, left) a, b = Split<axis=1>(x, parts) y = Concat<axis=1>(b, a)""",
    "unique": "f = Mul(x, three) r = Round(f) y = Unique(r)",
    "range": "a = Abs(x) total = ReduceSum<keepdims=0>(a) e = Cast<to=7>(total) y = Range(i0, e, i1)",
    "branches of two shapes": """
        total = ReduceSum<keepdims=0>(x) c = Greater(total, half)
        z = If(c) <then_branch = a () => (float[?, ?] p) { p = Concat<axis=1>(x, x) },
                   else_branch = b () => (float[?, ?] q) { q = Transpose(x) }>
        y = Neg(z)""",
    "growing and stacking loop": """
        first = Slice(x, zero, one, zero)
        grown, stack = Loop(count, yes, first) <body = b (int64 i, bool c, float[?, ?] v) => (bool d, v2, row) {
            at = Reshape(i, one) next = Add(at, one) piece = Slice(x, at, next, zero) row = Squeeze(piece, zero)
            mean = ReduceMean<axes=[0]>(v) new = Add(mean, piece) v2 = Concat<axis=0>(v, new) d = Identity(c) }>
        y = Concat<axis=0>(grown, stack)""",
    "list that a loop appends to": """
        none = SequenceEmpty()
        list = Loop(count, yes, none) <body = b (int64 i, bool c, seq(float[?]) old) => (bool d, seq(float[?]) new) {
            row = Gather(x, i) item = Exp(row) new = SequenceInsert(old, item) d = Identity(c) }>
        stack = ConcatFromSequence<axis=0, new_axis=1>(list) head = SequenceAt(list, i0) y = Sub(stack, head)""",
    "suppression with settings from data": """
        corners = Slice(x, zero, four, one) boxes = Unsqueeze(corners, zero)
        t = Transpose(x) scores = Unsqueeze(t, zero) a = Abs(x) mean = ReduceMean<keepdims=0>(a)
        f = ReduceSum<keepdims=0>(a) most = Cast<to=7>(f) y = NonMaxSuppression(boxes, scores, most, mean, mean)""",
}


def graph(body, inputs="float[batch, width] x"):
    return models.parsed(f"g ({inputs}) => (y) <{CONSTANTS}> {{ {START} {body} }}")


def layers_after_many_runs(model, width=None):
    """The layers of the plan that has served every run but the first."""
    compiled, peer, random = open_sizes.optimize(model), models.session(model), np.random.default_rng(0)
    for batch, columns in ((3, 6), (4, 4), (1, 9), (8, 5), (2, 33), (17, 7), (1, 4)):
        x = random.uniform(-1, 1, (batch, width or columns)).astype(np.float32)
        models.assert_close(compiled.run(x), peer.run(None, {"x": x}))
    *_, plan = plans = open_sizes.plans(compiled)
    assert len(plans) == 2 and plan.sources[0].info.is_open
    layers = [layer for each in (plan, *inner_graphs(plan)) for layer in each.layers]
    assert "Deferred" not in [layer.type for layer in layers]
    return layers


@pytest.mark.parametrize("name", FROM_SHAPES)
def test_sizes_that_follow_from_shapes_are_expressions(name):
    assert not any(layer.finds for layer in layers_after_many_runs(graph(FROM_SHAPES[name])))


@pytest.mark.parametrize("name", FROM_DATA)
def test_sizes_from_data_are_found_by_layers(name):
    assert any(layer.finds for layer in layers_after_many_runs(graph(FROM_DATA[name])))


def test_one_size_from_data_leaves_the_others_of_a_shape_known():
    body = """
        a = Abs(x) total = ReduceSum(a) whole = Cast<to=7>(total) k = Reshape(whole, one) t = Concat<axis=0>(k, n, w)
        is_rest = Equal(t, rest) kept = Where(is_rest, one, t) wide = Expand(x, kept) y = Neg(wide)"""
    layers = layers_after_many_runs(graph(body, "float[batch, 6] x"), 6)
    assert sum(len(layer.finds) for layer in layers) == 1
    assert list(map(str, layers[-1].outputs[0].shape[1:])) == ["batch", "6"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Squeeze(x)",
        "t = Concat<axis=0>(w, n) y = Reshape(x, t)",
        "less = Sub(w, two) t = Concat<axis=0>(less, n) y = Reshape(x, t)",
        "t = Transpose(x) y = Add(x, t)",
        "y = ArgMax<axis=1>(x)",
        "less = Sub(w, four) d = Div(less, two) y = Slice(x, d, w, one)",
        "less = Sub(two, w) p = Concat<axis=0>(zero, less, zero, zero) y = Pad(x, p)",
        "t = Concat<axis=0>(w, n) y = Resize(x, , , t)",
    ],
)
def test_sizes_that_change_the_meaning(body):
    model = graph(body)
    compiled = open_sizes.optimize(model)
    shapes = [(5, 6), (3, 3), *np.ndindex(3, 3), (4, 1), (1, 4), (3, 5)]
    assert sum(open_sizes.assert_as_if_fixed(compiled, model, [models.reals(*shape)]) for shape in shapes) >= 2
