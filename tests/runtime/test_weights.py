"""Large weights are held once, and do not depend on the file that they came from."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import armlite
from armlite import storage
from support.onnx.models import parsed, reals, steps
from support.tflite.writer import Graph, Op, const, given, result, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="weights go to disk on Linux only")

PRODUCT = "g (float[n, {0}] x) => (float[n, {0}] y) {{ inner = MatMul(x, w)\n y = Relu(inner) }}"
BRANCHES = """g (int64[n] x) => (float[n, {0}] y) {{
    total = ReduceSum<keepdims = 0>(x)
    many = Cast<to = 9>(total)
    inner = If(many) <
        then_branch = a () => (float[n, {0}] p) {{ e = Gather(w, x)\n t = Transpose(w)\n p = MatMul(e, t) }},
        else_branch = b () => (float[n, {0}] q) {{ f = Gather(w, x)\n u = Transpose(w)\n q = MatMul(f, u) }}
    >
    y = Relu(inner)
}}"""
FOLDED = """g (float[n, {0}] x) => (float[n, {0}] y) {{
    a = MatMul(x, w)
    b = Relu(a)
    c = MatMul(b, w1)
    d = Mul(c, s)
    e = MatMul(d, w2)
    f = Mul(e, s)
    g = MatMul(f, w3)
    inner = Mul(g, s)
    y = Relu(inner)
}}"""
INTEGERS = "g (uint8[n, {0}] x) => (int32[n, {0}] y) {{ inner = MatMulInteger(x, w)\n y = Neg(inner) }}"

MEASURE = """
import sys
import numpy as np
import armlite

def status(name):
    return int(open("/proc/self/status").read().partition(name + ":")[2].split()[0]) << 10

def use(path):
    model = armlite.optimize(armlite.load(path), ["cpu"], 1)
    (port,) = model.inputs.values()
    for rows in (2, 3, 5):
        x = np.ones((port.shape[0] or rows, *port.shape[1:]), port.dtype)
        model.run(x)
    model.run(x, tensors=["inner"])

