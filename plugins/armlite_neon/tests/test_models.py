"""Whole models on each tier's core, with the backends that are chosen there by default."""

import numpy as np
import pytest
from PIL import Image

import armlite
from plugins.armlite_neon.tests import guest

MACAW = 89


@pytest.fixture
def parrot(models):
    return np.asarray(Image.open(models / "inputs/parrot.jpg").resize((224, 224), Image.Resampling.BILINEAR))[None]


def infer(core, path, x, threads, precision="fp32", own_compiler=False):
    options = {"neon": {**core.options, "precision": precision}}
    settings = {"threads": threads, "options": options, "own_compiler": own_compiler}
    (result,), backends = core.call(guest.infer, str(path), [x], **settings)
    assert backends == {"neon"}
    return result


def on_cpu(path, x):
    (result,) = armlite.optimize(armlite.load(path), backends=["cpu"]).run(x).values()
    return result


def test_keyword_spotting_gives_the_same_bytes_as_cpu_with_the_cores_own_compiler(core, models):
    path, x = models / "kws_dscnn_int8.tflite", np.random.default_rng(0).integers(70, 96, (1, 49, 10, 1), np.int8)
    expected = on_cpu(path, x)
    assert len(np.unique(expected)) > 3, "a saturated answer would hide errors"
    for threads in (1, 2):
        np.testing.assert_array_equal(infer(core, path, x, threads, own_compiler=True), expected)


def test_mobilenet_v2_gives_the_same_bytes_as_cpu(core, models, parrot):
    path = models / "mobilenet_v2_224_int8.tflite"
    result = infer(core, path, parrot, threads=2)
    np.testing.assert_array_equal(result, on_cpu(path, parrot))
    assert result.argmax() == MACAW


def test_float_mobilenet_v1_agrees_with_litert(core, models, parrot):
    from ai_edge_litert.interpreter import Interpreter

    path, x = models / "mobilenet_v1_025_224_f32.tflite", (parrot / 127.5 - 1).astype(np.float32)
    litert = Interpreter(str(path))
    litert.allocate_tensors()
    litert.set_tensor(litert.get_input_details()[0]["index"], x)
    litert.invoke()
    expected = litert.get_tensor(litert.get_output_details()[0]["index"])
    np.testing.assert_allclose(infer(core, path, x, threads=1), expected, rtol=1e-3, atol=1e-6)
    if core.tier == "dotprod" and core.has_half:
        np.testing.assert_allclose(infer(core, path, x, threads=2, precision="fp16"), expected, atol=0.03)
