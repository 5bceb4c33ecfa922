"""The operators that Circle adds to TFLite's."""

from __future__ import annotations

from armlite import layers
from armlite.errors import require
from armlite.importers.tflite.lowering import TANH, Call, lowers
from armlite.tensor import Tensor

_GPT_NEOX = 0


@lowers("INSTANCE_NORM", options="InstanceNorm")
def instance_norm(call: Call) -> Tensor:
    """Pictures have their channels last, but a tensor of rank 3 is `[batch, channels, length]`."""
    x, scale, offset = call[0], call.real(call[1]), call.real(call[2])
    require(x.info.rank in (3, 4), f"the input must have rank 3 or 4, not {x.info}")
    if x.info.rank == 3:
        scale, offset = call.reshape(scale, (-1, 1)), call.reshape(offset, (-1, 1))
    descriptor = layers.Normalize(
        op="layer", axes=(1, 2) if x.info.rank == 4 else (2,), epsilon=call.options["epsilon"]
    )
    return call.activate(call.finish(descriptor, x, scale, offset))


@lowers("RMS_NORM", options="RmsNorm")
def rms_norm(call: Call) -> Tensor:
    affine = [call.real(tensor) for tensor in call.all_inputs()[1:]]
    return call.finish(layers.Normalize(op="rms", epsilon=call.options["epsilon"]), call[0], *affine)


@lowers("ROPE", options="RoPE")
def rope(call: Call) -> Tensor:
    """Rotates each value in the first half of the last axis with its partner in the second."""
    require(call.options["mode"] == _GPT_NEOX, "only the GPT_NEOX mode is supported")
    x, sines, cosines = (call.real(call[index]) for index in range(3))
    first, second = call.graph.apply_all(layers.Split(axis=-1, parts=2), x)
    turned = call.apply(layers.Concat(axis=-1), call.apply(layers.Unary(op="neg"), second), first)
    return call.stored(call.binary("add", call.binary("mul", x, cosines), call.binary("mul", turned, sines)))


@lowers("GRU", options="GRU")
def gru(call: Call) -> Tensor:
    """Keras's GRU. As in ONE, time is the first axis whatever the options say, and the state is not written back."""
    activation = call.options["fused_activation_function"]
    require(activation in (0, TANH), f"the fused_activation_function number {activation} is not supported here")
    x, recurrent, weights, state = call[0], call[1], call[3], call[5]
    zeros = call.apply(layers.Broadcast(shape=weights.info.sizes[:1]), call.constant(0, x.dtype))
    recurrent_bias, bias = call.optional(2) or zeros, call.optional(4) or zeros
    descriptor = layers.Gru(time_major=True, linear_before_reset=True, extras=("recurrent_bias",))
    y, final = call.graph.apply_all(descriptor, x, weights, recurrent, bias, state, recurrent_bias)
    return y if call.options["return_sequences"] else call.reshape(final, (1, *final.shape))
