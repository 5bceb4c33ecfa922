"""The ways of running a convolution that only larger shapes reach."""

import numpy as np
import pytest

import armlite
from armlite import Quantization
from armlite.testing import assert_matches_reference
from armlite_cpu.conv.winograd import choice as winograd
from armlite_cpu.targets.x86 import Avx2
from plugins.armlite_cpu.tests.support import NATIVE, Net, VnniStandIn, WideStandIn, backend_for, kernels

BEST = backend_for(NATIVE[0])
WITHOUT_BYTE_PRODUCTS = backend_for(next(kind for kind in NATIVE if "vnni" not in kind.name))
DTYPES = ["float32", "int8", "uint8"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "channels", "padding", "threads"),
    [
        ((1, 28, 28, 32), 48, "same", 1),
        ((2, 19, 23, 45), 37, "valid", 3),
        ((1, 8, 7, 128), 100, "same", 2),
        ((1, 14, 9, 64), 64, ((2, 0), (0, 3)), 1),
    ],
)
def test_winograd_agrees_with_the_reference(dtype, shape, channels, padding, threads):
    net = Net(dtype)
    y = net.conv(net.picture(*shape), channels, 3, padding=padding)
    net.output(net.relu(net.sum(y, net.picture(*y.shape, name="skip"))))
    assert "winograd" in kernels(net, WITHOUT_BYTE_PRODUCTS, threads)[0]
    assert_matches_reference(net, WITHOUT_BYTE_PRODUCTS, threads=threads, guarded=True)


@pytest.fixture(params=[*winograd._STRIDED_SCHEMES, winograd._LARGE_SCHEME], ids=lambda scheme: f"span {scheme.span}")
def scheme(request, monkeypatch):
    """Whether one of these pays depends on the machine, so it is the only choice."""
    monkeypatch.setattr(winograd, "_schemes", lambda *_: [request.param])
    monkeypatch.setattr(winograd, "_CLEAR_WIN", np.inf)
    return request.param


@pytest.mark.parametrize(("sizes", "padding"), [((2, 19, 24), ((2, 0), (1, 3))), ((None, None, None), "same")])
def test_tiles_of_an_odd_span_agree_with_the_reference(scheme, sizes, padding):
    net = Net()
    net.output(net.conv(net.picture(*sizes, 21), 19, 3, strides=scheme.stride, padding=padding))
    assert f"winograd {scheme.size}x" in kernels(net, BEST)[0]
    assert_matches_reference(net, BEST, threads=2, open_sizes=None in sizes, guarded=True)


def test_a_nan_anywhere_in_a_tile_of_an_odd_span_spoils_only_its_own_windows(scheme):
    net = Net()
    net.output(net.conv(net.picture(1, scheme.span, scheme.span, 4), 4, 3, strides=scheme.stride, padding="valid"), "y")
    models = [armlite.optimize(net, [backend], threads=1) for backend in (BEST, "ref")]
    for y, x in np.ndindex(scheme.span, scheme.span):
        picture = np.ones(net.inputs["x"].shape, np.float32)
        picture[0, y, x, 1] = np.nan
        np.testing.assert_allclose(*(model.run(picture)["y"] for model in models), atol=1e-4)


@pytest.mark.parametrize("sizes", [(2, 13, 10), (None, None, None)])
def test_winograd_keeps_groups_apart(monkeypatch, sizes):
    monkeypatch.setattr(winograd, "_CLEAR_WIN", np.inf)
    net = Net()
    net.output(net.conv(net.conv(net.picture(*sizes, 15), 96, 3, groups=3), 48, 3, groups=3, strides=2))
    assert all("winograd" in name for name in kernels(net, BEST))
    assert_matches_reference(net, BEST, threads=2, open_sizes=None in sizes, guarded=True)


