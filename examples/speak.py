"""Speak a text into a WAV file, with a Piper voice.

    sudo apt-get install espeak-ng    # it turns words into phonemes
    pip install onnx huggingface_hub
    python speak.py "The train is late. Please wait here." late.wav

The first run downloads the voice, 64 MB. --voice takes another .onnx file, with its .onnx.json beside it.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import unicodedata
import wave
from pathlib import Path

import numpy as np

import armlite

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PAUSE_SECONDS = 0.2


def phonemes(sentence: str, language: str) -> str:
    """espeak-ng drops the punctuation, which the voice needs for its pauses and its tune."""
    clauses = []
    for words, mark in re.findall(r"(.+?)([,;:.!?]+(?=\s|$)|$)", sentence):
        command = ["espeak-ng", "-q", "--ipa", "-v", language]
        spoken = subprocess.run(command, input=words, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
        clauses.append(" ".join(re.sub(r"\(.+?\)", "", spoken).split()) + mark[:1])  # (en) marks a change of language
    return unicodedata.normalize("NFD", " ".join(clauses))


def speak(model: armlite.Model, settings: dict, sounds: str) -> np.ndarray:
    """Samples from -1 to 1. The voice wants a mark at each end, and a blank after every phoneme."""
    table, style = settings["phoneme_id_map"], settings["inference"]
    ids = [number for sound in f"^{sounds}" if sound in table for number in table[sound] + table["_"]] + table["$"]
    scales = [style["noise_scale"], style["length_scale"], style["noise_w"]]
    inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": scales, "sid": [0]}
    return model.run({name: inputs[name] for name in model.inputs})["output"].ravel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("wav")
    parser.add_argument("--voice")
    arguments = parser.parse_args()
    if not shutil.which("espeak-ng"):
        sys.exit("This needs espeak-ng; on Debian and Ubuntu: sudo apt-get install espeak-ng")

    if not (voice := arguments.voice):
        from huggingface_hub import hf_hub_download

        hf_hub_download(VOICES, f"{VOICE}.json")
        voice = hf_hub_download(VOICES, VOICE)
    settings = json.loads(Path(f"{voice}.json").read_bytes())
    model, rate = armlite.optimize(armlite.load(voice)), settings["audio"]["sample_rate"]

    parts = []
    for sentence in re.split(r"(?<=[.!?]) ", " ".join(arguments.text.split())):
        parts += (
            speak(model, settings, phonemes(sentence, settings["espeak"]["voice"])),
            np.zeros(int(rate * PAUSE_SECONDS)),
        )
    samples = np.concatenate(parts)
    with open(arguments.wav, "wb") as file, wave.open(file) as wav:
        wav.setparams((1, 2, rate, 0, "NONE", ""))
        wav.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    print(f"Wrote {len(samples) / rate:.1f} s of speech to {arguments.wav}")


if __name__ == "__main__":
    try:
        main()
    except (armlite.ArmliteError, OSError) as error:
        sys.exit(f"Error: {error}")
