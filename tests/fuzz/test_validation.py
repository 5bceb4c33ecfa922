"""Whatever stands in for one input of a layer, validation refuses it or the reference can run it."""

import numpy as np
import pytest

from armlite import ArmliteError, Network, Quantization, TensorInfo
from armlite.testing import make_case
from tests.fuzz.geometry import LAYER_TYPES

TYPES = ("bool", "uint8", "int32", "uint64", "float16", "float64", "complex64")


def variants(info):
    shape = info.shape
    quantization = info.quantization if info.quantization and info.quantization.axis is None else None
    shapes = [(), (0,), (1,), shape[1:], shape[:-1], (1, *shape)[:8], (0,) * info.rank, (1,) * info.rank]
    yield from (TensorInfo(other, info.dtype, quantization) for other in [*shapes, (None,) * info.rank])
    yield from (TensorInfo(shape, dtype) for dtype in TYPES)
    yield from (TensorInfo(shape, dtype, Quantization(0.5)) for dtype in ("int8", "int32", "int64"))
    if info.rank and shape[-1]:
        yield TensorInfo(shape, "int8", Quantization(np.ones(shape[-1]), 0, info.rank - 1))


@pytest.mark.parametrize("name", LAYER_TYPES)
def test_any_input_is_refused_or_runs(name):
    ran = 0
    for (layer,) in (make_case(name, index).network.layers for index in range(3)):
        for place, original in enumerate(layer.input_infos):
            for variant in original, *variants(original):
                infos, network = layer.input_infos, Network()
                infos[place] = variant
                arrays = [np.ones([2 if n is None else n for n in info.shape], info.dtype) for info in infos]
                try:
                    network.apply_all(layer.descriptor, *(network.input(str(i), x) for i, x in enumerate(infos)))
                    network.evaluate(*arrays)
                except ArmliteError as error:
                    assert "was declared" not in str(error)  # the reference disagrees with what validation accepted
                else:
                    ran += 1
    assert ran >= 3
