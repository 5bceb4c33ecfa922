"""Gives a model embedded metadata, as TFLite's own writer lays it out."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite

from support.tflite.writer import pack


def described_input(mean, std):
    return {4: [{0: 1, 1: {0: np.float32(mean), 1: np.float32(std)}}]}


def described_output(role, *label_files, kind=2):
    return {0: role, 6: [{0: name, 2: kind} for name in label_files]}


def description(inputs=(), outputs=(), name="", about="", version="", author="", license=""):
    builder = flatbuffers.Builder(256)
    root = {0: name, 1: about, 2: version, 3: [{2: list(inputs), 3: list(outputs)}], 4: author, 5: license}
    builder.Finish(_built(builder, root), b"M001")
    return bytes(builder.Output())


def with_metadata(model, described=None, files=None, compression=zipfile.ZIP_STORED):
    """The bytes of a `ModelT` with a `description`, and with files by name packed after it."""
    if described is not None:
        model.buffers.append(tflite.BufferT())
        model.buffers[-1].data = np.frombuffer(described, np.uint8)
        model.metadata = [tflite.MetadataT()]
        model.metadata[0].name, model.metadata[0].buffer = "TFLITE_METADATA", len(model.buffers) - 1
    data = io.BytesIO(pack(model))
    if files:
        with zipfile.ZipFile(data, "a", compression) as archive:
            for name, contents in files.items():
                archive.writestr(name, contents)
    return data.getvalue()


def _built(builder, value):
    """A dict is a table by slot, in which a number is a byte."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_built(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    offsets = {slot: _built(builder, field) for slot, field in value.items() if not isinstance(field, int)}
    builder.StartObject(max(value, default=0) + 1)
    for slot, field in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            builder.PrependUint8Slot(slot, field, 0)
    return builder.EndObject()
