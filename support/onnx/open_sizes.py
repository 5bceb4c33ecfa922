"""One model with open axes, run at many sizes beside a model that is fixed at each."""

import warnings

import numpy as np
import onnx

import armlite
from armlite.backends.ref import RefBackend
from support.onnx import node_cases

SIZES = (0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 17)


class Tracing(RefBackend):
    """Under another name, `ref` counts as a backend that wants open sizes."""

    name = "tracing"


def optimize(model):
    return armlite.optimize(armlite.load(model.SerializeToString()), [Tracing], threads=1)


def plans(model):
    """The graphs that the model has compiled so far."""
    return [pool.plan.graph for pool in model._executor.plans._pools]


def _outcome(run):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", armlite.ArmliteWarning)
            return list(run().values())
    except armlite.ArmliteError as error:
        return error


def assert_as_if_fixed(opened, model, inputs):
    """The same results as a model of these very shapes, or an error where it has one. Says whether they ran."""
    shapes = {name: array.shape for name, array in zip(opened.inputs, inputs)}

    def fixed():
        return armlite.optimize(armlite.load(model.SerializeToString(), shapes=shapes), ["ref"], threads=1).run(*inputs)

    results, wanted = _outcome(lambda: opened.run(*inputs)), _outcome(fixed)
    if isinstance(results, Exception) or isinstance(wanted, Exception):
        assert isinstance(results, Exception), f"{shapes} ran, where a fixed model says: {wanted}"
        assert isinstance(wanted, Exception), f"{shapes} did not run: {results}"
        return False
    for result, answer in zip(results, wanted, strict=True):
        tolerance = {2: 4e-3}.get(answer.itemsize, 1e-4) if answer.dtype.kind in "fc" else 0
        np.testing.assert_allclose(result, answer, tolerance, tolerance / 10, err_msg=str(shapes), strict=True)
    return True


def opened_case(case, variant):
    """A node case with every axis open, but for short lists after the first input. Also its inputs, and which vary."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = variant(model, node_cases.arrays(case.data_sets[0][0]))
    varies = [index == 0 or array.ndim > 1 or array.shape == inputs[0].shape for index, array in enumerate(inputs)]
    for port, is_open in zip(model.graph.input, varies):
        for dim in port.type.tensor_type.shape.dim if is_open else ():
            dim.Clear()
    return model, inputs, varies


def resized(inputs, varies, random, sizes=SIZES):
    """Some axes get other sizes. Those that were equal stay so, or by chance do not."""
    is_consistent, chance, chosen = random.random() < 0.7, random.choice([0.3, 0.7]), {}

    def new(size, place):
        key = size if is_consistent else place
        return chosen.setdefault(key, random.choice(sizes) if random.random() < chance else size)

    return [
        np.resize(array, [new(size, (index, axis)) for axis, size in enumerate(array.shape)]) if is_open else array
        for index, (array, is_open) in enumerate(zip(inputs, varies))
    ]
