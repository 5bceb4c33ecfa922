"""The kit runs what a backend opts in to at many sizes, and finds the faults that only those show."""

import ctypes

import numpy as np
import pytest

from armlite import Network, layers
from armlite.backends import Slot, Task, Workload
from armlite.optimizer.simplify.redundancy import remove_dead_layers
from armlite.sizes import Misfit, RunSizes, hint
from armlite.testing import assert_matches_reference, check_backend
from armlite.testing.opening import Opening
from support.toys import layerwise


def opted_in(kind, function, **support):
    return layerwise(kind, function, open_sizes=True, **support)


def evaluate(layer, *arrays):
    return layer.evaluate(*arrays)


def raw(run, checks_guards=False):
    """A backend for Softmax whose open workloads do `run(layer, source, target)` on their slots."""

    class Program(Workload):
        def __init__(self, layer):
            self.layer, self.checks_guards = layer, checks_guards

        def bind(self, inputs, outputs, scratch):
            assert isinstance(inputs[0], Slot) and isinstance(outputs[0], Slot)
            return Task(lambda: run(self.layer, inputs[0], outputs[0]))

    class Raw(opted_in(layers.Softmax, None, dtypes=["float32"])):
        def compile(self, subgraph):
            layer = subgraph.layers[0]
            if checks_guards:
                self.is_small = layer.inputs[0].info.size < 2 * hint(layer.inputs[0].info.size) + 2
            return Program(layer)

    return Raw


def right(layer, source, target):
    target[...] = layer.evaluate(source.array)[0]


def problems(backend, kind="Softmax", **settings):
    report = check_backend(backend, types=[kind], cases=3, open_sizes=True, **settings)
    return " | ".join(failure.problem for failure in report.failures)


def test_the_reference_passes():
    types = ["Conv2d", "Concat", "Elementwise", "Gather", "MatMul", "NonZero", "Reduce", "residual"]
    report = check_backend("ref", types=types, cases=1, open_sizes=True)
    report.raise_for_failures()
    assert all(tally.open for tally in report.types.values())


def test_one_compilation_meets_many_sizes():
    met = {}

    def note(layer, x):
        met.setdefault(layer, set()).add(x.shape)
        return layer.evaluate(x)

    report = check_backend(opted_in(layers.Softmax, note), types=["Softmax"], cases=4)
    assert report.ok and report.types["Softmax"].open >= 3 and " open" in str(report)
    assert all(len(shapes) == 1 if not layer.is_open else len(shapes) > 4 for layer, shapes in met.items())
    assert {0, 1, 15, 17} <= {size for shapes in met.values() for shape in shapes for size in shape}


def test_only_axes_that_the_backend_takes_are_opened():
    def fixed_rows(layer):
        return None if type(layer.inputs[0].shape[-1]) is int else "the last axis must be known"

    report = check_backend(opted_in(layers.Softmax, evaluate, check=fixed_rows), types=["Softmax"], cases=4)
    assert report.ok and report.types["Softmax"].open


def test_a_backend_that_does_not_opt_in_meets_only_numbers():
    report = check_backend(layerwise(layers.Softmax, evaluate), types=["Softmax"], cases=3)
    assert report.ok and not report.types["Softmax"].open


def test_a_size_that_is_taken_for_a_constant_is_found():
    def stale(layer, x):
        return layer.evaluate(x)[0] * x.dtype.type(x.size == hint(layer.inputs[0].info.size))

    backend = opted_in(layers.Softmax, stale, dtypes=["float32"])
    assert "inputs of the shapes" in problems(backend)
    assert check_backend(backend, types=["Softmax"], cases=3, open_sizes=False).ok


def test_an_open_input_has_no_slack():
    def overread(layer, source, target):
        ctypes.string_at(source.array.ctypes.data + source.array.nbytes, 2)
        right(layer, source, target)

    assert not problems(raw(right), guarded=True)
    assert "touched memory outside" in problems(raw(overread), guarded=True)


def test_an_output_that_is_given_away_and_used_again_is_found():
    store = np.empty(1 << 20, np.float32)

    def reuse(layer, source, target):
        result = store[: source.array.size].reshape(source.array.shape)
        result[...] = layer.evaluate(source.array)[0]
        target.give(result)

    assert "given away" in problems(raw(reuse))


def test_a_workload_that_checks_guards_must_do_so():
    def checking(layer, source, target):
        RunSizes.current().check()
        right(layer, source, target)

    def fussy(layer, source, target):
        raise Misfit({})

    assert not problems(raw(checking, checks_guards=True))
    assert "break a guard" in problems(raw(right, checks_guards=True))
    assert "raised Misfit" in problems(raw(fussy, checks_guards=True))


def test_a_network_of_your_own_is_opened_where_it_says():
    network = Network()
    network.output(network.softmax(network.input("x", (None, 5))))
    assert_matches_reference(network, opted_in(layers.Softmax, evaluate), open_sizes=True)
    first_rows = opted_in(layers.Softmax, lambda layer, x: np.broadcast_to(layer.evaluate(x)[0][:1], x.shape))
    with pytest.raises(AssertionError, match="inputs of the shapes"):
        assert_matches_reference(network, first_rows)
    with pytest.raises(AssertionError, match="meets no open size"):
        assert_matches_reference(network, layerwise(layers.Softmax, evaluate), open_sizes=True)


def test_an_input_stays_modest_though_only_its_sizes_are_read():
    network = Network()
    network.output(network.apply(layers.ShapeOf(), network.input("x", (2,) * 4)))
    opening = Opening(network, {"x": np.zeros((2,) * 4, np.float32)}, remove_dead_layers, "sizes")
    drawn = [arrays["x"].nbytes for _, arrays in opening.inputs(opening.opened([(0, axis) for axis in range(4)]))]
    assert 1 << 12 < max(drawn) <= 1 << 18
