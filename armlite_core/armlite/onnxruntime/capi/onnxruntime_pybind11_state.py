"""What ONNX Runtime's native module has."""

# ruff: noqa: F401, F403

from armlite.onnxruntime.environment import *
from armlite.onnxruntime.errors import *
from armlite.onnxruntime.options import *
from armlite.onnxruntime.ports import ModelMetadata, NodeArg
from armlite.onnxruntime.providers import get_all_providers, get_available_providers
from armlite.onnxruntime.values import OrtDevice, OrtValue
