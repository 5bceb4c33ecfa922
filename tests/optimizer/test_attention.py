import itertools
import math

import numpy as np
import pytest

from armlite import TensorInfo, layers
from armlite.optimizer.layout.cancelling import transposed_bytes
from tests.optimizer.support import Sketch, checked, labels, sample

HEADS, SIZE, TOKENS = 3, 4, 5
WIDTH = HEADS * SIZE


def heads(n, x, permutation=(0, 2, 1, 3)):
    return n.transpose(n.reshape(x, (-1, x.shape[1], HEADS, SIZE)), permutation)


def joined(n, x):
    return n.reshape(n.transpose(x, (0, 2, 1, 3)), (-1, x.shape[2], WIDTH))


def attention(n, scale="scores", mask=None, weigh=None, keys=TOKENS):
    """Attention from `n.x` to inputs of its own, with the scale in the given place."""
    key, value = (n.input(name, (n.x.shape[0], keys, WIDTH)) for name in ("key", "value"))
    query = heads(n, n.mul(n.x, 0.5) if scale == "input" else n.x)
    key = heads(n, key, (0, 2, 3, 1))
    if scale == "both":
        query, key = n.mul(query, 0.7), n.mul(key, 0.7)
    scores = n.matmul(query, key)
    scores = n.binary("div", scores, 2) if scale == "scores" else scores
    weights = (weigh or n.softmax)(mask(scores) if mask else scores)
    return joined(n, n.matmul(weights, heads(n, value)))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("scale", ["scores", "input", "both", None])
def test_attention_takes_its_heads_and_its_scale(scale, batch):
    n = Sketch((batch, TOKENS, WIDTH))
    (layer,) = n.tidied(attention(n, scale, keys=7)).layers
    assert layer.descriptor.heads == HEADS


@pytest.mark.parametrize("shape", [(2, 1, 1, TOKENS), (TOKENS, TOKENS), (HEADS, TOKENS, TOKENS), (TOKENS,)])
def test_an_added_mask(shape):
    n = Sketch((2, TOKENS, WIDTH))
    left = n.becomes(attention(n, mask=lambda scores: n.add(n.input("mask", shape), scores)))
    assert left == ["Reshape"] * (len(shape) < 4) + ["Attention"]


def guarded(n, scores):
    weights = n.softmax(scores)
    return n.apply(layers.Select(), n.unary("is_nan", weights), n.constant(np.float32(0)), weights)


MASKINGS = {
    "keep": lambda n, x, seen, fill, bias: n.apply(layers.Select(), seen, x, fill),
    "hide": lambda n, x, seen, fill, bias: n.apply(layers.Select(), n.unary("not", seen), fill, x),
    "keep, add": lambda n, x, seen, fill, bias: n.add(n.apply(layers.Select(), seen, x, fill), bias),
    "add, keep": lambda n, x, seen, fill, bias: n.apply(layers.Select(), seen, n.add(bias, x), fill),
    "add, add": lambda n, x, seen, fill, bias: n.add(n.add(x, n.apply(layers.Select(), seen, bias, fill)), bias),
}


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("fill", [-math.inf, -3.4028234e38, -1e9, -3.0])
@pytest.mark.parametrize("masking", MASKINGS)
def test_masks_and_guards_treat_nan_infinity_and_hidden_rows_as_the_graph_does(masking, fill, guard):
    n = Sketch((2, TOKENS, WIDTH))
    masks = n.input("seen", (2, 1, TOKENS, TOKENS), bool), n.constant(np.float32(fill)), n.input("bias", (TOKENS,))
    weigh = (lambda scores: guarded(n, scores)) if guard else None
    graph = n.tidied(attention(n, mask=lambda scores: MASKINGS[masking](n, scores, *masks), weigh=weigh))
    assert "Softmax" not in labels(graph)
    for spoiled, bad in itertools.product(("x", "key", "value"), (math.nan, math.inf, -math.inf, 1e37)):
        feeds = {name: sample(tensor.info, n.random) for name, tensor in n.inputs.items()}
        feeds["seen"][..., 2] = feeds["seen"][0, 0, 1] = False
        feeds[spoiled][:, 2, 1] = bad
        (wanted,), (got,) = n.evaluate(*feeds.values()), graph.evaluate(*feeds.values())
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_masks_that_cancel_are_not_summed_first():
    n = Sketch((2, TOKENS, WIDTH))
    down, up = (n.constant(np.full((TOKENS, TOKENS), value, np.float32)) for value in (-1e9, 1e9))
    assert n.becomes(attention(n, mask=lambda scores: n.add(n.add(scores, down), up))) == ["Attention"]


def test_a_soft_cap():
    n = Sketch((2, TOKENS, WIDTH))
    (layer,) = n.tidied(attention(n, mask=lambda scores: n.mul(n.tanh(n.mul(scores, 0.25)), 3.0))).layers
    assert layer.descriptor.soft_cap == 3


def repeated(n, x, times, interleaved=True):
    batch, count, tokens, size = x.shape
    single, spread = ((count, 1), (count, times)) if interleaved else ((1, count), (times, count))
    wide = n.apply(layers.Broadcast(shape=(batch, *spread, tokens, size)), n.reshape(x, (batch, *single, tokens, size)))
    return n.reshape(wide, (batch, count * times, tokens, size))


