"""Parsing a model without its weights. Protobuf would copy those twice on the way to NumPy."""

from __future__ import annotations

import os
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from armlite.errors import ArmliteError
from armlite.importers.onnx.messages import pb
from armlite.storage import FileSpan

Span = memoryview | FileSpan
LeftOut = dict[bytes, Span]
"""The data of large tensors, by the random tokens that stand in their `raw_data`."""

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LARGE_BYTES = 16 << 10
_DEEPEST = 32
"""What is nested deeper is left to protobuf, which has a limit of its own."""


def parse(data: bytes | Span) -> tuple[pb.ModelProto, LeftOut]:
    left_out: LeftOut = {}
    try:
        span = memoryview(data) if isinstance(data, bytes) else data
        return pb.ModelProto.FromString(_slimmed(span, pb.ModelProto.DESCRIPTOR, left_out, 0)), left_out
    except DecodeError:
        raise ArmliteError("the ONNX file is damaged or cut short; download or export it again") from None


def external_files(data: bytes) -> list[str]:
    """The locations of a model's external data."""
    entries = [entry for each in external_tensors(parse(data)[0]) for entry in each.external_data]
    return sorted({str(entry.value) for entry in entries if entry.key == "location"})


def external_tensors(model: pb.ModelProto) -> Iterator[pb.TensorProto]:
    return (tensor for tensor in _tensors_in(model) if tensor.data_location == pb.TensorProto.EXTERNAL)


def _tensors_in(message: Message) -> Iterator[pb.TensorProto]:
    if message.DESCRIPTOR is pb.TensorProto.DESCRIPTOR:
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(part)


def _slimmed(message: Span, kind: Descriptor, left_out: LeftOut, depth: int) -> bytes:
    """The message, with a token for the data of each large tensor in it: an initializer, or part of a node."""
    if len(message) < _LARGE_BYTES or depth > _DEEPEST:
        return bytes(message)
    kept: list[bytes] = []
    kept_from = 0
    for number, start, value, end in _large_fields(message):
        field = kind.fields_by_number.get(number)
        if field and field.message_type:
            slim = _slimmed(value, field.message_type, left_out, depth + 1)
        elif kind is pb.TensorProto.DESCRIPTOR and _is_plain_data(number, message[:start], message[end:]):
            number, slim = pb.TensorProto.RAW_DATA_FIELD_NUMBER, os.urandom(16)
            left_out[slim] = value
        else:
            continue
        kept += bytes(message[kept_from:start]), _encoded(number << 3 | _LENGTH_DELIMITED), _encoded(len(slim)), slim
        kept_from = end
    return b"".join([*kept, bytes(message[kept_from:])])


def _is_plain_data(number: int, before: Span, after: Span) -> bool:
    """Whether a tensor's field is its raw data, or all its floats, which are then the same bytes."""
    if number != pb.TensorProto.FLOAT_DATA_FIELD_NUMBER or len(before) + len(after) >= _LARGE_BYTES:
        return bool(number == pb.TensorProto.RAW_DATA_FIELD_NUMBER)
    rest = pb.TensorProto.FromString(bytes(before) + bytes(after))
    return rest.data_type == pb.TensorProto.FLOAT and not rest.float_data and not rest.HasField("raw_data")


def _large_fields(message: Span) -> Iterator[tuple[int, int, Span, int]]:
    """The number, start, value and end of each."""
    end, length = 0, len(message)
    while (start := end) < length:
        head = bytes(message[start : start + 20])
        key, used = _varint(head, 0)
        if key & 7 in _FIXED_SIZES:
            size = _FIXED_SIZES[key & 7]
        elif key & 7 in (_VARINT, _LENGTH_DELIMITED):
            number, used = _varint(head, used)
            size = 0 if key & 7 == _VARINT else number
        else:
            raise DecodeError
        end = start + used + size
        if end > length or key >> 32:
            raise DecodeError
        if size >= _LARGE_BYTES:
            yield key >> 3, start, message[end - size : end], end


def _varint(head: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(head[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
