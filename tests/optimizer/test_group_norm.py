"""Group norms, which exporters spell with reshapes, between channels-last layers."""

import pytest

import armlite
from support.onnx.decoders import Writer
from support.onnx.models import assert_close, ints, layer_types, load, parsed, reals, session


def as_torch_writes(w, x):
    rows = w.InstanceNormalization(w.Reshape(x, ints(0, 2, -1)), reals(2), reals(2))
    return w.Mul(w.Reshape(rows, w.Shape(x)), reals(6, 1, 1))


def as_one_operator(w, x):
    return w.GroupNormalization(x, reals(6), reals(6), num_groups=3)


@pytest.mark.parametrize("norm", [as_torch_writes, as_one_operator])
def test_no_transpose_stays_around_a_group_norm(norm):
    w, written = Writer(), parsed("g (float[n, 1, h, w] x) => (float[n, 1, h, w] y) {}", 21)
    w.Conv(norm(w, w.Conv("x", reals(6, 1, 1, 1))), reals(1, 6, 1, 1), outputs=["y"])
    written.graph.node.extend(w.nodes)
    written.graph.initializer.extend(w.constants)
    model, judge = armlite.optimize(load(written), ["cpu"], fallback=False), session(written)
    for shape in (1, 1, 5, 4), (2, 1, 13, 11), (3, 1, 1, 7):
        feed = {"x": reals(*shape)}
        assert_close(model.run(feed), judge.run(None, feed), 1e-4)
        assert "Transpose" not in layer_types(model)
