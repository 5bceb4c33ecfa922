import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from armlite import Network
from support.nets import counter, doubler, floats, quantised_relu, two_ports


def best(run):
    return run["outputs"][0]["top"][0]


def test_the_demo_sees_a_triangle_as_litert_does(armlite):
    from ai_edge_litert.interpreter import Interpreter

    found = armlite.json("run", "model.tflite", "picture.png", "--labels", "labels.txt", "--output", "out.npz")
    assert best(found["runs"][0])["label"] == "triangle"
    interpreter = Interpreter("model.tflite")
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.array([Image.open("picture.png").resize((32, 32), Image.Resampling.BILINEAR)]))
    interpreter.invoke()
    expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(np.load("out.npz")["scores"].astype(int), expected, atol=2)


def test_mobilenet_sees_a_macaw_by_its_own_labels(armlite, models):
    result = armlite("run", models / "mobilenet_v2_224_int8.tflite", models / "inputs/parrot.jpg", "--backends", "cpu")
    assert result.stdout.splitlines()[2].endswith("89  macaw")


def test_the_models_own_labels_and_mean_give_way_to_the_users(armlite, serve):
    network = doubler((1, 3, 1, 1))
    network.metadata = {"@labels:y": "red\ngreen\nblue", "@mean:x": "0, 0, 20", "@std:x": "0.5"}
    serve(network)
    Image.new("RGB", (4, 4), (10, 20, 30)).save("flat.png")
    Path("labels.txt").write_text("r\ng\nb")
    assert best(armlite.json("run", "any", "flat.png")["runs"][0]) == {"index": 1, "score": 80, "label": "green"}
    (run,) = armlite.json("run", "any", "flat.png", "--std", 10, "--labels", "labels.txt")["runs"]
    assert best(run) == {"index": 2, "score": 6, "label": "b"}
    assert "3 names: red; green; blue" in armlite("inspect", "any").stdout
    network.metadata["@labels:y"] = "red\ngreen"
    assert "own labels for 'y' are not used: it has 2 names" in armlite("run", "any").stderr


def test_open_sizes_are_named_and_those_of_a_run_are_stated(armlite, serve):
    network = doubler((None, 3, None, None))
    network.inputs["x"].axis_names = ("batch", None, "height", None)
    serve(network)
    assert "[batch, 3, height, ?]" in armlite("inspect", "any").stdout
    assert "'x' at 1x3x224x224" in armlite("run", "any", "picture.png", "--backends", "ref").stdout


def test_a_damaged_picture_does_not_stop_the_others(armlite):
    Path("photos").mkdir()
    Path("photos/a.png").write_bytes(Path("picture.png").read_bytes()[:300])
    Path("photos/b.jpg").touch(), Path("photos/notes.txt").touch()
    Image.open("picture.png").save("photos/c.jfif")
    result = armlite("run", "model.tflite", "photos", "--output", "out.npz", status=1)
    assert list(np.load("out.npz")) == ["photos/c.jfif/scores"]
    assert all(words in result.stderr for words in ("a.png", "b.jpg is empty", "notes.txt", "2 of 3 inputs failed"))
    found = armlite.json("run", "model.tflite", "photos", status=1)
    assert [failure["input"] for failure in found["failures"]] == ["photos/a.png", "photos/b.jpg"]


def test_random_input_follows_the_seed(armlite, serve):
    serve(doubler())
    first, again, other = (armlite.json("run", "any", "--seed", seed)["runs"][0]["outputs"] for seed in (1, 1, 2))
    assert first == again != other


def test_a_folder_is_one_run_for_each_file(armlite):
    Path("my photos é").mkdir()
    for name in ("b.PNG", "a.png", "._a.png", "notes.txt"):
        shutil.copy("picture.png", Path("my photos é", name))
    runs = armlite.json("run", "model.tflite", "my photos é", "--output", "all")["runs"]
    assert [(Path(run["input"]).name, best(run)["index"]) for run in runs] == [("a.png", 2), ("b.PNG", 2)]
    assert list(np.load("all")) == ["my photos é/a.png/scores", "my photos é/b.PNG/scores"]


