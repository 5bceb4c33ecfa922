"""Corners in which a plausible reading of ONNX differs from ONNX Runtime's, or a valid model is easily refused."""

import itertools
import pickle

import numpy as np
import pytest

import armlite
from support.onnx.models import Fed, assert_agrees, assert_close, case, ints, load, parsed, reals, session, x

AWKWARD = np.float32([1e-10, 0.1, 2049, 1e5, -1e9, 2.9999])


def agrees_everywhere(one):
    assert_agrees(one.model, one.feeds)
    assert_close(armlite.optimize(load(one.model), "cpu").run(one.feeds), session(one.model).run(None, one.feeds))


@pytest.mark.parametrize("port", ["float[6]", "float[N]", "float[]"])
@pytest.mark.parametrize("cast", ["Cast<to = 10>(x)", "CastLike(x, like)"])
def test_a_cast_to_float16_rounds(port, cast):
    text = f"""g ({port} x) => (y, z) <float16 like = {{0}}> {{
        h = {cast}  n = Neg(h)  y = Floor(h)  s = Sub(h, h)  z = Add(s, n)
    }}"""
    with np.errstate(all="ignore"):
        half = AWKWARD.astype(np.float16)
        wanted = [np.floor(half), half - half - half]
    for backend in ("ref", "cpu"):
        np.testing.assert_array_equal([*armlite.optimize(load(parsed(text)), backend).run(AWKWARD).values()], wanted)


@pytest.mark.parametrize(
    ("reader", "function"),
    [
        ("IsInf(r)", np.isinf),
        ("Equal(r, q)", lambda square: square == square),
        ("Floor(r)", np.floor),
        ("Sign(r)", np.sign),
        ("Cast<to = 1>(r)", lambda square: square.astype(np.float32)),
        ("ArgMax<keepdims = 0>(r)", np.argmax),
        ("NonZero(r)", np.nonzero),
    ],
)
def test_what_jumps_sees_the_rounded_value(reader, function):
    given = np.float16([1e-5, 300, 400, 47.03, 3.873])
    with np.errstate(all="ignore"):
        square = given * given
    text = f"g (float16[5] x, float16[5] q) => (y) {{ s = Mul(x, x)  r = Transpose(s)  y = {reader} }}"
    for backend in ("ref", "cpu"):
        result = armlite.optimize(load(parsed(text, 20)), backend).run(given, square)["y"]
        np.testing.assert_array_equal(result, function(square))


def test_float16_arithmetic_is_cast_only_at_its_edges():
    text = "g (float16[2, 2] x) => (y) { p = MatMul(x, x)  r = Relu(p)  s = Softmax(r)  y = Add(s, p) }"
    touching = [
        each for each in load(parsed(text)).layers if np.float16 in [t.dtype for t in each.inputs + each.outputs]
    ]
    assert {layer.type for layer in touching} == {"Cast"}
    assert [record.type for record in armlite.optimize(load(parsed(text)), "ref").placement].count("Cast") == 2


@pytest.mark.parametrize(("code", "name"), [(16, "bfloat16"), (17, "float8e4m3fn"), (19, "float8e5m2")])
def test_a_cast_through_a_type_that_numpy_lacks_is_refused(code, name):
    with pytest.raises(armlite.ArmliteError, match=f"the type {name}"):
        load(parsed(f"g (float[2] x) => (y) {{ h = Cast<to = {code}>(x)  y = Cast<to = 1>(h) }}", 21))


def test_the_length_of_a_float_range():
    model = parsed("g (float a, float b, float c) => (y) { y = Range(a, b, c) }")
    judge, compiled = session(model), armlite.optimize(load(model))
    for start, step, count in itertools.product((0, -1.3, 0.7), (0.1, -0.3, 0.7), range(12)):
        feeds = {name: np.array(value, np.float32) for name, value in zip("abc", (start, start + step * count, step))}
        assert_close(compiled.run(feeds), judge.run(None, feeds))


@pytest.mark.parametrize(("kind", "gates", "states"), [("LSTM", 4, 2), ("GRU", 3, 1), ("RNN", 1, 1)])
def test_an_empty_sequence_ends_in_zeros(kind, gates, states):
    weights, starts = reals(2, 2 * gates, 2), [x(2, 3, 2) for _ in range(states)]
    settings = {"outputs": 1 + states, "hidden_size": 2, "direction": "bidirectional"}
    agrees_everywhere(case(kind, 17, x(4, 3, 2), weights, weights, None, Fed(np.int32([0, 4, 2])), *starts, **settings))
    empty = case(kind, 17, x(0, 3, 2), weights, weights, None, None, *starts, **settings)
    _, *finals = armlite.optimize(load(empty.model)).run(empty.feeds).values()  # ONNX Runtime's GRU aborts on this
    np.testing.assert_array_equal(finals, np.zeros((states, 2, 3, 2)))


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("size", [(1, 2, 4, 5), (2, 1, 1, 3), (1, 1, 2, 3, 4), (3, 1, 2, 1, 1)])
def test_affine_grid(size, align):
    agrees_everywhere(
        case("AffineGrid", 20, x(size[0], len(size) - 2, len(size) - 1), ints(*size), align_corners=align)
    )


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "pads"),
    [(7, 2, 1, (3, 3)), (5, 3, 1, (4, 0)), (4, 4, 1, (0, 3)), (3, 2, 3, (1, 4)), (9, 4, 2, (5, 6))],
)
def test_a_transposed_convolution_over_one_position(kernel, stride, dilation, pads):
    settings = {"strides": [stride, 2], "dilations": [dilation, 1], "pads": [pads[0], 0, pads[1], 1]}
    agrees_everywhere(case("ConvTranspose", 17, x(2, 3, 1, 2), reals(3, 2, kernel, 2), reals(2), **settings))


