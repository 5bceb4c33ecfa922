"""armlite runs TFLite, Circle and ONNX models on backends that plugins provide."""

from typing import TYPE_CHECKING

from armlite._limits import limits
from armlite._locks import import_whole
from armlite.errors import ArmliteError, ArmliteWarning

if TYPE_CHECKING:
    from armlite import layers
    from armlite.backends.discovery import available_backends
    from armlite.compiled.compiler import compile
    from armlite.compiled.model import CompiledModel, load_compiled
    from armlite.exporter import save
    from armlite.importers import load
    from armlite.network import Network
    from armlite.quantizer import quantize
    from armlite.runtime.model import Model, optimize
    from armlite.tensor import Quantization, Tensor, TensorInfo

__version__ = "0.1.0"

__all__ = [
    "ArmliteError",
    "ArmliteWarning",
    "CompiledModel",
    "Model",
    "Network",
    "Quantization",
    "Tensor",
    "TensorInfo",
    "available_backends",
    "compile",
    "layers",
    "limits",
    "load",
    "load_compiled",
    "optimize",
    "quantize",
    "save",
]

# Each is imported on first use, as running a compiled file needs hardly any of them.
_HOMES = {
    "CompiledModel": "compiled.model",
    "Model": "runtime.model",
    "Network": "network",
    "Quantization": "tensor",
    "Tensor": "tensor",
    "TensorInfo": "tensor",
    "available_backends": "backends.discovery",
    "compile": "compiled.compiler",
    "load": "importers",
    "load_compiled": "compiled.model",
    "optimize": "runtime.model",
    "quantize": "quantizer",
    "save": "exporter",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("backends", "layers"):
            return import_whole(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_whole(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
