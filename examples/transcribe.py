"""Transcribe a WAV file with Whisper.

    pip install onnx "tokenizers>=1" optimum-onnx torch    # the last two only for the export
    optimum-cli export onnx --task automatic-speech-recognition-with-past --model openai/whisper-tiny whisper
    python transcribe.py whisper speech.wav

Whisper hears 30 seconds at a time. A longer file is cut where it is quietest, and each part gets a line.
"""

import argparse
import json
import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import armlite

RATE, WINDOW, HOP = 16000, 400, 160
PART = 30 * RATE


def read_wav(path: str) -> np.ndarray:
    """One channel at Whisper's rate, from -1 to 1."""
    with wave.open(path) as wav:
        channels, width, rate, count = wav.getparams()[:4]
        data = np.frombuffer(wav.readframes(count), np.uint8)
    data = data[: len(data) - len(data) % (width * channels)].reshape(-1, width)
    words = np.pad(data ^ 128 if width == 1 else data, ((0, 0), (4 - width, 0)))  # 8-bit samples have no sign
    samples = words.view("<i4").reshape(-1, channels).mean(axis=1) / 2**31
    length = len(samples) * RATE // rate
    return np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples) if length else samples[:0]


def parts(samples: np.ndarray) -> Iterator[np.ndarray]:
    while len(samples) > PART:
        tenths = samples[:PART].reshape(300, -1)
        cut = (200 + np.square(tenths[200:]).sum(axis=1).argmin()) * tenths.shape[1]
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def log_mel(samples: np.ndarray, bands: int) -> np.ndarray:
    """[bands, 3000]. Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above."""
    padded = np.pad(np.pad(samples, (0, PART - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:PART:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    filters = [np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(bands)]
    levels = np.log10(np.maximum(np.array(filters) @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)


def past(name: str) -> str:
    return name.replace("present", "past_key_values")


class Whisper:
    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / "generation_config.json").read_bytes())
        self.tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
        self.encoder = armlite.optimize(armlite.load(folder / "encoder_model.onnx"))
        network = armlite.load(folder / "decoder_model_merged.onnx")
        # The keys and values of the words grow with each run, so the model keeps them itself.
        self.decoder = armlite.optimize(network, carry={n: past(n) for n in network.outputs if ".decoder." in n})

    def transcribe(self, samples: np.ndarray, language: str | None) -> str:
        settings = self.settings
        features = log_mel(samples, self.encoder.inputs["input_features"].shape[1])
        audio = self.encoder.run(features[None])["last_hidden_state"]
        prompt = [settings["decoder_start_token_id"]]
        if languages := settings.get("lang_to_id"):
            if language is None:
                logits = next(self.scores(audio, prompt))
                prompt.append(max(languages.values(), key=lambda token: logits[token]))
            else:
                prompt.append(languages.get(f"<|{language}|>") or sys.exit(f"Whisper has no language {language!r}"))
            prompt.append(settings["task_to_id"]["transcribe"])
        prompt.append(settings["no_timestamps_token_id"])

        ids, end = list(prompt), settings["eos_token_id"]
        for logits in self.scores(audio, ids):
            logits[settings["suppress_tokens"] + settings["begin_suppress_tokens"] * (ids == prompt)] = -np.inf
            ids.append(int(logits[: end + 1].argmax()))  # only special tokens come after the end
            if ids[-1] == end or len(ids) == settings["max_length"]:
                break
        return self.tokenizer.decode(ids[len(prompt) :]).strip()

    def scores(self, audio: np.ndarray, ids: list[int]) -> Iterator[np.ndarray]:
        """The logits for the token after `ids`, each time that the caller has added to them."""
        self.decoder.reset_state()
        wanted, done = self.decoder.inputs, 0
        inputs = {n: np.zeros((1, i.shape[1], 0, i.shape[3]), i.dtype) for n, i in wanted.items() if ".encoder." in n}
        inputs["encoder_hidden_states"] = audio
        while True:
            inputs |= {"input_ids": [ids[done:]], "cache_position": list(range(done, len(ids)))}
            inputs["use_cache_branch"] = np.array([done > 0])
            outputs = self.decoder.run({name: inputs[name] for name in wanted})
            if not done:  # the keys and values of the audio come from the first run only
                inputs |= {past(name): array for name, array in outputs.items() if ".encoder." in name}
            done = len(ids)
            yield outputs["logits"][0, -1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("wav")
    parser.add_argument("--language", help="such as en or de; by default Whisper tells")
    arguments = parser.parse_args()
    try:
        samples = read_wav(arguments.wav)
    except (wave.Error, EOFError) as error:
        sys.exit(
            f"{arguments.wav} is no plain PCM WAV file ({error}); convert it: ffmpeg -i FILE -ar 16000 -ac 1 new.wav"
        )
    whisper = Whisper(arguments.folder)
    for part in parts(samples):
        print(whisper.transcribe(part, arguments.language), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (armlite.ArmliteError, OSError) as error:
        sys.exit(f"Error: {error}")