@pytest.mark.parametrize("queries", [1, TOKENS])
@pytest.mark.parametrize("interleaved", [True, False])
def test_a_decoder_reads_its_cache_in_place_unless_heads_repeat_in_another_order(queries, interleaved):
    n = Sketch((2, queries, 2 * WIDTH))
    key, value = (repeated(n, n.input(name, (2, HEADS, 7, SIZE)), 2, interleaved) for name in ("key", "value"))
    query = n.transpose(n.reshape(n.x, (2, queries, 2 * HEADS, SIZE)), (0, 2, 1, 3))
    scores = n.matmul(n.mul(query, 0.7), n.mul(n.transpose(key, (0, 1, 3, 2)), 0.7))
    mixed = n.matmul(guarded(n, n.add(scores, n.input("mask", (2, 1, queries, 7)))), value)
    graph = n.tidied(n.reshape(n.transpose(mixed, (0, 2, 1, 3)), n.x.shape))
    assert (labels(graph) == ["Attention"]) == interleaved
    assert transposed_bytes(graph) == 0


def test_one_packed_projection():
    n = Sketch((2, TOKENS, 3 * WIDTH))
    packed = n.transpose(n.reshape(n.x, (2, TOKENS, 3, HEADS, SIZE)), (2, 0, 3, 1, 4))
    query, key, value = (n.gather(packed, index) for index in range(3))
    weights = n.softmax(n.matmul(n.mul(query, 0.5), n.transpose(key, (0, 1, 3, 2))))
    assert sorted(n.becomes(joined(n, n.matmul(weights, value)))) == ["Attention", "Slice", "Slice", "Slice"]


def test_heads_that_are_folded_into_the_batch():
    n = Sketch((TOKENS, 2, WIDTH))
    split = n.reshape(n.x, (TOKENS, 2 * HEADS, SIZE))
    rows = n.transpose(split, (1, 0, 2))
    weights = n.softmax(n.matmul(n.mul(rows, 0.5), n.transpose(split, (1, 2, 0))))
    left = n.becomes(n.reshape(n.transpose(n.matmul(weights, rows), (1, 0, 2)), n.x.shape))
    assert "Attention" in left
    assert "Transpose" not in left


@pytest.mark.parametrize("mask", [(TOKENS, TOKENS), (2, 1, 1, TOKENS), (HEADS, 1, TOKENS)])
@pytest.mark.parametrize("shape", [(HEADS, TOKENS, SIZE), (2, HEADS, TOKENS, SIZE)])
def test_heads_that_arrive_apart_gain_no_transposes(shape, mask):
    n = Sketch(shape)
    scores = n.add(n.matmul(n.x, n.tanh(n.x), transpose_b=True), n.floats(*mask[-len(shape) :]))
    graph = n.tidied(n.matmul(n.softmax(scores), n.x))
    assert "Attention" in labels(graph)
    assert transposed_bytes(graph) == 0


def test_attention_is_found_once_the_batch_is_known():
    n = Sketch((None, TOKENS, WIDTH))
    generic = n.tidied(attention(n, "both"))
    special = generic.specialise(dict.fromkeys(generic.inputs, TensorInfo((2, TOKENS, WIDTH))))
    assert labels(checked(special)) == ["Attention"]


def spied(n, x):
    n.output(x, "spy")
    return x


def hidden(n, scores, name, fill):
    return n.apply(layers.Select(), n.input(name, (TOKENS,), bool), scores, n.constant(np.float32(fill)))


NEAR_MISSES = {
    "wrong axis": lambda n: {"weigh": lambda scores: n.softmax(scores, 2)},
    "logarithm": lambda n: {"weigh": lambda scores: n.softmax(scores, log=True)},
    "weights are an output": lambda n: {"weigh": lambda scores: spied(n, n.softmax(scores))},
    "scores are an output": lambda n: {"mask": lambda scores: spied(n, scores)},
    "clamped scores": lambda n: {"mask": n.relu},
    "multiplied mask": lambda n: {"mask": lambda scores: n.mul(scores, n.floats(TOKENS))},
    "two fills": lambda n: {"mask": lambda scores: hidden(n, hidden(n, scores, "a", -2), "b", -3)},
    "scaled mask": lambda n: {
        "mask": lambda scores: n.add(scores, n.floats(TOKENS)),
        "weigh": lambda scores: n.softmax(scores, beta=2),
    },
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_are_not_attention(case):
    n = Sketch((2, TOKENS, WIDTH))
    assert "Attention" not in n.becomes(attention(n, **NEAR_MISSES[case](n)))


def test_a_key_that_all_heads_share():
    n = Sketch((2, HEADS, TOKENS, SIZE))
    shared = n.input("shared", (2, 1, TOKENS, SIZE))
    assert "Attention" in n.becomes(n.matmul(n.softmax(n.matmul(n.x, shared, transpose_b=True)), shared))


@pytest.mark.parametrize("is_output", [False, True])
def test_a_scaled_query_that_has_other_readers_is_scaled_once_and_transposed_once(is_output):
    n = Sketch((2, 3, 4, 5))
    query = n.transpose(n.binary("mul", n.x, 0.5), (1, 3, 0, 2))
    y = n.matmul(n.softmax(n.matmul(query, query, transpose_b=True)), query)
    assert n.becomes(y, *[query] * is_output) == ["Elementwise(mul)", "Transpose", "Attention"]
