"""Sequences, judged by ONNX Runtime."""

import numpy as np
import pytest

import armlite
from support.onnx.models import assert_agrees, assert_close, load, parsed, reals, session, with_unknown_sizes

NUMBERS = "int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 back = {-2}, int64[2] sizes = {1, 4}"
GRAPHS = {
    "listed": """
        m = Neg(x)  s = SequenceConstruct(x, m)  e = Exp(x)  t = SequenceInsert(s, e, back)  u = SequenceInsert(t, x)
        v = SequenceErase(u, one)  w = Identity(v)  y = ConcatFromSequence<axis = -1, new_axis = 1>(w)
        z = SequenceLength(w)""",
    "positions from data": """
        r = ReduceMax<axes = [0]>(x)  f = ReduceSum<keepdims = 0>(x)  s = SequenceConstruct(x, f, r)
        t = SequenceInsert(s, r, n)  u = SequenceErase(t, one)  v = SequenceErase(u)
        y = ConcatFromSequence<axis = 0>(v)  w = SequenceErase(t, n)  z = SequenceAt(w, back)""",
    "uneven pieces": """
        s = SplitToSequence<axis = 1>(x, two)  t = SequenceErase(s, zero)  y = ConcatFromSequence<axis = 1>(t)
        u = SplitToSequence<axis = -1>(x, sizes)  v = SequenceInsert(u, y, n)  z = ConcatFromSequence<axis = 1>(v)""",
    "pieces of a size from data": """
        s = SplitToSequence<axis = 1>(x, n)  y = SequenceAt(s, two)  k = SequenceLength(s)
        t = SplitToSequence(x, one)  j = Sub(n, k)  i = Div(j, two)  z = SequenceAt(t, i)""",
    "indexed and built in a loop": """
        rows = SplitToSequence<axis = 1, keepdims = 0>(x)  count = SequenceLength(rows)  none = SequenceEmpty()
        built = Loop(count, "", none) <body = b (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new) {
            d = Identity(c)  row = SequenceAt(rows, i)  t = Tanh(row)  new = SequenceInsert(old, t)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(built)  z = ConcatFromSequence<axis = 0>(built)""",
    "items that grow in a loop": """
        start = SequenceConstruct(x)
        built, z = Loop(n, "", start) <body = b (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new, k) {
            d = Identity(c)  last = SequenceAt(old, zero)  more = Concat<axis = 0>(last, x)
            new = SequenceInsert(old, more, zero)  k = SequenceLength(new)
        }>
        y = ConcatFromSequence<axis = 0>(built)""",
    "a list indexed in a loop": """
        m = Neg(x)  s = SequenceConstruct(x, m)
        y, z = Loop(two, "", x) <body = b (int64 i, bool c, float[] h) => (bool d, float[] o, float[] item) {
            d = Identity(c)  item = SequenceAt(s, i)  o = Mul(h, item)
        }>""",
    "a loop that may stop early": """
        start = SequenceConstruct(x)
        built, z = Loop(two, "", start) <body = b (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new, k) {
            k = Add(i, one)  d = Less(k, n)  new = SequenceInsert(old, x)
        }>
        y = ConcatFromSequence<axis = 0>(built)""",
    "a short loop": """
        start = SequenceConstruct(x)
        built, z = Loop(two, "", start) <body = b (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new, k) {
            d = Identity(c)  last = SequenceAt(old, i)  k = Tanh(last)  new = SequenceInsert(old, k)
        }>
        y = ConcatFromSequence<axis = 0>(built)""",
    "branches": """
        s = SplitToSequence(x)  flag = Greater(n, one)
        t, z = If(flag) <
            then_branch = a () => (seq(float[]) p, float[] q) { p = SequenceErase(s)  q = Neg(x) },
            else_branch = b () => (seq(float[]) r, float[] w) { r = SequenceInsert(s, x)  w = Abs(x) }
        >
        y = ConcatFromSequence<axis = 0>(t)""",
    "mapped": """
        s = SplitToSequence<axis = 1>(x, two)  r = ReduceMax(x)
        p, q = SequenceMap(s, r, s) <body = b (float[] a, float[] top, float[] c) => (float[] o, int64[] shape) {
            t = Sub(a, top)  o = Mul(t, c)  shape = Shape(a)
        }>
        y = ConcatFromSequence<axis = 1>(p)  z = ConcatFromSequence<axis = 0, new_axis = 1>(q)""",
}


def model_of(nodes):
    return parsed(f"g (float[3, 5] x, int64 n) => (y, z) <{NUMBERS}> {{ {nodes} }}")


@pytest.mark.parametrize("name", GRAPHS)
def test_sequences(name):
    model, x = model_of(GRAPHS[name]), reals(3, 5)
    compiled = armlite.optimize(load(with_unknown_sizes(model)), "cpu")
    for n in (1, 2) if name != "positions from data" else (2, 3):
        feeds = {"x": x, "n": np.array(n)}
        assert_agrees(model, feeds)
        assert_close(compiled.run(feeds), session(model).run(None, feeds))


@pytest.mark.parametrize("name", ["listed", "a short loop"])
def test_a_length_that_follows_from_shapes_leaves_nothing_to_ref(name):
    model = armlite.optimize(load(with_unknown_sizes(model_of(GRAPHS[name]))), "cpu")
    model.run(reals(3, 5), np.array(1))
    assert {record.backend for record in model.placement} == {"cpu"}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SequenceAt(s, two)", "no position 2 in a sequence of 1"),
        ("t = SequenceErase(s, n)  y = SequenceLength(t)", "no position 5"),
        ("t = SequenceInsert(s, n)  y = SequenceLength(t)", "float32 cannot hold int64"),
        ("t = SequenceErase(s)  y = ConcatFromSequence<axis = 0>(t)", "empty"),
        ("y = Neg(s)", "not a sequence"),
        ("y = SequenceLength(x)", "must be a sequence"),
        ("y = Identity(s)", "output 'y' is a sequence"),
    ],
)
def test_misuse(nodes, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        armlite.optimize(load(model_of(f"s = SequenceConstruct(x)  z = Neg(x)  {nodes}"))).run(reals(3, 5), np.array(5))
