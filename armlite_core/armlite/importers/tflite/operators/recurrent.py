"""LSTM, RNN and SVDF. Each gives the new values of its state inputs after its outputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.errors import ArmliteError, require
from armlite.importers.tflite.lowering import TANH, Call, lowers
from armlite.importers.tflite.operators.indexing import diagonal_matrices
from armlite.importers.tflite.operators.weighted import dynamic_range, weights_for
from armlite.layers.checks import require_rank
from armlite.sizes import Dim
from armlite.tensor import Quantization, Tensor, TensorInfo

Gates = Sequence[Tensor | None]
_BASIC_KERNEL = 1


def _activation(call: Call) -> layers.Activation:
    if call.options["fused_activation_function"] == TANH:
        return layers.Activation(op="tanh")
    return layers.Activation(op="clamp", alpha=call.clamp[0], beta=call.clamp[1])


def _optionals(call: Call, first: int, count: int) -> list[Tensor | None]:
    """Some writers mark an absent input with an empty tensor."""
    tensors = map(call.optional, range(first, first + count))
    return [None if tensor is None or 0 in tensor.shape else tensor for tensor in tensors]


def _stacked(call: Call, gates: Gates) -> Tensor:
    """One tensor for all the gates, with a scale for each row. Zeros stand in for a missing input gate."""
    first, *others = gates
    parts = [part for part in (first or others[0], *others) if part is not None]
    require(len(parts) == len(gates), "the weights or the bias of a gate are missing")
    require(
        all(part.info.sizes == parts[0].info.sizes and part.info.rank for part in parts), "the gates differ in size"
    )
    plain = [call.plain(part) for part in parts]
    if first is None:
        plain[0] = call.apply(layers.Broadcast(shape=parts[0].info.sizes), call.constant(0, parts[0].dtype))
    joined = call.apply(layers.Concat(axis=0), *plain)
    found = [part.info.quantization for part in parts if part.info.quantization]
    if len(found) < len(parts) or joined.dtype.itemsize > 2:
        return joined
    require(not any(quantization.axis for quantization in found), "the scales of a gate must run along its rows")
    scales, zero_points = (
        np.concatenate(
            [np.broadcast_to(getattr(quantization, field), parts[0].info.sizes[:1]) for quantization in found]
        )
        for field in ("scale", "zero_point")
    )
    return call.apply(layers.Bitcast(dtype=joined.dtype, quantization=Quantization(scales, zero_points, 0)), joined)


def _with_auxiliary(call: Call, x: Tensor, weights: Tensor, aux: Tensor, aux_weights: Tensor) -> tuple[Tensor, Tensor]:
    """A second input with weights of its own is the same as a wider first one."""
    matrices = [call.real(weights_for(call, x, matrix)) for matrix in (weights, aux_weights)]
    return call.apply(layers.Concat(axis=-1), x, aux), call.apply(layers.Concat(axis=-1), *matrices)


def _run(
    call: Call, descriptor: layers.Descriptor, operands: Sequence[Tensor], states: Sequence[Tensor], extras: Gates = ()
) -> list[Tensor]:
    """Add the layer. The file may give the states any shape that holds the right number of values."""
    require_rank(operands[0].info, 3)
    batch = operands[0].info.sizes[1 if call.options.get("time_major") else 0]
    if isinstance(batch, Dim) and states[0].info.is_fixed:  # the states keep one size, so the batch has to
        batch = states[0].info.size // (operands[2].info.sizes[-1] or 1)
    starts = [call.reshape(state, (batch, -1)) for state in states]
    y, *finals = call.graph.apply_all(descriptor, *operands, *starts, *filter(None, extras))
    return [y, *(call.reshape(final, state.shape) for final, state in zip(finals, states))]


def _lstm(call: Call, x: Tensor, first: int, state: int, *, reverse: bool = False, aux: int = 0) -> list[Tensor]:
    """One direction, whose 17 weights start at input `first`, its states at `state` and its auxiliary ones at `aux`."""
    given = _optionals(call, first, 17)
    options = call.options
    is_float = x.dtype.kind == "f"
    diagonal = [t if t is None or t.info.rank != 1 else diagonal_matrices(call, t) for t in given[4:8]]
    weights, recurrent, bias = (_stacked(call, gates) for gates in (given[:4], diagonal, given[11:15]))
    if aux and _optionals(call, aux, 4)[1]:
        x, weights = _with_auxiliary(call, x, weights, call[39], _stacked(call, _optionals(call, aux, 4)))
    norms = [None] * 4 if aux else _optionals(call, 20, 4)
    vectors = {"peepholes": given[8:11], "norm": norms}
    extras = {role: _stacked(call, gates) for role, gates in vectors.items() if gates[-1]}
    if is_float:
        extras = {role: call.real(weights_for(call, x, vector)) for role, vector in extras.items()}
    if projection := given[15]:
        extras |= {"projection": weights_for(call, x, projection)} | (
            {"projection_bias": given[16]} if given[16] else {}
        )
    descriptor = layers.Lstm(
        extras=tuple(extras),
        time_major=options.get("time_major", False),
        reverse=reverse,
        coupled=None if given[0] else "input",
        cell_clip=options["cell_clip"] or None,
        projection_clip=options["proj_clip"] or None,
        **(_float_fields(call) if is_float else _integer_fields(call, x, extras)),
    )
    operands = x, weights_for(call, x, weights), weights_for(call, x, recurrent), bias
    return _run(call, descriptor, operands, [call[state], call[state + 1]], list(extras.values()))


def _float_fields(call: Call) -> dict[str, Any]:
    return {"activation": _activation(call), "output_activation": _activation(call), "dynamic": dynamic_range(call)}


def _integer_fields(call: Call, x: Tensor, extras: Collection[str]) -> dict[str, Any]:
    """Five intermediate tensors give the scales of the gates and of the hidden values."""
    stated = call.node.intermediates
    if x.dtype.kind != "i" or len(stated) != 5 or stated[4] is None:
        raise ArmliteError("an integer LSTM needs int16 gates and five intermediate tensors; convert the model again")
    hidden = stated[4]
    if "projection" in extras:  # TFLite then counts from the negated zero point, which moves where values saturate
        hidden = Quantization(hidden.scale[0], min(-hidden.zero_point[0], np.iinfo(x.dtype).max))
    return {
        "norm_scales": tuple(gate.scale[0] if gate else 1.0 for gate in stated[:4]) if "norm" in extras else (),
        "unprojected": TensorInfo((), x.dtype, hidden),
    }


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM", options="UnidirectionalSequenceLSTM", updates=(18, 19))
def sequence_lstm(call: Call) -> Sequence[Tensor]:
    return _lstm(call, call[0], 1, 18)


@lowers("LSTM", options="LSTM", updates=(18, 19))
def lstm(call: Call) -> Sequence[Tensor]:
    if call.options["kernel_type"] == _BASIC_KERNEL:
        return _basic_lstm(call)
    y, *states = _lstm(call, _one_step(call), 1, 18)
    return [call.reshape(y, y.shape[::2]), *states]


def _one_step(call: Call) -> Tensor:
    x = call[0]
    require_rank(x.info, 2)
    return call.reshape(x, (x.shape[0], 1, x.shape[1]))


def _basic_lstm(call: Call) -> Sequence[Tensor]:
    """The early cell with one matrix. Its states are plain inputs and outputs, and it shows two intermediates."""
    require(len(call.node.outputs) == 4, "the basic kernel has four outputs")
    x, previous, weights, bias, cell = (call[index] for index in range(5))
    joined = call.apply(layers.Concat(axis=-1), x, call.like(previous, x))
    sums = call.graph.apply(layers.FullyConnected(), joined, weights, bias, output=call.node.outputs[3])
    gates = call.graph.apply_all(layers.Split(axis=-1, parts=4), call.real(sums))
    ops: tuple[Any, ...] = ("logistic", "tanh", "logistic", "logistic")
    admit, candidate, keep, emit = (call.apply(layers.Unary(op=op), gate) for op, gate in zip(ops, gates))
    cell = call.binary("add", call.binary("mul", admit, candidate), call.binary("mul", keep, call.real(cell)))
    hidden = call.binary("mul", emit, call.apply(layers.Unary(op="tanh"), cell))
    return call.stored(hidden), call.stored(cell, call.node.outputs[1]), joined, sums


def _backward_input(call: Call, aux: int, aux_weights: int) -> Tensor:
    """An auxiliary input without weights is the previous layer's backward output."""
    (given,), (weights,) = _optionals(call, aux, 1), _optionals(call, aux_weights, 1)
    return given if given and not weights else call[0]


