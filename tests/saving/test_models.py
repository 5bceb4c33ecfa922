"""The public models that have something of their own to lose: state, a detector's tail, hybrid or 16-bit layers."""

import numpy as np
import pytest

import armlite
from armlite.optimizer.passes import tidy
from armlite.planning.samples import likely_graph, sample_inputs
from support.onnx.saving import in_onnxruntime, saved


def work(network):
    return [(layer.type, layer.macs) for layer in tidy(likely_graph(network)).layers if layer.macs]


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("blazeface_short_f16.tflite", 1e-4),
        ("dtln_stage1_hybrid.tflite", 1e-2),
        ("kws_dscnn_int8.tflite", 2e-2),
        ("lstm_mnist_f32.tflite", 1e-4),
        ("lstm_mnist_int8.tflite", 2e-2),
        ("seanet_conv_layer_int16.tflite", 1e-3),
        ("yunet_n_dynamic_f32.onnx", 1e-3),
    ],
)
def test_a_model_keeps_its_answers_and_its_layers(models, name, tolerance):
    network = armlite.load(models / name)
    data, fixed = saved(network), tidy(likely_graph(network))
    theirs, count = in_onnxruntime(data), len(network.outputs)
    own_state = [state.initial for state in fixed.states]
    their_state = [np.zeros(initial.shape, np.float32) for initial in own_state]
    for seed in range(3 if own_state else 1):
        inputs = sample_inputs(fixed, seed)
        wanted, found = fixed.evaluate(*inputs, *own_state), theirs(*inputs, *their_state)
        own_state, their_state = wanted[count:], found[count:]
        for mine, reference in zip(found, wanted[:count]):
            reference = reference.astype(np.float64)
            assert np.abs(mine - reference).max() <= tolerance * max(np.abs(reference).max(), 1e-3)
    again = armlite.load(data)
    assert work(again) == work(network) and len(again.states) == len(network.states)
