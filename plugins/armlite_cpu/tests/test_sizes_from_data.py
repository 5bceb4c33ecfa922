"""Models whose sizes come from data stay in compiled code, and give what ref gives: the result, or the error."""

import itertools
import os
import re

import numpy as np
import pytest

import armlite
from armlite import layers
from support.onnx.models import load, parsed

RNG = np.random.default_rng(0)


def outcome(model, inputs):
    try:
        return list(model.run(*inputs).values())
    except armlite.ArmliteError as error:
        return error


def follow(network, stream, *, plans=2, threads=2, error=""):
    """Run the stream twice, and give how many of its runs fail, if any may. No plan is made the second time."""
    network = load(parsed(network)) if isinstance(network, str) else network
    stream = [[np.asarray(each) for each in inputs] for inputs in stream]
    model, reference = armlite.optimize(network, "cpu", threads), armlite.optimize(network, "ref")
    pools, failures = model._executor.plans._pools, 0
    for lap in range(2):
        made = set(pools)
        for inputs in stream:
            got, wanted = outcome(model, inputs), outcome(reference, inputs)
            assert type(got) is type(wanted), (inputs, got, wanted)
            if isinstance(wanted, Exception):
                assert error and re.search(error, str(wanted)) and re.search(error, str(got))
                failures += lap
                continue
            for one, other in zip(got, wanted, strict=True):
                np.testing.assert_array_equal(one, other, strict=True)
            assert {place.backend for place in model.placement} == {"cpu"}, (inputs, model.placement)
    assert made == set(pools) and len(pools) <= plans
    return failures


def single(descriptor, *infos):
    net = armlite.Network()
    for number, result in enumerate(net.apply_all(descriptor, *(net.input(f"x{n}", *i) for n, i in enumerate(infos)))):
        net.output(result, f"y{number}")
    return net


def floats(*shape):
    return RNG.integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "float32", "float64", "complex64"])
