"""armlite runs TFLite, Circle and ONNX models on backends that plugins provide."""

from armlite import layers
from armlite._limits import limits
from armlite.backends.discovery import available_backends
from armlite.errors import ArmliteError, ArmliteWarning
from armlite.importers import load
from armlite.network import Network
from armlite.runtime.model import Model, optimize
from armlite.tensor import Quantization, Tensor, TensorInfo

__version__ = "0.1.0"

__all__ = [
    "ArmliteError",
    "ArmliteWarning",
    "Model",
    "Network",
    "Quantization",
    "Tensor",
    "TensorInfo",
    "available_backends",
    "layers",
    "limits",
    "load",
    "optimize",
]
