"""Libraries that import onnxruntime, on it and on armlite with `install()` as the only change.

    python benchmarks/libraries.py rapidocr magika silero --voice VOICE.onnx piper --embedder FOLDER fastembed

Each library runs on each runtime in a new process with an empty cache. After two calls to warm up, the processes take
turns at calls of other sizes. It prints how far the answers differ and how long those calls took, and fails if an
answer is wrong. Magika, Piper and Silero choose their own threads.

Install the libraries yourself: rapidocr-onnxruntime, magika, piper-tts, fastembed and silero-vad.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WARMING = 2
REST = 0.5
"""Seconds before each call, as the other runtime's idle threads spin for a while after its own."""
WORDS = (
    "invoice total amount due March 2024 street number customer order shipping address payment received thank you "
    "for your business quantity price 19.99 7350 station platform departure arrival warranty serial model"
)


def sentence(rng, most):
    return " ".join(rng.choice(WORDS.split(), rng.integers(2, most)))


def page(rng):
    from PIL import Image, ImageDraw, ImageFont

    width, height = rng.integers(400, 1300), rng.integers(300, 1000)
    picture, top = Image.new("RGB", (width, height), "white"), 20
    while (size := int(rng.integers(18, 44))) + top + 20 < height:
        text = sentence(rng, max(3, width // (5 * size)))
        ImageDraw.Draw(picture).text((rng.integers(10, 60), top), text, "black", ImageFont.load_default(size))
        top += size + rng.integers(30, 90)
    return np.asarray(picture)


# Each gives a function and its arguments. An answer is a list of what must be equal and of arrays that must be close.
def rapidocr(rng, args):
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR(intra_op_num_threads=args.threads, inter_op_num_threads=1)

    def read(picture):
        boxes, texts, scores = zip(*reader(picture)[0])
        return [texts, boxes, np.array(scores)]

    return read, [page(rng) for _ in range(WARMING + args.calls)]


def magika(rng, args):
    from magika import Magika

    guesser = Magika()

    def guess(paths):
        results = guesser.identify_paths(paths)
        return [[str(result.output.label) for result in results], np.array([result.score for result in results])]

    files = sorted(path for path in Path(np.__file__).parent.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return guess, [list(rng.choice(files, count)) for count in range(1, WARMING + args.calls + 1)]


def piper(rng, args):
    from piper import PiperVoice, SynthesisConfig

    voice, no_noise = PiperVoice.load(args.voice), SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)

    def speak(text):
        return [chunk.audio_float_array for chunk in voice.synthesize(text, no_noise)]

    return speak, [sentence(rng, 12) for _ in range(WARMING + args.calls)]


def fastembed(rng, args):
    from fastembed import TextEmbedding

    folder = Path(os.environ["ARMLITE_CACHE_DIR"], "embedder")
    shutil.copytree(args.embedder, folder)
    for name, settings in ("config", {"pad_token_id": 0}), ("tokenizer_config", {"model_max_length": 256}):
        if not (path := folder / f"{name}.json").exists():
            path.write_text(json.dumps(settings | {"pad_token": "[PAD]"}))
    name = "sentence-transformers/all-MiniLM-L6-v2"
    embedder = TextEmbedding(name, str(folder), args.threads, specific_model_path=str(folder))
    batches = [[sentence(rng, 60) for _ in range(rng.integers(1, 9))] for _ in range(WARMING + args.calls)]
    return lambda texts: list(embedder.embed(texts)), batches


def silero(rng, args):
    import silero_vad
    import torch

    torch.set_num_threads(1)
    detectors = [silero_vad.load_silero_vad(onnx=True, opset_version=opset) for opset in (16, 15)]
    whole = silero_vad.load_silero_vad(sequence=True)

    def sound():
        """Vowels with a wavering pitch, and pauses."""
        seconds = np.arange(rng.integers(30000, 90000)) / 16000
        pitch = rng.uniform(100, 200) * (1 + 0.15 * np.sin(5 * seconds))
        first, second = 550 + 250 * np.sin(19 * seconds), 1500 + 500 * np.sin(13 * seconds)
        phase, voiced = np.cumsum(pitch) * 2 * np.pi / 16000, np.zeros_like(seconds)
        for n in range(1, 25):
            voiced += np.sin(n * phase) * sum(1 / (1 + ((n * pitch - peak) / 90) ** 2) for peak in (first, second))
        loudness = 0.2 * np.abs(np.sin(11 * seconds)) * (np.sin(3 * seconds) > -0.3)
        return torch.tensor(voiced * loudness + rng.normal(0, 0.002, seconds.size), dtype=torch.float32)

    def listen(audio):
        spans = [silero_vad.get_speech_timestamps(audio, detector) for detector in detectors]
        spans.append(silero_vad.get_speech_timestamps_sequence(audio, whole))
        chances = [detector.audio_forward(audio, 16000).numpy() for detector in detectors]
        return [spans, *chances, detectors[0].audio_forward(audio[::2], 8000).numpy()]

    return listen, [sound() for _ in range(WARMING + args.calls)]


LIBRARIES = {function.__name__: function for function in (rapidocr, magika, piper, fastembed, silero)}


def serve(pipe, library, ours, args):
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"ARMLITE_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
        if args.threads == 1 and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        if ours:
            import armlite.onnxruntime

            armlite.onnxruntime.install()
        function, calls = LIBRARIES[library](np.random.default_rng(args.seed), args)
        assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith("armlite") == ours
        clock = time.process_time if args.cpu_time else time.perf_counter
        pipe.send("ready")
        for argument in calls:
            pipe.recv()
            time.sleep(REST)
            start = clock()
            answer = function(argument)
            pipe.send((answer, clock() - start))


def difference(found, wanted):
    if not isinstance(wanted, np.ndarray):
        return 0.0 if found == wanted else np.inf
    return float(np.nan_to_num(np.abs(found - wanted).max(), nan=np.inf)) if found.shape == wanted.shape else np.inf


def compare(library, args):
    context, pipes = multiprocessing.get_context("spawn"), []
    for ours in True, False:
        near, far = context.Pipe()
        context.Process(target=serve, args=(far, library, ours, args), daemon=True).start()
        far.close()
        near.recv()
        pipes.append(near)
    worst, times = 0.0, []
    for _ in range(WARMING + args.calls):
        (found, ours), (wanted, theirs) = (pipe.send("go") or pipe.recv() for pipe in pipes)
        worst = max(worst, *map(difference, found, wanted), 0.0 if len(found) == len(wanted) else np.inf)
        times.append((ours, theirs))
    (ours, theirs), warming = np.sum(times[WARMING:], axis=0), np.sum(times[:WARMING], axis=0)
    ratios = [b / a for a, b in times[WARMING:]]
    print(
        f"{library}: answers differ by {worst:.1e}; {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.2f}x "
        f"(calls {min(ratios):.2f}x to {max(ratios):.2f}x, median {statistics.median(ratios):.2f}x); "
        f"warming {warming[0]:.2f} s against {warming[1]:.2f} s",
        flush=True,
    )
    return worst <= 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--voice", help="a Piper voice, with its .onnx.json beside it")
    parser.add_argument("--embedder", help="a folder with all-MiniLM-L6-v2's model.onnx and tokenizer.json")
    parser.add_argument("--threads", type=int, default=1, help="for the libraries that take a number")
    parser.add_argument("--calls", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's own time, on a busy machine")
    args = parser.parse_intermixed_args()
    for library, option in ("piper", "voice"), ("fastembed", "embedder"):
        if library in args.libraries and not getattr(args, option):
            parser.error(f"{library} needs --{option}")
    wrong = [library for library in args.libraries if not compare(library, args)]
    sys.exit(f"wrong answers from {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