def test_non_zero_around_its_vectors_and_blocks(dtype):
    shapes = [(1, 1), (0, 3), (3, 0), (1, 31), (2, 16), (3, 11), (1, 4095), (2, 2048), (17, 241), (300, 1000)]
    stream = [[(RNG.random(shape) < share).astype(dtype)] for shape in shapes for share in (0, 0.001, 0.5, 1)]
    if dtype[0] in "fc":
        stream.append([np.array([[-0.0, np.nan, 0, np.finfo(dtype).smallest_subnormal, -np.inf]], dtype)])
    follow(single(layers.NonZero(), ((None, None), dtype)), stream)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_a_range_of_integers_up_to_the_ends_of_their_type(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends, steps = (low, 0, 1, high), [step for step in (low, -(high // 9), 0, high // 20, high) if step >= low]
    stream = [np.array(each, dtype) for each in itertools.product(ends, ends, steps)]
    assert follow(single(layers.Range(), *[((), dtype)] * 3), stream, plans=1, error="the step is zero")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_range_of_floats_has_the_count_and_the_bits_of_the_reference(dtype):
    stream = [(0.1 * start, 0.1 * stop, 0.1 * step) for start in (0, 7) for stop in range(-9, 40) for step in (1, -3)]
    stream += [
        (0, np.inf, 1),
        (0, -np.inf, 1),
        (np.nan, 1, 1),
        (0, 1, 0),
        (0, 1, np.inf),
        (0, -1e30, 1),
        (1, 9999, 0.3),
    ]
    network = single(layers.Range(), *[((), dtype)] * 3)
    assert follow(network, np.array(stream, dtype), plans=1, error="step") == 4


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", ()), ("float16", (1,)), ("float64", (2, 2)), ("uint8", (0, 2))]
)
def test_unique_with_nans_and_zeros_of_both_signs(sort, dtype, shape):
    choices = np.array([1, 2] if dtype == "uint8" else [0.0, -0.0, np.nan, -np.inf, 1, 2, -3], dtype)
    stream = [[RNG.choice(choices, (*shape[1:], count, *shape[:1]))] for count in (3, 0, 1, 2, 4, 5, 63, 64, 65, 3000)]
    unique = layers.Unique(axis=len(shape[1:]), sort=sort)
    follow(single(unique, ((*shape[1:], None, *shape[:1]), dtype)), stream)


def test_updates_of_one_place_keep_their_order_on_several_threads():
    network = single(layers.ScatterElements(), *(((None, 3), dtype) for dtype in ("float32", "int64", "float32")))
    sizes = [(5, 9), (2, 100_000), (1, 0), (0, 0), (0, 2), (7, 7)]
    stream = [(floats(size, 3), RNG.integers(-size, size or 1, (count, 3)), floats(count, 3)) for size, count in sizes]
    assert follow(network, stream, error="out of range for a size of 0") == 1


@pytest.mark.parametrize("op", ["average", "max"])
def test_boxes_far_larger_than_the_picture(op):
    network = single(layers.RoiAlign(op=op, size=(2, 3)), ((1, 5, 4, 9),), ((None, 4),), ((None,), "int64"))
    model, reference = (armlite.optimize(network, backend) for backend in ("cpu", "ref"))
    boxes = np.float32([[-90, -70, 80, 3], [1, 1, 1, 1], [3, 4, 0, 0], [200, 0, 300, 4], [-0.5, -99, 200, 99]])
    inputs = -abs(floats(1, 5, 4, 9)) + (op == "average"), boxes, np.zeros(5, np.int64)
    np.testing.assert_allclose(model.run(*inputs)["y0"], reference.run(*inputs)["y0"], atol=1e-6)
    assert not model.run(inputs[0], boxes * 1e30, inputs[2])["y0"][3].any()
    with pytest.raises(armlite.ArmliteError, match="not finite"):
        model.run(inputs[0], boxes * np.nan, inputs[2])


def test_draws_without_a_seed_differ_between_layers_turns_runs_and_processes():
    text = """g (float[64] x) => (y) <int64 n = {3}> {
        y = Loop(n, "") <body = turn (int64 i, bool c) => (bool c, r) {
            a = RandomUniformLike<dtype = 11>(x)
            b = RandomUniformLike<dtype = 11>(x)
            r = Concat<axis = 0>(a, b)
        }>
    }"""
    model, x = armlite.optimize(load(parsed(text)), "cpu", 1, fallback=False), floats(64)
    drawn = [model.run(x)["y"].tobytes()]
    if hasattr(os, "fork"):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, model.run(x)["y"].tobytes())
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            drawn.append(pipe.read())
        os.waitpid(child, 0)
    drawn.append(model.run(x)["y"].tobytes())
    assert len(np.unique(np.frombuffer(b"".join(drawn)))) == len(drawn) * 3 * 128


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("op", ["normal", "uniform"])
def test_draws_with_a_seed_are_those_of_the_reference(op, dtype):
    network = single(layers.Random(op=op, dtype=dtype, seed=2**100 + 5), ((None,),))
    model, reference = armlite.optimize(network, "cpu", 2, fallback=False), armlite.optimize(network, "ref")
    for size in (1, 0, 63, 64, 65, 20_001):
        got, wanted = (each.run(floats(size))["y0"] for each in (model, reference))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-14, strict=True)


GROWING = """g (int64 n, float[N, 3] x) => (y, sums) {
    y, sums = Loop(n, "", x) <body = turn (int64 i, bool c, float[] v) => (bool c, w, s) {
        doubled = Add(x, x)
        w = Concat<axis = 0>(v, doubled)
        s = Shape(v)
    }>
}"""
SHRINKING = """g (int64 n, float[N, 3] x) => (y) <int64[1] one = {1}, int64[1] end = {99999}, int64[1] zero = {0}> {
    y = Loop(n, "", x) <body = turn (int64 i, bool c, float[] v) => (bool c, w) { w = Slice(v, one, end, zero) }>
}"""
SWAPPING = """g (int64 n, float[N, 3] x) => (a, b, seen) {
    twice = Concat<axis = 0>(x, x)
    a, b, seen = Loop(n, "", x, twice) <body = turn (int64 i, bool c, float[] p, float[] q) => (bool c, r, s, t) {
        r = Identity(q)
        s = Identity(p)
        t = Identity(x)
    }>
}"""
NESTED = """g (int64 n, float[N, 3] x) => (y, counts) <int64 two = {2}, int64 zero = {0}> {
    y, counts = Loop(n, "", x) <body = outer (int64 i, bool c, float[] v) => (bool c, w, count) {
        items = Loop(i, "") <body = inner (int64 j, bool d) => (bool d, item) { item = Neg(x) }>
        rows = Flatten<axis = 2>(items)
        rest = Mod(i, two)
        even = Equal(rest, zero)
        w = If(even) <
            then_branch = a () => (longer) { longer = Concat<axis = 0>(rows, v) },
            else_branch = b () => (same) { same = Identity(v) }
        >
        count = Shape(w)
    }>
}"""
FOUND_IN_THE_BODY = """g (int64 n, float[N, 3] x) => (y) {
    y = Loop(n, "") <body = turn (int64 i, bool c) => (bool c, places) { places = NonZero(x) }>
}"""
UNTIL_LONG = """g (int64 n, float[N, 3] x) => (y) <int64 most = {100}> {
    y = Loop(n, "", x) <body = turn (int64 i, bool c, float[] v) => (short, w) {
        w = Concat<axis = 0>(v, v)
        size = Size(w)
        short = Less(size, most)
    }>
}"""
BRANCHES = """g (int64 n, float[N, 3] x) => (a, b, c) <int64 one = {1}, int64 zero = {0}> {
    some = Greater(n, zero)
    many = Greater(n, one)
    a, b, c = If(some) <
        then_branch = p () => (d, e, f) {
            d = If(many) <
                then_branch = q () => (g) { g = Concat<axis = 0>(x, x) },
                else_branch = r () => (h) { h = Constant<value = float[0, 3] {}>() }
            >
            e = Identity(d)
            f = Identity(x)
        },
        else_branch = s () => (i, j, k) { i = Identity(x) j = Identity(x) k = Transpose(x) }
    >
}"""


@pytest.mark.parametrize(
    "name", ["GROWING", "SHRINKING", "SWAPPING", "NESTED", "FOUND_IN_THE_BODY", "UNTIL_LONG", "BRANCHES"]
)
def test_loops_and_branches_whose_shapes_vary(name):
    sizes = [(2, 3), (0, 3), (1, 3), (5, 2), (0, 1), (1, 0), (0, 0), (9, 1), (4, 3000), (30, 7), (3, 0)]
    follow(globals()[name], [(turns, floats(rows, 3)) for turns, rows in sizes])


def test_a_stacked_value_may_not_change_shape():
    text = """g (int64 n, float[N] x) => (y) {
        y = Loop(n, "") <body = turn (int64 i, bool c) => (bool c, places) {
            limit = Cast<to = 1>(i)
            above = Greater(x, limit)
            places = NonZero(above)
        }>
    }"""
    stream = [(turns, np.float32([0, 2.5, 9])) for turns in (3, 4, 0, 2)]
    assert follow(text, stream, plans=1, error="changes shape between turns") == 1


def test_a_branch_that_does_not_suit_the_shapes_fails_only_when_it_is_taken():
    text = """g (bool c, float[N] x) => (y) <int64[2] shape = {2, 3}> {
        y = If(c) <
            then_branch = a () => (r) { r = Reshape(x, shape) },
            else_branch = b () => (s) { s = Flatten(x) }
        >
    }"""
    stream = [(flag, floats(size)) for size in (5, 4, 6, 0) for flag in (False, True)]
    assert follow(text, stream, plans=5, error="does not suit") == 3


def test_an_endless_loop_ends_at_the_timeout_or_a_limit(monkeypatch):
    monkeypatch.setattr(armlite.limits, "loop_iterations", 2**60)
    model = armlite.optimize(load(parsed(SWAPPING)), "cpu", fallback=False)
    with pytest.raises(armlite.ArmliteError, match="time"):
        model.run(np.int64(2**60), floats(0, 3), timeout=0.05)
    monkeypatch.setattr(armlite.limits, "tensor_bytes", 100_000)
    for text in (GROWING, SWAPPING):
        assert follow(text, [(turns, floats(900, 3)) for turns in (2, 2**60, 3)], plans=4, error="tensor_bytes") == 1


@pytest.mark.parametrize(
    ("nodes", "plans", "failures"),
    [
        ("t = Transpose(c) y = MatMul(t, c)", 2, 0),
        ("y = ReduceMax<axes = [0]>(c)", 2, 0),
        ("u, a, b, n = Unique<axis = 0>(c) f = Cast<to = 1>(n) t = Transpose(u) y = Mul(t, f)", 2, 0),
        ("s = Squeeze(c) y = Neg(s)", 6, 0),
        ("y = ArgMax<axis = 0>(c)", 4, 3),
    ],
)
def test_counts_of_none_one_and_many_in_turn(nodes, plans, failures):
    text = f"g (float[N, 4] x, bool[N] mask) => (y) {{ c = Compress<axis = 0>(x, mask) {nodes} }}"
    stream = [(9, 5), (9, 0), (9, 1), (9, 9), (9, 0), (12, 1), (12, 0), (40, 33), (1, 1), (2, 2)]
    stream = [(floats(size, 4), np.arange(size) < count) for size, count in stream]
    assert follow(text, stream, plans=plans, error="empty") == failures


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Concat<axis = 0>(n, n) y = ConstantOfShape(s)",
        "s = Concat<axis = 0>(n, one) y = Tile(x, s)",
        "s = Concat<axis = 0>(n, minus) y = Reshape(x, s)",
        "y, i = TopK(x, n)",
        "y = Range(minus, n, one)",
    ],
)
def test_sizes_that_are_negative_huge_or_overflow(nodes):
    text = f"g (float[3, 4] x, int64[1] n) => (y) <int64[1] one = {{1}}, int64[1] minus = {{-1}}> {{ {nodes} }}"
    sizes = (3, 0, 1, -1, -5, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63), 4, 2)
    assert 4 <= follow(text, [(floats(3, 4), [size]) for size in sizes], plans=3, error=".") <= 8


