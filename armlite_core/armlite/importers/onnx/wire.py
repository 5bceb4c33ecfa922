"""Parsing a model without its weights. Protobuf would copy those twice on the way to NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.message import DecodeError, Message

from armlite.errors import ArmliteError
from armlite.importers.onnx.messages import pb

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Stored:
    """A tensor, whose raw data may still be a part of the file's bytes."""

    proto: pb.TensorProto
    raw_data: memoryview | None = None


def parse(data: bytes) -> tuple[pb.ModelProto, list[Stored]]:
    """The model without the initializers of its main graph, and those."""
    initializers = []
    try:
        rest, graphs = _take(memoryview(data), pb.ModelProto.GRAPH_FIELD_NUMBER)
        model = pb.ModelProto.FromString(rest)
        for graph in graphs:
            rest, tensors = _take(graph, pb.GraphProto.INITIALIZER_FIELD_NUMBER)
            model.graph.MergeFromString(rest)
            for tensor in tensors:
                rest, raw_data = _take(tensor, pb.TensorProto.RAW_DATA_FIELD_NUMBER)
                initializers.append(Stored(pb.TensorProto.FromString(rest), raw_data[-1] if raw_data else None))
    except (DecodeError, IndexError, KeyError):
        raise ArmliteError("the ONNX file is damaged or cut short; download or export it again") from None
    return model, initializers


def external_files(data: bytes) -> list[str]:
    """The locations of a model's external data."""
    model, initializers = parse(data)
    tensors = [*(stored.proto for stored in initializers), *_tensors_in(model)]
    entries = [
        entry for each in tensors if each.data_location == pb.TensorProto.EXTERNAL for entry in each.external_data
    ]
    return sorted({str(entry.value) for entry in entries if entry.key == "location"})


def _tensors_in(message: Message) -> Iterator[pb.TensorProto]:
    if message.DESCRIPTOR is pb.TensorProto.DESCRIPTOR:
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(part)


def _take(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without one of its length-delimited fields, and that field's values."""
    kept, taken, position, kept_from = [], [], 0, 0
    while position < len(message):
        start = position
        key, position = _varint(message, position)
        if key & 7 == _VARINT:
            _, position = _varint(message, position)
            continue
        size, position = (
            _varint(message, position) if key & 7 == _LENGTH_DELIMITED else (_FIXED_SIZES[key & 7], position)
        )
        position += size
        if position > len(message):
            raise DecodeError
        if key == number << 3 | _LENGTH_DELIMITED:
            kept.append(message[kept_from:start])
            taken.append(message[position - size : position])
            kept_from = position
    return b"".join([*kept, message[kept_from:]]), taken


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = message[position + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError
