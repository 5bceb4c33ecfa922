"""The two families of product kernels, and the limits of the device that they must respect."""

import dataclasses
import itertools
import re

import pytest

from armlite import Network, Quantization
from armlite.backends import Subgraph
from armlite.testing import assert_matches_reference
from armlite_cl import compiler
from armlite_cl.kernels.products import families
from armlite_cl.kernels.products.product import Extent
from armlite_cl.kernels.products.tile import Tiling
from plugins.armlite_cl.tests.support import add_convolution, dense, kernels, limited, on_cl

SAMPLES = [
    Tiling(4, 2, 4, 4, 1),
    Tiling(2, 1, 2, 2, 16),
    Tiling(8, 1, 8, 16, 1, 4),
    Tiling(4, 2, 8, 2, 8, 2),
    Tiling(2, 1, 16, 4, 1, 8),
]
"""Direct and tiled, whole and sliced, and with more work items than there are vectors to fetch."""


def convolutions(count, quantised):
    """Sizes that no tile divides, with and without whole vectors of channels."""
    network = Network()
    form = ("int8", Quantization(0.5, -7)) if quantised else ("float32",)
    inputs = [network.input("even", (2, 5, 7, 20), *form), network.input("odd", (1, 9, 8, 14), *form)]
    for seed in range(count):
        odd = (seed + quantised) % 2
        options = {"groups": 2, "strides": 2} if odd else {}
        network.output(add_convolution(network, inputs[odd], 22 if odd else 36, seed, **options))
    return network


@pytest.mark.parametrize("quantised", [False, True])
def test_each_kind_of_tiling_gives_the_same_answer(monkeypatch, device, quantised):
    allowed = [tiling for tiling in SAMPLES if tiling.group_size <= device.target.group_size]
    turns = iter(allowed)
    monkeypatch.setattr(families, "choices", lambda *_: [next(turns)])
    assert_matches_reference(convolutions(len(allowed), quantised), "cl")
    assert next(turns, None) is None


@pytest.mark.parametrize(("large", "family"), [(False, "direct"), (True, "tiled")])
def test_the_family_follows_the_device(device, large, family):
    target = dataclasses.replace(device.target, large=large, compute_units=16, group_size=256, local_bytes=49152)
    assert str(families.tilings(Extent(1, 3136, 64, 9, 64), target)[0]).startswith(family)


def test_the_option_overrides_the_family():
    assert all("direct" in kernel for kernel in kernels(on_cl(dense(), limited(large=False))))
    assert all("tiled" in kernel for kernel in kernels(on_cl(dense(), limited(large=False), kernels="tiled")))


@pytest.mark.parametrize("family", ["auto", "direct", "tiled"])
def test_few_outputs_are_split_along_the_depth(device, family):
    target = dataclasses.replace(device.target, large=True, compute_units=132, local_bytes=49152, family=family)
    assert families.tilings(Extent(1, 49, 512, 9, 512), target)[0].slices >= 4
    assert families.tilings(Extent(1, 100_000, 256, 1, 64), target)[0].slices == 1


@pytest.mark.parametrize("family", ["direct", "tiled"])
def test_no_variant_exceeds_the_limits_of_a_device(device, family):
    network = Network()
    x = network.input("x", (1, 6, 6, 256))
    network.output(network.softmax(network.mean(network.max_pool(add_convolution(network, x, 512), 3), (1, 2))))
    subgraph = Subgraph(tuple(network.layers), (x,), tuple(network.results))
    for size, room in itertools.product((1, 48, 256), (1024, 16384)):
        target = dataclasses.replace(device.target, compute_units=64, group_size=size, local_bytes=room, family=family)
        for launch in compiler.lower(subgraph, target).launches:
            written = [write() for write in launch.variants.values()]
            assert written
            for kernel in written:
                arrays = re.findall(r"__local float(4?) \w+\[(\d+)\]", kernel.source)
                assert sum(4 * int(width or 1) * int(count) for width, count in arrays) < room
                assert kernel.group_size <= size
