"""A later process takes a small model's plan from the cache, and only if nothing that it depends on has changed."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import armlite
from armlite import Network, layers
from armlite._locks import importing
from armlite.backends import plan_cache
from armlite.decompositions import search
from armlite_cpu.backend import CpuBackend, GeneratedBackend

FEED = {"x": np.linspace(-1, 1, 320, dtype=np.float32).reshape(2, 160), "pick": np.array([1, 0])}


def network(last_weight=1.0, name="pick rows", rows=2, threshold=0.0):
    """It has a state, a layer that comes down to parts, and one that can fail."""
    weights = np.cos(np.arange(160 * 160, dtype=np.float32)).reshape(160, 160)
    weights[-1, -1] = last_weight
    net = Network()
    x, pick, total = (
        net.input("x", (rows, 160)),
        net.input("pick", (2,), "int64"),
        net.state("sum", np.zeros(160, "f4")),
    )
    y = net.apply(layers.Gather(), net.fully_connected(x, weights, clamp=(threshold, 9)), pick, name=name)
    net.update(total, net.add(total, net.mean(y, (0,))))
    net.output(net.add(y, total), "y")
    net.output(net.apply(layers.OneHot(depth=3), pick, *map(net.constant, np.float32([1, 0]))), "hot")
    return net


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Optimises as a new process would, and tells whether that took a compile."""
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path))
    own = {kind: [r for r in rules if r.__module__.startswith("armlite.")] for kind, rules in search._RULES.items()}
    monkeypatch.setattr(search, "_RULES", own)  # the samples in the docs add some for good
    compiles, compile = [], GeneratedBackend.compile
    monkeypatch.setattr(GeneratedBackend, "compile", lambda *given: compiles.append(1) or compile(*given))

    def start(net, backends=("cpu",), threads=1, **settings):
        monkeypatch.setattr(plan_cache, "_met", set())
        compiles.clear()
        return armlite.optimize(net, backends, threads, **settings), bool(compiles)

    return start


def answers(model):
    return [array.tobytes() for _ in range(2) for array in model.run(FEED).values()]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_cached_plan_does_all_that_the_first_did(start, threads):
    (first, compiled), (second, compiled_again) = (start(network(), threads=threads) for _ in range(2))
    assert compiled and not compiled_again
    assert answers(second) == answers(first)
    assert second.explain() == first.explain() and any(record.parts for record in second.placement)
    assert [event.kernel for event in second.profile(FEED, runs=1).events] == [
        event.kernel for event in first.profile(FEED, runs=1).events
    ]
    with pytest.raises(armlite.ArmliteError, match="'pick rows'"):
        second.run(FEED | {"pick": np.array([0, 7])})


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        ({"last_weight": 2.0}, {}),
        ({"name": "other"}, {}),
        ({"threshold": -1.0}, {}),
        ({"rows": 3}, {}),
        ({}, {"threads": 2}),
        ({}, {"options": {"cpu": {"folding": False}}}),
        ({}, {"pins": {"pick rows": "ref"}}),
        ({}, {"backends": [type("Own", (CpuBackend,), {})]}),
    ],
    ids=lambda given: "-".join(given),
)
def test_any_change_is_compiled_afresh(start, change, settings):
    start(network())
    assert start(network(**change), **settings)[1]


def test_so_is_a_change_of_source_or_of_decompositions(start, monkeypatch):
    start(network())
    with monkeypatch.context() as patch:
        patch.setattr(plan_cache, "core_digest", lambda: "edited")
        assert start(network())[1]
    monkeypatch.setitem(search._RULES, layers.OneHot, [*search._RULES[layers.OneHot], lambda *_: None])
    assert start(network())[1]


def test_a_lowering_that_a_program_registers_is_not_passed_over(start, monkeypatch):
    registry = CpuBackend.layers
    assert layers.Gather in registry.types and not registry.has_foreign
    start(network())
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    registry.register(layers.Gather, check=lambda _: "it is turned off")(print)
    assert "it is turned off" in start(network())[0].explain()


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]])
def test_a_damaged_plan_is_made_again(start, tmp_path, spoil):
    first, _ = start(network())
    (entry,) = (tmp_path / "plans").iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    second, compiled = start(network())
    assert compiled and answers(second) == answers(first)
    assert not start(network())[1]


def test_a_model_whose_plans_share_weights_is_not_kept(start, tmp_path):
    start(network(rows=None))[0].run(FEED)
    assert not list(tmp_path.glob("plans/*"))


def test_a_warm_start_imports_no_more_than_it_needs(tmp_path):
    script = """if True:
        import sys, numpy as np, armlite
        net = armlite.Network()
        net.output(net.fully_connected(net.input("x", (1, 160)), np.ones((160, 160), "f4")), "y")
        assert (armlite.optimize(net).run(np.ones((1, 160), "f4"))["y"] == 160).all()
        print(*sys.modules)
    """
    environment = os.environ | {"ARMLITE_CACHE_DIR": str(tmp_path)}
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], env=environment).split() for _ in range(2))
    heavy = {b"llvmlite", b"armlite_cpu.conv.convolution"}
    assert heavy <= set(cold) and not {*heavy, b"pydantic"} & set(warm)


def test_an_import_leaves_the_collector_as_it_was():
    with pytest.raises(ImportError), importing("absent"):
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
    gc.disable()
    try:
        with importing("absent"):
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
