import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import armlite
from armlite import ArmliteError, ArmliteWarning, Network, optimize
from armlite.runtime import model as model_module
from support.nets import convolutions, counter, doubler, floats, two_ports
from support.toys import PlanarMemory, chain, homes, toy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threads": 0}, "threads must be from 1"),
        ({"threads": 1.5}, "threads must be from 1"),
        ({"threads": True}, "threads must be from 1"),
        ({"threads": "2"}, "threads must be from 1"),
        ({"threads": 10**6}, "threads must be from 1"),
        ({"backends": 3}, "list of names"),
        ({"backends": {"ref"}}, "in order of preference"),
        ({"backends": [None]}, "list of names"),
        ({"backends": []}, "no backend is left"),
        ({"fallback": "no"}, "True or False"),
        ({"options": {"precision": "fp16"}}, "options go by backend"),
        ({"options": ["ref"]}, "options go by backend"),
        ({"options": {"ref": {"speed": 1}}}, "bad options for backend 'ref'"),
        ({"pins": ["add"]}, "pins map"),
        ({"pins": {"add": 1}}, "pins map"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArmliteError, match=message):
        optimize(two_ports(), **arguments)


def test_only_a_finished_network_is_optimised():
    with pytest.raises(ArmliteError, match=r"armlite\.load"):
        optimize("model.tflite")
    with pytest.raises(ArmliteError, match="no outputs"):
        optimize(Network())


def test_backends_may_be_one_string_and_a_warning_points_at_the_caller():
    assert set(homes(optimize(two_ports(), "ref", np.int64(2))).values()) == {"ref"}
    with pytest.warns(ArmliteWarning, match="'reff' is skipped") as caught:
        optimize(two_ports(), "reff, ref")
    assert caught[0].filename == __file__


def test_state_carries_until_it_is_reset():
    model, x = optimize(counter(), "ref"), floats(4)
    assert [model.run(x)["sum"][1] for _ in range(3)] == [1, 2, 3]
    model.reset_state()
    assert_array_equal(model.run(x)["sum"], x)


def test_a_refused_call_and_a_profile_leave_the_state_alone():
    model, x = optimize(counter(), "ref"), floats(4)
    model.run(x)
    model.profile(x, runs=2)
    for arguments, options in [((floats(5),), {}), ((x,), {"out": floats(5)}), ((x,), {"tensors": ["nothing"]})]:
        with pytest.raises(ArmliteError):
            model.run(*arguments, **options)
    assert_array_equal(model.run(x)["sum"], 2 * x)


def test_intermediate_tensors_survive_fusion():
    network, x = convolutions(6, 4), floats(1, 6, 6, 4, start=-70)
    model = optimize(network)
    results = model.run(x, tensors=["conv0", "relu0", "x"])
    assert list(results) == ["y", "conv0", "relu0", "x"]
    np.testing.assert_allclose(
        results["conv0"], network.layers[0].evaluate(x, network.layers[0].inputs[1].value)[0], 1e-4, 1e-4
    )
    assert results["conv0"].min() < 0
    assert_array_equal(results["relu0"], np.maximum(results["conv0"], 0))
    assert list(model.run(x)) == list(model.run(x, tensors=[])) == ["y"]
    with pytest.raises(ArmliteError, match=r"no tensor 'conv00' \(did you mean 'conv0'"):
        model.run(x, tensors="conv00")


def test_a_run_for_intermediate_tensors_shares_the_state():
    model, x = optimize(counter(), "ref"), floats(4)
    model.run(x)
    assert_array_equal(model.run(x, tensors="total")["total"], x)
    assert_array_equal(model.run(x)["sum"], 3 * x)


def test_code_for_intermediate_tensors_is_kept_for_a_few_lists(monkeypatch):
    monkeypatch.setattr(model_module, "MAX_TAPS", 2)
    backend = toy("toy")
    model = optimize(chain("a", "b", "c", "d"), backend)
    for name in "abab" + "c" + "ba":
        model.run(model.sample_inputs(), tensors=name)
    assert len(backend.compiled) == 1 + 2 + 1 + 1


def test_building_on_after_optimize_changes_nothing():
    network = doubler((3,))
    model = optimize(network, "ref")
    network.output(network.tanh(network.outputs["y"]), "z")
    assert list(pickle.loads(pickle.dumps(model)).outputs) == list(model.run(floats(3), tensors="y")) == ["y"]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickled_network_has_the_same_answers_and_read_only_constants(protocol):
    network, x = convolutions(5, 4), floats(1, 5, 5, 4)
    restored = pickle.loads(pickle.dumps(network, protocol))
    assert isinstance(restored, Network)
    assert_array_equal(restored.evaluate(x)[0], network.evaluate(x)[0])
    assert not restored.layers[0].inputs[1].value.flags.writeable


@pytest.mark.parametrize("duplicate", [lambda model: pickle.loads(pickle.dumps(model)), copy.copy, copy.deepcopy])
def test_a_copy_takes_the_state_and_settings_and_goes_its_own_way(duplicate):
    model, x = optimize(counter(), pins={"add": "ref"}), floats(4)
    model.run(x)
    twin = duplicate(model)
    assert homes(twin) == {"add": "ref"}
    assert [each.run(x)["sum"][1] for each in (twin, twin, model)] == [2, 3, 2]
    twin.reset_state()
    assert_array_equal(twin.run(x)["sum"], x)


@pytest.mark.parametrize("name", ["lstm_mnist_int8.tflite", "yunet_n_dynamic_f32.onnx"])
def test_imported_models_pickle(models, name):
    model = optimize(armlite.load(models / name), "ref")
    inputs = model.sample_inputs()
    model.run(inputs)
    twin = pickle.loads(pickle.dumps(model))
    np.testing.assert_equal(twin.run(inputs), model.run(inputs))


class WatchedMemory(PlanarMemory):
    def allocate(self, nbytes):
        arena = super().allocate(nbytes)
        self.arenas[-1] = weakref.ref(arena)
        return arena


@pytest.mark.parametrize("ending", ["close", "with", "del"])
def test_memory_is_freed_at_once_without_the_cycle_collector(ending):
    memory = WatchedMemory("device")
    gc.disable()
    try:
        model = optimize(doubler(), toy("toy", memory=memory))
        model.run(floats(1, 3)), model.run(floats(2, 3), tensors="x"), model.explain(), model.profile(runs=1)
        assert sum(arena() is not None for arena in memory.arenas) == 2
        if ending == "close":
            model.close()
        elif ending == "with":
            with model as entered:
                assert entered is model
        else:
            del model
        assert all(arena() is None for arena in memory.arenas)
    finally:
        gc.enable()


def test_a_closed_model_says_so():
    model = optimize(two_ports(), "ref")
    assert repr(model).startswith("<Model 'a': float32[2, 3], 'b': float32[2, 3] -> 'total': float32[2, 3]")
    model.close()
    model.close()
    assert repr(model).startswith("<closed Model")
    x = floats(2, 3)
    for use in (lambda: model.run(x, x), model.explain, model.profile, model.reset_state, lambda: pickle.dumps(model)):
        with pytest.raises(ArmliteError, match="closed"):
            use()
