"""A small model whose weights are in a file of their own."""

import numpy as np
import onnx

from support.onnx.models import case, reals, x

WEIGHTS = reals(3, 400)


def product():
    return case("MatMul", 13, x(2, 3), WEIGHTS).model


def saved_with_external_data(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(product(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_has_weights(network):
    np.testing.assert_array_equal(network.evaluate(np.eye(2, 3, dtype=np.float32))[0], WEIGHTS[:2])
