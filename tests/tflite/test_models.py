"""The public models, layer by layer, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

import armlite
from support.tflite.judge import assert_close, compiled, litert

QUANTISED = ["mobilenet_v2_224_uint8", "mobilenet_v2_224_int8", "ssd_mobilenet_v1_uint8", "deeplabv3_dm05_513_uint8"]
QUANTISED += ["movenet_lightning_int8", "kws_dscnn_int8", "lstm_mnist_int8", "seanet_conv_layer_int16"]
FLOAT = ["mobilenet_v1_025_224_f32", "blazeface_short_f16", "deeplabv3_257_f32", "selfie_segmentation_f16"]
FLOAT += ["lstm_mnist_f32", "dtln_stage1_hybrid"]


def sample(models, tensor):
    shape, dtype = tensor.stored_shape or tensor.shape, tensor.dtype
    if len(shape) == 4 and shape[3] == 3:
        pixels = np.asarray(Image.open(models / "inputs" / "cat.jpg").resize((shape[2], shape[1])))[None]
        return (pixels / 127.5 - 1).astype(dtype) if dtype.kind == "f" else pixels
    low, high = (-1, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(0).uniform(low, high, shape).astype(dtype)


def exact_resize(layer, x):
    """LiteRT's integer bilinear resize drifts on large pictures, so the float result judges."""
    network = armlite.Network()
    network.output(network.apply(layer.descriptor, network.input("x", x.shape)))
    return np.rint(network.evaluate(x.astype(np.float32))[0]).astype(x.dtype)


@pytest.mark.parametrize("name", QUANTISED)
def test_each_layer_fed_the_references_inputs_is_within_one_step(name, models):
    path = models / f"{name}.tflite"
    network = armlite.load(path)
    options = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF, "experimental_preserve_all_tensors": True}
    reference = Interpreter(str(path), **options)
    reference.allocate_tensors()
    values = {state.tensor: state.initial for state in network.states}
    for tensor in network.inputs.values():
        values[tensor] = sample(models, tensor)
        reference.set_tensor(tensor.index, values[tensor])
    reference.invoke()
    compared = set()
    for layer in network.layers:
        arrays = [values.get(tensor, tensor.value) for tensor in layer.inputs]
        for tensor, found in zip(layer.outputs, layer.evaluate(*arrays)):
            values[tensor] = found if tensor.index is None else reference.get_tensor(tensor.index)
            if tensor.index is not None:
                wanted = exact_resize(layer, *arrays) if layer.type == "Resize" else values[tensor]
                assert_close(found, wanted, steps=1 if tensor.info.quantization else 0)
                compared.add(tensor)
    assert compared >= set(network.outputs.values())
    assert len(compared) >= len({layer.name for layer in network.layers})


@pytest.mark.parametrize("name", FLOAT)
def test_whole_float_models(name, models):
    data = (models / f"{name}.tflite").read_bytes()
    theirs, ours = litert(data, "AUTO" if name.startswith("selfie") else "BUILTIN_REF"), compiled(data)
    inputs = [sample(models, tensor) for tensor in armlite.load(data).inputs.values()]
    for _ in range(2 if name.startswith("lstm") else 1):
        for found, wanted in zip(ours.run(*inputs).values(), theirs(*inputs), strict=True):
            assert_close(found, wanted, tolerance=2e-4)
