"""ONNX Runtime's attention operators with a past, and rotary embedding."""

import itertools

import numpy as np
import pytest

import armlite
from support.onnx import decoders
from support.onnx.decoders import blank, step, tables
from support.onnx.models import Fed, assert_agrees, assert_close, case, ints, layer_types, load, reals, session, x

FORMS = {
    "packed": {},
    "apart": {"packed": False, "pairs": 0, "scale": 0.4},
    "interleaved": {"rotary_interleaved": 1, "softcap": 1.5},
    "window": {"local_window_size": 4},
}


def int32(*values):
    return Fed(np.array(values, np.int32))


@pytest.mark.parametrize("form", FORMS)
def test_one_plan_serves_prompts_and_tokens(form):
    written = decoders.group_query(**FORMS[form])
    model, judge, past = armlite.optimize(load(written), ["cpu"], fallback=False), session(written), blank(written)
    plans = []
    for start, stop in itertools.pairwise([0, 20, 21, 22, 60, 61]):
        feed = step(stop - start, stop) | past
        wanted = judge.run(None, feed)
        assert_close(model.run(feed), wanted)
        past = dict(zip(past, wanted[1:]))
        plans.append(model._executor.current_plan())
    assert len(set(plans[1:])) == 1
    assert layer_types(model).count("Attention") == 1


@pytest.mark.parametrize("backend", ["ref", "cpu"])
@pytest.mark.parametrize("room", [0, 12], ids=["growing", "padded buffer"])
def test_each_item_of_a_batch_has_its_own_length(backend, room):
    written = decoders.group_query()
    model, judge = armlite.optimize(load(written), [backend]), session(written)
    ours = theirs = blank(written, room, batch=2)
    for tokens, lengths in [(5, (5, 2)), (1, (6, 3)), (1, (7, 4))]:
        feed = step(tokens, lengths[0], batch=2)
        feed["mask"][1, lengths[1] :] = 0
        results, wanted = list(model.run(feed | ours).values()), judge.run(None, feed | theirs)
        for result, answer in zip(results, wanted):
            assert result.shape == answer.shape
            for item, length in enumerate(lengths):
                np.testing.assert_allclose(result[item, ..., :length, :], answer[item, ..., :length, :], atol=1e-5)
        ours, theirs = dict(zip(ours, results[1:])), dict(zip(theirs, wanted[1:]))


@pytest.mark.parametrize("capacity", [0, 4, 7])
def test_a_cache_of_one_window_evicts_as_onnx_runtimes_does(capacity):
    written = decoders.group_query(local_window_size=4, sliding_window_cache=1)
    model, judge = armlite.optimize(load(written), ["cpu"], fallback=False), session(written)
    ours, theirs = blank(written, capacity), blank(written, capacity or 4)
    for start, stop in itertools.pairwise([0, 2, 3, 5, 6, 7, 8, 9, 20, 21, 22]):
        feed = step(stop - start, stop)
        (y, *caches), wanted = model.run(feed | ours).values(), judge.run(None, feed | theirs)
        np.testing.assert_allclose(y, wanted[0], atol=1e-5)
        for cache, answer in zip(caches, wanted[1:]) if capacity else ():
            assert cache.shape == answer.shape
            np.testing.assert_allclose(cache[:, :, : min(stop, 4)], answer[:, :, : min(stop, 4)], atol=1e-5)
        ours, theirs = dict(zip(ours, caches)), dict(zip(theirs, wanted[1:]))


GROUPED = {"num_heads": 2, "kv_num_heads": 1, "outputs": 3}
PAST = x(1, 1, 4, 32), x(1, 1, 4, 32)
MASK = Fed(np.array([[1, 1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 1, 1, 1]], np.int32))
PLACES = Fed(np.array([[3, 9, 4], [0, 1, 2]]))

CASES = [
    case(
        "ms.GroupQueryAttention",
        17,
        x(2, 3, 32),
        x(2, 3, 16),
        x(2, 3, 16),
        None,
        None,
        int32(2, 2),
        int32(3),
        **GROUPED,
    ),
    case("ms.GroupQueryAttention", 17, x(1, 2, 128), None, None, *PAST, int32(5), int32(6), causal=0, **GROUPED),
    case(
        "ms.GroupQueryAttention",
        17,
        *(x(1, 2, 128), None, None, *PAST, int32(5), int32(6), *tables(8), Fed(np.array([[7, 9]])), x(1, 2, 2, 6)),
        do_rotary=1,
        **GROUPED,
    ),
    case("ms.RotaryEmbedding", 17, x(2, 3, 24), PLACES, *tables(4)),
    case("ms.RotaryEmbedding", 17, x(2, 3, 24), Fed(ints(5)), *tables(4), interleaved=1),
    case("ms.RotaryEmbedding", 17, x(2, 3, 24), PLACES, *tables(2), num_heads=2, rotary_embedding_dim=4),
    case("ms.RotaryEmbedding", 17, x(2, 5, 3, 8), PLACES, *tables(4), scale=2.0),
    *(
        case("ms.Attention", 17, x(2, 3, 8), reals(8, 24), reals(24), MASK, x(2, 2, 2, 4, 4), outputs=2, **heads)
        for heads in ({"num_heads": 2}, {"num_heads": 2, "unidirectional": 1})
    ),
    *(
        case(
            "ms.MultiHeadAttention",
            17,
            *(x(2, count, 8), x(2, 3, 8), x(2, 3, 8), reals(24), MASK, None, x(2, 2, 4, 4), x(2, 2, 4, 4)),
            outputs=3,
            num_heads=2,
            unidirectional=1,
        )
        for count in (1, 2, 3)
    ),
    case("ms.MultiHeadAttention", 17, x(2, 3, 8), x(2, 2, 5, 4), x(2, 2, 5, 4), reals(24), num_heads=2),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_operators(case):
    assert_agrees(case.model, case.feeds)


def test_queries_and_keys_are_normalised_by_head():
    parts, weights = [reals(1, 3, heads, 16) for heads in (2, 1, 1)], [reals(16), reals(16)]
    normal = [part / np.sqrt((part**2).mean(-1, keepdims=True) + 1e-6) * w for part, w in zip(parts, weights)]

    def written(parts, *rest):
        inputs = *(Fed(part.reshape(1, 3, -1)) for part in parts), None, None, int32(2), int32(3), *tables(8)
        return case("ms.GroupQueryAttention", 17, *inputs, *rest, do_rotary=1, **GROUPED)

    ours, theirs = written(parts, *[None] * 5, *weights), written([*normal, parts[2]])
    assert_close(armlite.optimize(load(ours.model)).run(ours.feeds), session(theirs.model).run(None, theirs.feeds))


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_a_length_past_the_total_is_an_error(backend):
    wrong = case("ms.GroupQueryAttention", 17, x(1, 2, 128), None, None, *PAST, int32(9), np.int32(6), **GROUPED)
    with pytest.raises(armlite.ArmliteError, match="do not fit in the cache"):
        armlite.optimize(load(wrong.model), [backend]).run(wrong.feeds)
