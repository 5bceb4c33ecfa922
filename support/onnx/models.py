"""Writing small ONNX models, and judging armlite's answers by ONNX Runtime's."""

import pickle
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import armlite

IR_VERSION = 10
_random = np.random.default_rng(0)


@dataclass
class Fed:
    """An input of the model. Any other array is a constant."""

    array: np.ndarray


def reals(*shape, low=-1.0, high=1.0):
    return _random.uniform(low, high, shape).astype(np.float32)


def steps(*shape, dtype=np.uint8):
    return _random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def x(*shape, **bounds):
    return Fed(reals(*shape, **bounds))


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict


def case(kind, opset, /, *inputs, outputs=1, **attributes):
    """A model of one node. `None` leaves an input out; a kind that starts with "ms." is in the com.microsoft domain."""
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value.array) for name, value in zip(names, inputs) if isinstance(value, Fed)}
    constants = [numpy_helper.from_array(np.asarray(v), n) for n, v in zip(names, inputs) if n and n not in feeds]
    results = [f"out{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    domain = "com.microsoft" if kind.startswith("ms.") else ""
    node = helper.make_node(kind.removeprefix("ms."), names, results, name="the node", domain=domain, **attributes)
    ports = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()
    ]
    graph = helper.make_graph([node], "graph", ports, [onnx.ValueInfoProto(name=n) for n in results if n], constants)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    name = "-".join([kind, str(opset), *(f"{key}={value}" for key, value in attributes.items())])
    return Case(
        name.replace(" ", "")[:90], helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), feeds
    )


def parsed(text, opset=17):
    """A model from ONNX's text format."""
    return onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "my": 1]>\n{text}')


def load(model, **options):
    return armlite.load(model.SerializeToString(), **options)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def with_unknown_sizes(model):
    loose = onnx.ModelProto.FromString(model.SerializeToString())
    for port in loose.graph.input:
        for dim in port.type.tensor_type.shape.dim:
            dim.Clear()
    return loose


def assert_close(results, wanted, tolerance=1e-5):
    """8-bit results may be one step apart."""
    for result, answer in zip(results.values(), wanted, strict=True):
        assert (result.dtype, result.shape) == (answer.dtype, answer.shape)
        allowed = (
            tolerance * max(np.abs(answer).max(initial=0), 1) if answer.dtype.kind == "f" else answer.itemsize == 1
        )
        np.testing.assert_allclose(
            result.astype(np.float64), answer, rtol=0, atol=allowed if answer.dtype != bool else 0
        )


def assert_agrees(model, feeds, tolerance=1e-5):
    """With known shapes, and with unknown ones after a trip through pickle. Returns the first of those models."""
    wanted, compiled = session(model).run(None, feeds), []
    for network in (load(model), pickle.loads(pickle.dumps(load(with_unknown_sizes(model))))):
        for tensor, answer in zip(network.outputs.values(), wanted):
            assert tensor.dtype == answer.dtype and tensor.info.admits(answer.shape)
        compiled.append(armlite.optimize(network, ["ref"]))
        assert_close(compiled[-1].run(feeds), wanted, tolerance)
    return compiled[0]


def layer_types(model):
    return [record.type for record in model.placement]
