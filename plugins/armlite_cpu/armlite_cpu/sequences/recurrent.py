"""Recurrent layers: one matrix product for the whole input, then a walk along each sequence."""

from __future__ import annotations

from typing import Any

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Array, Graph, Layer, derive
from armlite.layers import GATE_BITS, IntegerLstm, Recurrent, fixed_point, numerics
from armlite_cpu.gemm.matmul import plain_dot
from armlite_cpu.gemm.weighted import dynamic_sums_overflow
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rounds import add_in_rounds
from armlite_cpu.scheduling.addresses import Address, constant, padded_copy
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.sequences import integer_lstm_kernel
from armlite_cpu.sequences.matvec import Arithmetic, MatVec
from armlite_cpu.sequences.recurrent_kernels import ACTIVATIONS, Activation, GruWalk, LstmWalk, RnnWalk, Walk

_VARYING = ("x", "hidden", "cell", "lengths")


def _activations(descriptor: Recurrent) -> dict[str, Activation]:
    found = {name: value for name, value in vars(descriptor).items() if isinstance(value, layers.Activation)}
    return {name: Activation(value.op, value.alpha, value.beta) for name, value in found.items()}


def _check_recurrent(layer: Layer) -> str | None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, Recurrent)
    tensors = descriptor.named(layer.inputs)
    if not tensors["x"].info.size:
        return "it has no steps"
    if any(tensor.value is None for role, tensor in tensors.items() if role not in _VARYING):
        return "its weights are not constants"
    if dynamic_sums_overflow(layer):
        return "its sums need 64 bits"
    if "norm" in tensors:
        return "no kernel for layer normalisation inside an LSTM"
    if unknown := {activation.op for activation in _activations(descriptor).values()} - ACTIVATIONS.keys():
        return f"no kernel for the activation {min(unknown)}"
    for matrix in (tensors[role] for role in ("recurrent", "projection") if role in tensors):
        quantization = matrix.info.quantization
        if quantization and (matrix.dtype != np.int8 or any(quantization.zero_point) or matrix.info.sizes[1] >> 15):
            return "quantised recurrent weights must be symmetric int8, with sums that fit 32 bits"
    if tensors["x"].dtype == np.int8 and ("peepholes" in tensors or tensors["bias"].dtype == np.int64):
        return "no integer kernel for peepholes or an int64 bias"
    return None


@LAYERS.register(
    layers.Lstm,
    layers.Gru,
    layers.Rnn,
    dtypes=("float32", "int8"),
    check=_check_recurrent,
    open_sizes=True,
    takes_empty=True,
)
def lower_recurrent(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, Recurrent)
    tensors = descriptor.named(layer.inputs)
    fed = _input_products(lowering, layer, descriptor)
    matrices, packed = zip(*_matrices(lowering, descriptor, tensors))
    lengths = tensors.get("lengths")
    kernel, vectors = _walk(descriptor, tensors, matrices)
    outer, inner, _ = tensors["x"].info.sizes
    batch, steps, strides = (inner, outer, (inner, 1)) if descriptor.time_major else (outer, inner, (1, inner))
    states = [tensor for pair in zip(layer.inputs[4:], layer.outputs[1:]) for tensor in pair]
    output = lowering.address(layer.outputs[0])
    rest = [*map(lowering.address, filter(None, [*states, lengths]))]
    constants = constant(vectors), *packed

    def emit(chunk: Chunk, round: Address, start: int, stop: int) -> None:
        (work,) = chunk.local(kernel.work_bytes)
        chunk.call(kernel, round, start, stop, steps, *strides, fed, output, work, *constants, *rest)

    name = layer.type.lower()
    walk = add_in_rounds(lowering, layer, name, emit, count=batch, turns=steps, turn_cycles=kernel.step_cycles)
    if lengths:
        walk.error, walk.error_sizes = "a sequence length is not within 0 to {}", [steps]


def _input_products(lowering: Lowering, layer: Layer, descriptor: Recurrent) -> Address:
    graph, (x, weights, _, bias, *_) = Graph(), layer.inputs
    graph.output(
        graph.apply(layers.FullyConnected(dynamic=descriptor.dynamic), graph.input("x", x.info), weights, bias)
    )
    return lowering.inline(layer, graph, [lowering.address(x)])[0]


