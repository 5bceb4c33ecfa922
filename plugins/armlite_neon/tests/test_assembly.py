"""The inner loops, read from assembly that LLVM writes for AArch64 on any machine."""

import functools
import re
import shutil
import subprocess
from collections import Counter
from unittest import mock

import pytest

import armlite
from armlite_cpu.generator import GeneratedBackend, Target, assembly
from armlite_cpu.native import jit
from armlite_neon.targets import TARGETS
from plugins.armlite_neon.tests import networks
from support import packed

NETWORKS = {
    "pointwise": networks.pointwise,
    "narrow pointwise": functools.partial(networks.pointwise, taken=144, made=24),
    "3x3": lambda dtype: networks.weighted("conv2d", dtype, (1, 40, 40, 64), (64, 3, 3, 64), strides=3, padding="same"),
    "depthwise": networks.depthwise,
    "strided depthwise": functools.partial(networks.depthwise, stride=2),
    "5x5 depthwise": functools.partial(networks.depthwise, size=5),
    "packed row": lambda bits: packed.product(1, 64, 128, bits=bits),
    "packed rows": lambda bits: packed.product(16, 64, 128, bits=bits),
    "half weights": lambda dtype: packed.half_product(40),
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
def inner_loop(name, dtype, tier, precision="fp32", holding=""):
    """The instructions of the longest loop that has no branch within it, over all of the network's kernels."""

    class Foreign(GeneratedBackend):
        name, contract, target = "foreign", 1, TARGETS[tier][precision]()

    def stop(kernels, target):
        raise Lowered(*kernels.values())

    Foreign.target.triple = "aarch64-unknown-linux-gnu"  # Apple's has another syntax
    with mock.patch.object(jit, "load", stop), pytest.raises(Lowered) as lowered:
        armlite.optimize(NETWORKS[name](dtype), backends=[Foreign], threads=1)
    text = "".join(assembly(kernel, Foreign.target) for kernel in lowered.value.args)
    text = re.sub(r"\t//.*\n", "", text)
    bodies = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t(?:b\.\w+|cbn?z)\t.*\1$", text, re.M)]
    return [" ".join(line.split()) for line in max((b for b in bodies if holding in b), key=len).splitlines()]


def check(loop, pattern, share):
    assert sum(bool(re.match(pattern, line)) for line in loop) >= share * len(loop), "\n".join(loop)
    assert not [line for line in loop if re.search(r"\[sp\b", line)], "registers are spilled"


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("dtype", "tier", "precision", "pattern", "share"),
    [
        ("float32", "neon", "fp32", FMLA_BY_LANE, 0.8),
        ("float32", "dotprod", "fp16", r"fmla v\d+\.8h, v\d+\.8h, v\d+\.h\[\d\]", 0.84),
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


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("name", "tier", "instruction", "share"),
    [
        ("packed row", "neon", "smull", 0.01),
        ("packed rows", "neon", "smull", 0.01),
        ("packed row", "dotprod", "sdot", 0.25),
        ("packed rows", "dotprod", "sdot", 0.45),
        ("packed row", "i8mm", "sdot", 0.25),
        ("packed rows", "i8mm", "smmla", 0.28),
    ],
)
def test_packed_weights_are_multiplied_as_bytes(name, bits, tier, instruction, share):
    check(inner_loop(name, bits, tier, holding=instruction), instruction, share)


def test_float16_weights_are_widened_as_they_are_loaded():
    check(inner_loop("half weights", "float32", "neon", holding="fcvtl"), FMLA_BY_LANE, 0.65)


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


@pytest.mark.parametrize("tier", ["portable", "neon", "dotprod"])
def test_code_that_a_cortex_a53_may_run_parts_a_multiply_add_from_the_load_before_it(tier):
    """Its erratum 835769 can spoil a 64-bit multiply-accumulate that comes straight after a memory access."""

    class Exposed:
        def emit(self, b, target):
            x, y, z = b.integer(), b.integer(), b.integer()
            b.finish(x * y + z)

    target = Target() if tier == "portable" else TARGETS[tier]["fp32"]()
    target.triple = "aarch64-unknown-linux-gnu"
    names = re.findall(r"^\t([a-z]+)", assembly(Exposed(), target), re.M)
    before = names[names.index("madd") - 1]
    assert before in ("ldr", "ldp") if tier == "dotprod" else before == "nop"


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
