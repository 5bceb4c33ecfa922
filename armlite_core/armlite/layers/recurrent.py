"""Layers that walk along a sequence. Each runs in one direction, takes its starting state and gives its final one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Literal, TypeVar

import numpy as np

from armlite._limits import STEP_OPERATIONS
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, require
from armlite.frozen import Frozen
from armlite.frozen.fields import Within
from armlite.layers import numerics
from armlite.layers.checks import common_size, require_indices, require_rank
from armlite.layers.recurrent_integer import IntegerLstm
from armlite.layers.unary import Unary, UnaryOp
from armlite.layers.weighted import quantize_dynamically
from armlite.sizes import greatest
from armlite.tensor import Array, Shape, TensorInfo

Item = TypeVar("Item")
Bound = Annotated[float, Within(gt=0)] | None
Turn = Callable[..., Sequence[Array]]
"""From one time step of the input and the states to the new states."""


class Activation(Frozen):
    """An `op` of `Unary`, or `alpha * x + beta`, `alpha * tanh(beta * x)` or `x if x > alpha else 0`."""

    op: UnaryOp | Literal["affine", "scaled_tanh", "thresholded_relu"]
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, x: Array) -> Array:
        if self.op == "affine":
            return np.asarray(self.alpha * x + self.beta)
        if self.op == "scaled_tanh":
            return np.asarray(self.alpha * np.tanh(self.beta * x))
        if self.op == "thresholded_relu":
            return np.where(x > self.alpha, x, 0)
        info = TensorInfo(x.shape, x.dtype)
        return Unary(op=self.op, alpha=self.alpha, beta=self.beta).evaluate([x], [info], [info])[0]


class Recurrent(Descriptor):
    """The inputs are those in `roles`, then those that `extras` names, in that order.

    - "x" is `[batch, time, inputs]`, or `[time, batch, inputs]` with `time_major`.
    - "weights" is `[gates * units, inputs]`, "recurrent" `[gates * units, outputs]` and "bias" `[gates * units]`.
    - "hidden" is `[batch, outputs]`, the state before the first step.
    - "lengths" is `[batch]`. Past its length a sequence keeps its state and gives zeros.

    The outputs are the hidden state after each step, laid out as "x" is, and then the final states. A float32 layer
    may have 8-bit matrices: each row that meets one is quantised as `dynamic` says, as in `FullyConnected`.
    """

    arity = (5, 11)
    per_channel_inputs = tuple(range(1, 11))
    gates: ClassVar[int]
    roles: ClassVar[tuple[str, ...]] = ("x", "weights", "recurrent", "bias", "hidden")

    extras: tuple[str, ...] = ()
    time_major: bool = False
    reverse: bool = False
    """Walk from the end. The outputs keep their places."""
    clip: Bound = None
    """Bounds what each gate's activation is applied to."""
    dynamic: Literal["symmetric", "asymmetric"] = "symmetric"

    def named(self, inputs: Sequence[Item]) -> dict[str, Item]:
        """The inputs by role."""
        return dict(zip(self.roles + self.extras, inputs))

    def shapes(self, units: int, width: int | None, batch: int | None) -> dict[str, Shape]:
        """The shape for each role but "x" and "weights". `width` is that of the hidden state."""
        rows = self.gates * units
        return {"recurrent": (rows, units), "bias": (rows,), "hidden": (batch, units), "lengths": (batch,)}

    def stepper(self, arrays: dict[str, Array], infos: dict[str, TensorInfo]) -> Turn:
        raise NotImplementedError

    def infer(self, inputs: Infos) -> Infos:
        infos = self.named(inputs)
        require(len(inputs) == len(infos) == len(self.roles + self.extras), f"takes {self.roles + self.extras}")
        x, weights = infos["x"], infos["weights"]
        require_rank(x, 3)
        require_rank(weights, 2, "the weights")
        require_rank(infos["recurrent"], 2, "the recurrent weights")
        common_size(x.shape[2], weights.shape[1], "the last sizes of the input and of the weights")
        units, left_over = divmod(int(weights.sizes[0]), self.gates)
        require(weights.size > 0 and not left_over, f"weights of {weights} do not make {self.gates} gates")
        batch, width = x.shape[1 if self.time_major else 0], infos["recurrent"].sizes[1]
        shapes = self.shapes(units, width, batch)
        require(width > 0, "the hidden state is empty")
        for role, info in list(infos.items())[2:]:
            require(role in shapes, f"has no input called {role!r}")
            if not info.admits(shapes[role]):
                raise ArmliteError(f"its {role!r} input must have the shape {shapes[role]}, not {info}")
        if "lengths" in infos:
            require_indices(infos.pop("lengths"), "the lengths")
        self.check_types(infos)
        states = [infos[role].with_shape(shapes[role]) for role in self.roles[4:]]
        return [states[0].with_shape((*x.shape[:2], width)), *states]

    def check_types(self, infos: dict[str, TensorInfo]) -> None:
        x = infos["x"]
        require(x.dtype.kind == "f", f"the input must be float, not {x}")
        for role, info in infos.items():
            hybrid = role in ("weights", "recurrent", "projection") and x.dtype == np.float32 and numerics.is_8bit(info)
            if not (info.dtype == x.dtype or (hybrid and info.quantization and not info.quantization.axis)):
                raise ArmliteError(f"its {role!r} input of {info} does not suit an input of {x}")

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        infos = self.named(inputs)
        values = {role: a.astype(np.float32) if a.dtype == np.float16 else a for role, a in self.named(arrays).items()}
        step = self.stepper(values, infos)
        states = [values[role] for role in self.roles[4:]]
        x = values["x"] if self.time_major else values["x"].swapaxes(0, 1)
        lengths = values.get("lengths", np.full(x.shape[1], len(x)))
        require(((lengths >= 0) & (lengths <= len(x))).all(), f"a sequence length is not within 0 to {len(x)}")
        y = np.full((*x.shape[:2], outputs[0].sizes[2]), outputs[0].zero_point, outputs[0].dtype)
        for time in range(len(x) if y.size else 0)[:: -1 if self.reverse else 1]:
            running = time < lengths
            states = [np.where(running[:, None], new, old) for new, old in zip(step(x[time], *states), states)]
            y[time, running] = states[0][running]
        finals = [state.astype(info.dtype) for state, info in zip(states, outputs[1:])]
        return [y if self.time_major else y.swapaxes(0, 1), *finals]

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        matrices = [info for role, info in self.named(inputs).items() if role in ("weights", "recurrent", "projection")]
        return inputs[0].sizes[0] * inputs[0].sizes[1] * sum(info.size for info in matrices)

    def operations(self, inputs: Infos, outputs: Infos) -> int:
        steps = inputs[0].sizes[0 if self.time_major else 1]
        return greatest(self.macs(inputs, outputs), steps * 8 * self.gates * STEP_OPERATIONS)

    def product(self, matrix: Array, info: TensorInfo) -> Callable[[Array], Array]:
        """The function `rows @ matrix.T`."""
        if not info.quantization:
            return lambda rows: rows @ matrix.T
        centred = numerics.centred(matrix, info).astype(np.float64).T
        scales = numerics.parameters(info)[0].ravel()

        def hybrid(rows: Array) -> Array:
            steps, scale = quantize_dynamically(rows, (1,), self.dynamic)
            return np.asarray((steps @ centred).astype(np.float32) * (scale * scales))

        return hybrid

    def products(self, arrays: dict[str, Array], infos: dict[str, TensorInfo]) -> list[Callable[[Array], Array]]:
        return [self.product(arrays[role], infos[role]) for role in ("weights", "recurrent")]


