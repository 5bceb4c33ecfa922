"""What shares a kernel, and what needs none."""

import dataclasses

import numpy as np
import pytest

from armlite import Network, Quantization, layers
from armlite.testing import assert_matches_reference
from armlite_cl import compiler
from armlite_cl.fusion import MAX_CHAIN, fuse
from plugins.armlite_cl.tests.support import add_convolution, assert_right, limited, normal, on_cl, whole


def names(network):
    return [[layer.name for layer in chain] for chain in fuse(whole(network))]


def test_a_residual_block_is_one_launch_for_each_convolution():
    network = Network()
    x = network.input("x", (1, 4, 4, 8))
    main, shortcut = (add_convolution(network, x, 8, name=name) for name in ("main", "shortcut"))
    network.output(network.tanh(network.add(main, shortcut, name="add"), name="tanh"))
    assert names(network) == [["main"], ["shortcut", "add", "tanh"]]


def test_a_tensor_that_others_need_is_written():
    network = Network()
    shared = network.softmax(network.input("x", (4, 8)), name="shared")
    shown = network.add(network.tanh(shared, name="tanh"), shared, name="shown")
    network.output(shown)
    network.output(network.tanh(shown, name="last"))
    assert names(network) == [["shared"], ["tanh", "shown"], ["last"]]


def test_a_tensor_that_is_broadcast_is_not_fused():
    network = Network()
    x = network.input("x", (4, 8))
    network.output(network.sub(x, network.mean(x, 1, keep_dims=True, name="mean"), name="sub"))
    assert names(network) == [["mean"], ["sub"]]


def test_a_long_chain_is_cut_before_its_arguments_are_too_many():
    network = Network()
    y = network.input("x", (8,))
    for launch in range(100):
        y = network.add(y, network.input(f"x{launch}", (8,)))
    network.output(y)
    assert max(map(len, names(network))) == MAX_CHAIN


def test_a_reshape_between_kernels_needs_no_launch(device):
    network = Network()
    flat = network.reshape(network.input("x", (2, 3, 4)), (6, 4))
    network.output(network.softmax(flat))
    assert len(compiler.lower(whole(network), device.target).launches) == 1


def test_more_parts_than_one_launch_takes_are_joined_and_cut():
    network = Network()
    parts = [network.input(f"x{index}", (2, 1 + index % 3), "int8", Quantization(0.1)) for index in range(15)]
    for piece in network.split(network.logistic(network.concat(parts, 1)), 15, 1):
        network.output(piece)
    assert_matches_reference(network, "cl")


def test_names_from_a_model_stay_out_of_the_source(device):
    name = '*/ } "sneaky" __kernel'
    network = Network()
    table, indices = network.constant(normal(9, 4), name=name), network.input(name, (3,), "int32")
    rows = network.apply(layers.Gather(), table, indices, name=name)
    network.output(network.softmax(network.fully_connected(rows, table, name=name), name=name), name)
    launches = compiler.lower(whole(network), device.target).launches
    assert len(launches) == 3
    assert not any("sneaky" in write().source for launch in launches for write in launch.variants.values())


def test_half_precision_rounds_what_is_stored_and_keeps_the_edges_float32():
    network = Network()
    x = network.input("x", (1, 6, 6, 8))
    wide = network.depthwise_conv2d(add_convolution(network, x, 64), normal(1, 3, 3, 64), padding="same")
    network.output(network.mean(network.reshape(wide, (36, 64)), 0))
    image = normal(1, 6, 6, 8)
    halved = on_cl(network, precision="fp16")
    assert_right(halved, network, image, tolerance=5e-3)
    (actual,), (exact,) = halved.run(image).values(), network.evaluate(image)
    assert actual.dtype == np.float32
    assert np.abs(actual - exact).max() > 1e-5 * np.abs(exact).max()


def test_rsqrt_rounds_as_a_root_and_a_division_do():
    network, x = Network(), np.arange(1, 4097, dtype=np.float32)
    network.output(network.apply(layers.Unary(op="rsqrt"), network.input("x", x.shape)), "y")
    np.testing.assert_array_equal(on_cl(network).run(x)["y"], 1 / np.sqrt(x))


def launches_on_a_large_gpu(network, device):
    return len(compiler.lower(whole(network), dataclasses.replace(device.target, large=True)).launches)


def test_a_product_reads_through_splits_joins_gates_and_transposes(device):
    network = Network()
    picture = network.transpose(network.input("picture", (1, 3, 4, 5)), (0, 2, 3, 1))
    left, right = network.split(add_convolution(network, picture, 16), 2, 3)
    joined = network.concat([network.add(network.fully_connected(right, normal(8, 8)), left), left], 3)
    gated = network.mul(network.fully_connected(joined, normal(4, 16)), network.input("gate", (1, 1, 1, 4)))
    network.output(network.fully_connected(gated, normal(3, 4)))
    assert launches_on_a_large_gpu(network, device) == 4
    assert_matches_reference(network, limited(large=True))


def test_a_view_whose_bytes_are_shared_is_stored(device):
    network = Network()
    turned = network.transpose(network.input("x", (2, 3)), (1, 0))
    network.output(turned)
    bits = network.apply(layers.Bitcast(dtype="int32"), network.transpose(turned, (1, 0)))
    network.output(network.add(bits, bits))
    assert_right(on_cl(network), network, normal(2, 3))


def test_products_of_one_input_share_a_launch(device):
    network = Network()
    x = network.input("x", (5, 8))
    network.output(network.tanh(network.fully_connected(x, normal(12, 8), normal(12))))
    network.output(network.fully_connected(x, normal(12, 8, seed=1)))
    assert launches_on_a_large_gpu(network, device) == 1
    assert_matches_reference(network, limited(large=True))


def test_half_precision_keeps_a_mask_that_hides_every_key_finite():
    network = Network()
    x, seen = network.input("x", (1, 4, 8)), network.input("seen", (1, 1, 1, 4))
    mask = network.mul(network.sub(seen, np.float32(1)), np.finfo(np.float32).max)
    network.output(network.apply(layers.Attention(heads=1, scale=1.0), x, x, x, mask))
    hidden = np.zeros((1, 1, 1, 4), np.float32)
    assert_right(on_cl(network, precision="fp16"), network, normal(1, 4, 8), hidden, tolerance=5e-3)


@pytest.mark.parametrize(("op", "family"), [("layer", "tiled"), ("rms", "direct")])
def test_a_small_product_normalises_its_own_rows(device, op, family):
    network = Network()
    affine = [network.constant(normal(40, seed=seed)) for seed in range(2)]
    rows = network.apply(layers.Normalize(op=op), network.input("x", (37, 40)), *affine)
    network.output(network.fully_connected(rows, normal(12, 40)))
    assert launches_on_a_large_gpu(network, device) == 1
    assert_right(on_cl(network, limited(large=True), kernels=family), network, normal(37, 40) + 50)


@pytest.mark.parametrize(("queries", "turned", "interleaved"), [(1, 16, False), (9, 8, False), (9, 12, True)])
def test_attention_rotates_its_own_queries_but_not_its_keys(device, queries, turned, interleaved):
    network = Network()
    x, angles = network.input("x", (1, 2, queries, 16)), normal(1, 1, queries, turned)
    tables = [network.constant(wave(angles)) for wave in (np.cos, np.sin)]
    query, key = (network.apply(layers.Rotary(interleaved=interleaved), each, *tables) for each in (x, network.tanh(x)))
    network.output(network.apply(layers.Attention(heads=2, scale=0.25), query, key, x))
    assert launches_on_a_large_gpu(network, device) == 3
    assert_matches_reference(network, limited(large=True))
