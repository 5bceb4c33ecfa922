"""Copies, gathers, resizes and formulas whose sizes are open: one plan for all, and inputs read where they lie."""

import itertools

import numpy as np
import onnx.parser
import pytest

import armlite
from armlite import layers
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import NATIVE, Net, WideStandIn, backend_for

BEST, WIDE = backend_for(NATIVE[0]), backend_for(WideStandIn)
ALL = (None, None, 1)
PAIRS = [(5, 7), (2, 3), (1, 1), (1, 4), (3, 8), (9, 1), (4, 15), (16, 17), (31, 33), (64, 5), (2, 129), (150, 301)]


def filled(net, shape, sizes):
    sizes = iter(sizes)
    shape = [next(sizes) if size is None else size for size in shape]
    return (net.rng.normal(size=shape) if net.dtype.kind == "f" else net.rng.integers(0, 256, shape)).astype(net.dtype)


def check_one_plan(net, feeds, backend=BEST, room=0):
    """The first sizes may get plans of their own, but no later ones do. Gives the names of the kernels."""
    model, reference = armlite.optimize(net, [backend], 2, fallback=False), armlite.optimize(net, ["ref"])
    counts = []
    for feed in feeds:
        for got, expected in zip(model.run(*feed).values(), reference.run(*feed).values(), strict=True):
            np.testing.assert_allclose(got, expected, 0, room, err_msg=str(feed[0].shape), strict=True)
        counts.append(len(model._executor.plans._pools))
    assert len(set(counts[2:])) == 1
    return {name for event in model.profile(*feed, runs=1).events for name in event.kernel.split(", ")}


def alone(descriptor, shape, dtype):
    net = Net(dtype)
    net.output(net.apply(descriptor, net.picture(*shape)))
    return net


COPIES = [
    (layers.Transpose(permutation=(0, 2, 3, 1)), (1, 3, None, None), "float32"),
    (layers.Transpose(permutation=(0, 3, 1, 2)), (1, None, None, 3), "uint8"),
    (layers.Transpose(permutation=(1, 0)), (None, None), "float32"),
    (layers.Transpose(permutation=(0, 2, 1)), (None, 24, None), "int8"),
    (layers.Slice(slices=(ALL, (None, None, 2))), (None, None), "float32"),
    (layers.Slice(slices=((1, None, 1), (None, None, -1))), (None, None), "int8"),
    (layers.Slice(slices=(ALL, ALL, (3, 4, 1))), (None, None, 4), "uint8"),
    (layers.Tile(repeats=(2, 3)), (None, None), "int8"),
    (layers.Pad(pads=((1, 2), (3, 0), (0, 0))), (None, None, 3), "float32"),
    *((layers.Pad(pads=((2, 7), (9, 1)), mode=mode), (None, None), "float32") for mode in ("reflect", "symmetric")),
    *((layers.Pad(pads=((2, 7), (9, 1)), mode=mode), (None, None), "uint8") for mode in ("wrap", "edge")),
]


@pytest.mark.parametrize(("descriptor", "shape", "dtype"), COPIES, ids=[f"{d.label}{s}" for d, s, _ in COPIES])
def test_a_copy_reads_its_input_in_place_and_never_past_its_end(descriptor, shape, dtype):
    net = alone(descriptor, shape, dtype)
    feeds = [[filled(net, shape, pair)] for pair in PAIRS]
    assert "copy" not in check_one_plan(net, feeds, WIDE)
    assert_matches_reference(net, BEST, {"x": feeds[0][0]}, open_sizes=True, guarded=True)


def test_a_cache_grows_from_nothing():
    net, shape = Net(), (1, 3, None, 8)
    net.output(net.apply(layers.Concat(axis=2), net.picture(*shape), net.picture(*shape, name="new")))
    lengths = [(0, 9), (9, 1), (10, 1), (0, 1), (0, 0), (7, 0), (3000, 2)]
    assert check_one_plan(net, [[filled(net, shape, [n]) for n in pair] for pair in lengths]) == {"concat"}


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("other", [(None, 1), (1, None)])
def test_a_formula_covers_rows_of_any_length(other, dtype):
    net = Net(dtype)
    net.output(net.sum(net.picture(None, None), net.picture(*other, name="other")))
    pairs = [*(pair for pair in PAIRS if 1 not in pair), (2, 70_001)]
    feeds = [[filled(net, (None, None), pair), filled(net, other, [pair[other.index(None)]])] for pair in pairs]
    assert check_one_plan(net, feeds) == {"elementwise"}
    assert_matches_reference(net, BEST, dict(zip(net.inputs, feeds[0])), open_sizes=True, guarded=True)


RESIZES = [
    *(
        ("int8", {"op": "nearest", "coordinates": coordinates, "rounding": rounding})
        for coordinates, rounding in [
            ("half_pixel", "half_down"),
            ("asymmetric", "floor"),
            ("align_corners", "half_up"),
            ("pytorch_half_pixel", "ceil"),
        ]
    ),
    ("uint8", {"op": "linear"}),
    ("int8", {"op": "linear", "coordinates": "half_pixel_symmetric", "scales": (None, 1.7, 0.6, None)}),
    ("float32", {"op": "cubic", "exclude_outside": True}),
    ("float32", {"op": "linear", "antialias": True}),
]


