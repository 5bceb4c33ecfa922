"""Streams of tokens and of text, judged by ONNX Runtime reading the whole text each time."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import armlite
from armlite.planning.planner import Planner
from armlite.runtime.model import Model
from armlite.text import Generator
from armlite.text.decoder import PIECE
from support.onnx.models import parsed
from support.text import CONTEXT, END, START, VOCABULARY, decoder, greedy, with_two_tables, write_folder

LONG = np.random.default_rng(1).integers(0, 256, 2 * PIECE + 9).tolist()


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return Generator(write_folder(tmp_path_factory.mktemp("model")), "cpu", threads=1)


def tokens(generator, prompt, count=6, **choice):
    return list(generator.tokens(prompt, count, stop=(), **choice))


@pytest.fixture
def runs(monkeypatch):
    """The number of tokens in each run."""
    lengths, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda self, feed: lengths.append(feed["input_ids"].size) or run(self, feed))
    return lengths


def test_one_plan_serves_every_length(tmp_path, monkeypatch):
    plans, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda self, graph: plans.append(graph) or plan(self, graph))
    generator = Generator(write_folder(tmp_path), "cpu", threads=1)
    for prompt in ([7], [3, 4], LONG[:40], LONG[::-1]):
        assert tokens(generator, prompt) == greedy(prompt, 6)
    assert len(plans) == 1


def test_a_prompt_goes_in_pieces_and_gets_one_row_of_logits(generator, runs):
    tokens(generator, [1], 1)
    assert tokens(generator, LONG, 2) == greedy(LONG, 2)
    assert runs[1:] == [PIECE, PIECE, 9, 1]
    shown = {layer["layer"]: layer["output"] for layer in generator.model.explanation.to_dict()["layers"]}
    assert shown["product"] == f"float32 1x1x{VOCABULARY}"


def test_a_text_that_becomes_long_is_read_again(tmp_path, runs):
    model = with_two_tables(decoder(), PIECE + 20)
    generator = Generator(write_folder(tmp_path, model), "cpu", threads=1)
    for prompt in (LONG[: PIECE + 18], LONG, LONG[:9] + LONG[:PIECE][::-1] + LONG[:30], LONG[:9]):
        assert tokens(generator, prompt) == greedy(prompt, 6, model)
    assert runs[:7] == [PIECE, 18, 1, 1, PIECE + 21, 1, 1]


def test_only_what_a_prompt_adds_is_read(generator, runs):
    text = [9, 8, 7, *tokens(generator, [9, 8, 7], 4), 1, 2]
    runs.clear()
    assert tokens(generator, text, 2) == greedy(text, 2)
    assert runs == [3, 1] and generator.usage.cached_tokens == 6


@pytest.mark.parametrize(
    ("prompt", "cached"), [(LONG[:20], 19), (LONG[:10], 9), ([*LONG[:12], 5, 6], 12), ([1, *LONG[:20]], 0)]
)
def test_a_prompt_may_repeat_shorten_or_leave_the_last(generator, prompt, cached):
    tokens(generator, LONG[:20])
    assert tokens(generator, prompt) == greedy(prompt, 6)
    assert generator.usage.cached_tokens == cached


def test_a_state_that_cannot_be_cut_back_is_made_afresh(tmp_path):
    model = parsed("""summing (int64[b, n] input_ids, int64[b, 1] past_sum)
        => (float[b, n, 50] logits, int64[b, 1] present_sum)
        <int64 axis = {1}, int64 size = {50}, float[2] values = {0, 1}> {
            own = CumSum (input_ids, axis)
            sums = Add (own, past_sum)
            present_sum = ReduceMax <axes = [1]> (sums)
            logits = OneHot (sums, size, values)
        }""")
    generator = Generator(write_folder(tmp_path, model), "ref")
    assert tokens(generator, [1, 2, 3], 3) == [6, 12, 24]
    assert tokens(generator, [1, 2, 4], 2) == [7, 14]


def test_streams_may_be_dropped_interleaved_or_on_threads(generator):
    prompts = [LONG[:9], LONG[:5], [4, 4]]
    wanted = [greedy(prompt, 6) for prompt in prompts]
    next(generator.tokens(LONG[:30]))
    streams = [generator.tokens(prompt, 6, stop=()) for prompt in prompts]
    assert list(zip(*streams)) == list(zip(*wanted))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: tokens(generator, prompt), prompts)) == wanted


@pytest.mark.parametrize("is_committed", [False, True])
def test_an_interrupt_on_either_side_of_a_run_does_no_harm(generator, monkeypatch, is_committed):
    stream, run = generator.tokens(LONG[:7], stop=()), Model.run
    text = [*LONG[:7], next(stream)]

    def interrupted(self, feed):
        if is_committed:
            run(self, feed)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Model, "run", interrupted)
        next(stream)
    assert tokens(generator, text) == greedy(text, 6)
    assert generator.usage.cached_tokens == 7


def test_what_ends_a_stream(generator):
    wanted = greedy([5], 6)
    assert list(generator.tokens([5], stop=[wanted[3]])) == wanted[: wanted.index(wanted[3])]
    assert generator.usage.ended_by == "stop"
    assert tokens(generator, [5], 0) == [] and generator.usage.ended_by == "max_tokens"
    full = (LONG * 2)[: CONTEXT - 2]
    assert tokens(generator, full, None) == greedy(full, 3) and generator.usage.ended_by == "context"


def test_a_seed_repeats_the_draws(generator):
    first, again, other = (tokens(generator, [5], 12, temperature=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert tokens(generator, [5], temperature=2, top_k=1) == greedy([5], 6)


@pytest.mark.parametrize(
    ("prompt", "choice", "message"),
    [
        ([1] * (CONTEXT + 1), {}, "has 401 tokens, but the model's context holds 400"),
        ([], {}, "empty"),
        ([VOCABULARY], {}, "not among the model's 259"),
        ([-1], {}, "flat list of token ids"),
        ("Hello", {}, "flat list of token ids"),
        (np.ones((1, 3), int), {}, "flat list of token ids"),
        ([1], {"stop": ["\n"]}, "stop must be"),
        ([1], {"max_tokens": -1}, "max_tokens must be"),
        ([1], {"temperature": math.nan}, "temperature must be"),
        ([1], {"top_p": 0}, "top_p must be"),
        ([1], {"top_k": 0.5}, "top_k must be"),
        ([1], {"seed": "a"}, "seed must be"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_token(generator, prompt, choice, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        generator.tokens(prompt, **choice)


def test_a_merged_decoder_needs_no_causal_mask_beside_a_past(tmp_path):
    generator = Generator(write_folder(tmp_path, decoder(merged=True), "onnx/decoder_model_merged.onnx"), "cpu", 1)
    text = LONG + tokens(generator, LONG) + [1, 2, 3]
    assert text[:-3] == LONG + greedy(LONG, 6)
    assert tokens(generator, text) == greedy(text, 6)


def test_the_size_of_a_head_may_be_left_to_genais_settings(tmp_path):
    model = decoder()
    for port in model.graph.input[3:]:
        port.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    with pytest.raises(armlite.ArmliteError, match="nothing tells the sizes of its cache"):
        Generator(write_folder(tmp_path, model), "ref")
    write_folder(tmp_path, model, genai_config={"model": {"decoder": {"head_size": 8}}})
    assert tokens(Generator(tmp_path, "ref"), [1, 2]) == greedy([1, 2], 6)


def test_a_model_that_takes_one_token_at_a_time(tmp_path):
    model = decoder()
    for port in model.graph.input[0:3:2]:
        port.type.tensor_type.shape.dim[1].dim_value = 1
    assert tokens(Generator(write_folder(tmp_path, model), "ref"), [1, 2, 3], 2) == greedy([1, 2, 3], 2)


def test_a_chat_keeps_its_cache_and_streams_whole_characters(tmp_path):
    with Generator(write_folder(tmp_path, decoder(":né😀中")), "ref") as generator:
        messages = [{"role": "user", "content": "Hi"}]
        assert list(generator.chat(messages)) == ["n", "é", "😀", "中"]
        prompt = [START, *b"u:Hi", END, START, *b"a:"]
        assert (generator.usage.prompt_tokens, generator.usage.tokens) == (len(prompt), 10)
        messages += [{"role": "assistant", "content": "né😀中"}, {"role": "user", "content": "More"}]
        assert "".join(generator.chat(messages, max_tokens=5)) == "né"
        assert generator.usage.cached_tokens == len(prompt) + 10
        assert list(generator.complete("né")) == ["😀", "中"]
        with pytest.raises(armlite.ArmliteError, match="bytes that are no characters"):
            generator.complete("\udcff")
    with pytest.raises(armlite.ArmliteError, match="closed"):
        list(generator.complete("n"))


def test_a_stray_byte_does_not_end_the_text(tmp_path):
    generator = Generator(write_folder(tmp_path, decoder(b":\xc3\xa9\xffbc")), "ref")
    assert "".join(generator.complete(":")) == "é\ufffdbc"


def test_logits_that_are_not_numbers(tmp_path):
    model = decoder()
    (gain,) = [tensor for tensor in model.graph.initializer if tensor.name == "gain"]
    gain.CopyFrom(onnx.numpy_helper.from_array(np.full(8, np.nan, np.float32), "gain"))
    with pytest.raises(armlite.ArmliteError, match="not finite"):
        tokens(Generator(write_folder(tmp_path, model), "ref"), [1])
