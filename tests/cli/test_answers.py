"""Detectors and segmenters in `armlite run`. The made-up ones give fixed outputs, whatever their picture."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from armlite import Network, TensorInfo
from armlite.tools.answers import AnswerReader
from armlite.tools.images import PictureReader

SIDE, CELLS = 64, 64 + 16 + 4
YOLO = {"task": "detect", "names": "{0: 'ant', 1: 'bee', 2: 'cat'}"}
BOX = [50, 25, 150, 75]
"""In a picture of 200 by 100. In the input that is 16, 24, 48, 40 between bars, and 16, 16, 48, 48 without."""


@pytest.fixture
def run(armlite, serve):
    def run(outputs, *options, metadata=(), status=0):
        network = Network()
        network.input("image", (1, 3, SIDE, SIDE))
        network.metadata.update(metadata)
        for name, array in outputs.items() if isinstance(outputs, dict) else [("y", outputs)]:
            network.output(network.constant(array), name)
        serve(network)
        return armlite.json("run", "any", "wide.png", "--backends", "ref", *options, status=status)["runs"][0]

    Image.new("RGB", (200, 100)).save("wide.png")
    Path("three.txt").write_text("ant\nbee\ncat\n")
    return run


def found(run):
    return [(each["label"] or each["index"], round(each["score"], 3), each["box"]) for each in run["detections"]]


def table(count, *rows):
    array = np.zeros((1, count, len(rows[0])), np.float32)
    array[0, : len(rows)] = rows
    return array


RAW = table(CELLS, [33, 32, 32, 16, 0, 0, 0.8], [32, 32, 32, 16, 0, 0.1, 0.9], [8, 20, 4, 4, 0.2, 0, 0])
FRACTIONS = np.float32([1 / SIDE] * 4 + [1] * 3)


@pytest.mark.parametrize(
    ("output", "metadata", "options"),
    [
        (RAW.swapaxes(1, 2), YOLO, []),
        (RAW.swapaxes(1, 2), {}, ["--labels", "three.txt"]),
        ((RAW * FRACTIONS).swapaxes(1, 2), YOLO, []),
        (RAW[:, :20], YOLO, []),
        (table(3 * CELLS, [32, 32, 32, 16, 0.9, 0, 0, 1], [9, 30, 4, 4, 0.1, 1, 0, 0]), {}, ["--labels", "three.txt"]),
        (table(300, [16, 24, 48, 40, 0.9, 2], [0, 0, 9, 9, 0.9, 1]), YOLO, []),  # the second lies on a bar
    ],
    ids=["v8", "v8 without metadata", "fractions", "rows", "v5", "v10"],
)
def test_yolo(run, output, metadata, options):
    assert found(run(output, *options, metadata=metadata)) == [("cat", 0.9, BOX)]


def test_yolo_with_its_own_suppression_needs_only_ports_and_metadata():
    ports = {"inputs": {"x": TensorInfo((1, 3, None, None))}, "outputs": {"y": TensorInfo((None, 7))}}
    model = SimpleNamespace(**ports, metadata=YOLO | {"imgsz": "[64, 64]"})
    shown = PictureReader(model).read(Image.new("RGB", (200, 100), "white"))
    assert shown.array[0, 0, :, 0].tolist() == pytest.approx([114 / 255] * 16 + [1] * 32 + [114 / 255] * 16)
    (cat,) = AnswerReader(model).read({"y": np.float32([[0, 16, 24, 48, 40, 2, 0.5]])}, shown.fit).detections
    assert (cat.label, cat.score, list(cat.box)) == ("cat", 0.5, BOX)
    other = AnswerReader(model).read({"y": np.float32([[0, 2, 32, 32, 32, 16.5, 0.5]])}, shown.fit)
    assert other.detections is None and not other.outputs[0].top


def test_threshold_top_and_stretch(run):
    output = RAW.swapaxes(1, 2)
    assert [name for name, *_ in found(run(output, "--threshold", 0.15, metadata=YOLO))] == ["cat", "ant"]
    assert len(found(run(output, "--threshold", 0.15, "--top", 1, metadata=YOLO))) == 1
    assert found(run(output, "--stretch", metadata=YOLO)) == [("cat", 0.9, [50, 37.5, 150, 62.5])]
    assert found(run(output, "--threshold", 1, metadata=YOLO)) == []


SSD = {
    "boxes": table(3, [0.25, 0.25, 0.75, 0.75], [0, 0, 1, 1], [0, 0, 1, 1]),
    "a": np.float32([[2, 1, 0]]),
    "b": np.float32([[0.75, 0.25, 0.875]]),
    "count": np.float32([2]),
}


@pytest.mark.parametrize(
    "order", [("boxes", "a", "b", "count"), ("b", "boxes", "count", "a"), ("a", "boxes", "count", "b")]
)
def test_the_four_outputs_of_tflite_in_any_order(run, order):
    answer = run({name: SSD[name] for name in order}, metadata={"@labels:a": "ant\nbee\ncat\n"})
    assert found(answer) == [("cat", 0.75, BOX)]
    assert not any(output["top"] for output in answer["outputs"])


def test_a_background_at_the_top_of_the_labels_is_no_class_of_tflites(run):
    Path("map.txt").write_text("???\nant\nbee\ncat\n")
    assert found(run(SSD, "--labels", "map.txt")) == [("cat", 0.75, BOX)]


HALVES = np.repeat([0] * 48 + [2] * 16, SIDE).reshape(1, SIDE, SIDE).swapaxes(1, 2)
ONE_HOT = np.eye(3, dtype=np.float32)[HALVES]


@pytest.mark.parametrize(
    "output",
    [HALVES, HALVES[:, None].astype(np.uint8), ONE_HOT * 9 - 4, ONE_HOT.transpose(0, 3, 1, 2)[..., ::4, ::4]],
    ids=["numbers", "bytes", "scores", "coarse planes"],
)
def test_segmenters(run, output):
    segments = run(output, "--labels", "three.txt")["segments"]
    assert [(each["label"], each["share"]) for each in segments] == [("ant", 0.75), ("cat", 0.25)]


def test_a_mask_of_one_class_and_the_bars_that_do_not_count(run):
    mask = np.ones((1, SIDE, SIDE, 1), np.float32)
    mask[:, 16:40] = 0.01
    segments = run(mask, "--letterbox", metadata={"@labels:y": "person"})["segments"]
    assert [(each["label"], each["share"]) for each in segments] == [("background", 0.75), ("person", 0.25)]


NOISE = np.random.default_rng(0).random((1, 17, SIDE, SIDE), np.float32)


@pytest.mark.parametrize(
    ("outputs", "metadata"),
    [
        (NOISE[:, :3], {}),
        (NOISE[:, 0], {}),
        (NOISE[..., ::4, ::4], {}),
        (RAW.swapaxes(1, 2), YOLO | {"task": "obb"}),
        (RAW.swapaxes(1, 2) - np.float32([[1]] * 4 + [[0]] * 3), YOLO),
        (SSD | {"boxes": SSD["boxes"] * SIDE}, {}),
    ],
    ids=["a picture", "depth", "heat maps", "turned boxes", "not decoded", "boxes in pixels"],
)
def test_what_is_unclear_is_neither_guessed_nor_ranked_nor_drawn(run, outputs, metadata):
    answer = run(outputs, "--draw", "out.png", "--output", "out.npz", metadata=metadata, status=1)
    assert (answer["detections"], answer["segments"]) == (None, None)
    assert all(output["statistics"] and not output["top"] for output in answer["outputs"])
    assert Path("out.npz").exists() and not Path("out.png").exists()


def painted(path):
    return np.asarray(Image.open(path)).any(axis=2)


def test_boxes_are_drawn_on_the_upright_picture(run):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 200)).save("wide.png", exif=exif)
    assert found(run(SSD, "--draw", "out.png")) == [(2, 0.75, BOX)]
    rows, columns = np.nonzero(painted("out.png")[25:])  # its name stands above it
    assert Image.open("out.png").size == (200, 100) and not Image.open("out.png").getexif()
    assert [columns.min(), rows.min() + 25, columns.max() + 1, rows.max() + 26] == BOX
    assert not painted("out.png")[30:70, 55:145].any()


def test_a_mask_is_drawn_but_for_its_background(run):
    run(HALVES, "--draw", "out.png")
    below_the_legend = painted("out.png")[20:]
    assert below_the_legend[:, 152:].all() and not below_the_legend[:, :147].any()


def test_several_pictures_are_drawn_into_a_folder(run):
    Image.new("RGB", (30, 20)).save("wide.jpg")
    run(HALVES, "wide.jpg", "--draw", "drawn")
    sizes = {path.name: Image.open(path).size for path in Path("drawn").iterdir()}
    assert sizes == {"wide.png": (200, 100), "wide-2.png": (30, 20)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["picture.png", "--output", "mask.png"], "use --draw mask.png"),
        (["picture.png", "--output", "scores.json"], "--json"),
        (["picture.png", "--output", "absent/out.npz"], "no folder absent"),
        (["--draw", "out.png"], "needs a picture"),
        (["picture.png", "--draw", "out.npz"], "in .png or .jpg"),
        (["picture.png", "--draw", "./picture.png"], "is an input"),
        (["picture.png", "--draw", "."], "holds the inputs"),
        (["picture.png", "picture.png", "--draw", "out.png"], "name a folder"),
    ],
)
def test_files_that_are_not_written(armlite, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in armlite.error("run", "model.tflite", *arguments)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_public_ssd_and_deeplab_find_the_cat(armlite, models):
    cat, ssd = models / "inputs/cat.jpg", models / "ssd_mobilenet_v1_uint8.tflite"
    Path("coco.txt").write_text("\n".join(["person", *["thing"] * 14, "cat", *["thing"] * 63, "toothbrush"]))
    ((name, _, box),) = found(armlite.json("run", ssd, cat, "--labels", "coco.txt")["runs"][0])
    assert name == "cat" and box == pytest.approx([0, 0, 410, 300], abs=15)
    assert "4 names, but the model has 90 classes" in armlite.error("run", ssd, cat, "--labels", "labels.txt")
    largest = armlite.json("run", models / "deeplabv3_257_f32.tflite", cat)["runs"][0]["segments"][0]
    assert (largest["label"], largest["share"]) == ("cat", pytest.approx(0.77, abs=0.02))