def _bounded(x: Array, bound: float | None) -> Array:
    return x if bound is None else np.clip(x, -bound, bound)


class Rnn(Recurrent):
    """`hidden = activation(x @ weights.T + hidden @ recurrent.T + bias)`."""

    gates = 1

    activation: Activation = Activation(op="tanh")

    def stepper(self, arrays: dict[str, Array], infos: dict[str, TensorInfo]) -> Turn:
        from_input, from_state = self.products(arrays, infos)
        return lambda x, h: [self.activation(_bounded(from_input(x) + arrays["bias"] + from_state(h), self.clip))]


class Gru(Recurrent):
    """The gates are update `z`, reset `r` and candidate `n`, in that order; `hidden = (1 - z) * n + z * hidden`.

    The extra "recurrent_bias", `[3 * units]`, is added to the recurrent product. The candidate's product is taken of
    `r * hidden` or, with `linear_before_reset`, of `hidden` and then multiplied by `r` with its bias.
    """

    gates = 3

    gate_activation: Activation = Activation(op="logistic")
    activation: Activation = Activation(op="tanh")
    linear_before_reset: bool = False

    def shapes(self, units: int, width: int | None, batch: int | None) -> dict[str, Shape]:
        return super().shapes(units, width, batch) | {"recurrent_bias": (3 * units,)}

    def stepper(self, arrays: dict[str, Array], infos: dict[str, TensorInfo]) -> Turn:
        from_input, from_state = self.products(arrays, infos)

        def recurrent(h: Array) -> list[Array]:
            return np.split(from_state(h) + arrays.get("recurrent_bias", 0), 3, axis=1)

        def step(x: Array, h: Array) -> list[Array]:
            fed = np.split(from_input(x) + arrays["bias"], 3, axis=1)
            back = recurrent(h)
            update, reset = (self.gate_activation(_bounded(fed[gate] + back[gate], self.clip)) for gate in (0, 1))
            memory = reset * back[2] if self.linear_before_reset else recurrent(reset * h)[2]
            return [(1 - update) * self.activation(_bounded(fed[2] + memory, self.clip)) + update * h]

        return step


