"""`explain` and `profile`."""

import json

import pytest

from armlite import ArmliteError, optimize
from armlite.backends import Group, Task
from support.nets import convolutions, floats
from support.toys import Interpreted, PlanarMemory, chain, named, toy


def fusing(name, takes=lambda layer: True, seconds=None, **attributes):
    """Fuses its layers in pairs, and claims that the groups took these `seconds`."""

    class Paired(Interpreted):
        def bind(self, *buffers):
            run = super().bind(*buffers).run
            return Task(run, (lambda: run() or seconds) if seconds else None)

    def compile_pairs(self, subgraph):
        workload, layers = Paired(subgraph, self.memory), subgraph.layers
        workload.groups = [Group(layers[start : start + 2], "pair kernel") for start in range(0, len(layers), 2)]
        return workload

    return toy(name, takes, compile=compile_pairs, **attributes)


@pytest.fixture
def split_model():
    gpu = fusing("gpu", named("a", "b", "c"), [0.002, 0.001], memory=PlanarMemory("vram"), device="Toy GPU")
    return optimize(chain("a", "b", "c", "d"), gpu)


def test_explain_gives_placement_reasons_fusions_copies_and_memory(split_model):
    lines = [" ".join(line.split()) for line in split_model.explain().splitlines()]
    for expected in [
        "0 a Unary(sin) float32 2x3x5 gpu pair kernel",
        "1 b Unary(sin) float32 2x3x5 gpu fused with #0",
        "3 d Unary(sin) float32 2x3x5 ref",
        "gpu gpu does not like it #3",
        "x host vram 120 B",
        "c vram host 120 B",
        "4 layers: 3 on gpu (Toy GPU), 1 on ref (NumPy)",
    ]:
        assert expected in lines
    data = json.loads(json.dumps(split_model.explanation.to_dict()))
    assert [layer["reads"] for layer in data["layers"]] == [[], [0], [1], [2]]
    assert data["working_bytes"]["vram"] >= 240


def test_explain_names_what_the_optimizer_folded_and_counts_weights():
    explanation = optimize(convolutions(6, 4, depth=1), "ref").explanation
    (entry,) = explanation.layers
    assert {entry.placement.layer, *entry.placement.origins} == {"conv0", "relu0"}
    assert "conv0" in str(explanation) and "relu0" in str(explanation)
    assert explanation.weight_bytes == 4 * 3 * 3 * 4 * 4


def test_profile_lists_groups_and_copies_in_order(split_model):
    profile = split_model.profile(runs=3)
    assert [(e.backend, e.layers) for e in profile.events] == [
        ("copy", ()),
        ("gpu", ("a", "b")),
        ("gpu", ("c",)),
        ("copy", ()),
        ("ref", ("d",)),
    ]
    assert [event.seconds for event in profile.events[1:3]] == [0.002, 0.001]
    assert [profile.events[e.group].layers for e in split_model.explanation.layers] == [("a", "b")] * 2 + [
        ("c",),
        ("d",),
    ]
    slices = [record for record in json.loads(json.dumps(profile.trace()))["traceEvents"] if record["ph"] == "X"]
    assert (slices[1]["dur"], slices[2]["ts"]) == (2000, pytest.approx(slices[1]["ts"] + 2000))


def test_profile_gives_the_achieved_rate():
    profile = optimize(convolutions(12, 10, depth=1), fusing("toy", seconds=[1e-5])).profile(floats(1, 12, 12, 10))
    assert profile.events[0].macs == 10 * 10 * 10 * 90
    assert profile.to_dict()["events"][0]["gmacs_per_second"] == pytest.approx(9)
    assert "10.0 us  100.0%     9.0" in str(profile)


def test_a_backend_that_has_only_a_total_shares_it_between_its_groups():
    first, second = optimize(chain("a", "b", "c"), fusing("toy")).profile(runs=1).events
    assert first.seconds == second.seconds > 0
    with pytest.raises(ArmliteError, match="one time for each of its groups"):
        optimize(chain("a", "b", "c"), fusing("toy", seconds=[1])).profile()


def test_names_carry_no_control_codes():
    model = optimize(chain("\x1b[2Jgone\n\x9b"), toy("toy", named()))
    for text in (model.explain(), str(model.profile(runs=1))):
        assert r"\x1b[2Jgone\n\x9b" in text
        assert text.replace("\n", "").isprintable()
