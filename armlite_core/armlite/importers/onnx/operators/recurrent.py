"""LSTM, GRU and RNN: a layer for each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, known
from armlite.importers.onnx.registry import Count, Flag, Floats, Group, operator
from armlite.layers.checks import require_rank
from armlite.layers.recurrent import Activation, Recurrent
from armlite.tensor import Quantization, Tensor

Optional = Tensor | None

_ACTIVATIONS: dict[str, tuple[Any, float | None, float | None]] = {
    "Affine": ("affine", 1.0, 0.0),
    "Elu": ("elu", 1.0, None),
    "HardSigmoid": ("hard_sigmoid", 0.2, 0.5),
    "LeakyRelu": ("leaky_relu", 0.01, None),
    "Relu": ("clamp", None, None),
    "ScaledTanh": ("scaled_tanh", 1.0, 1.0),
    "Sigmoid": ("logistic", None, None),
    "Softplus": ("softplus", None, None),
    "Softsign": ("softsign", None, None),
    "Tanh": ("tanh", None, None),
    "ThresholdedRelu": ("thresholded_relu", 1.0, None),
}
"""Each activation, with the default of alpha and of beta where it takes them."""
_LSTM_GATES = (0, 2, 3, 1)
"""ONNX stores input, output, forget and cell; the layer wants input, forget, cell and output."""


@dataclass(frozen=True, kw_only=True)
class Recurrence(Group):
    activation_alpha: Floats = ()
    activation_beta: Floats = ()
    activations: tuple[Literal[*_ACTIVATIONS], ...] = ()  # type: ignore[valid-type]
    clip: float | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    hidden_size: Count | None = None
    layout: Flag = 0

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def fields(self, side: int, **defaults: str) -> dict[str, Any]:
        """The layer's fields for one direction. `defaults` names its activations, in ONNX's order."""
        names = self.activations or (*defaults.values(),) * self.directions
        needed = len(defaults) * self.directions
        require(len(names) in (needed, 2 * len(defaults)), f"needs {needed} activations, not {len(names)}")
        alphas = iter(self.activation_alpha)
        betas = iter(self.activation_beta)
        functions = []
        for op, alpha, beta in (_ACTIVATIONS[name] for name in names):
            alpha = 0.0 if alpha is None else next(alphas, alpha)
            beta = (np.inf if op == "clamp" else 0.0) if beta is None else next(betas, beta)
            functions.append(Activation(op=op, alpha=alpha, beta=beta))
        chosen = dict(zip(defaults, functions[side * len(defaults) :]))
        reverse = side == 1 or self.direction == "reverse"
        return {"time_major": not self.layout, "reverse": reverse, "clip": self.clip, **chosen}


Side = tuple[type[Recurrent], dict[str, Any], Sequence[Tensor], dict[str, Tensor]]
"""One direction: the layer type, its fields, its two matrices and bias, and its further inputs by role."""


def _recur(
    b: Builder, x: Tensor, lengths: Optional, starts: Sequence[Optional], how: Recurrence, side: Callable[[int], Side]
) -> Sequence[Tensor]:
    require_rank(x.info, 3)
    batch, time = (x.shape[0], x.shape[1]) if how.layout else (x.shape[1], x.shape[0])
    state = (batch, how.directions, how.hidden_size) if how.layout else (how.directions, batch, how.hidden_size)
    b.expect((*x.shape[:2], *state[1:]) if how.layout else (time, *state), state, state)
    results = []
    for index in range(how.directions):
        kind, fields, parameters, extras = side(index)
        require_rank(parameters[1].info, 2, "one direction's recurrent weights")
        units = int(known(parameters[1].shape[1]))
        require(how.hidden_size in (None, units), f"hidden_size is {how.hidden_size}, but the weights have {units}")
        states = [
            b.gather(start, index, how.layout) if start else b.broadcast(b.constant(0, x.dtype), (known(batch), units))
            for start in starts
        ]
        extras |= {"lengths": lengths} if lengths else {}
        y, *finals = b.graph.apply_all(kind(extras=tuple(extras), **fields), x, *parameters, *states, *extras.values())
        for position, start in enumerate(starts):
            if start:
                finals[position] = b.onnx("armlite.FinalState", finals[position], x, lengths, time_axis=how.layout)
        results.append([y, *finals])
    axes = [1 + how.layout, how.layout, how.layout]
    return [b.concat([b.unsqueeze(part, axis) for part in parts], axis) for axis, parts in zip(axes, zip(*results))]


@operator("armlite.FinalState")
def final_state(b: Builder, state: Tensor, x: Tensor, lengths: Optional = None, *, time_axis: Flag) -> Tensor:
    """An empty sequence ends in a state of zeros, where the layer keeps the one that it started from."""
    b.expect(state.shape)
    if lengths:
        return b.select(b.along(b.binary("greater", lengths, 0), 0, 2), state, 0)
    return state if known(x.shape[time_axis]) > 0 else b.broadcast(b.constant(0, state.dtype), state.info.sizes)


def _biases(b: Builder, bias: Optional, weights: Tensor, index: int, like: Tensor) -> Sequence[Tensor]:
    """One direction's bias for the input, and its bias for the state."""
    require_rank(weights.info, 2, "one direction's weights")
    return (
        b.split(b.gather(bias, index), 2, 0)
        if bias
        else [b.constant(np.zeros(known(weights.shape[0])), like.dtype)] * 2
    )


