"""ONNX's Attention and RotaryEmbedding, beside ONNX Runtime."""

import numpy as np
import pytest

import armlite
from support.onnx.models import Fed, assert_agrees, case, ints, layer_types, load, reals, x

APART = x(2, 6, 3, 8), x(2, 2, 5, 8), x(2, 2, 5, 4)
TOGETHER, HEADS = (x(2, 3, 48), x(2, 3, 16), x(2, 3, 8)), {"q_num_heads": 6, "kv_num_heads": 2}
PAST = x(2, 2, 4, 8), x(2, 2, 4, 4)
SEEN = Fed(np.tri(3, 5, -1, bool))

FUSED = [
    case("Attention", 23, *APART),
    case("Attention", 23, *APART, is_causal=1, scale=0.9),
    case("Attention", 23, *APART, x(2, 1, 3, 5), softcap=0.5),
    case("Attention", 24, *APART, SEEN),
    case("Attention", 24, *APART, Fed(np.where(SEEN.array, 0, -np.inf).astype(np.float32))),
    case("Attention", 24, *APART, None, None, None, Fed(ints(4, 2)), is_causal=1),
    case("Attention", 23, *APART, None, *PAST, outputs=3, is_causal=1),
    case("Attention", 23, *TOGETHER, **HEADS),
    case("Attention", 23, *TOGETHER, x(3, 7), *PAST, outputs=3, is_causal=1, **HEADS),
]


@pytest.mark.parametrize("case", FUSED, ids=lambda case: case.name)
def test_attention_is_one_layer_that_repeats_no_head(case):
    types = layer_types(assert_agrees(case.model, case.feeds))
    assert types.count("Attention") == 1
    assert not {"Softmax", "MatMul", "Broadcast", "Tile"} & set(types)


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_scores_as_an_output(mode):
    inputs = *TOGETHER, x(3, 7), *PAST
    scored = case("Attention", 24, *inputs, outputs=4, qk_matmul_output_mode=mode, softcap=0.5, **HEADS)
    assert_agrees(scored.model, scored.feeds)


def test_what_lies_past_the_lengths_is_not_read():
    query, key, value = (each.array.copy() for each in APART)
    padded = case("Attention", 24, *map(Fed, (query, key, value)), None, None, None, Fed(ints(4, 2)))
    model = armlite.optimize(load(padded.model), "cpu")
    wanted = model.run(padded.feeds)["out0"]
    key[0, :, 4:] = key[1, :, 2:] = value[0, :, 4:] = value[1, :, 2:] = np.nan
    assert np.isfinite(wanted).all()
    np.testing.assert_array_equal(model.run(padded.feeds)["out0"], wanted)


@pytest.mark.parametrize("backend", ["ref", "cpu"])
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_nan_in_a_later_key_spoils_no_earlier_query(backend, tokens):
    causal = case("Attention", 23, *(x(1, 1, tokens, 8) for _ in range(3)), is_causal=1)
    model = armlite.optimize(load(causal.model), backend)
    wanted = model.run(causal.feeds)["out0"]
    causal.feeds["in1"][0, 0, -1, 0] = wanted[0, 0, -1] = np.nan
    np.testing.assert_array_equal(model.run(causal.feeds)["out0"], wanted)


def test_causal_attention_over_many_tokens_holds_no_square_of_them():
    long = case("Attention", 23, x(1, 2, 16384, 4), x(1, 1, 16384, 4), x(1, 1, 16384, 4), is_causal=1)
    assert layer_types(armlite.optimize(load(long.model), "cpu")) == ["Attention"]


POSITIONS = Fed(np.array([[0, 5, 2], [8, 8, 1]]))
ROTARY = [
    case("RotaryEmbedding", 23, x(2, 4, 3, 8), reals(9, 4), reals(9, 4), POSITIONS),
    case("RotaryEmbedding", 23, x(2, 4, 3, 8), x(2, 3, 4), x(2, 3, 4), interleaved=1),
    case("RotaryEmbedding", 23, x(2, 3, 32), reals(9, 2), reals(9, 2), POSITIONS, num_heads=4, rotary_embedding_dim=4),
]


@pytest.mark.parametrize("case", ROTARY, ids=lambda case: case.name)
def test_rotary_embedding(case):
    assert_agrees(case.model, case.feeds)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (case("Attention", 23, *TOGETHER), "q_num_heads"),
        (case("Attention", 23, x(2, 5, 3, 8), *APART[1:]), "key heads"),
        (case("Attention", 23, *APART, None, PAST[0]), "go together"),
        (case("Attention", 23, *APART, x(3, 6), outputs=4), "broadcast"),
        (case("RotaryEmbedding", 23, x(2, 4, 3, 8), x(2, 3, 3), x(2, 3, 3)), "half the rotated size"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_invalid_nodes_are_refused(case, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        load(case.model)
