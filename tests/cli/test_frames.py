import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from armlite import ArmliteError, Network, Quantization, TensorInfo, load, optimize
from armlite.tools.frames import with_frames
from armlite.tools.images import PictureReader, read_image

ROOT = Path(__file__).parents[2]
FRAME = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def mirror(info, **metadata):
    """It gives what its input got."""
    network = Network()
    network.output(network.reshape(network.input("x", info), -1), "y")
    network.metadata.update(metadata)
    return network


@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize(
    ("info", "options"),
    [
        (TensorInfo((1, 6, 8, 3)), {}),
        (TensorInfo((1, 3, 6, 8)), IMAGENET),
        (TensorInfo((3, 6, 8)), {"mean": [104, 117, 123], "std": 1, "bgr": True}),
        (TensorInfo((1, 6, 8, 3), "float16"), {"std": 255}),
        (TensorInfo((1, 6, 8, 3), "uint8", Quantization(1 / 128, 128)), {}),
        (TensorInfo((1, 3, 6, 8), "int8", Quantization(1 / 255, -128)), {}),
        (TensorInfo((1, 6, 8, 3), "int8", Quantization(0.0187, -14)), IMAGENET),
        (TensorInfo((1, 6, 8, 3), "int16", Quantization(0.001)), {}),
        (TensorInfo((1, 6, 8, 3), "int32"), {}),
        (TensorInfo((1, 6, 8, 3), "uint8"), {"mean": 100, "std": 2}),
        (TensorInfo((1, 1, 6, 8)), {"bgr": True}),
        (TensorInfo((6, 8), "uint8"), {}),
    ],
)
def test_the_model_gets_what_the_picture_reader_would_give(info, options, order):
    model = optimize(with_frames(mirror(info), order, **options), "ref")
    frame = (FRAME[..., ::-1] if order == "bgr" else FRAME).reshape(model.inputs["x"].shape)
    assert model.inputs["x"] == TensorInfo((1, 6, 8, 3)[info.rank < 4 :], "uint8")
    assert_allclose(model.run(frame)["y"], read_image(FRAME, info, **options).ravel(), atol=1e-6)


def test_open_sizes_stay_open_and_the_files_own_mean_is_compiled_in():
    network = mirror(TensorInfo((None, 3, None, None)), **{"@mean:x": "1, 2, 3", "@std:x": "2"})
    network.inputs["x"].axis_names = ("batch", None, "height", "width")
    framed = with_frames(network, "bgr")
    assert framed.inputs["x"].shape == (None, None, None, 3) and network.inputs["x"].shape[1] == 3
    assert framed.inputs["x"].axis_names == ("batch", "height", "width", None)
    model = pickle.loads(pickle.dumps(optimize(framed, "cpu", fallback=False)))
    for frames in (FRAME[None], FRAME.reshape(2, 3, 8, 3), FRAME[None, :5, :7]):
        assert_array_equal(model.run(frames)["y"], ((frames[..., ::-1] - [1, 2, 3]) / 2).transpose(0, 3, 1, 2).ravel())


def test_other_inputs_and_state_are_kept():
    network = Network()
    gain, x = network.input("gain", (1,)), network.input("x", (1, 6, 8, 3))
    total = network.state("total", np.zeros((1, 6, 8, 3), np.float32))
    network.update(total, following := network.add(total, network.mul(x, gain)))
    network.output(following, "y")
    model = optimize(with_frames(network, mean=0, std=1), "ref")
    model.run([2], FRAME[None])
    assert_array_equal(model.run([1], FRAME[None])["y"][0], FRAME * 3.0)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda network: with_frames(network, "yuv"), "'rgb' or 'bgr'"),
        (lambda network: with_frames(network, input="xx"), "did you mean 'x'"),
        (lambda network: with_frames(network, mean=[100, 100]), "mean has 2 values"),
        (lambda network: with_frames(with_frames(network)), "takes frames already"),
        (lambda network: with_frames(optimize(network, "ref")), "before it is optimised"),
        (lambda network: PictureReader(with_frames(network), std=255), "takes frames as they are"),
        (lambda network: PictureReader(network).read(FRAME / 255), "a frame is uint8"),
        (lambda _: with_frames(mirror(TensorInfo((1, 128), "int64"))), "no grey or colour picture"),
    ],
)
def test_mistakes(attempt, message):
    with pytest.raises(ArmliteError, match=message):
        attempt(mirror(TensorInfo((1, 6, 8, 3))))


def test_the_option_changes_the_input_and_not_the_answer(armlite, serve):
    serve(mirror(TensorInfo((1, 3, 6, 8))))
    options = ["--mean", "1,2,3", "--std", "50", "--backends", "ref"]
    armlite("run", "any", "picture.png", *options, "--output", "plain.npz")
    result = armlite("run", "any", "picture.png", *options, "--output", "framed.npz", "--frames", "BGR")
    assert "(pixel - 1,2,3) / 50" in result.stderr
    assert_array_equal(np.load("framed.npz")["y"], np.load("plain.npz")["y"])
    assert armlite.json("inspect", "any", "--frames", "rgb")["inputs"][0]["shape"] == [1, 6, 8, 3]


def test_the_camera_loop_sees_each_frame_in_order(tmp_path):
    import cv2

    demo = ROOT / "examples/demo"
    triangle = cv2.resize(cv2.imread(str(demo / "picture.png")), (96, 96))
    square = cv2.rectangle(np.full_like(triangle, 30), (24, 24), (72, 72), (40, 200, 240), -1)
    video = cv2.VideoWriter(str(tmp_path / "video.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (96, 96))
    for frame in (triangle, square, triangle):
        video.write(frame)
    video.release()
    model, names = optimize(load(demo / "model.tflite")), (demo / "labels.txt").read_text().split()
    other = names[model.run(read_image(square[..., ::-1], model.inputs["image"]))["scores"].argmax()]
    arguments = [demo / "model.tflite", tmp_path / "video.avi", "--labels", demo / "labels.txt"]
    printed = subprocess.check_output([sys.executable, ROOT / "examples/camera_loop.py", *arguments], text=True)
    assert other != "triangle"
    assert [line.split()[1] for line in printed.splitlines()] == ["triangle", other, "triangle"]