def _matrices(lowering: Lowering, descriptor: Recurrent, tensors: dict[str, Tensor]) -> list[tuple[MatVec, Address]]:
    def packed(tensor: Tensor, gates: int, rows: slice = slice(None)) -> tuple[MatVec, Address]:
        weights = tensor.contents[rows]
        scales = np.broadcast_to(numerics.parameters(tensor.info)[0].ravel(), tensor.info.sizes[:1])[rows]
        arithmetic: Arithmetic = descriptor.dynamic if tensor.info.quantization else "float"
        arithmetic = "integer" if tensors["x"].dtype == np.int8 else arithmetic
        dot = plain_dot(lowering, floats=arithmetic == "float")
        matrix = MatVec(dot, arithmetic, weights.shape[1], gates, len(weights) // gates)
        data = derive((matrix, tensor.info, rows.start), [weights], lambda: padded_copy(matrix.pack(weights, scales)))
        return matrix, constant(data, copy=False)

    recurrent = tensors["recurrent"]
    if isinstance(descriptor, layers.Gru):
        gated = 2 * recurrent.info.sizes[1]
        return [packed(recurrent, 2, slice(0, gated)), packed(recurrent, 1, slice(gated, None))]
    return [
        packed(recurrent, descriptor.gates),
        *([packed(tensors["projection"], 1)] if "projection" in tensors else []),
    ]


def _walk(descriptor: Recurrent, tensors: dict[str, Tensor], matrices: tuple[MatVec, ...]) -> tuple[Walk, Array]:
    """The kernel, and its vectors."""

    def rows(role: str, count: int) -> list[Array]:
        return np.split(tensors[role].contents, count) if role in tensors else [np.zeros(0)] * count

    kernel: Walk
    common = matrices, descriptor.reverse, Type.of(tensors["lengths"].dtype) if "lengths" in tensors else None
    fields: dict[str, Any] = {"clip": descriptor.clip, **_activations(descriptor)}
    if isinstance(descriptor, layers.Gru):
        kernel = GruWalk(*common, linear_before_reset=descriptor.linear_before_reset, **fields)
        return kernel, _table(rows("recurrent_bias", 3), kernel.pitch, np.float32)
    if not isinstance(descriptor, layers.Lstm):
        return RnnWalk(*common, **fields), np.zeros(1, np.float32)
    if tensors["x"].dtype == np.int8:
        kernel = integer_lstm_kernel.IntegerLstmWalk(*common, descriptor.coupled)
        arithmetic = IntegerLstm(descriptor, {role: tensor.info for role, tensor in tensors.items()})
        return kernel, _integer_constants(arithmetic, rows("projection_bias", 1), kernel.pitch)
    fields |= {"cell_clip": descriptor.cell_clip, "projection_clip": descriptor.projection_clip}
    kernel = LstmWalk(*common, descriptor.coupled, peepholes="peepholes" in tensors, **fields)
    return kernel, _table([*rows("projection_bias", 1), *rows("peepholes", 3)], kernel.pitch, np.float32)


def _table(rows: list[Array], pitch: int, dtype: Any) -> Array:
    table = np.zeros((len(rows), pitch), dtype)
    for padded_row, row in zip(table, rows):
        padded_row[: len(row)] = row
    return table


def _integer_constants(lstm: IntegerLstm, projection_bias: list[Array], pitch: int) -> Array:
    gates = [np.reshape(multiplier, (3, 4, -1)).swapaxes(0, 1) for multiplier in (lstm.from_input, lstm.from_state)]
    to_hidden = [np.full(lstm.units, part) for part in lstm.to_hidden]
    rows = [*np.reshape(gates, (24, -1)), *to_hidden, *(lstm.to_projected or to_hidden), *projection_bias]
    zero, inner_zero = lstm.infos["hidden"].zero_point, lstm.unprojected.zero_point
    (low, high), (inner_low, inner_high) = lstm.hidden_bound, lstm.unprojected_bound
    # Without a projection, the unprojected bytes become the state, whose zero point may be another.
    shift = 0 if lstm.to_projected else inner_zero - zero
    inner = inner_low - inner_zero, inner_high - inner_zero, shift
    numbers = integer_lstm_kernel.Numbers(zero, *lstm.cell_bound, *inner, low - zero, high - zero, 30 - lstm.cell_bits)
    tables = fixed_point.logistic_table(), fixed_point.tanh_table(GATE_BITS), fixed_point.tanh_table(lstm.cell_bits)
    parts = _table(rows, pitch, np.int32), np.array(numbers, np.int32), *tables
    return np.concatenate([part.ravel().view(np.uint8) for part in parts])
