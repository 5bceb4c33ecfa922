"""ONNX's own operator tests: which of them apply, and how armlite does on one."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

import armlite

NATIVE_TYPES = {*range(1, 8), *range(9, 16)}
RANDOM = ("Bernoulli", "Multinomial", "Random")


@functools.cache
def cases():
    """Those that are not random and use only tensors of NumPy's own number types."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if applies(case)]


def applies(case):
    graph = case.model.graph
    native = all(port.type.tensor_type.elem_type in NATIVE_TYPES for port in (*graph.input, *graph.output))
    return native and "expanded" not in case.name and not any(node.op_type.startswith(RANDOM) for node in graph.node)


def arrays(values):
    return [
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value) for value in values
    ]


def as_given(model, inputs):
    return inputs


def with_constants(model, inputs):
    """Every input but the first becomes an initializer, as it is in real models."""
    for port, array in list(zip(model.graph.input, inputs))[1:]:
        model.graph.initializer.append(numpy_helper.from_array(array, port.name))
    return inputs[:1]


def with_unknown_sizes(model, inputs):
    for port in model.graph.input[:1]:
        for dim in port.type.tensor_type.shape.dim:
            dim.dim_param = "unknown"
    return with_constants(model, inputs)


def with_unknown_ranks(model, inputs):
    for port in model.graph.input[:1]:
        port.type.tensor_type.ClearField("shape")
    return inputs


def outcome(case, variant, backends):
    """ "right", "refused" or "wrong", and why."""
    for inputs, expected in case.data_sets:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        inputs = variant(model, arrays(inputs))
        try:
            network = armlite.load(model.SerializeToString())
            results = armlite.optimize(network, backends, threads=1).run(*inputs)
        except armlite.ArmliteError as error:
            return "refused" if "armlite does not support" in str(error) else "wrong", str(error)
        for (name, result), wanted in zip(results.items(), arrays(expected), strict=True):
            promised = network.outputs[name].info
            if promised.dtype != wanted.dtype or not promised.admits(wanted.shape):
                return "wrong", f"{name} was to be {promised}, and is {wanted.dtype}{wanted.shape}"
            # The expected values of half-precision cases carry the rounding of every step.
            rtol = max(case.rtol, 4e-3) if wanted.dtype == np.float16 else case.rtol
            try:
                np.testing.assert_allclose(
                    result, wanted, rtol if wanted.dtype.kind in "fc" else 0, case.atol, strict=True
                )
            except AssertionError as error:
                return "wrong", f"{name}: {error}"
    return "right", ""
