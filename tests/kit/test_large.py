"""A default run finds faults that only a long axis shows."""

import numpy as np
import pytest

from armlite import layers
from armlite.testing import check_backend
from support.toys import layerwise


def losing(axis, place, dtype):
    """Leaves one place along an axis of the output at zero."""

    def run(layer, *arrays):
        result = layer.evaluate(*arrays)[0].copy()
        if result.dtype == dtype and result.ndim:
            np.moveaxis(result, axis, 0)[place : place + 1] = 0
        return result

    return run


def reading_512_channels(layer, x, *others):
    return layer.evaluate(np.where(np.arange(x.shape[-1]) < 512, x, x.dtype.type(0)), *others)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (layers.Conv2d, losing(-1, 512, "int8")),
        (layers.Conv2d, reading_512_channels),
        (layers.DepthwiseConv2d, losing(1, 64, "float32")),
        (layers.Pool2d, losing(2, 64, "uint8")),
        (layers.FullyConnected, losing(-1, 4096, "int8")),
        (layers.Softmax, losing(-1, 1024, "float32")),
        (layers.Transpose, losing(0, 1024, "float32")),
    ],
)
def test_they_are_found_by_the_large_cases_alone(kind, function):
    backend = layerwise(kind, function)
    failures = check_backend(backend, types=[kind]).failures
    assert failures and all(failure.index < 0 for failure in failures)
    assert check_backend(backend, types=[kind], cases=[failures[0].index]).failures == failures[:1]


def test_a_short_run_has_them_only_on_request():
    runs = [check_backend("ref", types=["Pad"], cases=1, large=large).passed for large in (None, True)]
    assert runs == [2, 4]
