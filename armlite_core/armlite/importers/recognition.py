"""Telling files apart by their content, and saying what one is when it is no model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

_CONVERT = "convert it to TFLite or ONNX first"
_PYTORCH = "is a PyTorch checkpoint; export the model with torch.onnx.export first"
_KERAS = f"is a Keras model; {_CONVERT}"
_SAVED_MODEL = f"is a TensorFlow SavedModel or frozen graph; {_CONVERT}"

# Patterns for the start of a file, with what to say of a file that matches.
_FOREIGN = {
    rb"\Z": "is empty; download or export the model again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model itself; fetch that with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|body|\?xml|!--)": (
        "is an HTML or XML page, not a model; download the raw file instead of the page that shows it"
    ),
    rb"\x80[\x02-\x05]": _PYTORCH,
    rb"\x89HDF": f"is a Keras (HDF5) model; {_CONVERT}",
    rb".{4}\0{4}\{\s*\"": "is a safetensors file, which holds weights and no graph; use a TFLite or ONNX export",
    rb"\x89ARMLITE": (
        "is a compiled file, which holds machine code; if you trust it, open it with armlite.load_compiled, "
        "or give a command its path, which must end in .armlite"
    ),
    rb"GGUF": "is a GGUF file; use a TFLite or ONNX export of the model",
    rb".{4}ORTM": "is in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"\x08\x01\x12[\x80-\xff]+.\x0a|\x0a.{1,3}\x0a.{1,80}\x12.(Placeholder|Const)": _SAVED_MODEL,
    rb"\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd|.{257}ustar": "is a compressed file or an archive; unpack it first",
    rb"\xff\xd8\xff|\x89PNG|GIF8": "is a picture, not a model; check the order of the arguments",
    rb"\x93NUMPY": "is a NumPy array, not a model; check the order of the arguments",
}


def file_format(data: bytes) -> Literal["tflite", "onnx", "zip"] | None:
    """What can read the data. "tflite" covers Circle."""
    if data[4:8] in (b"TFL3", b"CIR0"):
        return "tflite"
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    # ONNX has no magic number: it starts with the tag of its IR version or, failing that, its producer or graph.
    return "onnx" if data.startswith((b"\x08", b"\x12", b"\x3a")) and not _known_foreign(data) else None


def foreign_file(data: bytes) -> str:
    """The rest of a sentence that says what the data is, and what to do."""
    if known := _known_foreign(data):
        return known
    if len(data) < 8:
        return f"is truncated, with only {len(data)} bytes; download it again"
    return "is not a TFLite, Circle or ONNX model"


def foreign_package(names: Sequence[str]) -> str:
    """The same for a zip archive or a folder with these members."""
    leaves = {name.rpartition("/")[2] for name in names}
    if "data.pkl" in leaves:
        return _PYTORCH
    if "model.weights.h5" in leaves:
        return _KERAS
    if "saved_model.pb" in leaves:
        return _SAVED_MODEL
    if models := sorted(name for name in names if name.endswith((".tflite", ".circle", ".onnx"))):
        return f"is no nnpackage, as it has no metadata/MANIFEST; load a model in it by itself, such as {models[0]!r}"
    return "is no nnpackage, as it has no metadata/MANIFEST; pass a model file"


def _known_foreign(data: bytes) -> str | None:
    head = data[:1024]
    return next((verdict for pattern, verdict in _FOREIGN.items() if re.match(pattern, head, re.DOTALL)), None)