def test_a_run_that_starts_again_or_fails_advances_the_state_once_or_not_at_all(monkeypatch):
    text = """g (float[N] x) => (y) {
        noise = RandomUniform<seed = 1.0, shape = [1]>()
        places = NonZero(x)
        squeezed = Squeeze(places)
        f = Cast<to = 1>(squeezed)
        rows = Constant<value = int64[2] {2000, 1}>()
        wide = Expand(f, rows)
        y = Add(wide, noise)
    }"""
    monkeypatch.setattr(armlite.limits, "memory_bytes", 1 << 20)
    stream = [[np.float32(np.arange(500) < count)] for count in (5, 1, 0, 500, 2, 1, 500, 7)]
    assert follow(text, stream, plans=5, error="memory_bytes") == 2


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", "float32"])
def test_sizes_may_be_worked_out_in_float64(dtype):
    net = armlite.Network()
    x, scale = net.input("x", (None,), dtype), net.input("scale", (), "float64")
    wide = net.apply(layers.Elementwise(op="div"), net.apply(layers.Cast(dtype="float64"), x), scale)
    for op in ("floor", "ceil", "round", "sqrt"):
        net.output(net.apply(layers.Cast(dtype=dtype), net.apply(layers.Unary(op=op), wide)), op)
    values = np.array([0, 1, -7, 100, 2**24 + 1, 2**53 - 1, -(2**62)]).astype(dtype)
    follow(net, [(np.resize(values, size), scale) for size in (7, 75) for scale in (1.0, 0.1, -2.0, 0.0)])


