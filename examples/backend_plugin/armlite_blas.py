"""A complete armlite backend: float dense layers through BLAS, and 8-bit activations by table.

Neither kernel depends on a size, so both opt in to open sizes, and are made once for all input shapes.
"""

from collections.abc import Callable

import numpy as np

from armlite import layers
from armlite.backends import Array, Backend, Layer, LayerRegistry, hookimpl

kernels = LayerRegistry()


class BlasBackend(Backend):
    name = "blas"
    contract = 1
    layers = kernels


@hookimpl
def armlite_backends(register: Callable[[type[Backend]], None]) -> None:
    register(BlasBackend)


def check_weights(layer: Layer) -> str | None:
    weights = layer.inputs[1]
    if weights.value is None or weights.dtype != np.float32:
        return "the weights must be float32 constants"
    return None


@kernels.register(layers.FullyConnected, dtypes=["float32"], check=check_weights, open_sizes=True)
def fully_connected(layer: Layer) -> Callable[..., Array]:
    assert isinstance(layer.descriptor, layers.FullyConnected)
    low, high = layer.descriptor.clamp
    packed = np.ascontiguousarray(layer.inputs[1].contents.T)  # once, when the model is optimised

    def run(x: Array, weights: Array, bias: Array | float = 0.0) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(np.clip(x @ packed + bias, low, high))

    return run


def check_quantised(layer: Layer) -> str | None:
    return None if layer.inputs[0].info.quantization else "the input must be quantised"


@kernels.register(layers.Unary, dtypes=["int8", "uint8"], check=check_quantised, open_sizes=True)
def activation(layer: Layer) -> Callable[..., Array]:
    assert isinstance(layer.descriptor, layers.Unary)
    table = layer.descriptor.table(layer.inputs[0].info, layer.outputs[0].info)
    return lambda x: table[x.view(np.uint8)]
