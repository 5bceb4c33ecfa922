import math

import numpy as np
import pytest

from armlite import TensorInfo, layers
from armlite.optimizer.layout import transposed_bytes
from tests.optimizer.support import Sketch, checked, labels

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


@pytest.mark.parametrize(("fill", "fuses"), [(-3.4e38, True), (-math.inf, True), (-3.0, False)])
def test_a_selecting_mask_fuses_if_its_fill_swamps_the_scores(fill, fuses):
    n = Sketch((2, TOKENS, WIDTH))
    hidden = n.input("hidden", (2, 1, 1, TOKENS), bool)
    low = n.constant(np.float32(fill))
    left = n.becomes(attention(n, mask=lambda scores: n.apply(layers.Select(), hidden, low, scores)))
    assert (left == ["Select", "Attention"]) == fuses


@pytest.mark.parametrize("select_first", [True, False])
def test_a_causal_mask_and_a_padding_mask_become_one(select_first):
    n = Sketch((2, TOKENS, WIDTH))
    seen, low = n.constant(np.tri(TOKENS, dtype=bool)), n.constant(np.float32(-3e38))
    padding = n.input("padding", (2, 1, 1, TOKENS))
    steps = [lambda x: n.apply(layers.Select(), seen, x, low), lambda x: n.add(x, padding)]
    first, second = steps if select_first else steps[::-1]
    assert n.becomes(attention(n, mask=lambda scores: second(first(scores))))[1:] == ["Attention"]


def test_a_query_that_sees_no_key_gives_zeros_where_the_model_guards_against_nan():
    def guarded(scores):
        weights = n.softmax(scores)
        return n.apply(layers.Select(), n.unary("is_nan", weights), n.constant(np.float32(0)), weights)

    n = Sketch((2, TOKENS, WIDTH))
    mask = n.constant(np.where(np.tri(TOKENS, k=-1), 0, -np.inf).astype(np.float32))
    left = n.becomes(attention(n, mask=lambda scores: n.add(scores, mask), weigh=guarded))
    assert left == ["Attention", "Reshape", "Select", "Reshape"]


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


NEAR_MISSES = {
    "wrong axis": lambda n: {"weigh": lambda scores: n.softmax(scores, 2)},
    "logarithm": lambda n: {"weigh": lambda scores: n.softmax(scores, log=True)},
    "weights are an output": lambda n: {"weigh": lambda scores: spied(n, n.softmax(scores))},
    "scores are an output": lambda n: {"mask": lambda scores: spied(n, scores)},
    "clamped scores": lambda n: {"mask": n.relu},
    "multiplied mask": lambda n: {"mask": lambda scores: n.mul(scores, n.floats(TOKENS))},
    "scaled mask": lambda n: {
        "mask": lambda scores: n.add(scores, n.floats(TOKENS)),
        "weigh": lambda scores: n.softmax(scores, beta=2),
    },
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_are_not_attention(case):
    n = Sketch((2, TOKENS, WIDTH))
    assert "Attention" not in n.becomes(attention(n, **NEAR_MISSES[case](n)))


def test_a_key_that_all_heads_share_is_left_alone():
    n = Sketch((2, HEADS, TOKENS, SIZE))
    shared = n.input("shared", (2, 1, TOKENS, SIZE))
    assert "Attention" not in n.becomes(n.matmul(n.softmax(n.matmul(n.x, shared, transpose_b=True)), shared))