@pytest.mark.parametrize("weight", [127, -128])
@pytest.mark.parametrize("channels", [32, 128, 512])
def test_integer_winograd_is_exact_at_the_extremes(weight, channels):
    net = armlite.Network()
    x = net.input("x", (1, 16, 16, channels), "uint8", Quantization(1, 0))
    weights = net.constant(np.full((32, 3, 3, channels), weight, np.int8), Quantization(1, 0))
    net.output(net.conv2d(x, weights, padding="same"))
    assert_matches_reference(net, WITHOUT_BYTE_PRODUCTS, {"x": np.full(x.shape, 255, np.uint8)})


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_windows(odd):
    net = Net()
    net.output(net.conv(net.picture(1, 28, 28, 32), 32, 3), "y")
    assert "winograd" in kernels(net, BEST)[0]
    model, x = armlite.optimize(net, [BEST], threads=2), np.ones((1, 28, 28, 32), np.float32)
    clean = model.run(x)["y"]
    spoilt = x.copy()
    spoilt[0, 9, 14, 5] = odd
    expected = np.zeros((28, 28), bool)
    expected[8:11, 13:16] = True
    assert np.array_equal(~np.isfinite(model.run(spoilt)["y"][0]).all(axis=-1), expected)
    assert np.array_equal(model.run(x)["y"], clean)


@pytest.mark.parametrize("at", [0, 151, 299])
def test_a_value_that_is_not_finite_spoils_only_its_own_windows_of_a_signal(at):
    net = Net()
    net.output(net.conv(net.picture(1, 1, 300, 64), 64, (1, 7), dilations=(1, 2)), "y")
    assert "winograd" in kernels(net, BEST)[0]
    x = np.ones((1, 1, 300, 64), np.float32)
    x[0, 0, at, 5] = np.nan
    spoilt = np.isnan(armlite.optimize(net, [BEST]).run(x)["y"][0, 0]).any(axis=-1)
    assert np.flatnonzero(spoilt).tolist() == [pixel for pixel in range(at - 6, at + 7, 2) if 0 <= pixel < 300]


@pytest.mark.parametrize("backend", [BEST, backend_for(WideStandIn)], ids=["best", "wide"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kernel", "strides", "dilations"), [(3, 2, 1), (5, (1, 3), 1), (3, 1, (2, 3))])
def test_a_first_layer_agrees_with_the_reference(backend, dtype, kernel, strides, dilations):
    net = Net(dtype)
    net.output(net.conv(net.picture(2, 61, 167, 3), 16, kernel, strides=strides, dilations=dilations))
    assert_matches_reference(net, backend, threads=3, guarded=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("strides", "dilations"), [(1, 1), (2, 1), (1, 3)])
def test_depthwise_through_byte_products_agrees_with_the_reference(dtype, strides, dilations):
    net = Net(dtype)
    net.output(net.depthwise(net.picture(2, 13, 31, 43), strides=strides, dilations=dilations))
    backend = backend_for(VnniStandIn if Avx2 in NATIVE else WideStandIn)
    assert ("vpdpbusd" in kernels(net, backend)[0]) == (Avx2 in NATIVE)
    assert_matches_reference(net, backend, guarded=True)


def test_a_first_layer_reads_its_windows_in_place():
    net = Net()
    net.output(net.conv(net.picture(1, 224, 224, 3), 16, 3, strides=2))
    assert "sliding" in kernels(net, BEST)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "channels", "kernel", "groups"), [((1, 5, 5, 700), 523, 1, 1), ((3, 21, 20, 96), 72, 2, 3)]
)
def test_large_weights_and_groups_are_shared_among_threads(dtype, shape, channels, kernel, groups):
    net = Net(dtype)
    net.output(net.conv(net.picture(*shape), channels, kernel, groups))
    assert_matches_reference(net, BEST, threads=4, guarded=True)


def test_sums_of_16_bit_activations_may_pass_32_bits():
    net = armlite.Network()
    x = net.input("x", (3, 2000), "int16", Quantization(1, 0))
    weights = net.constant(np.full((9, 2000), 127, np.int8), Quantization(1, 0))
    net.output(net.fully_connected(x, weights, np.arange(9) << 30, output=Quantization(2**20, 0)), "y")
    got = armlite.optimize(net, ["cpu"], fallback=False).run(np.full((3, 2000), 32767, np.int16))["y"]
    assert got.tolist() == [[round(2000 * 127 * 32767 / 2**20) + 1024 * n for n in range(9)]] * 3


