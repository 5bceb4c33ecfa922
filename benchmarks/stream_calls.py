"""The streams of streams.py: for each model, calls whose sizes do not repeat.

A stream is a generator of answers. With `warming` it makes a few calls, of sizes that the timed ones do not have.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Stream(NamedTuple):
    file: str
    answers: Callable
    tolerance: float = 1e-3
    """The error allowed in an answer, relative to its largest value."""
    carried: str | None = None
    """What the names of the outputs that feed the next call have in them."""


def sentences(runtime, rng, warming):
    """Batches of padded text, as a search index gets them."""
    lengths = [100, 120] if warming else rng.permutation(np.arange(6, 96))[:60]
    for length in lengths:
        counts = rng.integers(length // 2, length, (rng.integers(1, 9), 1), endpoint=True)
        mask = np.int64(np.arange(length) < counts)
        feed = {"input_ids": mask * rng.integers(1000, 30000, mask.shape), "attention_mask": mask}
        yield runtime.run(feed | {"token_type_ids": np.zeros_like(mask)})["last_hidden_state"][:, 0]


def _crops(rng, warming, least, count):
    """Pictures of many heights and widths, with values from 0 to 1."""
    canvas = rng.random((1, 3, 672, 672), np.float32)
    sides = np.arange(least, 641, 32)
    sizes = rng.permutation(np.dstack(np.meshgrid(sides, sides)).reshape(-1, 2))[:count]
    return (canvas[:, :, :height, :width] for height, width in ([(672, 320), (128, 672)] if warming else sizes))


def faces(runtime, rng, warming):
    for crop in _crops(rng, warming, 160, 60):
        yield runtime.run({"input": crop * 255})["cls_8"]


def objects(runtime, rng, warming):
    """How many boxes are found depends on the picture. Only the best scores count, as near ties may go either way."""
    for crop in _crops(rng, warming, 320, 20):
        yield np.sort(runtime.run({"images": crop.copy()})["scores"])[-20:]


def phrases(runtime, rng, warming):
    """How long the sound is depends on the phonemes. The voice's noise is off, so that answers can be compared."""
    for count in [8, 60] if warming else rng.permutation(np.arange(10, 100, 9)):
        ids = np.zeros((1, 2 * count + 3), np.int64)  # a pause follows each phoneme
        ids[0, ::2] = [1, *rng.integers(14, 39, count), 2]
        feed = {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}
        yield runtime.run(feed)["output"]


def _steps(prompt, count):
    """The positions of each call: a prompt, and then one token at a time."""
    return np.split(np.arange(prompt + count), range(prompt, prompt + count))


def transcript(runtime, rng, warming):
    """The keys and values of the audio come from the first call, and are passed to all the others."""
    runtime.reset()
    feed = runtime.empty_caches(".encoder.") | {
        "encoder_hidden_states": rng.standard_normal((1, 1500, 384), np.float32)
    }
    for positions in _steps(2, 1) if warming else _steps(4, 60):
        is_later = positions[0] > 0
        feed |= {"input_ids": rng.integers(200, 5000, (1, positions.size)), "cache_position": positions}
        outputs = runtime.run(feed | {"use_cache_branch": np.array([is_later])})
        if not is_later:
            feed |= {past(name): array for name, array in outputs.items() if ".encoder." in name}
        yield outputs["logits"][0, -1]


def reply(runtime, rng, warming):
    """Both runtimes get the same tokens, whichever they would have chosen."""
    runtime.reset()
    for positions in _steps(9, 2) if warming else _steps(64, 32):
        feed = {"input_ids": rng.integers(200, 20000, (1, positions.size)), "position_ids": positions[None]}
        yield runtime.run(feed | {"attention_mask": np.ones((1, positions[-1] + 1), np.int64)})["logits"][0, -1]


def past(name):
    """The input that goes with an output of a cache."""
    return name.replace("present", "past_key_values")


STREAMS = {
    "embed": Stream("minilm_f32.onnx", sentences),
    "embed_int8": Stream("minilm_dynamic_int8.onnx", sentences, 0.25),
    "faces": Stream("yunet_n_dynamic_f32.onnx", faces),
    "detect": Stream("detector_nms_f32.onnx", objects),
    "speak": Stream("piper_ljspeech_f32.onnx", phrases),
    "transcribe": Stream("whisper_tiny_decoder_f32.onnx", transcript, carried=".decoder."),
    "decode": Stream("smollm2_135m_f32.onnx", reply, carried="present."),
}
