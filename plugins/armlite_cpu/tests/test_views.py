"""Slices and concatenations of channels, which kernels read and write where they lie."""

import numpy as np
import pytest

from armlite import layers
from armlite.testing import assert_matches_reference
from plugins.armlite_cpu.tests.support import NATIVE, Net, backend_for, workload
from support.branching import Branching

BEST = backend_for(NATIVE[0])
SHAPES = {"fixed": (2, 9, 11), "open": (None, None, None)}


def copied(net):
    """The types of the layers that have a copy of their own."""
    groups = workload(net, BEST).groups
    return {group.layers[0].type for group in groups if group.kernel in ("concat", "slice", "split", "copy")}


def silu(net, x):
    return net.apply(layers.Unary(op="silu"), x) if net.dtype.kind == "f" else x


@pytest.mark.parametrize("sizes", SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_block_that_splits_and_joins_its_channels_copies_nothing(dtype, sizes):
    net = Net(dtype)
    kept, changed = net.split(silu(net, net.conv(net.picture(*SHAPES[sizes], 5), 64)), 2, 3)
    first = net.add(silu(net, net.conv(changed, 32, 3)), changed, output=net.scaled(0.03))
    second = net.depthwise(first)
    net.output(net.conv(net.concat([kept, changed, first, second], 3), 7))
    assert not copied(net)
    assert_matches_reference(net, BEST, open_sizes=sizes == "open", guarded=True)


@pytest.mark.parametrize("nested", [False, True])
def test_a_dense_block_writes_each_feature_once(nested):
    net = Net()
    features = [net.conv(net.picture(1, 6, 7, 3), 16)]
    for _ in range(3):
        joined = net.concat(features, 3) if len(features) > 1 else features[0]
        scaled = net.relu(net.mul(joined, net.rng.normal(size=joined.shape[3]).astype(np.float32)))
        features = [*([joined] if nested else features), net.conv(scaled, 16, 3)]
    net.output(net.concat(features, 3))
    assert not copied(net)
    assert_matches_reference(net, BEST, guarded=True)


@pytest.mark.parametrize(("kernel", "strides", "groups"), [(1, 1, 2), (1, 2, 1), (3, 2, 1), (3, 1, 2), ((1, 7), 1, 1)])
def test_every_kind_of_convolution_reads_a_slice_in_place(kernel, strides, groups):
    net = Net()
    _, x, _ = net.split(net.picture(2, 1 if kernel == (1, 7) else 8, 41, 70), (3, 64, 3), 3)
    net.output(net.conv(x, 64, kernel, groups, strides=strides))
    assert not copied(net)
    assert_matches_reference(net, BEST, guarded=True)


def test_a_reader_that_needs_it_dense_gets_a_copy():
    net = Net()
    x, _ = net.split(net.picture(1, 5, 6, 24), (13, 11), 3)
    net.output(net.add(x, x))
    assert copied(net) == {"Split"}
    assert_matches_reference(net, BEST, guarded=True)


@pytest.mark.parametrize("seed", range(4))
def test_random_branches_agree_with_the_reference(seed):
    assert_matches_reference(Branching(seed, (2, 7, 9, 8)), BEST, threads=1 + seed % 2, guarded=True)
