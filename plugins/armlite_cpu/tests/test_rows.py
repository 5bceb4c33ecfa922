"""Line kernels, sorting, suppression and sequences: one plan for all sizes, and items that run in several rounds."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite.testing import assert_matches_reference
from armlite_cpu.lowering import rounds
from armlite_cpu.rows import lines
from plugins.armlite_cpu.tests.support import NATIVE, Net, WideStandIn, backend_for

AROUND_TILES = (1, 2, 0, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1100, 9000)
both_widths = pytest.mark.parametrize("target", [NATIVE[0], WideStandIn], ids=lambda kind: kind.name)


def finished(net, descriptor, *inputs):
    for place, tensor in enumerate(net.apply_all(descriptor, *inputs)):
        net.output(tensor, str(place))
    return net


def values(net, shape):
    if net.dtype.kind == "f":
        return net.rng.normal(size=shape).astype(net.dtype)
    return net.rng.integers(-128, 128, shape).astype(net.dtype)


def assert_one_plan_serves(net, feeds, target=NATIVE[0]):
    """The first sizes may get plans of their own, but no later ones do."""
    model, reference = armlite.optimize(net, [backend_for(target)], 2, fallback=False), armlite.optimize(net, ["ref"])
    counts = []
    for feed in feeds:
        results = model.run(*feed)
        counts.append(len(model._executor.plans._pools))
        for name, expected in reference.run(*feed).items():
            room = 1e-4 * (expected.dtype.kind in "fc")
            assert results[name].shape == expected.shape
            np.testing.assert_allclose(results[name], expected, room, room * max(feed[0].shape) ** 0.5)
    assert len(set(counts[2:])) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "shape", "descriptor"),
    [
        ("float32", (3, None), layers.Softmax()),
        ("float32", (None, 3), layers.Softmax()),
        ("int8", (2, None), layers.Softmax()),
        ("float32", (2, 5, None), layers.Softmax(axis=1)),
        ("float32", (2, None), layers.Normalize(op="layer")),
        ("int8", (2, None), layers.Normalize(op="layer")),
        ("float32", (2, None, 23, 3), layers.Normalize(op="layer", axes=(1, 3))),
        ("float32", (2, None), layers.Reduce(op="mean", axes=(1,))),
        ("float32", (None, 2), layers.Reduce(op="max", axes=(1,))),
        ("int8", (None, 40), layers.Reduce(op="mean", axes=(0,))),
        ("int8", (2, None), layers.Reduce(op="sum", axes=(1,))),
        ("int32", (2, None), layers.Reduce(op="mean", axes=(1,))),
        ("int8", (None, 5), layers.ArgReduce(op="max", axis=1)),
        ("float32", (3, None), layers.Cumulative(axis=0)),
        ("float32", (None, 9), layers.TopK(k=4)),
        ("float32", (2, None), layers.Fft(lengths=(64,), real=True)),
        ("float32", (2, None), layers.Fft(lengths=(20,), real=True)),
        ("float32", (None, 20), layers.Fft(lengths=(20,), real=True)),
    ],
)
def test_one_plan_serves_lines_of_all_sizes(dtype, shape, descriptor):
    net = Net(dtype)
    x = net.input("x", shape, dtype) if dtype == "int32" else net.picture(*shape)
    sizes = [size for size in AROUND_TILES if size or not isinstance(descriptor, layers.Fft)]
    feeds = [[values(net, [size if each is None else each for each in shape])] for size in sizes]
    assert_one_plan_serves(finished(net, descriptor, x), feeds)


def test_a_group_keeps_its_spread_under_a_far_greater_mean():
    net = Net("float32")
    net.output(net.apply(layers.Normalize(op="layer", axes=(0, 2)), net.picture(300, 2, 5)), "y")
    x = (net.rng.normal(size=(300, 2, 5)) + np.array([[1e6], [-3]])).astype(np.float32)
    centred = x - x.mean((0, 2), np.float64, keepdims=True)
    wanted = centred / np.sqrt(centred.var((0, 2), keepdims=True) + 1e-5)
    np.testing.assert_allclose(armlite.optimize(net, ["cpu"], fallback=False).run(x)["y"], wanted, atol=1e-5)


def boxes_and_scores(rng, batch, count):
    corners = rng.random((batch, count, 2), np.float32)
    others = corners + rng.uniform(-0.2, 0.2, corners.shape).astype(np.float32)
    return [np.concatenate([corners, others], -1), rng.integers(-20, 200, (batch, 2, count)).astype(np.float32)]


@both_widths
def test_one_plan_serves_all_numbers_of_boxes(target):
    net = Net()
    inputs = net.input("boxes", (2, None, 4)), net.input("scores", (2, 2, None))
    finished(net, layers.NonMaxSuppression(limit=70, iou_threshold=0.2, score_threshold=0), *inputs)
    assert_one_plan_serves(net, [boxes_and_scores(net.rng, 2, count) for count in AROUND_TILES], target)


def recurrent(net, descriptor, batch, steps):
    shapes = {"weights": (5 * descriptor.gates, 3), **descriptor.shapes(5, 5, batch)}

    def operand(role):
        if role in ("hidden", "cell", "lengths"):
            return net.input(role, shapes[role], np.int32 if role == "lengths" else np.float32)
        return net.constant(values(net, shapes[role]) / 3)

    return finished(
        net, descriptor, net.picture(batch, steps, 3), *map(operand, descriptor.roles[1:] + descriptor.extras)
    )


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "ROUND_CYCLES", 700)


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("reverse", [False, True])
def test_sequences_keep_their_states_from_round_to_round(reverse):
    net = Net()
    recurrent(net, layers.Lstm(extras=("lengths",), reverse=reverse), None, None)
    feeds = [
        [
            *(values(net, (batch, *rest)) for rest in [(steps, 3), (5,), (5,)]),
            net.rng.integers(0, steps + 1, batch, "i4"),
        ]
        for batch, steps in [(1, 1), (2, 3), (3, 0), (0, 4), (1, 4), (9, 40)]
    ]
    assert_one_plan_serves(net, feeds)


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize(("k", "largest"), [(1, True), (37, False), (65, False), (600, True)])
def test_sorting_goes_on_from_round_to_round(k, largest):
    net = Net()
    x = net.rng.choice(np.float32([*range(50), np.nan, np.inf, -np.inf]), (2, 600, 3))
    finished(net, layers.TopK(k=k, axis=1, largest=largest), net.input("x", x.shape))
    assert_matches_reference(net, backend_for(NATIVE[0]), {"x": x}, guarded=True, threads=2)


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("sigma", [0, 0.5])
def test_suppression_goes_on_from_round_to_round(sigma):
    net = Net()
    feeds = dict(zip(("boxes", "scores"), boxes_and_scores(net.rng, 2, 300)))
    feeds["boxes"][:, :4, :] = np.where(np.eye(4), np.nan, feeds["boxes"][:, :4])
    inputs = [net.input(name, array.shape) for name, array in feeds.items()]
    finished(net, layers.NonMaxSuppression(limit=290, iou_threshold=0.3, sigma=sigma), *inputs)
    assert_matches_reference(net, backend_for(NATIVE[0]), feeds, guarded=True, threads=2)


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize("per_class", [None, 3])
def test_detections_go_on_from_round_to_round(per_class):
    net = Net()
    thresholds = {"score_threshold": 0.1, "iou_threshold": 0.3, "scales": (10, 10, 5, 5)}
    descriptor = layers.DetectionPostProcess(classes=11, detections=30, per_class=per_class, **thresholds)
    inputs = net.input("encodings", (None, 150, 4)), net.input("scores", (None, 150, 12))
    finished(net, descriptor, *inputs, net.constant(net.rng.random((150, 4), np.float32)))
    assert_one_plan_serves(net, [[values(net, (batch, 150, last)) for last in (4, 12)] for batch in (1, 2, 3, 0, 5)])


@pytest.mark.usefixtures("short_rounds")
@pytest.mark.parametrize(
    ("dtype", "shape", "descriptor"),
    [
        ("float32", (3, None), layers.Softmax(log=True)),
        ("int8", (2, None), layers.Softmax()),
        ("float32", (2, None, 37), layers.Softmax(axis=1)),
        ("float32", (2, None), layers.Normalize(op="layer")),
        ("int8", (None, 40), layers.Reduce(op="mean", axes=(0,))),
        ("float32", (2, None), layers.ArgReduce(op="max", axis=1)),
        ("float32", (2, None), layers.Cumulative(axis=1, reverse=True)),
        ("float32", (None, None), layers.Softmax(axis=0)),
    ],
)
def test_long_lines_go_on_from_round_to_round(dtype, shape, descriptor, monkeypatch):
    monkeypatch.setattr(lines, "LONG_VALUES", 2048)
    net = Net(dtype)
    finished(net, descriptor, net.picture(*shape))
    shapes = [(9001, 3), (5, 2), (7, 70), (3000, 70), (2049, 1), (2048, 9), (600, 13), (20000, 3)]
    feeds = [[values(net, [next(sizes) if each is None else each for each in shape])] for sizes in map(iter, shapes)]
    assert_one_plan_serves(net, feeds)


def test_a_timeout_stops_one_long_line():
    net = Net()
    net.output(net.apply(layers.Softmax(), net.picture(1, 1 << 24)))
    model = armlite.optimize(net, [backend_for(NATIVE[0])], 1, fallback=False)
    x = np.zeros((1, 1 << 24), np.float32)
    with pytest.raises(armlite.ArmliteError, match="time"):
        model.run(x, timeout=0.002)
    assert (next(iter(model.run(x).values())) == 2.0**-24).all()


@pytest.mark.parametrize(("op", "axis"), [("layer", 1), ("rms", 0), ("l2", 1)])
def test_a_norm_keeps_its_squares_within_range(op, axis):
    net = Net()
    x = values(net, (5, 70)) * np.float32([[1], [1e20], [5e37], [1e-30], [1e17]])
    x = x if axis else x.T.copy()
    finished(net, layers.Normalize(op=op, axes=(axis,), epsilon=0), net.input("x", x.shape))
    assert_matches_reference(net, backend_for(NATIVE[0]), {"x": x})


def test_a_timeout_stops_one_long_sequence():
    net, units = Net(), 1024
    weights = [net.constant(values(net, shape) / units) for shape in [(units, 1), (units, units), (units,)]]
    steps = net.apply_all(layers.Rnn(), net.picture(1, None, 1), *weights, net.constant(values(net, (1, units))))
    net.output(steps[1])
    model = armlite.optimize(net, [backend_for(NATIVE[0])], 1, fallback=False)
    for length in (1, 2):
        expected = model.run(np.ones((1, length, 1), np.float32))
    with pytest.raises(armlite.ArmliteError, match="time"):
        model.run(np.ones((1, 8000, 1), np.float32), timeout=0.02)
    np.testing.assert_equal(dict(model.run(np.ones((1, 2, 1), np.float32))), dict(expected))
