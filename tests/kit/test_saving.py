"""The kit holds what a backend saves and restores to the original."""

import itertools

import numpy as np
import pytest

from armlite import layers
from armlite.backends import Task, Workload
from armlite.testing import check_backend
from support.toys import layerwise

COUNTER = itertools.count()


class Scaled(Workload):
    def __init__(self, factor, save=None):
        self.factor, self._save = factor, save

    def save(self):
        return self._save()

    def bind(self, inputs, outputs, scratch):
        return Task(lambda: np.multiply(inputs[0].reshape(outputs[0].shape), self.factor, out=outputs[0]))


def saving(save, restore):
    class Saving(layerwise(layers.Reshape, None, dtypes=["float32"])):
        def compile(self, subgraph):
            self.known = 1
            return Scaled(1, save)

        def restore(self, saved, inputs, outputs):
            return restore(self, saved)

    return check_backend(Saving, types=["Reshape"], cases=3)


def test_a_sound_backend_gets_what_a_file_would_give():
    def restore(backend, saved):
        seen.append(saved)
        return Scaled(saved["parts"][0])

    seen = []
    saving(lambda: {"parts": (np.int8(1), np.eye(2)[:, 0])}, restore).raise_for_failures()
    number, array = parts = seen[0]["parts"]
    assert (type(parts), type(number), array.tolist(), array.flags.writeable) == (list, int, [1, 0], False)


@pytest.mark.parametrize(
    ("save", "restore", "problem"),
    [
        (lambda: {1}, None, "a set cannot go in a compiled file"),
        (lambda: next(COUNTER), None, "other bytes the second time"),
        (lambda: 1, lambda backend, saved: saved, "gave a int, not a Workload"),
        (lambda: 1, lambda backend, saved: Scaled(backend.known), "AttributeError"),
        (lambda: 2, lambda backend, saved: Scaled(saved), "once it was saved and restored, on ordinary inputs"),
        (lambda: 1 - 1e-6, lambda backend, saved: Scaled(saved), "restored, it gave other bytes"),
    ],
)
def test_a_fault_is_found(save, restore, problem):
    assert problem in saving(save, restore).failures[0].problem
