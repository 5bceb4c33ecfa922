"""The arithmetic of an LSTM in integers. A backend that takes its constants from here gives the same bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from armlite.errors import ArmliteError, require
from armlite.layers import fixed_point, numerics
from armlite.layers.fixed_point import ONE, Multiplier, saturate, shift_right
from armlite.tensor import Array, TensorInfo

GATE_BITS = 12
"""The bits of fraction that a gate has before its activation. After it there are 15."""

_TYPES = {
    **dict.fromkeys(("x", "hidden"), ("int8", "int16")),
    **dict.fromkeys(("weights", "recurrent", "projection"), ("int8",)),
    **dict.fromkeys(("cell", "peepholes", "norm"), ("int16",)),
    **dict.fromkeys(("bias", "projection_bias"), ("int32", "int64")),
}


class LstmFields(Protocol):
    """What the arithmetic reads of an `Lstm`."""

    @property
    def coupled(self) -> str | None: ...
    @property
    def cell_clip(self) -> float | None: ...
    @property
    def projection_clip(self) -> float | None: ...
    @property
    def norm_scales(self) -> tuple[float, ...]: ...
    @property
    def unprojected(self) -> TensorInfo | None: ...
    @property
    def has_usual_activations(self) -> bool: ...


class IntegerLstm:
    """Gates and the cell are int16, and the cell's scale is a power of two. Weights are symmetric.

    The bias is in units of the input's scale times the weights', or with "norm" in 1/1024 of that input's scale.

    It takes an `Lstm` and its `named` input infos. `from_input`, `from_state`, `to_hidden` and `to_projected` are the
    `fixed_point.Multiplier`s of its products. `cell_bound`, `unprojected_bound` and `hidden_bound` are the least and
    greatest stored values, `cell_bits` the cell's bits of fraction, `units` its width, and `unprojected` the info of
    the hidden values before any projection.
    """

    def __init__(self, layer: LstmFields, infos: dict[str, TensorInfo]) -> None:
        self.layer, self.infos = layer, infos
        self.units = infos["weights"].sizes[0] // 4
        self.cell_bits = _fraction_bits(infos["cell"])
        self.unprojected = layer.unprojected or infos["hidden"]
        gate_scales = layer.norm_scales if "norm" in infos else (2.0**-GATE_BITS,) * 4
        self._gate_scales = np.repeat(np.array(gate_scales, np.float32), self.units)
        self.from_input = self._rescaling("weights", infos["x"], self._gate_scales)
        self.from_state = self._rescaling("recurrent", infos["hidden"], self._gate_scales)
        self.to_hidden = Multiplier.of(np.float32(min(2.0**-30 / self.unprojected.scale, 2.0**29)))
        state_scale = np.array(infos["hidden"].scale, np.float32)
        self.to_projected = (
            self._rescaling("projection", self.unprojected, state_scale) if "projection" in infos else None
        )
        self.cell_bound = _bound(layer.cell_clip, infos["cell"])
        self.unprojected_bound = _bound(None, self.unprojected)
        self.hidden_bound = _bound(layer.projection_clip, infos["hidden"])

    @staticmethod
    def check(layer: LstmFields, infos: dict[str, TensorInfo]) -> None:
        for role, info in infos.items():
            zero_points = info.quantization.zero_point if info.quantization else (0,)
            scaled = role.endswith("bias") or (info.quantization and not info.quantization.axis)
            if role in ("hidden", "cell"):
                scaled = scaled and len(zero_points) == 1
            if info.dtype.name not in _TYPES[role] or not scaled or (role not in ("x", "hidden") and any(zero_points)):
                raise ArmliteError(f"in integers, its {role!r} input cannot be {info}")
        require(9 <= _fraction_bits(infos["cell"]) <= 30, "the cell's scale must be a power of two, 2**-30 to 2**-9")
        require(layer.has_usual_activations, "in integers, the activations must be logistic and tanh")
        require("norm" not in infos or len(layer.norm_scales) == 4, "layer normalisation needs a scale for each gate")
        inner = layer.unprojected or infos["hidden"]
        require(inner.quantization and inner.dtype == infos["hidden"].dtype, f"the hidden values cannot be {inner}")

    def stepper(self, arrays: dict[str, Array]) -> Callable[[Array, Array, Array], Sequence[Array]]:
        layer, logistic = self.layer, fixed_point.logistic_table()
        matrices = {role: arrays[role].T.astype(np.float64) for role in ("weights", "recurrent")}
        bias = 0 if "norm" in arrays else arrays["bias"]

        def gate(index: int, sums: Array, cell: Array) -> Array:
            rows = slice(index * self.units, (index + 1) * self.units)
            total = sums[:, rows]
            if "peepholes" in arrays and index != 2:
                total = saturate(total + self._peephole(min(index, 2), rows, arrays["peepholes"], cell))
            if "norm" in arrays:
                total = self._normalised(total, rows, arrays["norm"][rows], arrays["bias"][rows])
            return (fixed_point.tanh_table(GATE_BITS) if index == 2 else logistic)[total].astype(np.int64)

        def step(x: Array, hidden: Array, cell: Array) -> list[Array]:
            cell = cell.astype(np.int64)
            sums = saturate(self.from_input(_product(x, self.infos["x"], matrices["weights"]) + bias))
            sums = saturate(sums + self.from_state(_product(hidden, self.infos["hidden"], matrices["recurrent"])))
            admit, keep, candidate = (gate(index, sums, cell) for index in range(3))
            admit = ONE - keep if layer.coupled == "input" else admit
            keep = ONE - admit if layer.coupled == "forget" else keep
            cell = shift_right(keep * cell, 15) + shift_right(admit * candidate, 30 - self.cell_bits)
            cell = np.clip(cell, *self.cell_bound)
            squashed = gate(3, sums, cell) * fixed_point.tanh_table(self.cell_bits)[cell]
            hidden = np.clip(self.to_hidden(squashed) + self.unprojected.zero_point, *self.unprojected_bound)
            return [self._projected(hidden, arrays) if "projection" in arrays else hidden, cell]

        return step

    def _scales(self, role: str) -> Array:
        info = self.infos[role]
        return np.broadcast_to(numerics.parameters(info)[0].ravel(), info.sizes[:1])

    def _rescaling(self, role: str, source: TensorInfo, target: Array, rows: slice = slice(None)) -> Multiplier:
        with np.errstate(all="ignore"):
            return Multiplier.of(self._scales(role)[rows] * np.float32(source.scale) / target)

    def _peephole(self, which: int, rows: slice, weights: Array, cell: Array) -> Array:
        own = slice(which * self.units, (which + 1) * self.units)
        return self._rescaling("peepholes", self.infos["cell"], self._gate_scales[rows], own)(weights[own] * cell)

    def _normalised(self, gate: Array, rows: slice, weights: Array, bias: Array) -> Array:
        """The mean and the normalised values carry 10 bits of fraction."""
        scales = self._scales("norm")[rows].astype(np.float64)
        mean = _truncated(gate.sum(axis=1, keepdims=True) << 10, self.units)
        variance = _truncated((gate * gate).sum(axis=1, keepdims=True) * (2**20 // self.units) - mean * mean, 2**20)
        variance = np.where(variance < 1, np.clip(10000 * scales[0], 1, 2**31).astype(np.int64), variance)
        scaled = Multiplier.of(1 / np.sqrt(variance))((gate << 10) - mean) * weights + bias
        return saturate(Multiplier.of(scales * 2**GATE_BITS)(shift_right(scaled, 10)))

    def _projected(self, hidden: Array, arrays: dict[str, Array]) -> Array:
        assert self.to_projected
        sums = _product(hidden, self.unprojected, arrays["projection"].T) + arrays.get("projection_bias", 0)
        return np.asarray(np.clip(self.to_projected(sums) + self.infos["hidden"].zero_point, *self.hidden_bound))


def _fraction_bits(info: TensorInfo) -> int:
    bits = -math.log2(info.scale)
    return round(bits) if abs(bits - round(bits)) < 1e-3 else 0


def _bound(clip: float | None, info: TensorInfo) -> tuple[int, int]:
    """The least and the greatest stored value. A clip applies to stored values, whatever the zero point."""
    limits = np.iinfo(info.dtype)
    steps = int(np.float32(min((clip or 0) / info.scale, limits.max)))
    return (-steps, steps) if steps else (limits.min, limits.max)


def _product(rows: Array, info: TensorInfo, matrix: Array) -> Array:
    return np.asarray(numerics.centred(rows, info).astype(np.float64) @ matrix).astype(np.int64)


def _truncated(x: Array, divisor: int) -> Array:
    return np.asarray(np.sign(x) * (np.abs(x) // divisor))
