"""Whole networks."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import armlite
from support.onnx.models import assert_close, layer_types, load, reals, session

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


@pytest.mark.parametrize(
    "name", ["resnet50", "densenet121", "inception_v1", "inception_v2", "shufflenet", "squeezenet"]
)
def test_light_models(name):
    source = onnx.load(LIGHT / f"light_{name}.onnx")
    # Every class scores alike, so a softmax at the end hides any error before it.
    source.graph.output.append(onnx.ValueInfoProto(name=source.graph.node[-1].input[0]))
    model = armlite.optimize(load(source), ["cpu"])
    feeds = {key: (np.arange(i.size).reshape(i.shape) / i.size).astype(np.float32) for key, i in model.inputs.items()}
    result, before_last = model.run(feeds).values()
    wanted = numpy_helper.to_array(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb"))
    np.testing.assert_allclose(result, wanted, rtol=2e-3, strict=True)
    np.testing.assert_allclose(before_last, session(source).run(None, feeds)[1], rtol=2e-3, strict=True)


@pytest.mark.parametrize("backend", ["ref", "cpu"])
@pytest.mark.parametrize("name", ["ultraface_rfb320_f32.onnx", "fastestdet_f32.onnx"])
def test_detectors(models, name, backend):
    model = armlite.optimize(armlite.load(models / name), [backend])
    feeds = {name: reals(*info.shape) for name, info in model.inputs.items()}
    assert_close(model.run(feeds), session(models / name).run(None, feeds), 1e-4)


def test_one_model_takes_pictures_of_any_size(models):
    path = models / "yunet_n_dynamic_f32.onnx"
    model, judge = armlite.optimize(armlite.load(path), ["cpu"]), session(path)
    for shape in [
        (1, 3, 320, 320),
        (1, 3, 96, 160),
        (1, 3, 224, 64),
        (1, 3, 32, 32),
        (2, 3, 128, 128),
        (1, 3, 96, 160),
    ]:
        feeds = dict.fromkeys(model.inputs, reals(*shape, low=0, high=255))
        assert_close(model.run(feeds), judge.run(None, feeds), 1e-4)
        assert "Deferred" not in layer_types(model)
