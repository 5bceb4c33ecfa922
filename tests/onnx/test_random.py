"""A seed starts a sequence, for each model."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import armlite
from armlite import layers
from support.onnx.models import load, parsed

ZEROS = np.zeros(4, np.float32)
NESTED = """g (float[4] x, bool flag) => (y) <int64 n = {3}> {
    y = Loop(n, "") <body = outer (int64 i, bool c) => (bool c, rows) {
        rows = If(flag) <
            then_branch = a () => (drawn) {
                drawn = Loop(n, "") <body = inner (int64 j, bool d) => (bool d, r) {
                    r = RandomNormalLike<seed = 1.0>(x)
                }>
            },
            else_branch = b () => (fixed) { fixed = RandomUniform<seed = 1.0, shape = [3, 4]>() }
        >
    }>
}"""


def draws(model, count=3, x=ZEROS):
    return [model.run(x)["y"].tobytes() for _ in range(count)]


@pytest.mark.parametrize("port", ["float[4]", "float[N]", "float[]"])
@pytest.mark.parametrize(
    "node", ["RandomNormalLike<seed = 0.0, mean = 1.0>(x)", "RandomUniform<seed = 2.0, shape = [4]>()"]
)
def test_each_model_follows_the_sequence(port, node):
    network = load(parsed(f"g ({port} x) => (y) {{ y = {node} }}"))
    model = armlite.optimize(network, "cpu")
    first = draws(model)
    assert len(set(first)) == 3
    assert draws(armlite.optimize(network, "ref")) == first
    model.reset_state()
    assert draws(model, 1) == first[:1]
    assert draws(pickle.loads(pickle.dumps(model)), 2) == draws(model, 2) == first[1:]


def test_new_shapes_and_threads_continue_the_sequence():
    network = load(parsed("g (float[N] x) => (y) { y = RandomUniformLike<seed = 3.0>(x) }"))
    wanted, model = draws(armlite.optimize(network), 21), armlite.optimize(network)
    model.run(np.zeros(9, np.float32))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: draws(model, 1)[0], range(20))) == sorted(wanted[1:])


@pytest.mark.parametrize("flag", [True, False])
def test_each_turn_of_nested_loops_draws_anew(flag):
    network, results = load(parsed(NESTED)), []
    for backend in ("ref", "cpu"):
        model = armlite.optimize(network, backend)
        results.append(np.array([model.run(ZEROS, np.array(flag))["y"] for _ in range(3)]))
    assert len(np.unique(results[0])) == 3 * 3 * 3 * 4
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("seed", [None, 7])
def test_distributions(dtype, seed):
    network = armlite.Network()
    like = network.input("x", (100_001,))
    for op in ("normal", "uniform"):
        network.output(network.apply(layers.Random(op=op, dtype=dtype, seed=seed), like), op)
    model = armlite.optimize(network, "ref")
    (normal, uniform), (again, _) = (model.run(np.zeros(100_001, np.float32)).values() for _ in range(2))
    normal = normal.astype(float)
    moments = [normal.mean(), normal.std(), (normal**4).mean() / 10, uniform.mean(dtype=float), (normal * again).mean()]
    np.testing.assert_allclose(moments, [0, 1, 0.3, 0.5, 0], atol=0.025)
    assert 0 <= uniform.min() < 0.001 and 0.999 < uniform.max() < 1


def test_bernoulli_gives_one_with_the_stated_chance():
    model = armlite.optimize(load(parsed("g (float[3, 4000] p) => (y) { y = Bernoulli<seed = 1.0, dtype = 6>(p) }")))
    hits = model.run(np.repeat(np.float32([[0], [0.2], [1]]), 4000, axis=1))["y"]
    assert hits.dtype == np.int32
    np.testing.assert_allclose(hits.mean(axis=1), [0, 0.2, 1], atol=0.03)
