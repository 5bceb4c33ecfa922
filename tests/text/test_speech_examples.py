"""The parts of the Whisper and Piper examples that need neither model."""

import importlib
import wave
from pathlib import Path

import numpy as np
import pytest

import armlite


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def tone(hertz, rate):
    return np.sin(2 * np.pi * hertz * np.arange(rate) / rate) / 2


@pytest.mark.parametrize(("channels", "width", "rate"), [(1, 1, 8000), (1, 2, 16000), (2, 3, 44100), (2, 4, 22050)])
def test_any_pcm_file_comes_out_at_whispers_rate(example, tmp_path, channels, width, rate):
    words = (np.repeat(tone(440, rate), channels) * 2**31).astype("<i4")
    data = words.view(np.uint8).reshape(-1, 4)[:, 4 - width :] ^ (128 if width == 1 else 0)
    with wave.open(str(tmp_path / "a.wav"), "wb") as wav:
        wav.setparams((channels, width, rate, 0, "NONE", ""))
        wav.writeframes(data.tobytes())
    np.testing.assert_allclose(example("transcribe").read_wav(str(tmp_path / "a.wav")), tone(440, 16000), atol=0.015)


def test_a_tone_lands_in_its_mel_band(example):
    features = example("transcribe").log_mel(tone(1000, 16000), 80)
    # 1 kHz is 15 of the 45.2 mel, so the 27th of 81 steps. Silence lies 80 dB, or 2, below the peak.
    assert features.shape == (80, 3000) and features[:, 50].argmax() == 26
    np.testing.assert_allclose(features[:, 200], features.max() - 2, atol=1e-6)


def test_long_sound_is_cut_in_a_pause(example):
    samples = np.ones(50 * 16000)
    samples[25 * 16000 : 26 * 16000] = 0
    assert [len(part) / 16000 for part in example("transcribe").parts(samples)] == [25, 25]


def test_a_voice_gets_its_phonemes_between_marks_and_blanks(example):
    network = armlite.Network()
    network.output(network.input("input", (1, None), "int64"), "output")
    settings = {
        "phoneme_id_map": {"_": [0], "^": [1], "$": [2], "a": [14], "ˈ": [120]},
        "inference": {"noise_scale": 0, "length_scale": 1, "noise_w": 0},
    }
    assert example("speak").speak(armlite.optimize(network, "ref"), settings, "ˈa§").tolist() == [
        1,
        0,
        120,
        0,
        14,
        0,
        2,
    ]
