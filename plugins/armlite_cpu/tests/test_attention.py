"""The attention kernel, whose code must not depend on the batch or on token counts."""

import numpy as np
import pytest

import armlite
from armlite import layers
from armlite_cpu.attention.kernel import Attend
from armlite_cpu.scheduling.chunks import Chunk
from plugins.armlite_cpu.tests.support import NATIVE, WideStandIn, backend_for

FORMS = {
    "grouped": {"key_heads": 2, "guard": "nan"},
    "one key head": {"key_heads": 1, "causal": True, "align": "end", "guard": "hidden", "fill": -1e9},
    "window": {"key_heads": 2, "window": (9, 2), "soft_cap": 2.0},
}
HEADS, SIZE = 20, 12


def attention(fields, batch, queries, keys):
    """A network, and inputs with NaN wherever it must not matter."""
    rng, cache = np.random.default_rng(queries), (batch, fields["key_heads"], keys, SIZE)
    query, key, value = (
        rng.normal(size=shape).astype(np.float32) for shape in ((batch, queries, HEADS * SIZE), cache, cache)
    )
    seen, lengths = rng.random((batch, 1, queries, keys)) < 0.8, rng.integers(keys // 2, keys + 1, batch, np.int32)
    seen[..., keys // 3], key[:, :, keys // 3] = False, np.nan
    for item, length in enumerate(lengths):
        key[item, :, length:] = value[item, :, length:] = np.nan
    query[0, -1, 0] = np.nan
    arrays, network = (query, key, value, seen, lengths), armlite.Network()
    inputs = [network.input(f"x{number}", array.shape, array.dtype) for number, array in enumerate(arrays)]
    network.output(network.apply(layers.Attention(heads=HEADS, scale=0.4, **fields), *inputs), "y")
    return network, arrays


@pytest.mark.parametrize(("form", "target"), [*((form, NATIVE[0]) for form in FORMS), ("one key head", WideStandIn)])
def test_one_kernel_serves_every_size(form, target, monkeypatch):
    kernels, call = set(), Chunk.call
    monkeypatch.setattr(Chunk, "call", lambda chunk, kernel, *rest: (kernels.add(kernel), call(chunk, kernel, *rest)))
    for sizes in [(1, 2, 1), (2, 3, 70), (1, 16, 4), (3, 17, 40), (1, 45, 45), (2, 1, 100), (2, 33, 600), (1, 1, 4000)]:
        network, arrays = attention(FORMS[form], *sizes)
        one, two = (armlite.optimize(network, [backend_for(target)], n, fallback=False).run(*arrays) for n in (1, 2))
        np.testing.assert_allclose(one["y"], network.evaluate(*arrays)[0], atol=1e-5)
        np.testing.assert_array_equal(one["y"], two["y"])
    assert sum(isinstance(kernel, Attend) for kernel in kernels) == 2  # the mask of one query is the same for all


@pytest.mark.parametrize("queries", [1, 40])
def test_an_average_of_the_largest_values_does_not_overflow(queries):
    network = armlite.Network()
    query, key = network.input("query", (1, queries, 8)), network.input("key", (1, 70, 8))
    network.output(network.apply(layers.Attention(heads=1, scale=1.0), query, key, key), "y")
    arrays = np.zeros(query.shape, np.float32), np.full(key.shape, 3e38, np.float32)
    got = armlite.optimize(network, "cpu", fallback=False).run(*arrays)
    np.testing.assert_allclose(got["y"], 3e38, rtol=1e-5)


@pytest.mark.parametrize("target", [*NATIVE, WideStandIn])
def test_a_few_rows_meet_a_transposed_matrix_as_it_lies(target):
    for rows, columns, depth in (1, 260, 16), (7, 12, 400):
        network, rng = armlite.Network(), np.random.default_rng(rows)
        a, b = (rng.standard_normal((2, 3, count, depth), np.float32) for count in (rows, columns))
        network.output(
            network.apply(layers.MatMul(transpose_b=True), *map(network.input, "ab", (a.shape, b.shape))), "y"
        )
        model = armlite.optimize(network, [backend_for(target)], 2, fallback=False)
        np.testing.assert_allclose(model.run(a, b)["y"], a @ b.mT, atol=1e-4)
        assert "few rows" in model.explain()