def _both_ways(call: Call, forward: Sequence[Tensor], backward: Sequence[Tensor]) -> Sequence[Tensor]:
    ys = [forward[0], backward[0]]
    outputs = [call.apply(layers.Concat(axis=2), *ys)] if call.options["merge_outputs"] else ys
    return [*outputs, *forward[1:], *backward[1:]]


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM", options="BidirectionalSequenceLSTM", updates=(35, 36, 37, 38))
def bidirectional_lstm(call: Call) -> Sequence[Tensor]:
    forward = _lstm(call, call[0], 1, 35, aux=40)
    return _both_ways(call, forward, _lstm(call, _backward_input(call, 39, 41), 18, 37, reverse=True, aux=44))


def _rnn(call: Call, x: Tensor, first: int, *, reverse: bool = False, aux: int = 0) -> list[Tensor]:
    weights, recurrent, bias, state = (call[first + place] for place in range(4))
    if aux and _optionals(call, aux, 1)[0]:
        x, weights = _with_auxiliary(call, x, weights, call[9], call[aux])
    descriptor = layers.Rnn(
        activation=_activation(call),
        time_major=call.options.get("time_major", False),
        reverse=reverse,
        dynamic=dynamic_range(call),
    )
    return _run(call, descriptor, [x, weights_for(call, x, weights), weights_for(call, x, recurrent), bias], [state])


