"""Kernels on Oclgrind, a simulated device that reports every stray access and every data race.

It compiles quickly and runs slowly, so it gets many cases of the light layers and a few small heavy ones.
"""

import dataclasses
import shutil

import pytest

from armlite import Network, layers
from armlite.testing import assert_matches_reference, check_backend
from armlite_cl import memory
from armlite_cl.device import open_device
from armlite_cl.kernels.products import families
from armlite_cl.kernels.products.tile import Tiling
from armlite_cl.running import launcher, open_sizes, relays
from plugins.armlite_cl.tests.support import (
    add_attention,
    add_byte_products,
    add_convolution,
    assert_right,
    in_python,
    insist_on_features,
    limited,
    mixer,
    normal,
    on_cl,
    picture,
    pictures,
)
from support import packed
from support.onnx import decoders
from support.onnx.chat import Chat

LIGHT = "ArgReduce Cast Concat Elementwise Gather GatherNd Pad Reduce Slice Softmax Split Tile Transpose Unary"


def separate_buffers():
    """A tensor that has a buffer to itself cannot overrun into its neighbour unseen."""
    memory.DeviceMemory.view = own_buffer
    open_sizes._Blocks.fit = own_blocks


def own_blocks(blocks, numbers):
    launcher = blocks._launcher
    for number, block in blocks._blocks.items():
        own = memory.Arena(launcher.device, numbers.get(block.size, block.size), launcher.queue)
        launcher.put(("block", number), memory.View(own, 0))


def own_buffer(domain, arena, offset, info):
    own = domain.allocate(info.nbytes)
    own.queue = arena.queue
    return memory.View(own, 0)


def light_layers():
    check_backend("cl", types=LIGHT.split(), cases=6, seed=2, open_sizes=False).raise_for_failures()


def heavy_layers():
    network = Network()
    x = network.input("x", (1, 3, 5, 6))
    tokens = network.input("tokens", (1, 5, 6))
    for tensor in (
        add_convolution(network, x, 5),
        network.apply(layers.TransposeConv2d(strides=(2, 2)), x, network.constant(normal(4, 3, 3, 6))),
        network.apply(layers.Attention(heads=2, scale=0.5), tokens, tokens, tokens),
    ):
        network.output(tensor)
    for tiling in (Tiling(4, 2, 2, 2, 1), Tiling(2, 1, 2, 2, 4), Tiling(2, 1, 4, 2, 1, 2), Tiling(2, 1, 2, 2, 4, 1)):
        families.choices = lambda *_, tiling=tiling: [tiling]
        assert_matches_reference(network, "cl")

    network = Network()
    x = network.input("x", (1, 5, 7, 4))
    for tensor in (
        network.depthwise_conv2d(x, normal(1, 3, 3, 4)),
        network.average_pool(x, 5, padding="same"),
        network.apply(layers.Normalize(op="layer", axes=(1, 2)), x),
        network.apply(layers.Resize(op="linear", sizes=(None, 7, 3, None)), x),
    ):
        network.output(tensor)
    assert_matches_reference(network, "cl")
    memory_bound = limited(compute_units=0)  # with no device to fill, a work item takes as many pixels as it can
    assert_matches_reference(network, memory_bound)


def large_gpu_layers():
    """The ragged edges of tensor cores, of attention in one launch, and of rows in parts."""
    insist_on_features()
    gpu = limited(large=True, matrix_unit="plain", compute_units=1, group_size=64)
    network = add_attention(add_byte_products(Network()), 5, 37, 6, causal=True, align="end")
    assert_matches_reference(network, gpu, options={"precision": "fp16"}, tolerance=1e-2)
    network = add_attention(Network(), 5, 19, 6)
    network.output(network.apply(layers.Normalize(op="layer", axes=(0,)), network.input("long", (1031, 2))))
    rows = network.apply(layers.Normalize(op="layer"), network.input("rows", (5, 8)))
    network.output(network.fully_connected(rows, normal(4, 8)))
    assert_matches_reference(network, limited(large=True, compute_units=1, group_size=16))


def relays_and_shared_keys():
    """With one compute unit, as the simulator knows of no order between work groups."""
    insist_on_features()
    device = open_device(None)
    device.target = dataclasses.replace(device.target, large=True, compute_units=1, matrix_unit="plain", relay="plain")
    launcher.prepare = None  # so only a relay can run it
    assert_right(on_cl(mixer()), mixer(), normal(5, 96))
    launcher.prepare = relays.prepare
    assert_matches_reference(add_attention(Network(), 1, 131, 10), "cl")


def sizes_that_vary():
    network = pictures()
    model = on_cl(network)
    for shape in [(1, 2, 3), (2, 5, 3), (1, 1, 1)]:
        assert_right(model, network, picture(*shape))
    network = packed.product(None, 5, 38, bits=2, block=16, zeros="each")
    model = on_cl(network)
    for rows in (2, 3, 7):
        assert_right(model, network, normal(rows, 38))
    Chat(decoders.group_query(), backends=["cl"], fallback=False).say(5, 1)


def images():
    insist_on_features()
    network = Network()
    network.output(add_convolution(network, network.input("x", (1, 3, 5, 6)), 5))
    assert_matches_reference(network, limited(large=False, prefers_images=True))


def planted_overrun():
    memory.DeviceMemory.view = lambda domain, arena, offset, info: own_buffer(domain, arena, 0, info.with_shape((4,)))
    memory.DeviceMemory.write = memory.DeviceMemory.read = lambda *arguments: None
    network = Network()
    network.output(network.tanh(network.input("x", (8,))))
    on_cl(network).run(normal(8))


@pytest.fixture
def findings(missing, tmp_path):
    """Runs a function of this module on Oclgrind and gives its log, as its exit status says nothing."""
    if not shutil.which("oclgrind"):
        missing("oclgrind is not installed")

    def run(function):
        log = tmp_path / "oclgrind.log"
        script = f"from plugins.armlite_cl.tests.test_oclgrind import *; separate_buffers(); {function.__name__}()"
        # The simulator misreads some of what its own optimiser writes, such as a switch over two bits.
        command = ["oclgrind", "--data-races", "--log", str(log), "--build-options", "-cl-opt-disable"]
        in_python(script, *command, ARMLITE_CL_DEVICE="Oclgrind")
        return log.read_text()

    return run


@pytest.mark.parametrize(
    "kernels", [light_layers, heavy_layers, large_gpu_layers, relays_and_shared_keys, sizes_that_vary, images]
)
def test_kernels_stay_in_bounds_and_do_not_race(findings, kernels):
    assert findings(kernels) == ""


def test_an_overrun_would_be_found(findings):
    assert "Invalid write" in findings(planted_overrun)