@pytest.mark.parametrize("last", ["ConcatFromSequence<axis = 0>(items)", "SequenceAt(items, minus)"])
def test_a_sequence_to_which_a_loop_adds_items_of_any_length(last):
    text = f"""g (int64 n, float[N, 3] x) => (y) <int64 minus = {{-1}}, int64 one = {{1}}> {{
        empty = SequenceEmpty()
        items = Loop(n, "", empty) <body = turn (int64 i, bool c, so_far) => (bool c, more) {{
            limit = Cast<to = 1>(i)
            firsts = Gather<axis = 1>(x, one)
            above = Greater(firsts, limit)
            passed_over = Equal(i, one)
            more = If(passed_over) <
                then_branch = a () => (same) {{ same = Identity(so_far) }},
                else_branch = b () => (longer) {{
                    rows = Compress<axis = 0>(x, above)
                    longer = SequenceInsert(so_far, rows)
                }}
            >
        }}>
        y = {last}
    }}"""
    sizes = [(3, 9), (1, 9), (4, 20), (9, 5), (2, 0), (0, 4), (3, 300)]
    assert follow(text, [(turns, floats(rows, 3)) for turns, rows in sizes], plans=4, error=".") == 1


def test_bad_shapes_that_show_only_in_a_run_do_not_close_the_open_sizes():
    text = """g (float[N] x, float[M] z) => (y) <int64 one = {1}> {
        y = Loop(one, "", x) <body = turn (int64 i, bool c, a) => (bool c, b) { b = Add(a, z) }>
    }"""
    model = armlite.optimize(load(parsed(text)), "cpu")
    model.run(floats(2), floats(2))
    for size in (3, 4, 5):
        with pytest.raises(armlite.ArmliteError):
            model.run(floats(size), floats(1 + size))
    plans = model._executor.plans
    made = len(plans._pools)
    for size in range(3, 9):
        x, z = floats(size), floats(size)
        np.testing.assert_array_equal(model.run(x, z)["y"], x + z)
    assert plans.obstacle is None and len(plans._pools) == made + 1


