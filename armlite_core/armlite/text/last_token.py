"""Cutting a decoder so that all that follows its last attention is computed for the last token only."""

from __future__ import annotations

from typing import TypeVar

from armlite import layers
from armlite.graph import Graph, Layer
from armlite.tensor import Tensor

_Graph = TypeVar("_Graph", bound=Graph)

# DynamicQuantize then finds the range of one token, as it does in every later step.
_POINTWISE = (layers.Elementwise, layers.Unary, layers.Cast, layers.Quantize, layers.Dequantize, layers.DynamicQuantize)


def for_last_token(graph: _Graph, output: str) -> _Graph:
    """The same graph, with only the last row of this output, which is `[..., tokens, vocabulary]`."""
    logits = graph.outputs[output]
    whole = {tensor for name, tensor in graph.outputs.items() if name != output}
    """The tensors of which something reads every row."""
    whole.update(state.update for state in graph.states)
    wanted = {logits}
    live: dict[Layer, tuple[int, ...]] = {}
    """The layers that are needed, with the places of the inputs of which they need only the last row."""
    for layer in reversed(graph.layers):
        is_whole = not whole.isdisjoint(layer.outputs)
        if layer.outputs and not is_whole and wanted.isdisjoint(layer.outputs):
            continue
        live[layer] = rows = () if is_whole else _row_inputs(layer)
        for index, tensor in enumerate(layer.inputs):
            (wanted if index in rows else whole).add(tensor)

    result = graph.with_layers(())
    last: dict[Tensor, Tensor] = {}

    def last_row(tensor: Tensor) -> Tensor:
        if tensor not in last and tensor.info.ranked and tensor.info.rank > 1 and tensor.shape[-2] != 1:
            # A Slice might be empty for all that is known, so its length would stay open.
            last[tensor] = result.apply(
                layers.Gather(axis=-2), tensor, result.constant([-1]), name=f"{tensor.name}/last"
            )
        return last.get(tensor, tensor)

    for layer, rows in reversed(live.items()):
        if rows:
            inputs = [last_row(t) if index in rows else t for index, t in enumerate(layer.inputs)]
            types = [tensor.info.replace(ranked=False) for tensor in layer.outputs]
            last.update(zip(layer.outputs, result.apply_all(layer.descriptor, *inputs, name=layer.name, outputs=types)))
        else:
            result.append(_with_cut_branches(layer, logits) if logits not in whole else layer)
    result.outputs[output] = last_row(logits)
    return result


def _row_inputs(layer: Layer) -> tuple[int, ...]:
    """If each row of the outputs follows from the same row of some inputs, the places of those."""
    kind, first = layer.descriptor, layer.inputs[:1]
    if not all(tensor.info.ranked for tensor in layer.inputs) or not any(t.value is None for t in layer.inputs):
        return ()
    if any(t.info.quantization and t.info.quantization.axis is not None for t in (*first, *layer.outputs)):
        return ()
    if isinstance(kind, _POINTWISE):
        return tuple(range(len(layer.inputs)))
    if isinstance(kind, layers.FullyConnected | layers.PackedFullyConnected):
        return (0,)
    if isinstance(kind, layers.MatMul):
        return (0,) if first[0].info.rank > 2 and layer.inputs[1].info.rank == 2 and not kind.transpose_a else ()
    if isinstance(kind, layers.Normalize) or (isinstance(kind, layers.Reduce) and kind.keep_dims):
        is_along_rows = kind.axes in ((-1,), (first[0].info.rank - 1,))
        return (0,) if is_along_rows and all(tensor.info.rank < 2 for tensor in layer.inputs[1:]) else ()
    return ()


def _with_cut_branches(layer: Layer, logits: Tensor) -> Layer:
    """A merged decoder is one If, with a whole decoder in each branch."""
    if not (isinstance(layer.descriptor, layers.If) and logits in layer.outputs and logits.shape[-2:-1] == (None,)):
        return layer
    place = layer.outputs.index(logits)
    branches = layer.descriptor.with_bodies(lambda body: for_last_token(body, list(body.outputs)[place]))
    return Layer(layer.name, branches, layer.inputs, layer.outputs)