@pytest.mark.parametrize("weight", [64, -64, 65, -65])
@pytest.mark.parametrize("dynamic", [False, True])
def test_products_of_small_weights_never_saturate(weight, dynamic):
    net = armlite.Network()
    x = net.input("x", (70, 130), "float32" if dynamic else "uint8")
    weights = net.constant(np.full((21, 130), weight, np.int8), Quantization(1, 0))
    net.output(net.fully_connected(x, weights, dynamic="tensor"))
    assert ("vpmaddubsw" in kernels(net, WITHOUT_BYTE_PRODUCTS)[0]) == (Avx2 in NATIVE and abs(weight) == 64)
    assert_matches_reference(net, WITHOUT_BYTE_PRODUCTS, {"x": np.full(x.shape, 255, x.dtype)}, threads=2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_layers_over_a_single_column_agree_with_the_reference(dtype):
    net = Net(dtype)
    x = net.conv(net.picture(2, 77, 1, 5), 20, (5, 1), strides=(2, 1))
    x = net.depthwise(net.depthwise(x, (13, 1)), (3, 1), dilations=(2, 1))
    net.output(net.average_pool(x, (3, 1), padding="same"))
    assert_matches_reference(net, BEST, threads=2, guarded=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kernel", "strides", "dilations"), [(1, (2, 2), (1, 1)), (2, (3, 4), (1, 2))])
def test_a_transposed_convolution_gives_its_bias_where_no_tap_falls(dtype, kernel, strides, dilations):
    net = Net(dtype)
    x = net.picture(2, 4, 5, 3)
    layer = armlite.layers.TransposeConv2d(strides=strides, dilations=dilations, padding="same", clamp=(-0.1, 1))
    y = net.conv(x, 7, kernel)
    net.output(net.apply(layer, *net.producer(y).inputs, output=y.info.replace(ranked=False)))
    assert_matches_reference(net, BEST, threads=2, guarded=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("channels", "made", "options"), [(36, 18, {"strides": (2, 1)}), (27, 9, {"dilations": (1, 2), "padding": "valid"})]
)
def test_narrow_groups_run_as_a_depthwise_convolution(dtype, channels, made, options):
    net, backend = Net(dtype), backend_for(Avx2 if Avx2 in NATIVE else NATIVE[-1])
    net.output(net.conv(net.picture(2, 8, 7, channels), made, (3, 2), groups=9, **options))
    assert "stencil" in kernels(net, backend)[0]
    assert_matches_reference(net, backend, threads=2, guarded=True)


@pytest.mark.parametrize("kind", [NATIVE[0], NATIVE[-1]])
@pytest.mark.parametrize(
    ("size", "kernel", "options"),
    [(2, 3, {"dilations": (2, 3)}), (4, (2, 5), {"padding": "valid"}), (0, 3, {"strides": 2, "clamp": (0, 6)})],
)
def test_groups_that_fill_a_vector_go_round_its_lanes(kind, size, kernel, options):
    net = Net("float32")
    x = net.picture(2, 8, 19, 5 * (size or kind.lanes))
    net.output(net.conv(x, x.shape[3], kernel, groups=5, **options))
    assert "grouped" in kernels(net, backend_for(kind))[0]
    assert_matches_reference(net, backend_for(kind), threads=2, guarded=True)


def test_a_nan_stays_in_its_group():
    net = Net("float32")
    net.output(net.conv(net.picture(1, 1, 1, 12), 12, 3, groups=3), "y")
    x = np.ones((1, 1, 1, 12), np.float32)
    x[..., 5] = np.nan
    y = armlite.optimize(net, [BEST]).run(x)["y"]
    assert np.flatnonzero(np.isnan(y)).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (armlite.layers.Conv2d(padding="same", strides=(2, 1), clamp=(0, 6)), (10, 3, 2, 5)),
        (armlite.layers.DepthwiseConv2d(dilations=(1, 2)), (1, 3, 2, 10)),
        (armlite.layers.DepthwiseConv2d(padding="same"), (1, 4, 13, 10)),
    ],
)
def test_filters_that_arrive_with_the_data(layer, weights):
    net = Net()
    net.output(net.apply(layer, net.picture(2, 7, 6, 5), net.input("w", weights), net.input("b", (10,))))
    assert kernels(net, BEST)
    assert_matches_reference(net, BEST, threads=2, guarded=True)
