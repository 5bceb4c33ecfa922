"""The code for each x86 target, which LLVM can make on any machine."""

import re

import pytest

import armlite
from armlite.testing import make_case
from armlite_cpu.backend import TARGETS
from armlite_cpu.generator import assembly
from armlite_cpu.lowering.context import lower_subgraph
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.native import jit, llvm
from armlite_cpu.scheduling.bands import fuse_bands
from armlite_cpu.scheduling.shares import record
from armlite_cpu.targets import x86
from plugins.armlite_cpu.tests.support import NATIVE, Net
from support import packed

X86 = [kind for kind in TARGETS if issubclass(kind, x86.Avx2)]
PRODUCTS = {"avx2": "vpmaddwd", "avx2_vnni": "vpdpbusd", "avx512": "vpmaddwd", "avx512_vnni": "vpdpbusd"}


def listings(network, kind):
    target = kind()
    target.triple = "x86_64-unknown-linux-gnu"
    subgraph = armlite.backends.Subgraph(tuple(network.layers), tuple(network.sources), tuple(network.results))
    operations = lower_subgraph(subgraph, target, 1, LAYERS).operations
    steps = record(fuse_bands(operations, 1, target.cache_bytes), 1)
    used = {kernel for step in steps for kernel, _ in step.chunk.calls}
    return [assembly(kernel, target) for kernel in used]


def loops(listing):
    """The bodies of loops that are one block."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", listing, re.M | re.S)
    return [body.partition(f"\t{label}\n")[0] for label, body in blocks if f"\t{label}\n" in body]


@pytest.mark.parametrize("kind", X86)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_inner_loop_has_the_right_products_and_no_spills(kind, dtype):
    net = Net(dtype)
    net.output(net.conv(net.picture(1, 14, 14, 192), 64))
    product = "vfmadd" if dtype == "float32" else PRODUCTS[kind.name]
    (listing,) = listings(net, kind)
    inner = max(loops(listing), key=lambda body: body.count(product))
    assert inner.count(product) >= 2 * kind.registers
    assert ("zmm" in inner) == (kind.lanes == 16)
    assert not re.search(r"\(%rsp\).*mm|mm.*\(%rsp\)", inner)


@pytest.mark.parametrize("kind", X86)
def test_packed_weights_are_multiplied_as_bytes_with_no_spills(kind):
    product = "vpdpbusd" if "vnni" in kind.name else "vpmaddubsw"
    bodies = [body for listing in listings(packed.product(9, 64, 128), kind) for body in loops(listing)]
    inner = [body for body in bodies if product in body]
    assert sorted(body.count(product) for body in inner) == [16, 64]  # for one row, and for four
    assert not re.search(r"\(%rsp\).*mm|mm.*\(%rsp\)", "".join(inner))


@pytest.mark.parametrize("kind", [x86.Avx2, x86.Avx512])
def test_vectors_spill_only_to_aligned_places(kind):
    """Otherwise a few processes in a hundred, whose stack happens to put one across two pages, run at half speed."""
    net = Net()
    net.output(net.conv(net.picture(1, 28, 28, 64), 64, 3))
    spills = re.findall(r"(vmov\w+)\s+%[yz]mm\d+, -?\d*\(%rsp\)", "".join(listings(net, kind)))
    assert spills
    assert set(spills) <= {"vmovaps", "vmovdqa", "vmovdqa32", "vmovdqa64"}


@pytest.mark.parametrize("kind", [kind for kind in X86 if kind not in NATIVE[:1]])
def test_a_target_uses_only_instructions_that_it_has(kind):
    """LLVM aborts the process on an intrinsic that the target lacks."""
    networks = [make_case(name, index, 0).network for name in ("Conv2d", "Unary", "residual") for index in range(4)]
    taken = [network for network in networks if not any(map(LAYERS.refusal, network.layers))]
    code = "".join(listing for network in taken for listing in listings(network, kind))
    assert "vpack" in code
    assert "vnni" in kind.name or "vpdp" not in code
    assert kind.lanes == 16 or "zmm" not in code


def test_a_target_that_the_cpu_lacks_is_refused(monkeypatch):
    net = Net()
    net.output(net.relu(net.picture(4)))
    bare = llvm.host()._replace(features=frozenset())
    monkeypatch.setattr(llvm, "host", lambda: bare)
    with pytest.raises(armlite.ArmliteError, match=r"cannot run the target 'avx2'; choose from portable"):
        armlite.optimize(net, ["cpu"], options={"cpu": {"target": "avx2"}})


def test_code_comes_from_the_disk_cache_once_it_has_left_memory(monkeypatch, tmp_path):
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    net = Net()
    net.output(net.conv(net.picture(1, 3, 5, 7), 11), "y")
    answers = []
    for _ in range(2):
        monkeypatch.setattr(jit, "_loaded", {})
        model = armlite.optimize(net, ["cpu"], threads=1)
        answers.append(model.run(model.sample_inputs())["y"].tobytes())
        monkeypatch.setattr(llvm, "_module", lambda *_: pytest.fail("a cached kernel was compiled again"))
    assert answers[0] == answers[1]
