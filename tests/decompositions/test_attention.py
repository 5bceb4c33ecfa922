"""A backend that knows only the basic form of attention gets the others in parts."""

import numpy as np
import pytest

from armlite import layers
from armlite.backends import LayerRegistry, decompose
from armlite.testing.cases import make_case

BASIC = LayerRegistry()
BASIC.register(*layers.TYPES.values())(lambda layer: layer.evaluate)


@pytest.mark.parametrize("index", range(60))
@np.errstate(all="ignore")
def test_features_are_refused_unless_named_and_the_parts_agree(index):
    case = make_case("Attention", index)
    (layer,) = case.network.layers
    features = layer.descriptor.features(layer.input_infos)
    reason = BASIC.refusal(layer)
    assert (reason is None) == (not features)
    assert all(feature in reason for feature in features)
    if layer.outputs[0].info.size:
        parts = decompose(layer, lambda part: "no attention" if part.type == "Attention" else None)
        for inputs in (case.inputs, case.edge_inputs):
            (wanted,), (got,) = (
                graph.evaluate(*inputs.values()) for graph in (case.network, case.network.with_layers(parts))
            )
            np.testing.assert_allclose(got, wanted, atol=1e-5)
