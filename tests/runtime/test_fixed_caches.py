"""Caches of fixed length, as litert-torch writes them, of which a run writes only the new tokens."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import armlite
from armlite import ArmliteError, layers
from support.tflite.writer import Graph, Op, const, given, result, write

RANDOM = np.random.default_rng(0)
CARRY = {"present": "past", "total": "sum"}


class Decoding:
    """`y` is the row at `index` of the cache, which is summed over its first axis. `total` sums those."""

    def __init__(self, axis, start):
        self.axis, self.cache, self.total = axis, np.zeros((3, 70, 50), np.float32), np.zeros(50, np.float32)
        self.new_shape = [2 if each == axis else size for each, size in enumerate(self.cache.shape)]
        past, new = given(self.cache, name="past"), given(np.zeros(self.new_shape, np.float32), name="new")
        at, index = given(np.zeros(3, np.int32), name="at"), given(np.int32(0), name="index")
        present, summed = result(shape=(3, 70, 50), name="present"), result(shape=(70, 50))
        before, y, total = (
            given(self.total, name="sum"),
            result(shape=(50,), name="y"),
            result(shape=(50,), name="total"),
        )
        operators = [
            Op("DYNAMIC_UPDATE_SLICE", [past, new, at], [present]),
            Op("SUM", [present, const([0])], [summed]),
            Op("GATHER", [summed, index], [y]),
            Op("ADD", [before, y], [total]),
        ]
        network = armlite.load(write(Graph([past, new, at, index, before], [present, y, total], operators)))
        network.output(network.outputs["total"], "seen")
        self.model = start(network)

    def feed(self, position, index):
        new = RANDOM.standard_normal(self.new_shape, np.float32)
        return {"new": new, "at": np.full(3, position, np.int32), "index": np.int32(index)}

    def say(self, *positions, seeds=None, **keywords):
        for position in positions:
            feed = self.feed(position, position % 70)
            first = min(position, self.cache.shape[self.axis] - 2)
            self.cache.swapaxes(0, self.axis)[first : first + 2] = feed["new"].swapaxes(0, self.axis)
            for index in (position % 70, 3, 11):
                self.total += self.cache.sum(0)[index]
                results = self.model.run(feed | {"index": np.int32(index)} | (seeds or {}), **keywords)
                assert_allclose(results["seen"], self.total, atol=1e-4)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("pins", [{}, {layers.Append: "ref"}], ids=["native", "copying"])
def test_nothing_but_a_run_that_goes_well_changes_it(axis, pins):
    chat = Decoding(axis, lambda network: armlite.optimize(network, ["cpu"], pins=pins, carry=CARRY))
    chat.say(0, 3, 99)
    for keywords in ({}, {"tensors": "past"}):
        with pytest.raises(ArmliteError, match="out of range"):
            chat.model.run(chat.feed(10, 70), **keywords)
        chat.say(5)
    chat.say(11, tensors="past")
    chat.say(2, timeout=60)
    chat.cache = RANDOM.standard_normal(chat.cache.shape, np.float32)
    chat.say(7, seeds={"past": chat.cache.copy()})
    chat.model = pickle.loads(pickle.dumps(chat.model))
    chat.say(20)
    chat.model.reset_state()
    chat.cache[...] = chat.total[...] = 0
    chat.say(30)


def test_a_compiled_file_writes_only_the_new_tokens(tmp_path):
    def compiled(network):
        armlite.compile(network, tmp_path / "model.armlite", ["cpu"], carry=CARRY)
        return armlite.load_compiled(tmp_path / "model.armlite")

    chat = Decoding(1, compiled)
    chat.say(0, 3)
    state = chat.model._executor.state
    state.current[0][0, 60], state.following[0][0, 60] = 1, 2
    chat.say(10)
    assert (state.current[0][0, 60, 0], state.following[0][0, 60, 0]) == (1, 2)
