"""ONNX's spatial operators have the channels first. Each is bracketed by transposes, and a pass cancels those."""

from __future__ import annotations

from armlite import layers
from armlite.descriptor import Descriptor, Infos
from armlite.graph import Graph, Layer
from armlite.layers.control import ControlFlow
from armlite.layers.window import Sliding
from armlite.optimizer.layout.cancelling import cancel_transposes
from armlite.optimizer.quantised import qdq
from armlite.optimizer.rewriter import rewrite
from armlite.optimizer.simplify import movement, redundancy
from armlite.tensor import Tensor, TensorInfo

_CLEANING = (redundancy.fold_constants, redundancy.drop_identity, movement.merge_transposes, movement.merge_reshapes)


class ChannelsFirst(Descriptor):
    """A spatial layer whose first input and whose output have the channels on axis 1. It is only ever written."""

    arity = (1, 3)
    per_channel_inputs = (1, 2)

    inner: Descriptor
    result: TensorInfo

    def infer(self, inputs: Infos) -> Infos:
        return [self.result]

    @property
    def is_repeatable(self) -> bool:
        return False  # or it would be folded

    @property
    def label(self) -> str:
        return self.inner.label


def channels_first(graph: Graph) -> Graph:
    result = graph.with_layers(())
    result.folding = "none"
    for layer in graph.layers:
        op = layer.descriptor
        if isinstance(op, ControlFlow):
            result.append(Layer(layer.name, op.with_bodies(channels_first), layer.inputs, layer.outputs))
        elif is_spatial(layer):
            _bracket(result, layer)
        else:
            result.append(layer)
    result = cancel_transposes(rewrite(result, *_CLEANING))
    return rewrite(result, *_CLEANING, movement.transpose_to_reshape, qdq.move_before_dequantize)


def is_spatial(layer: Layer) -> bool:
    """Whether it is written with the channels first."""
    op = layer.descriptor
    if isinstance(op, layers.Weighted) and layers.is_dynamic_range(layer.input_infos) and op.dynamic != "tensor":
        return False  # it is kept whole
    if isinstance(op, layers.LocalResponseNorm):
        return layer.inputs[0].info.rank > 2
    return isinstance(op, Sliding | layers.RoiAlign)


def _bracket(graph: Graph, layer: Layer) -> None:
    (x, *others), (y,), rank = layer.inputs, layer.outputs, layer.inputs[0].info.rank
    there, back = (0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)
    source = graph.apply(layers.Transpose(permutation=there), x, name=f"{layer.name}/channels first")
    result = Tensor(y.name, y.info.with_shape([y.shape[axis] for axis in there]))
    op = ChannelsFirst(inner=layer.descriptor, result=result.info)
    graph.append(Layer(layer.name, op, (source, *others), (result,)))
    graph.append(Layer(f"{layer.name}/channels last", layers.Transpose(permutation=back), (result,), (y,)))
