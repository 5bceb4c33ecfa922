"""Names, metadata, state, external data, and what is left on disk when saving fails."""

import errno
import io
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import armlite
from armlite import ArmliteError, Network, Quantization, layers
from armlite.backends import Backend, LayerRegistry, Task, Workload
from armlite.cli import main
from armlite.exporter import files
from support.onnx.saving import assert_kept, in_onnxruntime, saved

DEMO = str(Path(__file__).parents[2] / "examples/demo/model.tflite")
X = np.arange(32, dtype=np.float32)[None]


def dense(factor=1):
    network = Network()
    weights = np.random.default_rng(0).normal(size=(32, 32)) * factor
    network.output(network.fully_connected(network.input("x", (1, 32)), weights), "y")
    return network


def answer(path):
    return in_onnxruntime(str(path))(X)[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_awkward_ports_keep_their_names_and_order():
    network = Network()
    x, _ = network.input("x", (2,)), network.input("unused", (1,), "int8", Quantization(0.5, 3))
    y = network.tanh(x, name="x")
    for name, tensor in {"x": y, "again": y, "input": x, "": network.constant([1, 2]), "päd/1:0": y}.items():
        network.output(tensor, name)
    again = armlite.load(assert_kept(network, [X[0, :2], np.ones(1, np.int8)]))
    for mine, theirs in ((again.inputs, network.inputs), (again.outputs, network.outputs)):
        assert [(name, t.info) for name, t in mine.items()] == [(name, t.info) for name, t in theirs.items()]


def test_metadata_goes_where_onnx_has_a_place_for_it_and_comes_back():
    network = dense()
    own = {"names": "{0: 'cat'}", "@@odd": "1"}
    network.metadata = own | {"@description": "A test", "@version": "3", "@labels:y": "a\nb", "@producer": "a trainer"}
    model = onnx.load_from_string(data := saved(network))
    assert {entry.key: entry.value for entry in model.metadata_props} == {"names": "{0: 'cat'}", "@odd": "1"}
    assert (model.doc_string, model.model_version, model.producer_name) == ("A test", 3, "a trainer")
    assert armlite.load(data).metadata.items() >= network.metadata.items()


def counter():
    network, steps = Network(), Quantization(0.5, -100)
    x = network.input("x", (2,))
    total, level = network.state("total", np.float32([5, 6])), network.state("level", np.int8([-100, -100]), steps)
    network.update(total, network.add(total, x))
    network.update(level, network.quantize(network.add(network.dequantize(level), total), "int8", steps))
    network.output(network.dequantize(level), "y")
    return network


def test_state_is_carried_by_armlite_and_can_be_by_others():
    data, x = saved(counter()), np.float32([1, 2])
    graph = onnx.load_from_string(data).graph
    assert [port.name for port in (*graph.input, *graph.output)] == [
        "x",
        "total",
        "level",
        "y",
        "total.next",
        "level.next",
    ]
    assert [each.tolist() for each in in_onnxruntime(data)(x, np.zeros(2, np.float32))] == [[0, 0], [6, 8], [5, 6]]
    for each in (data, saved(armlite.load(data))):
        model = armlite.optimize(armlite.load(each), ["ref"])
        assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
        assert [model.run(x)["y"].tolist() for _ in range(3)] == [[0, 0], [5, 6], [11, 14]]
        model.reset_state()
        assert model.run(x)["y"].tolist() == [0, 0]


def test_a_file_that_was_edited_is_read_for_what_it_says():
    model = onnx.load_from_string(saved(counter()))
    del model.graph.output[-1]
    assert list(armlite.load(model.SerializeToString()).inputs) == ["x", "level"]
    model.graph.metadata_props[0].value = '{"states": [1]}'
    with pytest.raises(ArmliteError, match="its notes cannot be read"):
        armlite.load(model.SerializeToString())


def test_a_layer_that_cannot_be_read_back_is_run_by_its_nodes():
    network = Network()
    weights = network.constant(np.arange(-64, 64, dtype=np.int8).reshape(4, 32), Quantization(0.01))
    network.output(network.fully_connected(network.input("x", (1, 32)), weights, dynamic="symmetric"))
    data = saved(network)
    whole, spelled = armlite.load(data), armlite.load(data.replace(b'"dynamic"', b'"unknown"'))
    assert [layer.descriptor for layer in whole.layers] == [network.layers[0].descriptor]
    assert len(spelled.layers) > 5
    np.testing.assert_allclose(*spelled.evaluate(X), *network.evaluate(X), rtol=1e-5)


def test_large_weights_go_beside_the_model(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    assert armlite.save(dense(), path) == [path]
    wanted = answer(path)
    monkeypatch.setattr(files, "LARGE_BYTES", 4096)
    assert armlite.save(dense(), path) == [path, tmp_path / "model.onnx.data"]
    assert path.stat().st_size < 1000 and set(contents(tmp_path)) == {"model.onnx", "model.onnx.data"}
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(answer(path), wanted)
    armlite.save(armlite.load(path), path)
    np.testing.assert_allclose(*armlite.load(path).evaluate(X), wanted, rtol=1e-4)


class Own(layers.Softmax):
    """A plugin's layer, which need not mean what its base does."""


def test_every_layer_without_a_form_is_listed(tmp_path):
    network, body = Network(), Network()
    body.output(body.apply(Own(), body.input("x", (4,)), name="inside"))
    x = network.apply(Own(), network.input("x", (4,)), name="first")
    x = network.apply(layers.If(then_body=body, else_body=body), network.input("flag", (), bool), network.tanh(x))
    network.output(x)
    network.output(network.apply_all(layers.RandomBits(count=3), network.input("key", (2,), "uint64"), name="bits")[1])
    with pytest.raises(ArmliteError) as error:
        armlite.save(network, tmp_path / "model.onnx")
    listed = [line.split(":")[0].strip() for line in str(error.value).splitlines()[1:-1]]
    assert listed == ["'first' (Own)", "'inside' (Own)", "'bits' (RandomBits)"]
    assert not contents(tmp_path)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failure_leaves_what_was_there(tmp_path, monkeypatch, step, external):
    armlite.save(dense(), path := tmp_path / "model.onnx", external_data=external)
    before, real = contents(tmp_path), getattr(os, step)

    def failing(*arguments):
        if step == "fsync" or Path(arguments[1]) == path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, step, failing)
    with pytest.raises(ArmliteError, match=r"cannot write .*No space left"):
        armlite.save(dense(2), path, external_data=external)
    assert contents(tmp_path) == before


def test_a_link_is_written_through_and_a_private_file_stays_private(tmp_path):
    (target := tmp_path / "real.onnx").touch(0o600)
    (link := tmp_path / "link.onnx").symlink_to(target)
    armlite.save(dense(), link)
    assert link.is_symlink() and answer(target).shape == (1, 32) and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("network", "where", "message"),
    [
        (dense, ".", "is a folder"),
        (dense, "missing/model.onnx", "there is no folder"),
        (dense, "model.tflite", "end its name in .onnx"),
        (dense, io.StringIO(), "open for bytes"),
        (dense, None, "to a path or to a file"),
        (Network, "model.onnx", "no outputs"),
        (lambda: armlite.optimize(dense(), ["ref"]), "model.onnx", "takes a Network"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, network, where, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ArmliteError, match=message):
        armlite.save(network(), where)
    assert not contents(tmp_path)


def test_a_backend_hands_its_subgraphs_to_a_compiler_of_onnx():
    class Compiled(Workload):
        def __init__(self, subgraph):
            self.run = in_onnxruntime(saved(subgraph))

        def bind(self, inputs, outputs, scratch):
            return Task(lambda: [np.copyto(output, result) for output, result in zip(outputs, self.run(*inputs))])

    class Vendor(Backend):
        name, contract, layers = "vendor", 1, LayerRegistry()

        def refusal(self, layer):
            return None if layer.macs else "it only multiplies"

        def compile(self, subgraph):
            return Compiled(subgraph)

    network, x = armlite.load(DEMO), np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    model = armlite.optimize(network, [Vendor])
    assert {place.backend for place in model.placement} == {"vendor", "ref"}
    np.testing.assert_allclose(model.run(x)["scores"].astype(int), *network.evaluate(x), atol=2)


def test_the_command(tmp_path):
    def export(*arguments):
        return CliRunner().invoke(main, ["export", *map(str, arguments)])

    network = Network()
    network.output(network.fully_connected(network.input("x", (None, 32)), np.eye(32) / 3))
    armlite.save(network, source := tmp_path / "open.onnx")
    done = export(source, "-o", tmp_path / "fixed.onnx", "--shape", "1x32", "--external-data", "--json")
    assert [Path(file["path"]).name for file in json.loads(done.stdout)["files"]] == ["fixed.onnx", "fixed.onnx.data"]
    assert armlite.load(tmp_path / "fixed.onnx").inputs["x"].shape == (1, 32)
    np.testing.assert_allclose(answer(tmp_path / "fixed.onnx"), X / 3, rtol=1e-6)
    refused = export(source, "-o", source, "--shape", "1x32")
    assert refused.exit_code == 1 and "is the model itself" in refused.stderr
    assert armlite.load(source).inputs["x"].shape == (None, 32)
