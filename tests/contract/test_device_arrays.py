"""A caller's own device arrays, with any backend's memory."""

import numpy as np
import pytest

from armlite import ArmliteError, Network, Quantization, layers, optimize
from armlite.backends import DeviceArray
from support.toys import SHAPE, PlanarMemory, chain, named, sine, toy

X = np.random.default_rng(0).standard_normal(SHAPE, np.float32)


class Planar:
    """A library's array."""

    def __init__(self, values, place="device"):
        self.values, self.place, self.trips = values.copy(), place, 0
        self.dtype = values.dtype


class PlanarArray(DeviceArray):
    def __init__(self, own):
        super().__init__(own.values.shape, own.dtype)
        self.own = own

    @classmethod
    def adopt(cls, value):
        return cls(value) if type(value) is Planar else None

    def read(self, array):
        self.own.trips += 1
        array[...] = self.own.values

    def write(self, array):
        assert array.flags.c_contiguous and array.dtype == self.dtype
        self.own.trips += 1
        self.own.values[...] = array


class Sharing(PlanarMemory):
    def holds(self, array):
        if array.own.place == "forbidden":
            raise ArmliteError("it is far away")
        return array.own.place == self.name

    def copy_in(self, buffer, info, array):
        self.store(buffer, array.own.values)

    def copy_out(self, buffer, info, array):
        array.own.values[...] = self.load(buffer, info)


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize(
    ("taken", "place", "trips", "moves"),
    [
        ("abc", "device", 0, 0),
        ("ac", "device", 0, 2),
        ("ab", "device", 1, 1),
        ("b", "device", 2, 2),
        ("", "device", 2, 0),
        ("abc", "elsewhere", 2, 2),
    ],
)
def test_an_array_comes_to_the_host_only_where_it_must(taken, place, trips, moves, timeout):
    memory, network = Sharing("device"), chain("a", "b", "c")
    model, array = optimize(network, [toy("toy", named(*taken), memory), "ref"]), Planar(X, place)
    (result,) = model.run(array, out=array, timeout=timeout).values()
    assert result is array
    np.testing.assert_array_equal(array.values, network.evaluate(X)[0])
    assert (array.trips, len(memory.moves)) == (trips, moves)
    np.testing.assert_array_equal(*model.run({"x": Planar(X)}).values(), array.values)


@pytest.mark.parametrize(
    "chosen", [["first"], ["last"], ["last", "again"], ["same"], ["first", "last", "again", "same"]]
)
def test_outputs_that_the_host_needs_too_are_right(chosen):
    network = Network()
    x = network.input("x", SHAPE)
    first = sine(network, x, "a")
    last = sine(network, sine(network, first, "host"), "b")
    for name, tensor in {"first": first, "last": last, "again": last, "same": x}.items():
        network.output(tensor, name)
    model = optimize(network, [toy("toy", lambda layer: layer.name != "host", Sharing("device")), "ref"])
    results = model.run(Planar(X), out={name: Planar(X * 0) for name in chosen})
    for (name, result), expected in zip(results.items(), network.evaluate(X), strict=True):
        np.testing.assert_array_equal(result.values if name in chosen else result, expected)


def test_state_follows_and_a_refusal_leaves_it_alone():
    network = Network()
    total = network.state("total", np.zeros(3, np.float32))
    network.update(total, updated := network.add(total, network.input("x", (3,))))
    network.output(updated, "sum")
    model, x = optimize(network, [toy("toy", memory=Sharing("device"))]), np.float32([1, 2, 3])
    for turn in (1, 2):
        assert model.run(Planar(x), out=Planar(x))["sum"].values.tolist() == (turn * x).tolist()
        for given, out, problem in [
            (Planar(x, "forbidden"), None, "input 'x' cannot be used: it is far away"),
            (x, Planar(x, "forbidden"), "out= for 'sum' cannot be used: it is far away"),
            (Planar(x[:2]), None, "but got the shape"),
            (Planar(np.float64(x)), None, "but got float64"),
            (x, Planar(np.int32(x)), "but out= gives it int32"),
        ]:
            with pytest.raises(ArmliteError, match=problem):
                model.run(given, out=out)


def test_open_sizes_carried_inputs_and_profiles_take_them():
    network = Network()
    past, x = network.input("past", (None, 2)), network.input("x", (None, 2))
    network.output(joined := network.apply(layers.Concat(axis=0), past, x), "present")
    network.output(network.tanh(joined), "y")
    model, ones = optimize(network, [toy("toy", named(), Sharing("device")), "cpu"], carry={"present": "past"}), np.ones
    model.run({"past": Planar(ones((2, 2), "f")), "x": Planar(ones((1, 2), "f"))})
    result = model.run(Planar(ones((4, 2), "f")), out=Planar(ones((7, 2), "f")))["y"]
    np.testing.assert_allclose(result.values, np.tanh(ones((7, 2))), 1e-6)
    assert optimize(chain("a"), [toy("toy", memory=Sharing("device"))]).profile(Planar(X), runs=1).events


def test_floats_are_converted_on_the_host():
    network = Network()
    network.output(network.reshape(network.input("x", (4,), "int8", Quantization(0.5)), (2, 2)), "y")
    model = optimize(network, [toy("toy", memory=Sharing("device"))])
    result = model.run(Planar(np.float32([1, 2.1, 3, -4])), out=Planar(np.zeros((2, 2), "f")), floats=True)["y"]
    assert result.values.tolist() == [[1, 2], [3, -4]]


def test_an_array_that_no_backend_knows_is_refused():
    class Unknown(Planar):
        pass

    model = optimize(chain("a"), ["ref"])
    for given, out in ((Unknown(X), None), (X, Unknown(X))):
        with pytest.raises(ArmliteError, match=r"no backend in use takes a .*Unknown"):
            model.run(given, out=out)
