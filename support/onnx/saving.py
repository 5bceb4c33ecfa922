"""Saving a network, and holding the file to ONNX's checker, to ONNX Runtime and to armlite's own reading of it."""

import io

import numpy as np
import onnx
import onnxruntime

import armlite
from armlite.backends import Subgraph
from armlite.testing.agreement import disagreement


def saved(network):
    """The bytes of a file that the checker passes."""
    file = io.BytesIO()
    armlite.save(network, file)
    onnx.checker.check_model(file.getvalue(), full_check=True)
    return file.getvalue()


def kinds(data):
    return [node.op_type for node in onnx.load_from_string(data).graph.node]


def as_subgraph(graph):
    """Saved, this is the graph's layers as they are, without the optimizer."""
    return Subgraph(tuple(graph.layers), tuple(graph.sources), tuple(graph.results))


def in_onnxruntime(data, optimised_to=None):
    """A function from the inputs in order to the outputs, with all of ONNX Runtime's fusions."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if optimised_to:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimised_to)
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, {n: np.array(a, order="C") for n, a in zip(names, arrays, strict=True)})


def assert_alike(graph, found, wanted, inputs, steps=1):
    """`steps` is for quantised results."""
    for tensor, mine, theirs in zip(graph.results, found, wanted, strict=True):
        problem = disagreement(mine, theirs, inputs, steps if tensor.info.quantization else 0, 1e-3)
        assert problem is None, f"{tensor.name} {problem}"


def assert_kept(graph, *feeds, what=None, steps=1):
    """The file gives the reference's answers for each list of inputs. Returns its bytes."""
    data = saved(what or graph)
    theirs, again = in_onnxruntime(data), armlite.load(data)
    for inputs in feeds:
        wanted = graph.evaluate(*inputs)
        assert_alike(graph, theirs(*inputs), wanted, inputs, steps)
        assert_alike(graph, again.evaluate(*inputs), wanted, inputs, steps)
    return data
