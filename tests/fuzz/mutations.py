"""Ways to damage a model: in its bytes, or in its structure so that it still parses."""

import copy
import functools
import math
import pickle
import struct

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as tflite

from support.tflite.writer import pack

HOSTILE_TEXT = 'evil\x1b[2J\x9b"; } @llvm.trap() /* \n#pragma \u202e\0evil'

_SMALL = (0, 0, 1, 1, -1, -1, 2, 3, 4, 5, 7, 8, 9, -2, -5, 16, 33, 127, 255)
_LARGE = (
    256,
    1000,
    30000,
    65536,
    1 << 20,
    1 << 30,
    (1 << 31) - 1,
    -(1 << 31),
    1 << 32,
    1 << 62,
    (1 << 63) - 1,
    -(1 << 63),
)
_FLOATS = (0.0, -0.0, -1.0, 0.5, 2.0, 1e-45, 1e-35, 1e-9, 1e9, 3e38, -3e38, math.inf, -math.inf, math.nan)
_WORDS = (
    "",
    "constant",
    "edge",
    "nearest",
    "linear",
    "VALID",
    "SAME_LOWER",
    "reverse",
    "max",
    "...i,i->",
    HOSTILE_TEXT,
)
_UNREAD = {"version", "description", "debugMetadataIndex", "customOptionsFormat", "doc_string", "producer_name"}
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def mutate(data, rng):
    restructure = _restructure_tflite if data[4:8] == b"TFL3" else _restructure_onnx if data[:1] == b"\x08" else None
    if restructure is None or rng.random() < 0.25:
        return _damage_bytes(data, rng)
    while True:
        try:
            return restructure(data, rng, rng.choice((1, 1, 1, 2, 2, 4)))
        except (TypeError, ValueError, OverflowError, AttributeError, AssertionError, struct.error):
            continue  # the format cannot hold that value


def hostile_integer(rng, old=0):
    return rng.choice((*_SMALL, old + 1, old - 1, old * 2, -old) if rng.random() < 0.7 else _LARGE)


def _damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 8))):
        at, roll = rng.randrange(len(data) or 1), rng.random()
        if roll < 0.6:
            data[at : at + 1] = [rng.choice((0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256), rng.randrange(16)))]
        elif roll < 0.85:
            data[at & ~3 : (at & ~3) + 4] = (hostile_integer(rng) % 2**32).to_bytes(4, "little")
        elif roll < 0.95:
            source = rng.randrange(len(data) or 1)
            data[at : at + rng.choice((0, 4, 8))] = data[source : source + rng.choice((0, 4, 8))]
        else:
            del data[at:]
    return bytes(data)


def _other(old, rng, words=()):
    """Another value of the same kind."""
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return hostile_integer(rng, old)
    if isinstance(old, float):
        return rng.choice(_FLOATS)
    word = rng.choice(words if words and rng.random() < 0.8 else _WORDS)
    return word.encode() if isinstance(old, bytes) else word


def _change_list(items, rng, words=()):
    """Change, drop, repeat or swap items."""
    if not items:
        return
    at, other, roll = rng.randrange(len(items)), rng.randrange(len(items)), rng.random()
    plain = isinstance(items[at], int | float | str | bytes)
    if plain and roll < 0.7:
        items[at] = _other(items[at], rng, words)
    elif roll < 0.8 or (not plain and roll < 0.85):
        del items[at : rng.choice((at + 1, at + 1, len(items)))]
    elif roll < 0.95:
        items.insert(other, copy.deepcopy(items[at]))
    else:
        items.reverse()


