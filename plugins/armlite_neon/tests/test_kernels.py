"""Generated code, run on each tier's core and held against the reference."""

import sys

import numpy as np
import pytest

import armlite
from armlite import Network, Quantization, TensorInfo
from armlite.backends import link
from armlite.testing import CASE_TYPES
from armlite_neon.plugin import NeonBackend
from plugins.armlite_neon.tests import guest, networks
from support import packed
from support.branching import branching
from support.objects import assemble

TUNED = ["Conv2d", "DepthwiseConv2d", "FullyConnected", "Pool2d"]
OTHERS = sorted({kind.__name__ for kind in NeonBackend.layers.types}.intersection(CASE_TYPES).difference(TUNED))
SEEDS = {"neon": 0, "dotprod": 10, "i8mm": 20}
"""The tiers share most of their code, so each is given other cases."""


def test_the_tier_follows_the_core(core):
    assert core.call(guest.device, core.options) == f"AArch64 ({core.tier})"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems use LLVM's linker")
def test_an_image_that_was_linked_anywhere_finds_its_constants_and_imports(core, missing):
    assert core.call(guest.call_mapped, link(assemble(missing, "aarch64")), "remainder", 12.25) == 3.5


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("types", "cases"), [(TUNED, 4), ([*OTHERS, "bottleneck", "residual"], 1)], ids=["tuned", "others"]
)
def test_conformance(core, types, cases, threads):
    settings = {"types": types, "cases": cases, "threads": threads, "seed": SEEDS[core.tier] + threads}
    ok, report = core.call(guest.conform, "neon", options=core.options, open_sizes=False, **settings)
    assert ok, report


def test_conformance_at_open_sizes(core):
    # A case is run at many sizes, which is slow under emulation, so the tiers share out the code that they share.
    share = OTHERS[list(SEEDS).index(core.tier) :: len(SEEDS)]
    settings = {"types": [*TUNED, "bottleneck", *share], "cases": 1, "threads": 2, "seed": SEEDS[core.tier]}
    ok, report = core.call(guest.conform, "neon", options=core.options, open_sizes=True, **settings)
    assert ok, report


def test_the_portable_target_of_cpu_conforms(core):
    types = [*TUNED, "Quantize", "Softmax", "Transpose", "chain"]
    settings = {"types": types, "cases": 1, "threads": 2, "seed": SEEDS[core.tier], "open_sizes": core.tier == "neon"}
    ok, report = core.call(guest.conform, "cpu", **settings)
    assert ok, report


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_tiles_with_ragged_edges(core, dtype):
    for rows, depth, columns in [(1, 37, 45), (3, 16, 7), (23, 67, 29)]:
        network = networks.weighted("fully_connected", dtype, (rows, depth), (columns, depth))
        core.call(guest.match, network, options=core.options)
    for size, stride in [(3, 1), (3, 2), (5, 1)]:
        core.call(guest.match, networks.depthwise(dtype, size, stride, channels=21), options=core.options)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, "middle"), (4, 16, "each"), (8, 32, 3), (2, 64, "middle")]
)
def test_packed_weights_meet_a_tile_and_the_rows_left_over(core, bits, block, zeros):
    core.call(guest.match, packed.product(7, 13, 72, bits=bits, block=block, zeros=zeros), options=core.options)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_of_packed_weights(core, bits):
    for network, inputs in packed.largest_sums(bits):
        core.call(guest.match, network, inputs, options=core.options)


def test_float16_weights(core):
    core.call(guest.match, packed.half_product(11), options=core.options)


@pytest.mark.parametrize("width", [1, 2])
def test_narrow_windows_find_the_weights_of_every_block_of_channels(core, width):
    network = networks.weighted("depthwise_conv2d", "int8", (1, 5, 7, 40), (1, 3, width, 40))
    core.call(guest.match, network, options=core.options)


@pytest.mark.parametrize("weight", [-128, -127, 127])
def test_the_largest_products_do_not_overflow(core, weight):
    weights, x = np.full((8, 16), weight, np.int8), np.full((4, 16), -128, np.int8)
    network = networks.weighted("fully_connected", "int8", x.shape, weights, output=Quantization(0.2, 0))
    core.call(guest.match, network, {"x": x}, options=core.options)


def test_a_table_gives_every_entry(core):
    core.call(guest.match, networks.logistic(300), {"x": np.arange(300).astype(np.int8)}, options=core.options)


@pytest.mark.parametrize(("dtype", "low", "high"), [("int8", -128, 127), ("uint8", 0, 255)])
def test_rounding_is_to_even_and_saturates(core, dtype, low, high):
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 4e4, -4e4, 3e38, -np.inf, np.nan], np.float32)
    network = Network()
    network.output(network.quantize(network.input("x", TensorInfo(x.shape)), dtype, Quantization(1, 5)))
    (result,), backends = core.call(guest.infer, network, [x], options={"neon": core.options})
    assert (result.tolist(), backends) == ([5, 7, 7, 5, 3, 3, high, low, high, low, low], {"neon"})


def test_half_precision_is_close_where_the_core_has_it_and_refused_elsewhere(core):
    options = {**core.options, "precision": "fp16"}
    if not core.has_half:
        with pytest.raises(armlite.ArmliteError, match="no half-precision arithmetic"):
            core.call(guest.device, options)
        return
    for network in (
        networks.pointwise("float32", taken=43, made=27),
        networks.weighted("fully_connected", "float32", (1, 70), (37, 70)),
        networks.weighted("conv2d", "float32", (1, 9, 30, 5), (12, 3, 3, 5), padding="same"),
        networks.depthwise("float32", channels=13),
        networks.attention(),
    ):
        x = np.random.default_rng(1).normal(size=network.inputs["x"].shape).astype(np.float32)
        (exact,) = armlite.optimize(network, backends=["ref"]).run(x).values()
        (result,), _ = core.call(guest.infer, network, [x], options={"neon": options})
        assert 1e-5 < np.abs(result - exact).max() / np.abs(exact).max() < 5e-3
    core.call(guest.match, networks.pointwise("int8"), options=options)
    network = branching(SEEDS[core.tier], (1, 7, 9, 8))
    x = np.random.default_rng(1).normal(size=(1, 7, 9, 8)).astype(np.float32)
    (exact,) = armlite.optimize(network, backends=["ref"]).run(x).values()
    (result,), _ = core.call(guest.infer, network, [x], options={"neon": options})
    assert 1e-5 < np.abs(result - exact).max() / np.abs(exact).max() < 0.02
