"""The peers of `armlite bench` that need a converted file."""

import numpy as np
import onnx
import pytest
from MNN import expr

from armlite import ArmliteError
from armlite.tools.benchmark import Benchmark, contenders
from support.onnx.models import parsed, reals

X = reals(1, 3, 2, 5)


@pytest.fixture
def bench(tmp_path):
    onnx.save(parsed("g (float[1, 3, 2, 5] x) => (float[1, 3, 2, 5] y) { y = Relu (x) }"), tmp_path / "my-model.onnx")
    return Benchmark(tmp_path / "my-model.onnx", {"x": X}, threads=1)


def write_ncnn(path):
    path.write_text("7767517\n2 2\nInput in0 0 1 in0\nReLU relu 1 1 in0 out0\n")
    path.with_suffix(".bin").write_bytes(b"")


def write_mnn(path):
    x = expr.placeholder(X.shape, expr.NCHW)
    x.name = "x"
    expr.save([expr.relu(x)], str(path))


@pytest.mark.parametrize(
    ("peer", "write", "name"), [("ncnn", write_ncnn, "my_model.ncnn.param"), ("mnn", write_mnn, "my-model.mnn")]
)
def test_a_peer_runs_the_converted_file_on_the_same_input(bench, tmp_path, peer, write, name):
    assert "convert the model with" in bench.time(peer).problem
    write(tmp_path / name)
    (y,) = bench.prepare(peer)()
    np.testing.assert_array_equal(y.reshape(X.shape), np.maximum(X, 0))
    write(other := tmp_path / name.replace("my", "other"))
    (tmp_path / name).write_text("damaged")
    assert bench.time(peer, runs=2).problem
    timing = bench.time(f"{peer}={other}", runs=2)
    assert (timing.problem, timing.runs) == (None, 2)


def test_only_those_peers_take_a_file():
    with pytest.raises(ArmliteError, match="reads the model itself"):
        contenders(["ref"], ["litert=other.tflite"])