@pytest.mark.parametrize(("dtype", "settings"), RESIZES, ids=str)
def test_a_resize_breaks_ties_as_the_reference_does(dtype, settings):
    shape = (1, None, None, 3)
    net = alone(layers.Resize(sizes=(None, 21, 30, None), **settings), shape, dtype)
    feeds = [[filled(net, shape, pair)] for pair in (*PAIRS, *zip(range(2, 64), itertools.count(63, -1)), (21, 30))]
    check_one_plan(net, feeds, room=1e-5 * (dtype == "float32"))


def test_an_axis_that_keeps_its_size_does_not_spread_an_infinity():
    net = alone(layers.Resize(op="cubic", sizes=(6, None)), (None, 2), "float32")
    feeds = [[filled(net, (None, 2), [count])] for count in (3, 4, 5, 6)]
    feeds[-1][0][2, 0] = np.inf
    check_one_plan(net, feeds, room=1e-5)


def test_a_bad_index_names_the_size_of_its_run_even_with_no_table():
    net = Net()
    net.output(net.apply(layers.Gather(axis=1), net.picture(None, None, None), net.input("ids", (None,), "int64")))
    shapes = [(2, 5, 3), (3, 4, 2), (1, 9, 1), (0, 4, 2), (2, 4, 0), (2, 7, 131)]
    feeds = [[filled(net, shape, ()), np.arange(count) % 8 - 4] for count, shape in enumerate(shapes, 2)]
    check_one_plan(net, [*feeds, [filled(net, (2, 0, 3), ()), np.arange(0)]])
    model = armlite.optimize(net, [BEST], fallback=False)
    for x, _ in feeds:
        with pytest.raises(armlite.ArmliteError, match=f"out of range for a size of {x.shape[1]}"):
            model.run(x, np.array([0, 9]))


def test_the_last_of_many_updates_wins_with_several_threads():
    net = Net()
    inputs = net.picture(None, 64), net.input("ids", (None, 1), "int32"), net.picture(None, 64, name="updates")
    net.output(net.apply(layers.ScatterNd(), *inputs))
    feeds = [
        [filled(net, (rows, 64), ()), net.rng.integers(rows, size=(count, 1), dtype="i4"), filled(net, (count, 64), ())]
        for rows, count in [(3, 2), (4, 5), (2, 0), (1, 1), (50, 30_000)]
    ]
    check_one_plan(net, feeds)


@pytest.mark.parametrize(("channels", "dtype"), [(3, "uint8"), (4, "float32"), (21, "int8")])
def test_constants_keep_their_channels_when_short_rows_are_joined(channels, dtype):
    net, shape = Net(dtype), (1, None, None, channels)
    means, others = (net.constant(filled(net, (channels,), ()), net.scaled(0.01)) for _ in range(2))
    net.output(net.mul(net.sum(net.picture(*shape), means), others, output=net.scaled(0.03)))
    feeds = [[filled(net, shape, pair)] for pair in PAIRS]
    check_one_plan(net, feeds, room=1e-5 * (dtype == "float32"))
    assert_matches_reference(net, BEST, {"x": feeds[8][0]}, guarded=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_formulas_go_straight_into_a_concatenation_of_channels(dtype):
    net, shape = Net(dtype), (None, None, 64)
    x = net.picture(*shape)
    parts = net.sum(x, net.constant(filled(net, (64,), ()), net.scaled(0.01))), net.mul(x, x, output=net.scaled(0.04))
    net.output(net.apply(layers.Concat(axis=-1), *parts))
    feeds = [[filled(net, shape, pair)] for pair in PAIRS[:-1]]
    assert "concat" not in check_one_plan(net, feeds)
    assert_matches_reference(net, BEST, {"x": feeds[0][0]}, guarded=True)


@pytest.mark.parametrize(
    "nodes",
    [
        'pads = Concat<axis=0>(sizes, sizes) z = Pad<mode="reflect">(x, pads)',
        "ends = Constant<value_ints=[1000, 1000]>() z = Slice(x, sizes, ends)",
        "z = Tile(x, sizes)",
        "z = Resize(x, , , sizes)",
    ],
    ids=["pad", "slice", "tile", "resize"],
)
def test_amounts_may_be_open_too(nodes, tmp_path):
    header = '<ir_version: 9, opset_import: ["" : 19]> g (float[a, b] x, float[c, d] y) => (float[?, ?] z)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ sizes = Shape(y) {nodes} }}"), tmp_path / "model.onnx")
    pairs = itertools.product(PAIRS[:-1], PAIRS[:7])
    feeds = [[filled(Net(), shape, ()) for shape in pair] for pair in pairs]
    check_one_plan(armlite.load(tmp_path / "model.onnx"), feeds)
