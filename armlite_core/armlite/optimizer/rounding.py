"""Where a rewrite may round differently from the model, and where the last bit counts.

A layer such as `floor` or a comparison jumps, and turns an error in the last bit into a whole step. The tensors that
reach one are *delicate*. A rule that regroups arithmetic leaves those alone, unless it replaces a layer that is
*approximate*: no format says how that layer rounds, so there is no last bit to keep.
"""

from __future__ import annotations

from collections.abc import Iterable

from armlite import layers
from armlite.graph import Graph, Layer, Provisional
from armlite.layers.recurrent import Recurrent
from armlite.layers.weighted import Weighted, is_dynamic_range
from armlite.storage import release
from armlite.tensor import Tensor

ROUNDINGS = frozenset({"floor", "ceil", "round", "sign"})
_DIVISIONS = frozenset({"floor_div", "floor_mod", "fmod"})
_TRANSCENDENTAL = frozenset({"erf", "tanh", "logistic", "gelu", "gelu_tanh", "silu", "mish"})
"""Those that a pattern can hold."""


def delicate_tensors(graph: Graph, results: Iterable[Tensor] = ()) -> set[Tensor]:
    """The tensors that reach a jump, a state or one of `results`, other than through trained weights."""
    delicate = {*results, *(state.update for state in graph.states)}
    for layer in reversed(graph.layers):
        if _jumps(layer) or not (delicate.isdisjoint(layer.outputs) or is_trained(graph, layer)):
            delicate.update(layer.inputs)
    return delicate


def is_approximate(graph: Graph, layer: Layer) -> bool:
    match layer.descriptor:
        case layers.Unary(op=name):
            return name in _TRANSCENDENTAL
        case layers.Normalize() | layers.Reduce(op="mean"):
            return True
    return is_trained(graph, layer)


def is_trained(graph: Graph, layer: Layer) -> bool:
    """Whether it sums products whose rounding hangs on their order, which no format lays down."""
    if not isinstance(op := layer.descriptor, Weighted):
        return isinstance(op, Recurrent | layers.PackedFullyConnected)
    weights = layer.inputs[1]
    if weights.dtype.kind != "f":
        return True
    if weights.value is None:
        source = graph.producer(weights)
        return source is not None and isinstance(source.descriptor, layers.Dequantize)
    can_be_exact = op.can_be_exact(weights.value)
    release(weights.value)
    return not can_be_exact


def _jumps(layer: Layer) -> bool:
    """Whether the least change to a float input may change an output by much more."""
    widths = [tensor.dtype.itemsize for tensor in layer.inputs if tensor.dtype.kind == "f"]
    if not widths or isinstance(op := layer.descriptor, layers.ShapeOf):
        return False
    widest = max(widths)
    if any(tensor.dtype.kind not in "fc" or tensor.dtype.itemsize < widest for tensor in layer.outputs):
        return True  # comparisons, casts, quantisers, and whatever gives indices
    match op:
        case layers.Unary():
            return op.op in ROUNDINGS
        case layers.Elementwise():
            return op.op in _DIVISIONS or (op.op in ("add", "sub") and any(map(_rounds_when_added, layer.inputs)))
        case Weighted():
            return is_dynamic_range(layer.input_infos)
        case layers.PackedFullyConnected():
            return op.dynamic is not None
        case layers.Range() | layers.RoiAlign() | layers.DetectionPostProcess():
            return True
    # There is no telling what a body, an operator that still waits, or a plugin's layer does with its inputs.
    return isinstance(op, Provisional) or not type(op).__module__.startswith(f"{layers.__name__}.")


def _rounds_when_added(tensor: Tensor) -> bool:
    """Adding about 2**23 and taking it away again is a way to round."""
    return tensor.value is not None and tensor.value.size == 1 and 2**22 <= abs(tensor.value.item()) <= 2**24