def _reordered(b: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    gates = b.split(x, len(order), 0)
    return b.concat([gates[gate] for gate in order], 0)


@operator("RNN")
def rnn(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Optional = None,
    lengths: Optional = None,
    hidden: Optional = None,
    *,
    how: Recurrence,
) -> Sequence[Tensor]:
    def side(index: int) -> Side:
        matrices = b.gather(weights, index), b.gather(recurrent, index)
        total = b.add(*_biases(b, bias, matrices[0], index, x))
        return layers.Rnn, how.fields(index, activation="Tanh"), [*matrices, total], {}

    return _recur(b, x, lengths, [hidden], how, side)


@operator("GRU")
def gru(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Optional = None,
    lengths: Optional = None,
    hidden: Optional = None,
    *,
    linear_before_reset: int = 0,
    how: Recurrence,
) -> Sequence[Tensor]:
    def side(index: int) -> Side:
        matrices = b.gather(weights, index), b.gather(recurrent, index)
        own, back = _biases(b, bias, matrices[0], index, x)
        fields = how.fields(index, gate_activation="Sigmoid", activation="Tanh")
        fields["linear_before_reset"] = bool(linear_before_reset)
        return layers.Gru, fields, [*matrices, own], {"recurrent_bias": back}

    return _recur(b, x, lengths, [hidden], how, side)


@operator("LSTM", "com.microsoft.DynamicQuantizeLSTM")
def lstm(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Optional = None,
    lengths: Optional = None,
    hidden: Optional = None,
    cell: Optional = None,
    peepholes: Optional = None,
    weight_scale: Optional = None,
    weight_zero: Optional = None,
    recurrent_scale: Optional = None,
    recurrent_zero: Optional = None,
    *,
    input_forget: Flag = 0,
    how: Recurrence,
) -> Sequence[Tensor]:
    def matrix(values: Tensor, scale: Optional, zero: Optional, index: int) -> Tensor:
        if not (scale and zero):
            return _reordered(b, b.gather(values, index), _LSTM_GATES)
        rows = _reordered(b, b.transpose(b.gather(values, index), (1, 0)), _LSTM_GATES)
        parameters = [b.gather(each, index) for each in (scale, zero)]
        scales, zeros = (_reordered(b, each, _LSTM_GATES) if each.shape else each for each in parameters)
        return b.graph.constant(rows.contents, Quantization(scales.contents, zeros.contents, 0))

    def side(index: int) -> Side:
        matrices = (
            matrix(weights, weight_scale, weight_zero, index),
            matrix(recurrent, recurrent_scale, recurrent_zero, index),
        )
        total = _reordered(b, b.add(*_biases(b, bias, matrices[0], index, x)), _LSTM_GATES)
        fields = how.fields(index, gate_activation="Sigmoid", activation="Tanh", output_activation="Tanh")
        fields |= {"coupled": "forget" if input_forget else None, "dynamic": "asymmetric"}
        extras = {"peepholes": _reordered(b, b.gather(peepholes, index), (0, 2, 1))} if peepholes else {}
        return layers.Lstm, fields, [*matrices, total], extras

    return _recur(b, x, lengths, [hidden, cell], how, side)
