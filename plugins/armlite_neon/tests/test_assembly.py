"""The inner loops, read from assembly that LLVM writes for AArch64 on any machine."""

import functools
import re
import shutil
import subprocess
from collections import Counter
from unittest import mock

import pytest

import armlite
from armlite_cpu.generator import GeneratedBackend, assembly
from armlite_cpu.native import jit
from armlite_neon.targets import TARGETS
from plugins.armlite_neon.tests import networks

NETWORKS = {
    "pointwise": networks.pointwise,
    "narrow pointwise": functools.partial(networks.pointwise, taken=144, made=24),
    "3x3": lambda dtype: networks.weighted("conv2d", dtype, (1, 40, 40, 64), (64, 3, 3, 64), strides=2, padding="same"),
    "depthwise": networks.depthwise,
    "strided depthwise": functools.partial(networks.depthwise, stride=2),
    "5x5 depthwise": functools.partial(networks.depthwise, size=5),
    "max pool": networks.max_pool,
    "table": lambda dtype: networks.logistic(4096),
}
PRODUCTS = ("pointwise", "narrow pointwise", "3x3")
WINDOWS = ("depthwise", "strided depthwise")

FMLA_BY_LANE = r"fmla v\d+\.4s, v\d+\.4s, v\d+\.s\[\d\]"
SDOT_BY_LANE = r"sdot v\d+\.4s, v\d+\.16b, v\d+\.4b\[\d\]"


class Lowered(BaseException):
    """Stops a compilation, with its kernels, before any would be loaded."""


@functools.cache
def inner_loop(name, dtype, tier, precision="fp32"):
    """The instructions of the longest loop that has no branch within it, over all of the network's kernels."""

    class Foreign(GeneratedBackend):
        name, contract, target = "foreign", 1, TARGETS[tier][precision]()

    def stop(kernels, target):
        raise Lowered(*kernels)

    Foreign.target.triple = "aarch64-unknown-linux-gnu"  # Apple's has another syntax
    with mock.patch.object(jit, "load", stop), pytest.raises(Lowered) as lowered:
        armlite.optimize(NETWORKS[name](dtype), backends=[Foreign], threads=1)
    text = "".join(assembly(kernel, Foreign.target) for kernel in lowered.value.args)
    text = re.sub(r"\t//.*\n", "", text)
    bodies = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t(?:b\.\w+|cbn?z)\t.*\1$", text, re.M)]
    return [" ".join(line.split()) for line in max(bodies, key=len).splitlines()]


def check(loop, pattern, share):
    assert sum(bool(re.match(pattern, line)) for line in loop) >= share * len(loop), "\n".join(loop)
    assert not [line for line in loop if re.search(r"\[sp\b", line)], "registers are spilled"


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("dtype", "tier", "precision", "pattern", "share"),
    [
        ("float32", "neon", "fp32", FMLA_BY_LANE, 0.75),
        ("float32", "dotprod", "fp16", r"fmla v\d+\.8h, v\d+\.8h, v\d+\.h\[\d\]", 0.75),
        ("int8", "neon", "fp32", r"(smull|smlal2?) v\d+\.8h|sadalp", 0.7),
        ("uint8", "neon", "fp32", r"smlal2? v\d+\.4s, v\d+\.\dh, v\d+\.h\[\d\]", 0.8),
        ("int8", "dotprod", "fp32", SDOT_BY_LANE, 0.72),
        ("uint8", "dotprod", "fp32", SDOT_BY_LANE, 0.72),
        ("int8", "i8mm", "fp32", "smmla", 0.5),
    ],
)
def test_a_product_is_mostly_multiplications_fed_by_paired_loads(name, dtype, tier, precision, pattern, share):
    loop = inner_loop(name, dtype, tier, precision)
    check(loop, pattern, share)
    assert any(line.startswith("ldp q") for line in loop)


@pytest.mark.parametrize("name", [*WINDOWS, "5x5 depthwise"])
@pytest.mark.parametrize(
    ("dtype", "tier", "precision", "pattern", "share"),
    [
        ("float32", "neon", "fp32", r"fmla v\d+\.4s", 0.45),
        ("float32", "dotprod", "fp16", r"fmla v\d+\.8h", 0.2),
        ("int8", "neon", "fp32", r"smlal2? v\d+\.4s", 0.35),
        ("uint8", "dotprod", "fp32", r"smlal2? v\d+\.4s", 0.35),
    ],
)
def test_depthwise_multiplies_whole_vectors(name, dtype, tier, precision, pattern, share):
    check(inner_loop(name, dtype, tier, precision), pattern, share)


@pytest.mark.parametrize("name", WINDOWS)
def test_depthwise_takes_three_sdot_and_one_rounding_for_each_vector_of_results(name):
    loop = inner_loop(name, "int8", "dotprod")
    check(loop, "sdot", 0.16)
    counts = Counter(line.split()[0].rstrip("2") for line in loop)
    assert counts["sdot"] == 3 * counts["fcvtns"] == 2 * counts["sqxtn"] == 6 * counts["sqadd"]


@pytest.mark.parametrize(("dtype", "pattern"), [("float32", "fmax "), ("int8", r"smax v\d+\.16b")])
def test_a_max_pool_compares_values_as_they_are_stored(dtype, pattern):
    check(inner_loop("max pool", dtype, "neon"), pattern, 0.1)


def test_a_table_is_held_in_registers():
    check(inner_loop("table", "int8", "neon"), "tb[lx] ", 0.3)


@pytest.mark.parametrize(("model", "most"), [("cortex-a55", 2.2), ("neoverse-n1", 1.1)])
@pytest.mark.parametrize(("dtype", "multiplication"), [("float32", "fmla"), ("int8", "sdot")])
def test_llvm_mca_finds_the_multipliers_busy(missing, model, most, dtype, multiplication):
    """Its models change between releases, so the loop is held against its own multiplications alone."""
    if not shutil.which("llvm-mca"):
        missing("llvm-mca is not installed")

    def cycles(lines):
        command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={model}"]
        report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
        return int(re.search(r"Total Cycles: +(\d+)", report)[1])

    loop = inner_loop("pointwise", dtype, "dotprod")
    assert cycles(loop) <= most * cycles(line for line in loop if line.startswith(multiplication))
