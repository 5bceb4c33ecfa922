"""What the GPUs of phones have, on Intel's driver for CPUs: half arithmetic, dot products and images."""

import importlib.metadata

import pytest

from armlite import Network
from armlite.testing import assert_matches_reference, check_backend
from armlite_cl import building
from armlite_cl.kernels.products import families
from plugins.armlite_cl.tests.support import (
    add_byte_products,
    add_convolution,
    assert_right,
    dense,
    in_python,
    insist_on_features,
    kernels,
    limited,
    normal,
    on_cl,
)

PRODUCTS = ["Conv2d", "DepthwiseConv2d", "FullyConnected", "MatMul", "TransposeConv2d"]

# As their specifications define them. No driver but their makers' has them.
MAKERS = """
#define arm_dot(a, b) dot(a, b)
#define arm_dot_acc(a, b, c) (dot(a, b) + (c))
#define qcom_udot8_acc(a, b, c) add_sat((int)dot_4x8packed_uu_uint(a, b), (int)(c))
"""


def half_arithmetic():
    network = Network()
    wide = add_convolution(network, network.input("x", (1, 5, 6, 40)), 12)
    network.output(network.depthwise_conv2d(wide, normal(1, 3, 3, 12)))
    assert not any("half" in kernel for kernel in kernels(on_cl(network)))
    for images in (False, True):
        model = on_cl(network, limited(prefers_images=images), precision="fp16")
        assert [("half" in kernel, "image" in kernel) for kernel in kernels(model)] == [(True, images), (True, False)]
        assert_right(model, network, normal(1, 5, 6, 40), tolerance=5e-3)

    # In half alone, this sum would stop growing at 2048.
    network, ones = Network(), normal(1, 8192) * 0 + 1
    network.output(network.fully_connected(network.input("x", (1, 8192)), ones))
    assert_right(on_cl(network, limited(compute_units=0), precision="fp16"), network, ones, tolerance=0)
    check_backend(
        "cl", {"precision": "fp16"}, types=PRODUCTS, cases=1, tolerance=2e-2, non_finite=False
    ).raise_for_failures()


def dot_products():
    network = add_byte_products(Network())
    assert all("dot product" in kernel for kernel in kernels(on_cl(network)))
    building._PRELUDE += MAKERS
    for kind in ("khronos", "arm", "arm accumulating", "qualcomm"):
        assert_matches_reference(network, limited(dot_product=kind))


def images():
    adreno = limited(prefers_images=True)
    assert all("image" in kernel for kernel in kernels(on_cl(dense(), adreno)))
    assert not any(
        "image" in kernel for kernel in kernels(on_cl(dense(), limited(prefers_images=True, image_size=(1, 1))))
    )
    assert_matches_reference(add_byte_products(Network()), adreno)
    check_backend(adreno, types=PRODUCTS, cases=1, seed=1).raise_for_failures()


def tuning():
    """Each feature, and the lack of it, is among the variants that the tuner tries."""
    tried, write = [], families.product_kernel
    families.product_kernel = lambda job, product, tiling: tried.append(tiling) or write(job, product, tiling)
    network = Network()
    network.output(network.fully_connected(network.input("x", (1, 8)), normal(4, 8)))
    assert_right(on_cl(network, precision="fp16", tune=True), network, normal(1, 8), tolerance=5e-3)
    assert {("half", False), ("half", True), ("plain", False)} <= {(t.arithmetic, t.image) for t in tried}


def insisting(feature):
    insist_on_features()
    feature()


@pytest.mark.parametrize("feature", [half_arithmetic, dot_products, images, tuning])
def test_on_intels_driver(missing, tmp_path, feature):
    try:
        files = importlib.metadata.files("intel-opencl-rt")
    except importlib.metadata.PackageNotFoundError:
        missing("intel-opencl-rt is not installed")
    (tmp_path / "intel.icd").write_text(str(next(file.locate() for file in files if file.name == "libintelocl.so")))
    script = f"from plugins.armlite_cl.tests.test_phones import *; insisting({feature.__name__})"
    in_python(
        script, OCL_ICD_VENDORS=str(tmp_path), ARMLITE_CL_DEVICE="Intel(R) OpenCL", ARMLITE_CACHE_DIR=str(tmp_path)
    )
