import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from armlite import load, optimize, quantize, save
from support.floats import classifier, pictures


@pytest.fixture
def photos(armlite):
    save(classifier(), "float.onnx")
    Path("photos").mkdir()
    for turn in range(4):
        Image.open("picture.png").rotate(90 * turn).save(f"photos/{turn}.png")
    return "photos"


def test_a_folder_gives_a_file_and_a_report(armlite, photos):
    result = armlite("quantize", "float.onnx", photos, "-o", "small.onnx")
    for pattern in (
        r"weights +[\d.]+ KiB +[\d.]+ KiB +0\.2\d",
        "a run",
        r"scores +\d\.\d\d%",
        r"first +Conv2d .* int8",
    ):
        assert re.search(pattern, result.stdout), result.stdout
    assert "Calibrating" in result.stderr and "small.onnx" in result.stderr
    here, there = (optimize(each).run(*pictures(1)) for each in (quantize(classifier(), photos), load("small.onnx")))
    assert np.array_equal(here["scores"], there["scores"])


def test_pictures_are_scaled_as_for_run(armlite, photos):
    options = "--mean", 0, "--std", 1, "--input-type", "uint8", "--max-error", "20%"
    report = armlite.json("quantize", "float.onnx", photos, "-o", "small.onnx", *options)
    assert (report["calibrated"], report["held_out"]) == (3, 1)
    image = load("small.onnx").inputs["image"].info
    assert (image.dtype, image.zero_point) == (np.uint8, 0) and 0.5 < image.scale <= 1


def test_weights_alone(armlite, photos):
    assert "no samples" in armlite("quantize", "float.onnx", "--weights", 8, "-o", "small.onnx").stdout
    assert Path("small.onnx").stat().st_size < Path("float.onnx").stat().st_size / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["float.onnx"], "there are no samples"),
        (["float.onnx", "photos", "nan.npy"], "nan.npy: input 'image' holds NaN"),
        (["float.onnx", "flat.npy"], "flat.npy: input 'image' wants"),
        (["model.tflite", "photos"], "already quantised"),
        (["float.onnx", "photos", "-o", "float.onnx"], "is the model itself"),
        (["float.onnx", "photos", "-o", "nowhere/small.onnx"], "there is no folder"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(armlite, photos, arguments, message):
    np.save("nan.npy", pictures(1)[0] * np.nan)
    np.save("flat.npy", pictures(1)[0].ravel())
    result = armlite("quantize", "-o", "small.onnx", *arguments, status=1)
    assert message in result.stderr.splitlines()[-1] and not Path("small.onnx").exists()


def test_the_benchmark_beside_quantize_static_gives_its_table(photos):
    script = Path(__file__).parents[2] / "benchmarks/quantize.py"
    options = ["--calibrate", photos, "--judge", photos, "--samples", "5", "--rounds", "1"]
    process = subprocess.run([sys.executable, script, "float.onnx", *options], capture_output=True, text=True)
    assert re.search(r"armlite +\d\.\d\d%.*\n +quantize_static +[\d.]+%", process.stdout), (
        process.stdout + process.stderr
    )
