"""A seeded quick pass of the fuzzer, and proof that it notices each kind of fault."""

import random

from tests.fuzz import seeds
from tests.fuzz.fuzzer import exercise
from tests.fuzz.processes import python

PLANTED = """
import ctypes, json, os, warnings
from tests.fuzz.fuzzer import supervise

def spin():
    while True:
        pass

cases = [lambda: "fine", lambda: [][0], lambda: ctypes.string_at(0), os.abort, spin, lambda: bytearray(8 << 30),
         lambda: warnings.warn("overflow", RuntimeWarning), lambda: "still fine"]
print(json.dumps([outcome for _, outcome, _ in supervise(range(len(cases)), lambda n: cases[n](), cpu_seconds=0.3)]))
"""


def test_the_undamaged_models_run():
    outcomes = [(name, exercise(data, random.Random(5), ["ref"])) for name, data in seeds.composed_models()]
    assert [pair for pair in outcomes if pair[1] != "ran"] == []


def test_every_kind_of_fault_is_noticed():
    outcomes = [outcome.partition(" at ")[0] for outcome in python("-c", PLANTED)]
    crashes = ["crash with status -11", "crash with status -6"]
    assert outcomes == ["fine", "IndexError", *crashes, "hang", "MemoryError", "RuntimeWarning", "still fine"]


def test_damaged_models_end_in_a_result_or_an_error():
    report = python("-m", "tests.fuzz.fuzzer", "--cases", "2000")
    assert report["faults"] == []
    outcomes = report["outcomes"]
    assert sum(outcomes.values()) == 2000
    assert outcomes["ran"] > 300 and outcomes["refused by load"] > 300 and outcomes["refused by run"] > 0


def test_hostile_layers_are_refused_or_run_correctly():
    report = python("-m", "tests.fuzz.fuzzer", "--layers", "--cases", "400")
    assert report["faults"] == []
    assert report["outcomes"]["ran"] > 100