@pytest.mark.parametrize(("kind", "outputs"), [("MaxPool", 1), ("MaxPool", 2), ("AveragePool", 1), ("LpPool", 1)])
@pytest.mark.parametrize("kernel", [61, 40_001])
def test_a_pooling_window_far_larger_than_its_input(kind, outputs, kernel):
    given = x(1, 2, 3, 4)
    small, large = (
        case(kind, 18, given, outputs=outputs, kernel_shape=[size] * 2, pads=[size // 2] * 4) for size in (9, kernel)
    )
    wanted = session(small.model).run(None, small.feeds)  # either window covers the whole input
    for backend in ("ref", "cpu"):
        assert_close(armlite.optimize(load(large.model), backend).run(large.feeds), wanted)


def test_an_input_with_a_default():
    model = parsed("""g (float[6] x, float[N] w, int64[2] shape) => (y) <float[1] w = {2}, int64[2] shape = {2, 3}> {
        p = Mul(x, w)  s = Shrink(p)  y = Reshape(s, shape)
    }""")
    compiled = armlite.optimize(load(model))
    assert list(compiled.inputs) == ["x"]
    for runner in (compiled, pickle.loads(pickle.dumps(compiled))):
        for given in ({}, {"w": reals(6)}, {"shape": ints(6, 1), "w": reals(1)}, {}):
            feeds = {"x": reals(6), **given}
            assert_close(runner.run(feeds), session(model).run(None, feeds))
    with pytest.raises(armlite.ArmliteError, match="input 'w' wants float32"):
        compiled.run({"x": reals(6), "w": ints(1)})


def test_a_constant_count_over_the_limit_is_refused_before_the_first_turn():
    text = """g (float[4] x) => (y) <int64 turns = {2000000}> {
        y = Loop(turns, "", x) <body = b (int64 i, bool c, float[4] h) => (bool d, o) { d = Identity(c)  o = Tanh(h) }>
    }"""
    with pytest.raises(armlite.ArmliteError, match=r"2,000,000.*loop_iterations"):
        load(parsed(text))


def test_external_data_is_totalled_before_any_is_read(tmp_path, monkeypatch):
    model = parsed("g (float[1] x) => (y) { y = Sum(x, a, b) }")
    for name in "ab":
        tensor = model.graph.initializer.add(name=name, data_type=1, dims=[200], data_location=1)
        tensor.external_data.add(key="location", value="a file that would fail to open")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.setattr(armlite.limits, "memory_bytes", 1000)
    with pytest.raises(armlite.ArmliteError, match=r"1,600.*memory_bytes"):
        armlite.load(tmp_path / "model.onnx")


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("kernel", "stride", "extra"), [(1, 2, 0), (2, 4, 0), (1, 3, 1), (4, 3, 0)])
def test_a_transposed_convolution_whose_kernel_may_fall_short_of_its_stride(auto_pad, kernel, stride, extra):
    window = {"auto_pad": auto_pad, "strides": [stride], "output_padding": [extra]}
    agrees_everywhere(case("ConvTranspose", 17, x(1, 2, 3), reals(2, 2, kernel), reals(2), **window))


def test_the_constants_of_all_bodies_count_together(monkeypatch):
    branches = " ".join(
        f"""y{n} = If(c) <then_branch = a () => (u) {{ r = Range(zero, size, one)  u = Gather(r, i) }},
                          else_branch = b () => (v) {{ v = Identity(i) }}>"""
        for n in range(8)
    )
    model = parsed(f"""g (int64[1] i, bool c) => (y) <int64 zero = {{0}}, int64 one = {{1}}, int64 size = {{100000}}>
        {{ {branches}  y = Concat<axis = 0>({", ".join(f"y{n}" for n in range(8))}) }}""")
    assert armlite.optimize(load(model), "ref").run([5], True)["y"].tolist() == [5] * 8
    monkeypatch.setattr(armlite.limits, "memory_bytes", 4_000_000)
    with pytest.raises(armlite.ArmliteError, match=r"constants.*memory_bytes"):
        armlite.optimize(load(model), "ref")
