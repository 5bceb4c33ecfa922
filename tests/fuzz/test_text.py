"""No text from a model reaches generated code, or the terminal's control codes."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import armlite
from armlite.cli import main
from support.tflite.writer import Graph, Op, given, pack, result, tflite, write
from tests.fuzz import seeds
from tests.fuzz.mutations import HOSTILE_TEXT

SEEDS = dict(reversed(list(seeds.composed_models())))


def tflite_model(data):
    model = tflite.ModelT.InitFromPackedBuf(data)
    for index, tensor in enumerate(model.subgraphs[0].tensors):
        tensor.name = f"{HOSTILE_TEXT}{index}"
    return pack(model)


def onnx_model(data, **changes):
    model = onnx.ModelProto.FromString(data)
    graph = model.graph
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        named.name = named.name + HOSTILE_TEXT
    for node in graph.node:
        node.input[:], node.output[:] = ([name + HOSTILE_TEXT for name in names] for names in (node.input, node.output))
    for size in graph.input[0].type.tensor_type.shape.dim[:1]:
        size.dim_param = HOSTILE_TEXT
    for field, value in changes.items():
        setattr(graph.node[0], field, value)
    return model.SerializeToString()


SOUND = {
    "float": tflite_model(SEEDS["tflite block float32"]),
    "quantised": tflite_model(SEEDS["tflite block qint8"]),
    "onnx": onnx_model(SEEDS["onnx Gemm"]),
}
REFUSED = {
    "custom operator": write(Graph.around(Op(HOSTILE_TEXT, [given(np.ones(2, "f"))], [result()], custom=b""))),
    "unknown operator": onnx_model(SEEDS["onnx Gemm"], op_type=HOSTILE_TEXT),
    "unknown domain": onnx_model(SEEDS["onnx Gemm"], domain=HOSTILE_TEXT),
    "wrong operator": onnx_model(SEEDS["onnx Gemm"], op_type="Conv"),
}


@pytest.fixture
def sources(monkeypatch, tmp_path):
    """Everything that is handed to LLVM or to the OpenCL driver, with the cache out of the way."""
    import llvmlite.binding
    import pyopencl

    seen = []

    def spy(owner, name, position):
        original = getattr(owner, name)

        def record(*arguments, **keywords):
            seen.append(str(arguments[position]))
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, record)

    spy(llvmlite.binding, "parse_assembly", 0)
    spy(pyopencl.Program, "__init__", 2)
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    return seen


@pytest.mark.parametrize("backend", ["cpu", "cl"])
def test_names_stay_out_of_generated_code(sources, missing, backend):
    if not any(status.name == backend and status.available for status in armlite.available_backends()):
        missing(f"the {backend} backend cannot run here")
    for data in SOUND.values():
        model = armlite.optimize(armlite.load(data), [backend], threads=1)
        assert any(record.backend == backend and "evil" in record.layer for record in model.placement)
    assert len("".join(sources)) > 1000
    assert not any("evil" in source for source in sources)


def assert_harmless(text):
    assert "evil" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("command", ["inspect --layers", "explain", "run", "profile", "compare --backends cpu,ref"])
def test_commands_escape_names(tmp_path, name, command):
    (path := tmp_path / "model").write_bytes(SOUND[name])
    outcome = CliRunner().invoke(main, [*command.split(), str(path)], color=True, catch_exceptions=False)
    assert outcome.exit_code == 0
    assert_harmless(outcome.output)


@pytest.mark.parametrize("name", REFUSED)
def test_errors_escape_names(name):
    with pytest.raises(armlite.ArmliteError) as raised:
        armlite.load(REFUSED[name])
    assert_harmless(str(raised.value))


@pytest.mark.parametrize("name", SOUND)
def test_python_escapes_names(name):
    network = armlite.load(SOUND[name])
    model = armlite.optimize(network, ["ref"])
    with pytest.raises(armlite.ArmliteError) as raised:
        model.run({"absent": 0})
    for text in repr(network), repr(network.layers), repr(model), model.explain(), str(raised.value):
        assert_harmless(text)