@lowers("RNN", options="RNN", updates=(4,))
def rnn(call: Call) -> Sequence[Tensor]:
    y, state = _rnn(call, _one_step(call), 1)
    return call.reshape(y, y.shape[::2]), state


@lowers("UNIDIRECTIONAL_SEQUENCE_RNN", options="SequenceRNN", updates=(4,))
def sequence_rnn(call: Call) -> Sequence[Tensor]:
    return _rnn(call, call[0], 1)


@lowers("BIDIRECTIONAL_SEQUENCE_RNN", options="BidirectionalSequenceRNN", updates=(4, 8))
def bidirectional_rnn(call: Call) -> Sequence[Tensor]:
    forward = _rnn(call, call[0], 1, aux=10)
    return _both_ways(call, forward, _rnn(call, _backward_input(call, 9, 10), 5, reverse=True, aux=11))


@lowers("SVDF", options="SVDF", updates=(4,))
def svdf(call: Call) -> Sequence[Tensor]:
    """Each filter remembers its last few responses. A unit sums `rank` filters' memories, weighted by age."""
    x = call[0]
    by_age = call[2]
    bias = call.optional(3)
    state = call[4]
    rank = call.options["rank"]
    require_rank(x.info, 2)
    require_rank(by_age.info, 2, "the time weights")
    batch, (filters, depth) = x.info.sizes[0], by_age.info.sizes
    require(rank > 0 and depth and filters % rank == 0, f"{filters} filters do not make units of rank {rank}")
    responses = call.graph.apply(
        layers.FullyConnected(dynamic=dynamic_range(call)),
        x,
        weights_for(call, x, call[1]),
        output=call.node.outputs[-1],
    )
    older = call.cut(call.reshape(state, (batch, filters, depth)), 2, 1, None)
    memory = call.apply(layers.Concat(axis=2), older, call.reshape(responses, (batch, filters, 1)))
    if x.dtype.kind == "f":
        products = call.binary("mul", memory, call.real(weights_for(call, x, by_age)))
    else:
        centred = call.binary("sub", call.cast(memory, np.int32), state.info.zero_point)
        products = call.binary("mul", centred, call.cast(by_age, np.int32))
    y = call.apply(layers.Reduce(op="sum", axes=(2,)), call.reshape(products, (batch, filters // rank, rank * depth)))
    y = call.binary("add", y, call.plain(bias)) if bias else y
    if x.dtype.kind == "f":
        return call.activate(y), call.reshape(memory, state.shape)
    real = call.binary("mul", call.cast(y, np.float32), min(state.info.scale * by_age.info.scale, 2.0**60))
    return call.stored(real), call.reshape(memory, state.shape)
