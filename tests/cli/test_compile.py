"""`armlite compile`, and the commands that take its files."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from armlite import Network, layers, load_compiled
from armlite.native.mapping import MappedImage
from support.nets import counter, doubler
from support.onnx.models import parsed

OTHER_CPU = "x86-64-v3" if platform.machine() == "aarch64" else "raspberry-pi-5"


@pytest.fixture
def compiled(armlite):
    armlite("compile", "model.tflite")
    return "model.armlite"


def saved(text):
    Path("m.onnx").write_bytes(parsed(text).SerializeToString())
    return "m.onnx"


def answers(armlite, *arguments):
    return [run | {"seconds": 0} for run in armlite.json("run", *arguments)["runs"]]


def test_a_file_for_several_cpus_answers_as_its_model_does(armlite):
    result = armlite(
        "compile", "model.tflite", "-o", "a.armlite", "--cpu", f"native,{OTHER_CPU}", "--cpu", "Cortex A53"
    )
    assert "Compiling plan 1 for cortex-a53" in result.stderr
    assert all(text in result.stdout for text in ("Wrote a.armlite", OTHER_CPU, "on neon", "only 'image' 1x32x32x3"))
    for given in (["picture.png", "--labels", "labels.txt"], ["--seed", 3]):
        assert answers(armlite, "a.armlite", *given) == answers(armlite, "model.tflite", *given)


def test_the_commands_need_no_plugin_and_no_compiler(armlite, compiled):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["llvmlite", "onnx", "armlite_cpu", "armlite_neon", "armlite_cl"]))
from armlite.cli import main
for command in (["run", "picture.png"], ["inspect"], ["bench", "--runs", "2", "--threads", "1"]):
    main([command[0], {compiled!r}, *command[1:]], standalone_mode=False)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    assert all(text in done.stdout for text in ("Layers: ", "version 1 of the format", "1 thread; inputs: 'image'"))


def test_inspect_runs_no_code_and_takes_a_file_for_another_cpu(armlite, serve, monkeypatch):
    network = counter()
    network.metadata["author"] = "Ada"
    serve(network)
    written = armlite.json("compile", "sum.onnx", "--cpu", OTHER_CPU, "--threads", 3)
    monkeypatch.delattr(MappedImage, "__init__")
    facts = armlite.json("inspect", "sum.armlite")
    assert written == {"file": "sum.armlite"} | facts
    assert (facts["version"], facts["threads"], facts["metadata"]) == (1, 3, {"author": "Ada"})
    assert [build["cpu"] for build in facts["builds"]] == [OTHER_CPU] and facts["states"][0]["name"] == "total"
    assert "Ada" in armlite("inspect", "sum.armlite").stdout
    assert f"compiled for {OTHER_CPU}" in armlite.error("run", "sum.armlite")


def test_shapes_get_code_of_their_own_and_the_rest_stay_open(armlite):
    model = saved("g (float[n, 3] a, float[m, 3] b) => (float[k, 3] y) {y = Concat <axis = 0> (a, b)}")
    facts = armlite.json("compile", model, "--shape", "a=2x3", "--shape", "b=1x3", "--shape", "a=4x3")
    assert facts["shapes"] == {"a": [[2, 3], [4, 3]], "b": [[1, 3], [1, 3]]} and facts["is_open"]
    assert answers(armlite, "m.armlite")[0]["outputs"][0]["shape"] == [3, 3]
    assert answers(armlite, "m.armlite", "--shape", "b=7x3")[0]["outputs"][0]["shape"] == [9, 3]
    assert armlite.json("bench", "m.armlite", "--shape", "a=5x3", "--runs", 1)["shapes"] == {"a": [5, 3], "b": [1, 3]}
    facts = armlite.json("compile", model, "--shape", "a=2x3", "--shape", "b=1x3", "--fixed")
    assert facts["inputs"][0]["shape"] == [2, 3] and not facts["is_open"]
    uneven = [f"--shape={name}={size}x3" for name, size in zip("aabbb", range(1, 6))]
    assert "gives 'a' 2 shapes" in armlite.error("compile", model, *uneven, status=2)


def test_shapes_replace_those_that_a_tflite_file_fixes(armlite):
    two, three = ["--shape", "2x32x32x3"], ["--shape", "3x32x32x3"]
    assert armlite.json("compile", "model.tflite", *two, *three)["inputs"][0]["shape"] == [None, 32, 32, 3]
    assert answers(armlite, "model.armlite", *three) == answers(armlite, "model.tflite", *three)


def test_carry(armlite):
    model = saved("g (float[2] x, float[2] old) => (float[2] y, float[2] new) {y = Add (x, old) new = Neg (y)}")
    assert armlite.json("compile", model, "--carry", "new=old")["carried"][0]["name"] == "old"
    running = load_compiled("m.armlite")
    assert [running.run(np.float32([1, 2]))["y"].tolist() for _ in range(2)] == [[1, 2], [0, 0]]


def test_frames_are_compiled_in_at_the_size_that_is_named(armlite):
    model = saved("g (float[1, 3, h, w] x) => (float[1, 3, h, w] y) {y = Relu (x)}")
    options = "--frames", "bgr", "--mean", "10,20,30", "--std", 2, "--shape", "1x3x6x8"
    assert "The frames became" in armlite("compile", model, *options).stderr
    (run,) = answers(armlite, "m.armlite", "picture.png")
    assert run["shapes"] == {"x": [1, 6, 8, 3]} and [run] == answers(armlite, model, "picture.png", *options)
    assert "takes frames as they are" in armlite.error("run", "m.armlite", "picture.png", "--mean", 3, "--std", 9)


def test_class_numbers_get_the_same_labels_and_drawing(armlite, serve):
    network = Network()
    network.output(network.apply(layers.ArgReduce(op="max", axis=3), network.input("x", (1, 32, 32, 3))), "y")
    serve(network)
    armlite("compile", "mask.onnx")
    Image.new("RGB", (40, 30), "lime").save("green.png")
    Path("colours.txt").write_text("background\nred\ngreen\nblue\n")
    for model in ("mask.onnx", "mask.armlite"):
        (run,) = answers(armlite, model, "green.png", "--labels", "colours.txt", "--draw", f"{model}.png")
        assert [each["label"] for each in run["segments"]] == ["green"]
    assert Path("mask.onnx.png").read_bytes() == Path("mask.armlite.png").read_bytes()


def test_yolo_is_known_by_its_shapes_though_they_are_open(armlite):
    model = saved(
        """g (float[1, 3, h, w] x) => (float[1, 9, n] y) <int64[3] rows = {1, 3, -1}> {
            a = MaxPool <kernel_shape = [1, 1], strides = [16, 16]> (x)
            b = MaxPool <kernel_shape = [1, 1], strides = [32, 32]> (x)
            c = Reshape (a, rows)
            d = Reshape (b, rows)
            e = Concat <axis = 2> (c, d)
            y = Concat <axis = 1> (e, e, e)
        }"""
    )
    for shape, size in (([], 640), (["--shape", "1x3x64x64"], 64)):
        armlite("compile", model, *shape)
        (run,) = answers(armlite, "m.armlite", "picture.png")
        assert run["shapes"]["x"][2] == size and [run] == answers(armlite, model, "picture.png", *shape)


def test_only_a_local_name_lets_code_run(armlite, compiled):
    shutil.copy(compiled, "disguised.tflite")
    shutil.copy("model.tflite", "false.armlite")
    for command in ("run", "bench", "inspect"):
        assert "is a compiled file, which holds machine code" in armlite.error(command, "disguised.tflite")
        assert "is not a compiled file" in armlite.error(command, "false.armlite")
        assert "cannot read 'absent.armlite'" in armlite.error(command, "absent.armlite")
    for command in ("run", "bench", "inspect", "generate", "compile"):
        assert "never fetched" in armlite.error(command, "hf://owner/name/model.armlite")
    for command in (["explain"], ["profile"], ["compare"], ["compile"], ["export", "-o", "m.onnx"]):
        assert "needs the original model" in armlite.error(*command, compiled)


def test_options_that_cannot_change_a_compiled_file(armlite, compiled):
    for line in (
        "run --backends cpu",
        "run --pin Softmax=ref",
        "run --no-fallback",
        "run --frames rgb",
        "run --tensor logits",
        "run --signature main",
        "bench --peers litert",
        "bench --backends cpu",
        "inspect --layers",
        "inspect --shape 1x32x32x3",
        "generate --backends cpu",
    ):
        command, *option = line.split()
        assert f"{option[0]} does not apply" in armlite.error(command, compiled, *option, status=2)
    assert "--option cpu.precision cannot" in armlite.error("run", compiled, "--option", "cpu.precision=fp16")
    assert "--shape cannot change" in armlite.error("run", compiled, "--shape", "2x32x32x3")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--cpu cortex-a67", 2, "raspberry-pi-4"),
        ("-o model.tflite", 2, "must end in .armlite"),
        ("-o hf://owner/name/model.armlite", 1, "never fetched"),
        ("-o absent/model.armlite", 1, "cannot write"),
        ("--mean 3", 2, "only with --frames"),
        ("--fixed", 2, "--fixed needs"),
        ("--shape z=1x3", 1, "no input 'z'"),
        ("--carry y", 2, "OUTPUT=INPUT"),
        ("--backends ref", 1, "'add'"),
    ],
)
def test_a_mistake_writes_nothing(armlite, serve, arguments, status, message):
    serve(doubler((1, 3)))
    before = set(Path().iterdir())
    assert message in armlite.error("compile", "model.tflite", *arguments.split(), status=status)
    assert set(Path().iterdir()) == before
