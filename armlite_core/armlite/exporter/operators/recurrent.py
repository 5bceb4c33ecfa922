"""Recurrent layers: as ONNX's own operator where that can say it all, and otherwise as a `Scan` over the steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from armlite import layers
from armlite.exporter.operators.arithmetic import activated
from armlite.exporter.operators.weighted import hybrid_product
from armlite.exporter.scope import Call, Results, writes
from armlite.exporter.values import (
    Body,
    Value,
    cast,
    clamped,
    constant,
    count_to,
    in_floats,
    joined,
    node,
    nodes,
    quantized,
    size_along,
    transposed,
    unsqueezed,
)
from armlite.layers import Activation, Gru, Lstm, Recurrent, Rnn, numerics
from armlite.tensor import TensorInfo

_ACTIVATIONS = {
    "logistic": "Sigmoid", "tanh": "Tanh", "softplus": "Softplus", "softsign": "Softsign", "clamp": "Relu",
    "elu": "Elu", "leaky_relu": "LeakyRelu", "thresholded_relu": "ThresholdedRelu", "hard_sigmoid": "HardSigmoid",
    "affine": "Affine", "scaled_tanh": "ScaledTanh",
}  # fmt: skip
_WITH_BETA = ("hard_sigmoid", "affine", "scaled_tanh")
_WITH_ALPHA = (*_WITH_BETA, "elu", "leaky_relu", "thresholded_relu")
_SWAP = (1, 0, 2)


@writes(Rnn, Gru, Lstm)
def recurrent(call: Call, op: Rnn | Gru | Lstm, *inputs: Value) -> Results:
    if _is_standard(call, op):
        results = _in_one_node(op, op.named(call.reals(inputs)), call.y.shape[2])
        return [call.stored(result, index) for index, result in enumerate(results)]
    return call.kept(inputs, lambda *stored: _Steps(call, op, op.named(stored), op.named(call.inputs)).scanned())


def _activations(op: Recurrent) -> list[Activation]:
    return [getattr(op, name) for name in ("gate_activation", "activation", "output_activation") if hasattr(op, name)]


def _is_standard(call: Call, op: Recurrent) -> bool:
    if any(info.quantization or info.dtype == np.float64 for info in call.inputs):
        return False
    if isinstance(op, Lstm) and (op.cell_clip or op.coupled == "input" or {"norm", "projection"} & set(op.extras)):
        return False
    return all(
        each.op in _ACTIVATIONS and (each.op != "clamp" or (each.alpha, each.beta) == (0, np.inf))
        for each in _activations(op)
    )


def _parts(x: Value, count: int, axis: int = 0) -> Sequence[Value]:
    if x.array is not None:
        return [constant(part, name=x.name) for part in np.split(x.array, count, axis)]
    return nodes("Split", [x], [x.dtype] * count, axis=axis, num_outputs=count)


def _end_to_end(parts: Sequence[Value]) -> Value:
    """With an axis in front for the one direction."""
    arrays = [part.array for part in parts if part.array is not None]
    whole = constant(np.concatenate(arrays), name=parts[0].name) if len(arrays) == len(parts) else joined(parts, 0)
    return unsqueezed(whole, 0)


def _in_one_node(op: Rnn | Gru | Lstm, values: dict[str, Value], units: int | None) -> list[Value]:
    def gates(role: str, order: Sequence[int] = (0, 3, 1, 2) if isinstance(op, Lstm) else (0,)) -> list[Value]:
        parts = _parts(values[role], len(order)) if len(order) > 1 else [values[role]]
        return [parts[gate] for gate in order]

    x, bias, lengths = values["x"], values["bias"], values.get("lengths")
    zeros = bias * 0 if bias.array is None else constant(np.zeros_like(bias.array))
    starts = [values[role] for role in op.roles[4:]]
    inputs = [
        x if op.time_major else transposed(x, _SWAP),
        _end_to_end(gates("weights")),
        _end_to_end(gates("recurrent")),
        _end_to_end([*gates("bias"), values.get("recurrent_bias", zeros)]),
        lengths and cast(lengths, np.int32),
        *(unsqueezed(start, 0) for start in starts),
        _end_to_end(gates("peepholes", (0, 2, 1))) if "peepholes" in values else None,
    ]
    functions = _activations(op)
    y, *finals = nodes(
        type(op).__name__.upper(),
        inputs,
        [x.dtype] * (1 + len(starts)),
        hidden_size=units,
        direction="reverse" if op.reverse else None,
        clip=op.clip,
        activations=[_ACTIVATIONS[each.op] for each in functions],
        activation_alpha=[each.alpha for each in functions if each.op in _WITH_ALPHA] or None,
        activation_beta=[each.beta for each in functions if each.op in _WITH_BETA] or None,
        linear_before_reset=int(op.linear_before_reset) if isinstance(op, Gru) else None,
        input_forget=1 if isinstance(op, Lstm) and op.coupled else None,
    )
    y, finals = node("Squeeze", y, [1]), [node("Squeeze", final, [0]) for final in finals]
    if lengths:  # ONNX ends an empty sequence in zeros
        has_run = unsqueezed(node("Greater", lengths, 0), 1)
        finals = [node("Where", has_run, final, start) for final, start in zip(finals, starts)]
    return [y if op.time_major else transposed(y, _SWAP), *finals]


def _bounded(x: Value, bound: float | None) -> Value:
    return x if bound is None else clamped(x, (-bound, bound))


@dataclass
class _Steps:
    """The layer's arithmetic on real numbers. In integers, its states are rounded after each step."""

    call: Call
    op: Rnn | Gru | Lstm
    stored: dict[str, Value]
    infos: dict[str, TensorInfo]

    def scanned(self) -> list[Value]:
        op, x = self.op, self._real("x")
        x = x if op.time_major else transposed(x, _SWAP)
        starts = [self._real(role) for role in op.roles[4:]]
        sequences, step = [self._product("weights")(x)], self._stepper()
        if lengths := self.stored.get("lengths"):
            times = unsqueezed(count_to(size_along(x, 0)), 1, 2)
            sequences.append(node("Less", times, unsqueezed(cast(lengths, np.int64), 1)))
        body = Body()
        old = [body.input(start.dtype) for start in starts]
        fed, *is_running = (body.input(sequence.dtype) for sequence in sequences)
        new = step(fed, *old)
        for now, before in zip([*new, new[0]], [*old, 0]):
            body.output(node("Where", is_running[0], now, before) if is_running else now)  # type: ignore[arg-type]
        *finals, y = nodes(
            "Scan",
            [*starts, *sequences],
            [x.dtype] * (len(starts) + 1),
            body=body,
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(op.reverse)] * len(sequences),
            scan_output_directions=[int(op.reverse)],
        )
        results = [y if op.time_major else transposed(y, _SWAP), *finals]
        return [self.call.stored(result, index) for index, result in enumerate(results)]

    def _real(self, role: str) -> Value:
        value, info = self.stored[role], self.infos[role]
        if role.endswith("bias") and value.dtype.kind == "i":
            return cast(value, np.float32) * self._bias_units(role)
        return cast(in_floats(value, info), np.float64 if value.dtype == np.float64 else np.float32)

    def _bias_units(self, role: str) -> np.typing.NDArray[np.float32]:
        if role == "projection_bias":
            matrix, factor = "projection", self._unprojected.scale
        else:
            matrix, factor = ("norm", 1 / 1024) if "norm" in self.infos else ("weights", self.infos["x"].scale)
        return numerics.parameters(self.infos[matrix])[0].ravel() * np.float32(factor)

    @property
    def _unprojected(self) -> TensorInfo:
        return getattr(self.op, "unprojected", None) or self.infos["hidden"]

    def _product(self, role: str) -> Callable[[Value], Value]:
        if self.infos[role].quantization and not self.infos["x"].quantization:
            return lambda rows: hybrid_product(rows, self.stored[role], self.infos[role], self.op.dynamic)
        matrix = transposed(self._real(role), (1, 0))
        return lambda rows: node("MatMul", rows, matrix)

    def _stepper(self) -> Callable[..., list[Value]]:
        """From the input's product and the states to the new states."""
        op, bias, from_state = self.op, self._real("bias"), self._product("recurrent")
        if isinstance(op, Rnn):
            return lambda fed, hidden: [activated(op.activation, _bounded(fed + bias + from_state(hidden), op.clip))]
        if isinstance(op, Lstm):
            return self._lstm_stepper(op, _parts(bias, 4), from_state)
        more = self._real("recurrent_bias") if "recurrent_bias" in self.stored else 0

        def step(fed: Value, hidden: Value) -> list[Value]:
            own, back = _parts(fed + bias, 3, 1), _parts(from_state(hidden) + more, 3, 1)
            update, reset = (activated(op.gate_activation, _bounded(own[n] + back[n], op.clip)) for n in (0, 1))
            memory = reset * back[2] if op.linear_before_reset else _parts(from_state(reset * hidden) + more, 3, 1)[2]
            return [(1 - update) * activated(op.activation, _bounded(own[2] + memory, op.clip)) + update * hidden]

        return step

    def _lstm_stepper(
        self, op: layers.Lstm, biases: Sequence[Value], from_state: Callable[[Value], Value]
    ) -> Callable[..., list[Value]]:
        peepholes = dict(zip((0, 1, 3), _parts(self._real("peepholes"), 3))) if "peepholes" in op.extras else {}
        norms = _parts(self._real("norm"), 4) if "norm" in op.extras else None
        project = self._product("projection") if "projection" in op.extras else None
        shift = self._real("projection_bias") if "projection_bias" in op.extras else 0

        def gate(index: int, sums: Sequence[Value], cell: Value) -> Value:
            total = sums[index] + peepholes[index] * cell if index in peepholes else sums[index]
            if norms:
                total = node("LayerNormalization", total, norms[index], epsilon=1e-8)
            return activated(
                op.activation if index == 2 else op.gate_activation, _bounded(total + biases[index], op.clip)
            )

        def step(fed: Value, hidden: Value, cell: Value) -> list[Value]:
            sums = _parts(fed + from_state(hidden), 4, 1)
            admit, keep, candidate = (gate(index, sums, cell) for index in range(3))
            admit, keep = 1 - keep if op.coupled == "input" else admit, 1 - admit if op.coupled == "forget" else keep
            cell = _rounded(_bounded(keep * cell + admit * candidate, op.cell_clip), self.infos["cell"])
            hidden = _rounded(gate(3, sums, cell) * activated(op.output_activation, cell), self._unprojected)
            if project:
                hidden = _rounded(_bounded(project(hidden) + shift, op.projection_clip), self.infos["hidden"])
            return [hidden, cell]

        return step


def _rounded(x: Value, info: TensorInfo) -> Value:
    return in_floats(quantized(x, info), info) if info.quantization else x