def _change_contents(raw, rng):
    """Change one number among a constant's bytes, or their length."""
    raw = bytearray(raw)
    if len(raw) < 4 or rng.random() < 0.15:
        return bytes(rng.choice((raw[:-1], raw[: len(raw) // 2], raw * 2, b"", raw + b"\x80")))
    at = rng.randrange(len(raw) // 4) * 4
    number = struct.pack("<f", rng.choice(_FLOATS)) if rng.random() < 0.2 else struct.pack("<q", hostile_integer(rng))
    width = min(
        len(number), 8 if at % 8 == 0 and raw[at + 4 : at + 8] in (b"\0" * 4, b"\xff" * 4) and rng.random() < 0.5 else 4
    )
    raw[at : at + width] = number[:width]
    return bytes(raw)


@functools.cache
def _pickled(data):
    return pickle.dumps(tflite.ModelT.InitFromPackedBuf(data))


def _attributes(table):
    """Every field of the table and of those inside it, as the table and the field's name."""
    for name, value in vars(table).items():
        if hasattr(value, "Pack"):
            yield from _attributes(value)
        elif isinstance(value, list) and value and hasattr(value[0], "Pack"):
            for inner in value:
                yield from _attributes(inner)
        if value is not None and name not in _UNREAD:
            # What steers kernels is worth more than the flags and offsets that every table has.
            steers = name in ("shape", "data", "scale", "inputs") or type(table).__name__.endswith("OptionsT")
            yield from [(table, name)] * (6 if steers else 1)


def _restructure_tflite(data, rng, changes):
    model = pickle.loads(_pickled(data))
    for _ in range(changes):
        roll, tensors = rng.random(), [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors]
        if roll < 0.12:  # shapes that still agree get further
            old = rng.choice([int(size) for tensor in tensors for size in tensor.shape] or [1])
            new = hostile_integer(rng, old)
            for tensor in (tensor for tensor in tensors if not tensor.buffer or new < old):
                tensor.shape = [new if size == old else int(size) for size in tensor.shape]
        elif roll < 0.18 and tensors:
            old, new = rng.choice(tensors).type, rng.randrange(20)
            for tensor in (tensor for tensor in tensors if tensor.type == old):
                tensor.type = new
        elif roll < 0.24 and model.operatorCodes:
            code = rng.choice(model.operatorCodes)
            code.builtinCode, code.deprecatedBuiltinCode = rng.randrange(210), 0
        elif roll < 0.28 and tensors:  # a constant becomes an input, so that its operator is lowered at run time
            main = model.subgraphs[0]
            for index in [index for index, tensor in enumerate(main.tensors) if tensor.buffer][-1:]:
                main.inputs, main.tensors[index].buffer = [*main.inputs, index], 0
        else:
            _change_attribute(*rng.choice(list(_attributes(model))), rng)
    return pack(model)


def _change_attribute(table, name, rng):
    value = getattr(table, name)
    if name in ("data", "customOptions"):
        value = np.frombuffer(_change_contents(bytes(value), rng), np.uint8)
    elif isinstance(value, list | np.ndarray):
        value = value.tolist() if isinstance(value, np.ndarray) else value
        _change_list(value, rng)
    else:
        value = None if hasattr(value, "Pack") else _other(value, rng)
    setattr(table, name, value)


def _fields(message):
    for field, value in message.ListFields():
        inner = [value] if hasattr(value, "ListFields") else value if field.message_type else []
        for one in inner:
            yield from _fields(one)
        if field.name not in _UNREAD:
            steers = field.name in ("dims", "dim_value", "ints", "i", "f", "s") or field.name.endswith("_data")
            yield from [(message, field.name)] * (8 if steers else 1)


def _restructure_onnx(data, rng, changes):
    model = onnx.ModelProto.FromString(data)
    names = [name for node in model.graph.node for name in (*node.input, *node.output)]
    for _ in range(changes):
        fields, roll = list(_fields(model)), rng.random()
        if roll < 0.15:
            alike = rng.choice((("dim_value",), ("dim_value",), ("elem_type",), ("elem_type", "data_type")))
            places = [(message, name) for message, name in fields if name in alike]
            old = getattr(*rng.choice(places)) if places else 0
            new = hostile_integer(rng, old) if "dim_value" in alike else rng.randrange(25)
            for place in (place for place in places if getattr(*place) == old):
                setattr(*place, new)
        elif roll < 0.2 and model.opset_import:
            model.opset_import[0].version = rng.randrange(6, 26)
        elif fields:
            _change_field(*rng.choice(fields), rng, names)
    return model.SerializeToString()


def _change_field(message, name, rng, names):
    value = getattr(message, name)
    if name == "raw_data":
        message.raw_data = _change_contents(value, rng)
    elif hasattr(value, "ListFields") or rng.random() < 0.05:
        message.ClearField(name)
    elif isinstance(value, int | float | str | bytes):
        setattr(message, name, _other(value, rng, {"op_type": _OPERATORS, "name": names}.get(name, ())))
    else:
        _change_list(value, rng, names)
