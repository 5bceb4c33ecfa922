"""What `load` makes of wrong files, damaged ones and nnpackages."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest

import armlite
from support.tflite.writer import Graph, Op, assemble, const, given, pack, result, write

X = given(np.float32([1, 2]), name="x")
GRAPH = Graph.around(Op("ADD", [X, const([10.0, 20.0])], [result(name="y")], fused_activation_function=1))
MODEL = write(GRAPH)


def works(source):
    return armlite.optimize(armlite.load(source), ["ref"]).run(X.value)["y"].tolist() == [11, 22]


def refused(source, message, **options):
    with pytest.raises(armlite.ArmliteError, match=message) as caught:
        armlite.load(source, **options)
    assert str(caught.value).isprintable()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def package(names=("model.circle",), root="", model=None):
    manifest = json.dumps({"major-version": "1", "models": names, "model-types": ["circle"]}).encode()
    return {f"{root}metadata/MANIFEST": manifest, f"{root}model.circle": model or write(GRAPH, circle=True)}


def unpacked(members, folder):
    for name, data in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def test_any_name_and_any_kind_of_bytes(tmp_path):
    path = tmp_path / "modèle avec 空格.onnx"
    path.write_bytes(MODEL + zipped({"labels.txt": b"cat"}))
    assert all(map(works, (path, str(path), MODEL, bytearray(MODEL), memoryview(MODEL))))


FOREIGN = {
    "is empty": b"",
    "truncated": MODEL[:6],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML": b"\n\n<!DOCTYPE html>\n<html></html>",
    "PyTorch checkpoint; export": zipped({"archive/data.pkl": b"", "archive/version": b"3"}),
    "PyTorch": pickle.dumps({"weight": [1.0]}, protocol=2),
    "Keras model": zipped({"config.json": b"{}", "model.weights.h5": b""}),
    "Keras .HDF5": b"\x89HDF\r\n\x1a\n" + bytes(30),
    "safetensors": struct.pack("<Q", 0x108) + b'{"weight": {"dtype": "F32"}}',
    "SavedModel": b"\x08\x01\x12\x9a\x8f\x02\x0a\xc3\x05",
    "GGUF": b"GGUF\x03\0\0\0",
    "unpack it": gzip.compress(MODEL),
    "a picture": b"\xff\xd8\xff\xe0\0\x10JFIF",
    "such as 'a.tflite'": zipped({"a.tflite": MODEL}),
    "zip archive is truncated": zipped(package())[:-30],
    "not a TFLite, Circle or ONNX model": b"just some words",
}


@pytest.mark.parametrize("message", FOREIGN)
def test_a_wrong_file_is_called_what_it_is(message, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(FOREIGN[message])
    refused(path, message)


def test_wrong_sources(tmp_path):
    refused(tmp_path / "absent.tflite", "there is no file .*absent.tflite")
    refused(tmp_path, "no metadata/MANIFEST")
    refused(unpacked({"saved_model.pb": b""}, tmp_path), "SavedModel")
    refused("a\0b", "cannot read")
    refused(42, "not int")


def test_every_truncation_is_reported():
    for length in range(8, len(MODEL) - 3):  # the last bytes are padding
        refused(MODEL[:length], "truncated")


def test_all_unsupported_operators_are_listed_at_once():
    def model(*kinds):
        operators = [Op(kind, [X], [result()], custom=None if kind.isupper() else b"") for kind in kinds]
        return write(Graph.around(*operators))

    refused(model("SKIP_GRAM", "ABS", "My\x1b[2Jop", "CALL"), r"CALL, My\\x1b\[2Jop \(custom\), SKIP_GRAM; a plugin")
    refused(model("FlexErf", "FlexRoll"), "FlexErf.*FlexRoll.*need TensorFlow")
    refused(model("edgetpu-custom-op"), "compiled for an Edge TPU")


@pytest.mark.parametrize(
    ("place", "field", "value", "message"),
    [
        ("model", "version", 2, "schema version 2"),
        ("model", "subgraphs", [], "refers to subgraph 0"),
        ("code", "builtinCode", 999, "builtin 999"),
        ("subgraph", "outputs", [], "no outputs"),
        ("subgraph", "outputs", [-1], "refers to tensor -1"),
        ("subgraph", "inputs", [0, 0], "listed twice"),
        ("operator", "opcodeIndex", 5, "operator code 5"),
        ("operator", "inputs", [0, 9], "refers to tensor 9"),
        ("operator", "inputs", [0, 2], "read before"),
        ("operator", "inputs", [0], "input 1 is missing"),
        ("operator", "outputs", [0], "given a value twice"),
        ("weights", "buffer", 7, "buffer 7"),
        ("weights", "shape", [3], "needs 12 bytes, and has 8"),
        ("weights", "shape", [-2], "has the shape"),
        ("weights", "shape", [1] * 9, "rank 9"),
        ("weights", "shape", [1 << 30] * 3, "limits.tensor_bytes"),
        ("weights", "type", 5, "its type is string"),
        ("weights", "externalBuffer", 1, "another file"),
    ],
)
def test_a_damaged_structure_is_named(place, field, value, message):
    model = assemble(GRAPH)
    (subgraph,) = model.subgraphs
    places = {"model": model, "code": model.operatorCodes[0], "subgraph": subgraph}
    places |= {"operator": subgraph.operators[0], "weights": subgraph.tensors[1]}
    setattr(places[place], field, value)
    refused(pack(model), message)


@pytest.mark.parametrize("root", ["", "net/"])
def test_an_nnpackage_as_a_folder_or_a_zip(root, tmp_path):
    assert works(unpacked(package(root=root), tmp_path) / root)
    assert works(zipped(package(root=root)))
    assert works(zipped(package(root=root, model=MODEL), zipfile.ZIP_STORED))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (package(["a", "b"]), "holds 2 models"),
        (package(["other.circle"]), "no file 'other.circle'"),
        (package(["a\0b"]), "no file|cannot read"),
        (package(["../model.circle"]), "outside itself"),
        (package(["/model.circle"]), "outside itself"),
        (package("model.circle"), "list of file names"),
        (package() | {"metadata/MANIFEST": b"{"}, "must be JSON"),
        (package(model=FOREIGN["Git LFS pointer"]), "Git LFS"),
        (package(model=zipped(package())), "not a TFLite or Circle model"),
    ],
)
def test_a_bad_nnpackage(members, message, tmp_path):
    (tmp_path / "model.circle").write_bytes(MODEL)
    refused(unpacked(members, tmp_path / "net"), message)
    refused(zipped(members), message)


def test_a_link_out_of_the_package_is_not_followed(tmp_path):
    (tmp_path / "outside").write_bytes(MODEL)
    folder = unpacked(package(["link"]), tmp_path / "net")
    (folder / "link").symlink_to(tmp_path / "outside")
    refused(folder, "link to a file outside")


def test_the_unpacked_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(armlite.limits, "package_bytes", 10_000)
    members = package(model=MODEL + bytes(20_000))
    refused(zipped(members), "limits.package_bytes")
    refused(unpacked(members, tmp_path), "limits.package_bytes")
    refused(zipped(package(), zipfile.ZIP_BZIP2), "other than deflate")
