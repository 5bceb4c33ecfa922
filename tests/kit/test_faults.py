"""The kit finds planted faults, and passes sound backends."""

import ctypes
import itertools
import json

import numpy as np
import pytest
from click.testing import CliRunner

import armlite.testing
from armlite import ArmliteError, Network, layers
from armlite.backends import Backend, Group, HostMemory, Rejected, Task, Workload
from armlite.cli.check_backend import command
from armlite.layers import numerics
from armlite.testing import CASE_TYPES, assert_matches_reference, check_backend
from support.toys import layerwise


def raw(misdeed, write=True):
    """A backend that reshapes correctly, and then does something else with its buffers."""

    class Copy(Workload):
        scratch_bytes = 100

        def bind(self, inputs, outputs, scratch):
            def run():
                if write:
                    outputs[0][...] = inputs[0].reshape(outputs[0].shape)
                misdeed(inputs[0], outputs[0], scratch)

            return Task(run)

    class Raw(layerwise(layers.Reshape, None, dtypes=["float32"])):
        def compile(self, subgraph):
            return Copy()

    return Raw


def problems(backend, kind, cases=12, **settings):
    return " | ".join(
        failure.problem for failure in check_backend(backend, None, 1, [kind], cases, large=False, **settings).failures
    )


def test_the_reference_passes_every_case():
    report = check_backend("ref", cases=3, open_sizes=False)
    report.raise_for_failures()
    assert all(report.types[name].passed >= 3 for name in CASE_TYPES)


@pytest.mark.parametrize("name", ["Conv2d", "MatMul", "Attention", "Softmax", "Reduce", "Unary", "Normalize", "Resize"])
def test_floats_that_are_rounded_differently_pass(name):
    def in_float64(layer, *arrays):
        inputs, outputs = ([i.replace(dtype="float64") for i in of] for of in (layer.input_infos, layer.output_infos))
        with np.errstate(all="ignore"):
            wide = [array.astype(np.float64) for array in arrays]
            return layer.descriptor.evaluate(wide, inputs, outputs)[0].astype(np.float32)

    def all_float(layer):
        return None if all(t.dtype == np.float32 for t in layer.inputs + layer.outputs) else "not float32"

    check_backend(layerwise(getattr(layers, name), in_float64, check=all_float), types=[name]).raise_for_failures()


def ignoring(**fields):
    def run(layer, *arrays):
        with np.errstate(all="ignore"):
            return layer.descriptor.replace(**fields).evaluate(arrays, layer.input_infos, layer.output_infos)

    return run


def without_bias(layer, x, weights, *bias):
    return layer.evaluate(x, weights, *map(np.zeros_like, bias))


def padding_with_zero(layer, x):
    return np.pad(x, layer.descriptor.pads) if x.ndim and layer.descriptor.value is None else layer.evaluate(x)


def rounding_half_up(layer, x):
    output = layer.outputs[0].info
    if not layer.inputs[0].info.quantization or output.quantization.axis is not None:
        return layer.evaluate(x)
    steps = numerics.centred(x, layer.inputs[0].info) * np.float32(layer.inputs[0].info.scale / output.scale)
    return numerics.round_to(np.floor(steps + 0.5), output)


def dropping_nan(layer, x):
    return layer.evaluate(np.where(np.isnan(x), -np.inf, x) if x.dtype.kind == "f" else x)


def clipping_indices(layer, x, indices):
    size = x.shape[layer.descriptor.axis]
    return layer.evaluate(x, np.clip(indices, -size, size - 1))


def slightly_off(layer, *arrays):
    (result,) = layer.evaluate(*arrays)
    return result * np.float32(1.001) if result.dtype == np.float32 else result


def last_byte_wrong(layer, *arrays):
    result = layer.evaluate(*arrays)[0].copy()
    if result.dtype == np.int8 and result.size:
        result.flat[-1] ^= 1
    return result


def trapping_on_zero(layer, a, b):
    if layer.descriptor.op == "div" and b.dtype.kind == "i" and not layer.inputs[1].info.quantization and not b.all():
        raise ZeroDivisionError("integer division")
    return layer.evaluate(a, b)


@pytest.mark.parametrize(
    ("kind", "function", "finding"),
    [
        (layers.Conv2d, without_bias, "differs"),
        (layers.Conv2d, ignoring(clamp=numerics.NO_CLAMP), "differs"),
        (layers.DepthwiseConv2d, last_byte_wrong, "in 1 of"),
        (layers.FullyConnected, slightly_off, "differs"),
        (layers.FullyConnected, ignoring(dynamic="asymmetric"), "differs"),
        (layers.Pool2d, ignoring(count_padding=True), "differs"),
        (layers.Pool2d, dropping_nan, "on edge inputs"),
        (layers.Softmax, ignoring(beta=1.0), "differs"),
        (layers.Resize, ignoring(coordinates="half_pixel"), "differs"),
        (layers.Pad, padding_with_zero, "differs"),
        (layers.Quantize, rounding_half_up, "differs"),
        (layers.Gather, clipping_indices, "where the reference raises"),
        (layers.Elementwise, trapping_on_zero, "ZeroDivisionError"),
    ],
)
def test_wrong_answers_are_found(kind, function, finding):
    assert finding in problems(layerwise(kind, function), kind)


def address(array, offset):
    return array.ctypes.data + offset


_turns = itertools.count()


