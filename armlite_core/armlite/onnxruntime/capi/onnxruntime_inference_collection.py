"""Where ONNX Runtime defines its Python classes."""

from armlite.onnxruntime.binding import IOBinding
from armlite.onnxruntime.session import InferenceSession
from armlite.onnxruntime.values import OrtDevice, OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
