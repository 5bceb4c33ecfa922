"""What a file says of itself."""

import json
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import onnx
import pytest

import armlite
from armlite.importers import metadata
from support.onnx.models import parsed
from support.tflite.embedded import described_input, described_output, description, with_metadata
from support.tflite.writer import Graph, Op, assemble, given, result

DESCRIBED = description(
    [described_input([1, 2, 3], [0.1])],
    [described_output("probability", "en.txt", "fr.txt")],
    name="Shapes",
    about="Tells shapes",
    version="v2",
    author="Ada",
    license="MIT",
)
FILES = {"fr.txt": "rond\n\ncarré\n", "en.txt": "\ufeffcircle\r\n\r\nsquare\r\n"}


def tflite(described=DESCRIBED, files=FILES, **more):
    x, y = given(np.ones((1, 3), np.float32), name="x"), result(name="y")
    model = assemble(Graph.around(Op("LOGISTIC", [x], [y])), signatures={"main": (0, {"pixels": x}, {"scores": y})})
    model.description = "Written by a test"
    return with_metadata(model, described, files, **more)


def test_onnx():
    model = parsed("shapes (float[batch, 3] x) => (float[rows, 3] y, float[other, 3] x) { y = Relu(x) }")
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org.example", "Tells", 7
    own = {"producer": "mine", "@producer": "also mine", "names": "{0: 'circle', 2: \"it's\"}"}
    onnx.helper.set_model_props(model, own)
    network = armlite.load(model.SerializeToString())
    facts = {"@producer": "maker", "@graph_name": "shapes", "@domain": "org.example", "@description": "Tells"}
    assert network.metadata.items() >= (facts | {"@version": "7", "producer": "mine"}).items()
    assert metadata.properties(network.metadata) == own
    assert metadata.labels(network.metadata, "y") == ["circle", "", "it's"]
    assert metadata.normalisation(network.metadata, "x") is None
    assert network.inputs["x"].axis_names == ("batch", None)
    assert network.outputs["y"].axis_names == ("rows", None)


@pytest.mark.parametrize(("signature", "x", "y"), [(None, "x", "y"), ("main", "pixels", "scores")])
def test_tflite(signature, x, y):
    found = armlite.load(tflite(), signature=signature).metadata
    facts = {"@name": "Shapes", "@description": "Tells shapes", "@version": "v2", "@author": "Ada", "@license": "MIT"}
    assert found.items() >= (facts | {"@producer": "Written by a test"}).items()
    assert metadata.labels(found, y) == ["circle", "", "square"]
    assert metadata.role(found, y) == "probability"
    assert metadata.normalisation(found, x) == ((1, 2, 3), (0.1,))
    assert metadata.properties(found) == {}


def test_public_file(models):
    network = armlite.load(models / "mobilenet_v2_224_uint8.tflite")
    assert metadata.labels(network.metadata, *network.outputs)[89] == "macaw"
    assert metadata.normalisation(network.metadata, *network.inputs) == ((127.5,), (127.5,))


@pytest.mark.parametrize(
    ("described", "files"),
    [
        (None, {"metadata.json": json.dumps({"task": "detect", "names": {"0": "a", "1": "b"}})}),
        (DESCRIBED, {"en.txt": str({"task": "detect", "names": {0: "a", 1: "b"}})}),
    ],
)
def test_ultralytics_settings_are_not_one_label(described, files):
    assert metadata.labels(armlite.load(tflite(described, files)).metadata, "y") == ["a", "b"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tflite(files=None), "not packed with the model"),
        (lambda: tflite(files={"en.txt": b"caf\xe9"}), "not UTF-8"),
        (lambda: tflite().replace(b"circle", b"circus"), "Bad CRC"),
        (lambda: tflite(files={"en.txt": bytes(17 << 20)}, compression=zipfile.ZIP_DEFLATED), "over 16 MiB"),
        (lambda: tflite(compression=zipfile.ZIP_BZIP2), "other than deflate"),
        (lambda: tflite(DESCRIBED[:40]), "metadata is damaged"),
        (lambda: tflite(description([], [described_output("a", "en.txt")] * 2)), "describes 2 outputs, not 1"),
        (lambda: tflite(None, {"metadata.json": "{"}), "not a JSON object"),
    ],
)
def test_damaged_labels_are_named_and_the_model_loads(make, cause):
    network = armlite.load(make())
    with pytest.warns(armlite.ArmliteWarning, match=cause):
        assert metadata.labels(network.metadata, "y") is None


def test_no_damage_to_the_metadata_stops_a_load():
    data, random = tflite(), np.random.default_rng(0)
    start = data.index(DESCRIBED)
    places = [*range(start, start + len(DESCRIBED)), *range(data.index(b"PK\3\4"), len(data))]
    for place in places:
        changed = bytearray(data)
        changed[place] ^= int(random.integers(1, 256))
        network = armlite.load(changed)
        assert len(network.layers) == 1
        with warnings.catch_warnings(action="ignore", category=armlite.ArmliteWarning):
            assert metadata.labels(network.metadata, "y") in (None, ["circle", "", "square"], ["rond", "", "carré"])


@pytest.mark.parametrize("names", ["{0: 'a', 1: 'b'", "[null]", "{-1: 'a'}", "{9999999999: 'a'}", "[" * 9999, "{}"])
def test_unreadable_names(names):
    with pytest.warns(armlite.ArmliteWarning, match="labels for 'y' are not used"):
        assert metadata.labels({"names": names}, "y") is None


@pytest.mark.parametrize(("mean", "std"), [([1], [0]), ([np.nan], [1]), ([1], []), ([1, 2], [1, 2, 3])])
def test_unusable_normalisation(mean, std):
    found = armlite.load(tflite(description([described_input(mean, std)]))).metadata
    with pytest.warns(armlite.ArmliteWarning, match="mean and deviation for 'x' are not used"):
        assert metadata.normalisation(found, "x") is None


def test_onnx_pixel_range():
    assert metadata.normalisation({"Image.NominalPixelRange": "Normalized_0_1"}, "x") == ((0,), (255,))


def test_the_module_is_light():
    code = "import sys, armlite.importers.metadata; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "armlite.importers.metadata" in loaded
    assert not {"pydantic", "onnx", "llvmlite", "armlite.layers"} & set(loaded)