def test_the_inputs_of_a_scan_must_be_equally_long():
    text = """g (float[N] x, float[M] z) => (y) {
        y = Scan<num_scan_inputs = 2, body = turn (float a, float b) => (float c) { c = Add(a, b) }>(x, z)
    }"""
    sizes = [(2, 2), (3, 4), (5, 4), (3, 3), (2, 9), (7, 7)]
    assert follow(text, [(floats(n), floats(m)) for n, m in sizes], error="equally long") == 3


def test_a_convolution_of_a_crop_that_starts_where_the_data_says():
    text = """g (float[1, 1, H, W] x, int64[1] start) => (y)
        <int64[1] end = {1000}, int64[1] axis = {3}, float[1, 1, 3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}> {
        crop = Slice(x, start, end, axis)
        y = Conv<pads = [1, 1, 1, 1]>(crop, w)
    }"""
    follow(text, [(floats(1, 1, h, w), [start]) for h, w, start in [(9, 12, 3), (20, 7, 1), (5, 40, 30), (8, 8, 0)]])


def test_a_crop_is_not_guessed_to_be_empty():
    text = """g (float[N] x, int64[1] start) => (y) <int64[1] end = {1000}, int64[2] pads = {1, 1}> {
        crop = Slice(x, start, end)
        y = Pad<mode = "reflect">(crop, pads)
    }"""
    follow(text, [(floats(size), [start]) for size, start in [(9, 3), (20, 1), (40, 30), (8, 0)]])


def test_runs_that_fail_on_their_data_do_not_crowd_out_the_plans_that_work():
    text = "g (float[N] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"
    model = armlite.optimize(load(parsed(text)), "cpu")
    for rows in (2, 3):
        model.run(floats(2 * rows), np.array([rows, 2]))
    pools = model._executor.plans._pools
    working = set(pools)
    for size in range(7, 87, 2):
        with pytest.raises(armlite.ArmliteError, match="reshape"):
            model.run(floats(size), np.array([2, 2]))
    assert working <= set(pools) and len(pools) <= 6


@pytest.mark.parametrize("most", [3, 1 << 40])
def test_picks_are_listed_without_their_padding(most):
    text = f"""g (float[a, n, 4] boxes, float[a, c, n] scores) => (int64[k, 3] y) {{
        most = Constant<value_ints = [{most}]>()
        half = Constant<value_floats = [0.5]>()
        y = NonMaxSuppression(boxes, scores, most, half, half)
    }}"""
    sizes = (1, 2, 9), (2, 3, 40), (1, 80, 200), (3, 1, 1), (1, 2, 0), (0, 2, 5), (2, 0, 5)
    stream = [(RNG.random((a, n, 4), np.float32), RNG.random((a, c, n), np.float32)) for a, c, n in sizes]
    follow(text, [*stream, (stream[1][0], 0 * stream[1][1])])
    assert "pick list" in str(armlite.optimize(load(parsed(text)), "cpu").profile(*stream[0]))