class Lstm(Recurrent):
    """The gates are input, forget, cell and output, in that order. "cell", `[batch, units]`, is a second state.

    The extras are "peepholes", `[3 * units]` for the input, forget and output gates; "norm", `[4 * units]`, which
    scales each gate after a layer normalisation and before the bias; "projection", `[outputs, units]`; and
    "projection_bias", `[outputs]`. With a quantised "x", `IntegerLstm` gives the arithmetic.
    """

    gates = 4
    roles = (*Recurrent.roles, "cell")

    gate_activation: Activation = Activation(op="logistic")
    activation: Activation = Activation(op="tanh")
    """Of the cell gate."""
    output_activation: Activation = Activation(op="tanh")
    coupled: Literal["input", "forget"] | None = None
    """The gate that is one minus the other of the two. Its own weights are ignored."""
    cell_clip: Bound = None
    projection_clip: Bound = None
    norm_scales: tuple[Annotated[float, Within(gt=0, allow_inf_nan=False)], ...] = ()
    """In integers, the scale of each gate before its normalisation."""
    unprojected: TensorInfo | None = None
    """In integers, the type and quantisation of the hidden values before any projection; by default the state's."""

    def shapes(self, units: int, width: int | None, batch: int | None) -> dict[str, Shape]:
        shapes = super().shapes(units, width, batch) | {
            "cell": (batch, units),
            "peepholes": (3 * units,),
            "norm": (4 * units,),
        }
        if "projection" in self.extras:
            shapes |= {"recurrent": (4 * units, width), "hidden": (batch, width)}
            shapes |= {"projection": (width, units), "projection_bias": (width,)}
        return shapes

    def check_types(self, infos: dict[str, TensorInfo]) -> None:
        IntegerLstm.check(self, infos) if infos["x"].quantization else super().check_types(infos)

    @property
    def has_usual_activations(self) -> bool:
        """Whether the gates use the logistic function, and the rest tanh."""
        ops = (self.gate_activation.op, self.activation.op, self.output_activation.op)
        return ops == ("logistic", "tanh", "tanh") and self.clip is None

    def stepper(self, arrays: dict[str, Array], infos: dict[str, TensorInfo]) -> Turn:
        if infos["x"].quantization:
            return IntegerLstm(self, infos).stepper(arrays)
        from_input, from_state = self.products(arrays, infos)
        project = self.product(arrays["projection"], infos["projection"]) if "projection" in arrays else None
        biases = np.split(arrays["bias"], 4)
        peepholes = dict(zip((0, 1, 3), np.split(arrays["peepholes"], 3))) if "peepholes" in arrays else {}

        def gate(index: int, sums: list[Array], cell: Array) -> Array:
            total = sums[index] + peepholes[index] * cell if index in peepholes else sums[index]
            if "norm" in arrays:
                spread = np.sqrt(total.var(axis=1, keepdims=True) + 1e-8)
                total = (total - total.mean(axis=1, keepdims=True)) / spread * np.split(arrays["norm"], 4)[index]
            return (self.activation if index == 2 else self.gate_activation)(_bounded(total + biases[index], self.clip))

        def step(x: Array, hidden: Array, cell: Array) -> list[Array]:
            sums = np.split(from_input(x) + from_state(hidden), 4, axis=1)
            admit, keep, candidate = (gate(index, sums, cell) for index in range(3))
            admit, keep = (
                1 - keep if self.coupled == "input" else admit,
                1 - admit if self.coupled == "forget" else keep,
            )
            cell = _bounded(keep * cell + admit * candidate, self.cell_clip)
            hidden = gate(3, sums, cell) * self.output_activation(cell)
            if project:
                hidden = _bounded(project(hidden) + arrays.get("projection_bias", 0), self.projection_clip)
            return [hidden, cell]

        return step