use(sys.argv[1])
before = status("VmRSS")
use(sys.argv[2])
print(status("VmHWM") - before)
"""


def onnx_model(text, size, **weights):
    model = parsed(text.format(size))
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def inline(path, size):
    onnx.save(onnx_model(PRODUCT, size, w=reals(size, size)), path)


def external(path, size):
    model = onnx_model(PRODUCT, size, w=reals(size, size))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def in_a_node(path, size):
    model, weights = onnx_model(PRODUCT, size), numpy_helper.from_array(reals(size, size))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=weights))
    onnx.save(model, path)


def as_float_data(path, size):
    data = onnx.TensorProto(raw_data=reals(size, size).tobytes()).SerializeToString()
    tensor = onnx.TensorProto.FromString(bytes([onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2]) + data[1:])
    tensor.MergeFrom(onnx.TensorProto(name="w", dims=[size, size], data_type=onnx.TensorProto.FLOAT))
    model = onnx_model(PRODUCT, size)
    model.graph.initializer.append(tensor)
    onnx.save(model, path)


def tied_in_branches(path, size):
    onnx.save(onnx_model(BRANCHES, size, w=reals(size, size)), path)


def folded(path, size):
    size //= 2
    weights = {name: reals(size, size) for name in ("w", "w1", "w2", "w3")}
    onnx.save(onnx_model(FOLDED, size, s=reals(size, low=0.5), **weights), path)


def integers(path, size):
    size *= 2
    onnx.save(onnx_model(INTEGERS, size, w=steps(size, size, dtype=np.int8) >> 2), path)


def tflite(path, size):
    x, inner, y = given(reals(2, size)), result(name="inner"), result()
    operators = [Op("FULLY_CONNECTED", [x, const(reals(size, size)), None], [inner]), Op("RELU", [inner], [y])]
    path.write_bytes(write(Graph([x], [y], operators)))


WRITERS = [inline, external, in_a_node, as_float_data, tied_in_branches, folded, tflite]


@pytest.mark.parametrize("writer", WRITERS[1:])
def test_weights_are_held_once(writer, tmp_path):
    size = 3500
    writer(tmp_path / "small", 68)
    writer(tmp_path / "large", size)
    command = [sys.executable, "-c", MEASURE, tmp_path / "small", tmp_path / "large"]
    grown = int(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout)
    assert 0.8 < grown / (4 * size**2) < 1.45


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(storage, "LARGE_MODEL_BYTES", 1)
    monkeypatch.setattr(storage, "LARGE_ARRAY_BYTES", 1 << 10)


def nameless_files():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in lines if line.endswith("(deleted)") and " r--p " in line}


def answers(model, rows, **more):
    (port,) = model.inputs.values()
    shape = (port.shape[0] or rows, *port.shape[1:])
    return model.run(np.random.default_rng(0).integers(0, 9, shape).astype(port.dtype), **more)


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(got[name], wanted[name])


@pytest.mark.parametrize("writer", [*WRITERS, integers])
def test_the_files_may_change_once_they_are_loaded(writer, tmp_path, all_are_large, monkeypatch):
    writer(tmp_path / "model", 200)
    with monkeypatch.context() as in_memory:
        in_memory.setattr(storage, "LARGE_MODEL_BYTES", 1 << 40)
        wanted = armlite.optimize(armlite.load(tmp_path / "model"), ["cpu"], 1)
    before, descriptors = nameless_files(), len(os.listdir("/proc/self/fd"))
    network = armlite.load(tmp_path / "model")
    assert nameless_files() - before and len(os.listdir("/proc/self/fd")) <= descriptors
    for path in tmp_path.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    model = armlite.optimize(network, ["cpu"], 1)
    assert_same(answers(model, 2), answers(wanted, 2))
    for path in tmp_path.iterdir():
        os.truncate(path, 0)
        path.unlink()
    assert_same(answers(model, 3, tensors=["inner"]), answers(wanted, 3, tensors=["inner"]))
    assert_same(answers(pickle.loads(pickle.dumps(model)), 2), answers(wanted, 2))


@pytest.mark.parametrize("writer", [inline, external, tflite])
def test_a_file_that_is_loaded_again_shares_its_weights_unless_it_has_changed(writer, tmp_path, all_are_large):
    def weights():
        return armlite.load(tmp_path / "model").layers[0].inputs[1].value

    writer(tmp_path / "model", 200)
    first = weights()
    assert np.shares_memory(first, weights())
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    times, last = path.stat(), first.ravel("K")[-4:].tobytes()
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(last))
        file.write(bytes(len(last)))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not weights().ravel("K")[-4:].any() and first.ravel("K")[-4:].tobytes() == last


@pytest.mark.parametrize("source", [external, in_a_node, as_float_data])
def test_weights_on_disk_are_those_of_the_file(source, tmp_path, all_are_large):
    source(tmp_path / "model", 200)
    graph = onnx.load(tmp_path / "model").graph
    weights = numpy_helper.to_array(graph.initializer[0] if graph.initializer else graph.node[0].attribute[0].t)
    model = armlite.optimize(armlite.load(tmp_path / "model"), ["cpu"], 1)
    np.testing.assert_array_equal(model.run(np.eye(200, dtype=np.float32), tensors=["inner"])["inner"], weights)


@pytest.mark.parametrize("obstacle", ["in memory", "missing", "full", "bytes"])
def test_weights_stay_in_memory_where_they_cannot_go_to_disk(obstacle, tmp_path, all_are_large, monkeypatch):
    inline(path := tmp_path / "model", 200)
    wanted = answers(armlite.optimize(armlite.load(path), ["cpu"], 1), 2)
    if folder := {"in memory": "/dev/shm", "missing": str(tmp_path / "missing")}.get(obstacle):
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setattr(storage, "_LASTING_TEMPORARY_FOLDER", folder)
    monkeypatch.setattr(storage, "_SPARE_DISK_BYTES", 1 << 60 if obstacle == "full" else 0)
    before = nameless_files()
    network = armlite.load(path.read_bytes() if obstacle == "bytes" else path)
    assert not nameless_files() - before
    assert_same(answers(armlite.optimize(network, ["cpu"], 1), 2), wanted)


def test_a_forked_child_keeps_the_weights_that_its_parent_drops(tmp_path, all_are_large):
    inline(tmp_path / "model", 200)
    before = nameless_files()
    network = armlite.load(tmp_path / "model")
    own = nameless_files() - before
    wanted = [tensor.value.sum() for tensor in network.layers[0].inputs[1:]]
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reader, 1)
            storage.release_all()
            os._exit([tensor.value.sum() for tensor in network.layers[0].inputs[1:]] != wanted)
        finally:
            os._exit(2)
    del network
    gc.collect()
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert own and not own & nameless_files()
    os.close(reader)
    os.close(writer)


def test_a_file_that_is_cut_short_while_it_is_read(tmp_path):
    (path := tmp_path / "model").write_bytes(bytes(1 << 20))
    with path.open("rb") as file, pytest.raises(armlite.ArmliteError, match="cut short while it was read"):
        span = storage.FileSpan(file, 0, 1 << 20)
        os.truncate(path, 1 << 19)
        span.snapshot()
