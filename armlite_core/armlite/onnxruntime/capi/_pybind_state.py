"""Another name for the native module."""

from armlite.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