def test_state_does_not_leak_from_one_file_to_the_next(armlite, serve):
    serve(counter())
    np.save("x.npy", floats(4))
    assert [best(run)["score"] for run in armlite.json("run", "any", "x.npy", "x.npy")["runs"]] == [3, 3]


@pytest.mark.parametrize("files", [["a.npy", "b.npy"], ["b=b.npy", "a=a.npy"], ["named.npz"], ["ordered.npz"]])
def test_several_inputs(armlite, serve, files):
    network, a, b = Network(), floats(3), floats(3) * 5
    network.output(network.sub(network.input("a", (3,)), network.input("b", (3,))), "file")
    serve(network)
    np.save("a.npy", a), np.save("b.npy", b), np.savez("named.npz", b=b, a=a), np.savez("ordered.npz", a, b)
    armlite("run", "any", *files, "--output", "out.npz")
    assert_array_equal(np.load("out.npz")["file"], a - b)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.npy"], "takes 'a', 'b'; give a file for each"),
        (["a=a.npy", "a.npy"], "every input as NAME=FILE"),
        (["a=a.npy", "a=a.npy"], "twice"),
        (["aa=a.npy"], "did you mean 'a'"),
        (["a.npy", "absent.npy"], "cannot read the input absent.npy"),
        (["a.npy", "cut.npy"], "cannot read the arrays in cut.npy"),
        (["a.npy", "objects.npy"], "cannot read the arrays in objects.npy"),
        (["a.npy", "doubles.npy"], "input 'b' wants float32[2, 3], but got float64"),
        (["a.npy", "labels.txt"], "labels.txt is not a picture"),
        (["a.npy", "cut.png"], "cannot read the picture cut.png"),
        (["empty"], "holds no pictures"),
    ],
)
def test_bad_input_files(armlite, serve, files, message):
    serve(two_ports())
    np.save("a.npy", floats(2, 3)), np.save("doubles.npy", np.zeros((2, 3))), np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    Path("cut.png").write_bytes(Path("picture.png").read_bytes()[:300])
    Path("empty").mkdir()
    assert message in armlite.error("run", "any", *files)


def test_floats_and_intermediate_tensors(armlite, serve):
    serve(quantised_relu())
    np.save("x.npy", np.float32([-1, 0, 1, 2]))
    assert "--floats" in armlite.error("run", "any", "x.npy")
    armlite("run", "any", "x.npy", "--floats", "--tensor", "x", "--output", "out.npz")
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {
        "y": [0, 0, 1, 2],
        "x": [-1, 0, 1, 2],
    }


def test_nan_leaves_the_json_valid_and_is_never_the_best(armlite, serve):
    serve(doubler((3,)))
    np.save("x.npy", np.float32([np.nan, 1, 2]))
    (run,) = armlite.json("run", "any", "x.npy")["runs"]
    assert [(score["index"], score["score"]) for score in run["outputs"][0]["top"]] == [(2, 4), (1, 2), (0, None)]


def test_mean_and_std_reach_the_picture_and_are_stated(armlite, serve):
    serve(doubler((1, 3, 1, 1)))
    Image.new("RGB", (4, 4), (10, 20, 30)).save("flat.png")
    result = armlite("run", "any", "flat.png", "--mean", "0,10,10", "--std", "10", "--output", "out.npz")
    assert np.load("out.npz")["y"].ravel().tolist() == [2, 2, 4]
    assert "(pixel - 0,10,10) / 10" in result.stderr


def test_labels_that_do_not_fit_are_refused(armlite, serve):
    Path("labels.txt").write_text("a\nb\n")
    assert "2 names, but the model has 4 classes" in armlite.error("run", "model.tflite", "--labels", "labels.txt")
    serve(two_ports())
    assert "no output is a row" in armlite.error("run", "any", "--labels", "labels.txt")
