"""What shares a kernel, and what needs none."""

import numpy as np

from armlite import Network, Quantization, layers
from armlite.backends import Subgraph
from armlite.testing import assert_matches_reference
from armlite_cl import compiler
from armlite_cl.fusion import MAX_CHAIN, fuse
from plugins.armlite_cl.tests.support import add_convolution, assert_right, normal, on_cl


def whole(network):
    return Subgraph(tuple(network.layers), tuple(network.sources), tuple(network.results))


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
    for step in range(100):
        y = network.add(y, network.input(f"x{step}", (8,)))
    network.output(y)
    assert max(map(len, names(network))) == MAX_CHAIN


def test_a_reshape_between_kernels_needs_no_launch(device):
    network = Network()
    flat = network.reshape(network.input("x", (2, 3, 4)), (6, 4))
    network.output(network.softmax(flat))
    assert len(compiler.lower(whole(network), device.target).steps) == 1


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
    steps = compiler.lower(whole(network), device.target).steps
    assert len(steps) == 3
    assert not any("sneaky" in write().source for step in steps for write in step.variants.values())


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
