"""What docs/writing-a-backend.md has a reader write works as a plugin."""

import types
from pathlib import Path

import numpy as np
import pytest
from onnx import parser

import armlite
from armlite.backends import register_plugin, unregister_plugin
from armlite.testing import check_backend
from support.samples import script
from support.tflite.writer import Graph, Op, given, result, write

X = np.float32([-2, 0.25, 1])


@pytest.fixture(scope="module")
def plugin():
    module = types.ModuleType("guide")
    exec(script((Path(__file__).parents[2] / "docs/writing-a-backend.md").read_text()), vars(module))
    register_plugin(module)
    yield module
    unregister_plugin(module)


def test_its_first_backend_passes_under_guard_pages(plugin):
    report = check_backend("mine", types=["FullyConnected", "classifier"], cases=6, guarded=True)
    report.raise_for_failures()
    assert report.types["FullyConnected"].passed == 12


def test_its_custom_operator_loads_from_both_formats(plugin):
    graph = "(float[3] x) => (float[3] y) { y = com.example.Shrink<amount=0.5>(x) }"
    onnx = parser.parse_model(f'<ir_version: 9, opset_import: ["": 19, "com.example": 1]> shrink {graph}')
    for data in onnx.SerializeToString(), write(Graph.around(Op("Shrink", [given(X)], [result()], custom=b""))):
        (shrunk,) = armlite.optimize(armlite.load(data), ["mine"]).run(X).values()
        assert shrunk.tolist() == [-1.5, 0, 0.5]
