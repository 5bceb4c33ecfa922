"""Files that are unusual, unsupported or damaged."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import armlite
from armlite import ArmliteError
from armlite.importers.onnx import supported_operators
from support.onnx.external import WEIGHTS, assert_has_weights, product, saved_with_external_data
from support.onnx.models import Fed, case, floats, ints, load, parsed, reals, x
from support.onnx.node_cases import NATIVE_TYPES


def test_everything_unsupported_is_listed_at_once():
    text = """g (float[2, 2] x, bfloat16[2] half, seq(float[2]) list) => (float y) {
        [first] a = Det(x)
        [second] b = Det(a)
        [odd] c = my.Mystery(b)
        [padder] d = Pad<mode = "mirror">(c, c)
        [stray] e = Relu<slope = 1.0>(d)
        [caster] f = Cast<to = 8>(e)
        y = If(f) <
            then_branch = t () => (float o) { [inner] o = StringConcat(x, x) },
            else_branch = e () => (float x) {}
        >
    }"""
    with pytest.raises(ArmliteError) as caught:
        load(parsed(text, opset=20))
    assert set(str(caught.value).splitlines()[1:-1]) == {
        "  the operator Det: node 'first', node 'second'",
        "  the operator my.Mystery: node 'odd'",
        "  Pad with mode='mirror': node 'padder'",
        "  Relu with the attribute 'slope': node 'stray'",
        "  the type string: node 'caster'",
        "  the operator StringConcat: node 'inner'",
        "  the type bfloat16: tensor 'half'",
        "  the type sequence: tensor 'list'",
    }


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (case("Add", 6, x(2), x(2)), "opset 6 .*: node 'the node'"),
        (case("Relu", 99, x(2)), "opset 99"),
        (case("Concat", 13, x(2)), "Concat without the attribute 'axis'"),
        (case("Softmax", 13, x(2), axis=0.5), "Softmax with axis=0.5"),
        (case("Conv", 13, x(1, 2, 3, 3), reals(1, 2, 1, 1), group=0), "Conv with group=0"),
        (case("Conv", 13, x(1, 2, 3, 3)), "'weights' is missing"),
        (case("Conv", 13, x(1, 2, 3, 3), reals(1, 2, 1, 1), strides=[0, 1]), "strides"),
        (case("Conv", 13, x(1, 2, 3, 3), reals(1, 2, 1, 1), kernel_shape=[2, 2]), "kernel_shape"),
        (case("Conv", 13, x(1, 3, 3, 3), reals(1, 2, 1, 1)), "node 'the node' .*channels"),
        (case("BatchNormalization", 13, x(1, 2), *[np.ones(2, np.complex64)] * 4), "must be float"),
        (case("Relu", 13, x(2), x(2)), "at most 1 inputs"),
        (case("Relu", 13, x(2), outputs=2), "1 outputs, not 2"),
        (case("Reshape", 13, x(6), ints(4, -1)), "cannot reshape"),
        (case("Reshape", 13, x(6), floats(2, 3)), "plain integers"),
        (case("Squeeze", 13, x(2, 3), ints(0)), "cannot squeeze"),
        (case("Resize", 13, x(1, 4), None, floats(1, np.nan)), "must be positive"),
        (case("Einsum", 13, x(2, 3), equation="ij->k"), "impossible result"),
        (case("Range", 13, ints(0), ints(2**50), ints(1)), "tensor_bytes"),
        (case("Dropout", 13, x(2), np.float32(0.5), np.bool_(True)), "training_mode"),
        (case("ms.Attention", 13, x(1, 2, 4), reals(4, 12), num_heads=2, do_rotary=1), "do_rotary=1"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_bad_nodes_are_refused(case, message):
    with pytest.raises(ArmliteError, match=message):
        load(case.model)


@pytest.mark.parametrize(
    "case",
    [
        case("Gather", 13, reals(3, 2), Fed(ints(3))),
        case("GatherElements", 13, reals(3), Fed(ints(-4))),
        case("ScatterND", 13, reals(3), Fed(ints([3])), reals(1)),
        case("ScatterElements", 13, reals(3), Fed(ints(3)), reals(1)),
        case("RoiAlign", 16, reals(1, 1, 2, 2), reals(1, 4), Fed(ints(1))),
    ],
    ids=lambda case: case.name,
)
def test_bad_indices_are_errors(case):
    with pytest.raises(ArmliteError, match="out of range"):
        armlite.optimize(load(case.model)).run(case.feeds)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float x) => (float y) { a = Add(x, y)  y = Neg(a) }", "cycle"),
        ("g (float x) => (float y) { y = Neg(x)  y = Abs(x) }", "two nodes give 'y'"),
        ("g (float x) => (float y) { y = Add(x, z) }", "nothing gives the tensor 'z'"),
        ("g (float x) => (int64 y) { y = Neg(x) }", "declared as int64"),
        ('g (float x) => (float y) { y = my.F(x) } <domain: "my"> F(a) => (b) { b = my.F(a) }', "subgraph_depth"),
    ],
)
def test_bad_graphs_are_refused(text, message):
    with pytest.raises(ArmliteError, match=message):
        load(parsed(text))


def test_a_file_cut_anywhere_is_refused():
    data = product().SerializeToString()
    for end in [*range(1, 120), *range(120, len(data) - 30, 97)]:
        with pytest.raises(ArmliteError):
            armlite.load(data[:end])


@pytest.mark.parametrize("dims", [(3, 399), (3, -400), (3, 2**40), (0, 2**62, 2**62)])
def test_weights_must_fit_their_shape(dims):
    model = product()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ArmliteError):
        load(model)


def test_names_cannot_drive_the_terminal():
    model = case("Evil\x1b[2J", 13, x(2)).model
    model.graph.node[0].name = "\x1b]0;title\x07"
    with pytest.raises(ArmliteError) as caught:
        load(model)
    assert str(caught.value).replace("\n", "").isprintable()


def test_weights_listed_among_the_inputs_are_not_inputs():
    model = product()
    model.graph.input.append(helper.make_tensor_value_info("in1", onnx.TensorProto.FLOAT, WEIGHTS.shape))
    assert list(load(model).inputs) == ["in0"]


def test_weights_as_a_list_of_numbers_or_sparse():
    listed, sparse = product(), product()
    listed.graph.initializer[0].CopyFrom(helper.make_tensor("in1", onnx.TensorProto.FLOAT, WEIGHTS.shape, WEIGHTS))
    values, places = numpy_helper.from_array(WEIGHTS[:2].ravel(), "in1"), numpy_helper.from_array(np.arange(800))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, WEIGHTS.shape))
    del sparse.graph.initializer[:]
    for model in (listed, sparse):
        assert_has_weights(load(model))


@pytest.mark.parametrize(("name", "values"), [("int4", [-8, 7, -1]), ("uint4", [15, 0, 8])])
def test_four_bit_weights_can_only_be_dequantised(name, values):
    def model(node):
        model = parsed(f"g () => (float[3] y) <float scale = {{0.5}}> {{ y = {node} }}", opset=21)
        model.graph.initializer.append(helper.make_tensor("w", getattr(onnx.TensorProto, name.upper()), [3], values))
        return model

    assert load(model("DequantizeLinear(w, scale)")).evaluate()[0].tolist() == [value / 2 for value in values]
    with pytest.raises(ArmliteError, match=f"the type {name}"):
        load(model("QuantizeLinear(scale, scale, w)"))


def test_shapes():
    model = parsed("g (float[batch, 3] image) => (float y) { y = Neg(image) }")
    assert load(model, shapes={"image": (5, None)}).outputs["y"].shape == (5, 3)
    with pytest.raises(ArmliteError, match="did you mean 'image'"):
        load(model, shapes={"imag": (5, 3)})
    with pytest.raises(ArmliteError, match=r"cannot be \(5, 4\)"):
        load(model, shapes={"image": (5, 4)})


def test_external_data(tmp_path):
    path = saved_with_external_data(tmp_path / "é model")
    assert_has_weights(armlite.load(path))
    with pytest.raises(ArmliteError, match="load the model by its path"):
        armlite.load(path.read_bytes())
    (path.parent / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(ArmliteError, match="does not fit"):
        armlite.load(path)
    (path.parent / "weights.bin").unlink()
    with pytest.raises(ArmliteError, match="is missing"):
        armlite.load(path)


@pytest.mark.parametrize("location", ["../outside.bin", "{outside}", "link.bin"])
def test_external_data_stays_inside_the_folder(tmp_path, location):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(WEIGHTS.tobytes())
    path = saved_with_external_data(tmp_path / "model", location.format(outside=outside))
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(ArmliteError, match="outside the model's folder"):
        armlite.load(path)


@pytest.mark.parametrize("code", sorted(NATIVE_TYPES))
def test_numbers_of_every_type(code):
    values = np.array([0, 1, 2.5, 100]).astype(helper.tensor_dtype_to_np_dtype(code))
    values = -values * (1j if values.dtype.kind == "c" else 1) if values.dtype.kind in "ifc" else values
    model = case("Constant", 13, value=helper.make_tensor("value", code, [2, 2], values.tolist())).model
    np.testing.assert_array_equal(load(model).evaluate()[0], values.reshape(2, 2), strict=True)


def test_the_onnx_package_is_imported_only_for_its_definitions(tmp_path):
    onnx.save(product(), tmp_path / "plain.onnx")
    onnx.save(case("Shrink", 13, x(2)).model, tmp_path / "function.onnx")
    script = """import sys, armlite
armlite.load("plain.onnx")
assert "onnx" not in sys.modules
armlite.load("function.onnx")
import onnx
assert isinstance(onnx.shape_inference.infer_shapes(onnx.load("plain.onnx")).graph, onnx.GraphProto)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_onnx_package_is_needed(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ArmliteError, match="pip install onnx"):
        load(product())


def test_the_manual_lists_the_supported_operators():
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    listed = {
        f"{domain}.{name}" if "." in domain else name
        for domain, names in re.findall(r"^\*\*`?([\w. ]+)`?:\*\* ([\w,\s]+)\.$", manual, re.MULTILINE)
        for name in re.findall(r"\w+", names)
    }
    assert listed == set(supported_operators())
