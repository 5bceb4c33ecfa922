"""Running a model in armlite and in LiteRT's reference kernels, and comparing the answers."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import armlite
from support.tflite.writer import Graph, write


def litert(data, kernels="BUILTIN_REF"):
    """A function from input arrays to output arrays. State carries from call to call."""
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType[kernels])
    interpreter.allocate_tensors()

    def run(*arrays):
        ports = interpreter.get_input_details()
        if any(tuple(port["shape"]) != array.shape for port, array in zip(ports, arrays)):
            for port, array in zip(ports, arrays):
                interpreter.resize_tensor_input(port["index"], array.shape)
            interpreter.allocate_tensors()
        for port, array in zip(ports, arrays, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    return run


def compiled(data, backend="ref", **options):
    return armlite.optimize(armlite.load(data, **options), backends=[backend], threads=1)


def outputs(graph, backend="ref", **options):
    """What armlite gives for a graph's own feeds."""
    return list(compiled(write(graph, **options), backend).run(*graph.feeds).values())


def assert_close(found, wanted, steps=0, tolerance=2e-5):
    """Integers may differ by `steps`, and floats by `tolerance` of the largest."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind in "fc":
        tolerance = max(tolerance, 4 * np.finfo(wanted.dtype).eps)
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest)
    elif steps:
        np.testing.assert_allclose(found.astype(np.int64), wanted.astype(np.int64), rtol=0, atol=steps)
    else:
        np.testing.assert_array_equal(found, wanted)


def assert_agrees(*graphs, backend="ref", runs=1, steps=1, tolerance=2e-5, kernels="BUILTIN_REF"):
    """armlite gives LiteRT's answer, to `steps` for quantised outputs. Takes graphs, or the operators of one."""
    graphs = graphs if isinstance(graphs[0], Graph) else [Graph.around(*graphs)]
    data = write(*graphs)
    theirs, ours = litert(data, kernels), compiled(data, backend)
    for run in range(runs):
        feeds = [np.roll(feed, run) if run else feed for feed in graphs[0].feeds]
        wanted, found = theirs(*feeds), ours.run(*feeds).values()
        for tensor, mine, reference in zip(graphs[0].outputs, found, wanted, strict=True):
            assert_close(mine, reference, 0 if tensor.scale is None else steps, tolerance)
    return ours


def assert_same(actual, expected):
    """Equal in value and in type, all the way down."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