@pytest.mark.parametrize(
    ("misdeed", "finding"),
    [
        (lambda x, y, scratch: x.fill(0), "changed its input"),
        (lambda x, y, scratch: ctypes.memset(address(y, y.nbytes), 0, 1), "wrote outside the buffer"),
        (lambda x, y, scratch: ctypes.memset(address(y, -1), 0, 1), "wrote outside the buffer"),
        (lambda x, y, scratch: ctypes.memset(address(scratch, 100), 0, 1), "wrote outside its scratch"),
        (lambda x, y, scratch: np.add(y, scratch[:4].view(np.float32)[0], out=y), "differs"),
        (lambda x, y, scratch: np.multiply(y, 1 + next(_turns) % 4 * 1e-6, out=y), "second run"),
    ],
)
def test_misuse_of_buffers_is_found(misdeed, finding):
    assert finding in problems(raw(misdeed), "Reshape", 3)


def test_an_output_that_is_not_written_is_found():
    assert "differs" in problems(raw(lambda *_: None, write=False), "Reshape", 3)


def test_guard_pages_allow_the_slack_and_no_more():
    def reading(offset):
        return raw(lambda x, y, scratch: ctypes.string_at(address(x, offset(x)), 1))

    inside, beyond = HostMemory.slack - 1, HostMemory.slack + 64
    check_backend(reading(lambda x: x.nbytes + inside), types=["Reshape"], cases=3, guarded=True).raise_for_failures()
    assert "touched memory outside" in problems(reading(lambda x: x.nbytes + beyond), "Reshape", 1, guarded=True)
    assert "touched memory outside" in problems(reading(lambda x: -1), "Reshape", 1, guarded=True)
    assert "changed its input" in problems(raw(lambda x, y, scratch: x.fill(0)), "Reshape", 2, guarded=True)


class Fusing(Backend):
    """Takes everything, and forgets any output that it also reads."""

    name, contract = "fusing", 1

    def refusal(self, layer):
        return None

    def compile(self, subgraph):
        read = {tensor for layer in subgraph.layers for tensor in layer.inputs}

        class Fused(Workload):
            def bind(self, inputs, outputs, scratch):
                def run():
                    values = dict(zip(subgraph.inputs, inputs))
                    for layer in subgraph.layers:
                        values.update(
                            zip(layer.outputs, layer.evaluate(*(values.get(t, t.value) for t in layer.inputs)))
                        )
                    for tensor, buffer in zip(subgraph.outputs, outputs):
                        if tensor not in read:
                            buffer[...] = values[tensor]

                return Task(run)

        return Fused()


def test_fusion_that_loses_an_intermediate_output_is_found():
    report = check_backend(Fusing, types=["residual"], cases=9)
    assert report.failures and report.types["residual"].passed


def test_a_failure_says_how_to_reproduce_it():
    planted = layerwise(layers.Conv2d, without_bias)
    report = check_backend(planted, types=["Conv2d"], cases=2, seed=5)
    failure = report.failures[-1]
    assert eval(failure.reproduce, {"armlite": armlite, "Planted": planted}).failures == [failure]
    with pytest.raises(AssertionError, match=r"Conv2d case \d+: on ordinary inputs"):
        report.raise_for_failures()


def test_refusals_are_counted_and_do_not_use_up_the_cases():
    sound = layerwise(layers.Transpose, lambda layer, x: layer.evaluate(x), dtypes=["int8"])
    report = check_backend(sound, types=[layers.Transpose, layers.Pad], cases=4)
    assert report.ok
    assert report.types["Transpose"].passed == 4
    assert report.types["Transpose"].reasons["no Transpose kernel for float32"] > 0
    assert report.types["Pad"].passed == 0 < report.types["Pad"].refused


def test_to_take_nothing_is_not_to_pass():
    class Rejecting(Fusing):
        def compile(self, subgraph):
            raise Rejected(dict.fromkeys(subgraph.layers, "not today"))

    with pytest.raises(AssertionError, match=r"took no case.*not today"):
        check_backend(Rejecting, types=["Pad", "chain"], cases=1).raise_for_failures()


def test_breaches_of_the_contract_are_found():
    class Curt(Fusing):
        def refusal(self, layer):
            return False

    class Miscounting(Fusing):
        def compile(self, subgraph):
            workload = super().compile(subgraph)
            bind, workload.groups = workload.bind, [Group(subgraph.layers)]
            workload.bind = lambda *buffers: Task(bind(*buffers).run, lambda: [0.0, 0.0])
            return workload

    assert "reason in words" in problems(Curt, "Pad", 1)
    assert "2 times for 1 groups" in problems(Miscounting, "Pad", 1)


def test_a_network_of_your_own():
    network = Network()
    network.output(network.softmax(network.tanh(network.input("x", (None, 7)))))
    assert_matches_reference(network, "ref")
    sound, faulty = (layerwise(layers.Softmax, f) for f in (lambda layer, x: layer.evaluate(x), slightly_off))
    assert_matches_reference(network, sound, {"x": np.ones((3, 7), np.float32)}, fallback=True)
    with pytest.raises(AssertionError, match="refuses 'unary_0'"):
        assert_matches_reference(network, sound)
    with pytest.raises(AssertionError, match="differs from the reference"):
        assert_matches_reference(network, faulty, fallback=True, tolerance=1e-5)


def test_a_backend_that_is_not_installed_is_an_error():
    with pytest.raises(ArmliteError, match=r"cannot be checked.*did you mean 'ref'"):
        check_backend("reff")


def test_the_command_prints_json_and_keeps_progress_apart():
    result = CliRunner().invoke(command, ["ref", "--types", "Pad,residual", "--cases", "2", "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["types"]["residual"]["passed"]) == (0, True, 2)
    assert "[2/2] residual" in result.stderr
