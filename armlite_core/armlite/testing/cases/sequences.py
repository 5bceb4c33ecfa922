"""Cases for recurrent layers and the Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from armlite import layers
from armlite.layers.recurrent import Recurrent
from armlite.tensor import Quantization, Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.draw import MANY, Draw

_MATRICES = ("weights", "recurrent", "projection")
_STATES = ("x", "hidden", "cell")


def _recurrent(draw: Draw, kind: type[Recurrent], form: str, extras: Sequence[str], **fields: Any) -> None:
    # A state that is quantised afresh at each step would turn a rounding error into a whole step.
    dynamic = form == "dynamic"
    steps = 1 if dynamic else draw.pick(1, 2, 5, 9)
    batch = draw.batch()
    depth, units = draw.pick(1, 5, 16, 33), draw.pick(1, 3, 8, 20, 32)
    steps, batch, depth, units = draw.enlarged((steps, batch, depth, units), (1 if dynamic else 70, 70, MANY, 261))
    chosen = tuple(extra for extra in (*extras, "lengths") if draw.one_in(4) and not (dynamic and extra in _MATRICES))
    layer = kind(extras=chosen, time_major=draw.one_in(2), reverse=draw.one_in(3), **fields)
    if dynamic:
        layer = layer.replace(dynamic=draw.pick("symmetric", "asymmetric"))
    shapes: dict[str, Any] = layer.shapes(units, draw.pick(4, 7) if "projection" in chosen else units, batch)
    shapes["x"] = (steps, batch, depth) if layer.time_major else (batch, steps, depth)
    shapes["weights"] = (kind.gates * units, depth)

    def operand(role: str) -> Tensor:
        if role == "lengths":
            lengths = draw.rng.integers(0, steps + 1, batch, np.int32)
            return draw.input(TensorInfo((batch,), np.int32), lengths, lengths * 0)
        info = _format(role, shapes[role], form)
        if role in _STATES:
            return draw.input(info, edges=draw.fill(info) * 0 if dynamic else None)
        return draw.constant(info, draw.fill(info, shapes[role][-1] ** -0.5 if role in _MATRICES else 0.5))

    draw.add(layer, *map(operand, layer.roles + chosen))
    if dynamic:
        draw.kept_axes.append((0, 0 if layer.time_major else 1))


def _format(role: str, shape: Sequence[int], form: str) -> TensorInfo:
    if role in _MATRICES and form != "float32":
        return TensorInfo(shape, np.int8, Quantization(shape[-1] ** -0.5 / 74))
    if form != "qint8":
        return TensorInfo(shape)
    if role in ("x", "hidden"):
        return TensorInfo(shape, np.int8, Quantization(0.02, -9) if role == "x" else Quantization(1 / 128, 3))
    if role.endswith("bias"):
        return TensorInfo(shape, np.int32)
    return TensorInfo(shape, np.int16, Quantization(2.0**-13 if role == "cell" else 2.0**-15))


@generates(layers.Rnn)
def _rnn(draw: Draw) -> None:
    activation = draw.pick(layers.Activation(op="tanh"), layers.Activation(op="clamp", beta=np.inf))
    form = draw.pick("float32", "float32", "dynamic")
    _recurrent(draw, layers.Rnn, form, (), activation=activation, clip=draw.pick(None, None, 1.5))


@generates(layers.Gru)
def _gru(draw: Draw) -> None:
    fields = {"linear_before_reset": draw.one_in(2), "clip": draw.pick(None, None, None, 1.5)}
    _recurrent(draw, layers.Gru, "float32", ["recurrent_bias"], **fields)


@generates(layers.Lstm, breadth=2)
def _lstm(draw: Draw) -> None:
    form = draw.pick("float32", "float32", "qint8", "dynamic")
    fields = {"coupled": draw.pick(None, None, None, None, "input", "forget"), "cell_clip": draw.pick(None, 10, 1)}
    if form == "qint8":
        fields["norm_scales"] = (2.0**-12,) * 4
    _recurrent(draw, layers.Lstm, form, ["peepholes", "norm", "projection"], **fields)


@generates(layers.Fft)
def _fft(draw: Draw) -> None:
    real, inverse = not draw.one_in(3), draw.one_in(3)
    info = TensorInfo(draw.shape(2, 4), "float32" if real and not inverse else "complex64")
    lengths = draw.pick((8,), (64,), (15,), (1, 32), (4, 6))
    lengths = (draw.pick(2048, 600),) if draw.large and info.sizes[-1] >= MANY else lengths
    draw.add(layers.Fft(lengths=lengths, real=real, inverse=inverse), draw.input(info, edges=draw.fill(info) * 0))
