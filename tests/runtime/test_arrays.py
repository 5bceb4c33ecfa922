"""What `run` takes and gives."""

import array
from types import MappingProxyType

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from armlite import ArmliteError, Network, layers, optimize
from support.nets import doubler, floats, quantised_relu, two_ports

A, B = floats(2, 3), floats(2, 3, start=10)


class OnlyDlpack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OnlyInterface:
    def __init__(self, source):
        self.source, self.__array_interface__ = source, source.__array_interface__


@pytest.fixture(params=["first run", "later run"])
def model(request):
    """A later run takes the short path, which has checks of its own."""
    model = optimize(two_ports(), "ref")
    if request.param == "later run":
        model.run(B, B)
    return model


def read_only(source):
    return np.broadcast_to(source, source.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        read_only,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a.astype(">f4"),
        lambda a: np.frombuffer(b"." + a.tobytes(), np.float32, offset=1).reshape(a.shape),
        np.ma.array,
        memoryview,
        OnlyDlpack,
        OnlyInterface,
        np.ndarray.tolist,
    ],
)
def test_any_form_of_array_works(model, form):
    assert_array_equal(model.run(form(A), B)["total"], A + B)


@pytest.mark.parametrize("kind", [dict, MappingProxyType])
def test_inputs_go_by_name_in_any_order(kind):
    network = Network()
    network.output(network.sub(network.input("a", (2, 3)), network.input("b", (2, 3))), "y")
    model = optimize(network, "ref")
    for _ in range(2):
        assert_array_equal(model.run(kind({"b": B, "a": A}))["y"], A - B)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((A,), "got 1 inputs; the model takes 'a': float32"),
        ((A, B, B), "got 3 inputs"),
        ((A, B[0]), r"input 'b' wants float32\[2, 3\], but got the shape \(3,\)"),
        ((A, B[:1]), r"got the shape \(1, 3\)"),
        ((A, B.astype(np.float64)), "input 'b' .* got float64; convert it to float32"),
        ((A, B.astype(np.int32)), "got int32"),
        ((A, None), "input 'b' wants"),
        ((A, [[1], [2, 3]]), "input 'b' wants an array"),
        (({"a": A},), "no array is given for 'b'"),
        (({"a": A, "bb": B},), r"no input 'bb' \(did you mean 'b'"),
        (({"a": A, "b": B, "c": B},), "no input 'c'"),
    ],
)
def test_a_wrong_input_is_named(model, inputs, message):
    with pytest.raises(ArmliteError, match=message):
        model.run(*inputs)


def test_python_integers_are_never_wrapped_or_cut():
    model = optimize(quantised_relu(), "ref")
    assert model.run([-10, -9, 0, 1])["y"].tolist() == [-128, -126, -108, -106]
    for values in ([0, 0, 0, 300], [0, 0, 0, 0.5]):
        with pytest.raises(ArmliteError, match="input 'x' wants int8"):
            model.run(values)


def test_the_caller_owns_the_results(model):
    first = model.run(A, B)
    model.run(B, B)["total"][...] = -1
    assert list(first) == ["total", "product"]
    assert_array_equal(first["total"], A + B)
    assert_array_equal(model.run(B, B)["total"], B + B)


def test_an_output_may_be_an_input_or_a_constant():
    network = Network()
    network.output(network.input("x", (2, 3)), "same")
    network.output(network.constant(np.broadcast_to(np.float32(7), (2, 2))), "seven")
    model = optimize(network, "ref")
    for _ in range(2):
        results = model.run(A)
        assert_array_equal(results["same"], A)
        assert not np.shares_memory(results["same"], A)
        results["seven"] += 1
        assert results["seven"].tolist() == [[8, 8], [8, 8]]


def test_floats_are_quantised_only_on_request():
    model, x = optimize(quantised_relu(), "ref"), np.array([-3, 0.74, 0.76, 1e9])
    with pytest.raises(ArmliteError, match=r"scale 0.5, zero point -10.*floats=True"):
        model.run(x)
    y = model.run(x, floats=True)["y"]
    assert (y.dtype, y.tolist()) == (np.float32, [0, 0.5, 1, 63.75])
    assert model.run(np.int8([-10, -9, -8, 0]), floats=True)["y"].tolist() == [0, 0.5, 1, 5]
    target = np.empty(4, np.float32)
    assert model.run(x, floats=True, out=target)["y"] is target
    assert_array_equal(target, y)


def test_out_takes_all_outputs_or_some(model):
    total, product = np.zeros((3, 2), np.float32).T, np.zeros((2, 3), np.float32)
    results = model.run(A, B, out=[total, product])
    assert results["total"] is total and results["product"] is product
    assert_array_equal([total, product], [A + B, A * B])
    results = model.run(A, A, out={"product": OnlyInterface(product)})
    assert_array_equal([results["total"], product, total], [A + A, A * A, A + B])


def test_out_may_be_the_input_or_any_buffer():
    model, x = optimize(doubler((3,)), "ref"), array.array("f", [1, 2, 3])
    model.run(x, out=x)
    assert x.tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([A.copy()], "1 arrays for the outputs"),
        ({"totals": A.copy()}, "did you mean 'total'"),
        ({"total": floats(4, 2, 3)}, r"is float32\[2, 3\], but out= gives it float32\[4, 2, 3\]"),
        ({"total": A.astype(np.float64)}, "gives it float64"),
        ({"total": read_only(A)}, "read-only"),
        ({"total": [list(row) for row in A]}, "is a list, which cannot be written into"),
    ],
)
def test_a_wrong_out_is_refused(model, out, message):
    with pytest.raises(ArmliteError, match=message):
        model.run(A, B, out=out)


def test_out_is_checked_where_the_shape_depends_on_data():
    network = Network()
    network.output(network.apply(layers.NonZero(), network.input("x", (3,))), "where")
    model = optimize(network, "ref")
    fitting = np.zeros_like(model.run(np.float32([0, 5, 5]))["where"])
    model.run(np.float32([5, 0, 5]), out=fitting)
    assert fitting.ravel().tolist() == [0, 2]
    with pytest.raises(ArmliteError, match="out= gives it"):
        model.run(np.float32([0, 5, 0]), out=fitting)
