"""The importer's compact tables against the published schemas."""

import importlib
import inspect
import re
from unittest import mock

import pytest
from ai_edge_litert import schema_py_generated as tflite

from armlite.importers.tflite import schema
from armlite.importers.tflite.flatbuffer import fields

CODES = {"Bool": "?", "Int8": "b", "Uint8": "B", "Uint16": "H", "Int32": "i", "Uint32": "I", "Int64": "q"}
CODES |= {"Uint64": "Q", "Float32": "f"}


def circle(name):
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def numbers(enumeration):
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


def published(table):
    name = table.removeprefix("Circle")
    module = tflite if hasattr(tflite, table) else circle(name)
    found = {}
    for function in (function for function in vars(module) if function.startswith(f"{name}Add")):
        getattr(module, function)(builder := mock.Mock(), 0)
        ((method, (slot, _, default), _),) = builder.method_calls
        field = function.removeprefix(f"{name}Add")
        kind = CODES.get(re.sub("^Prepend|Slot$", "", method))
        if items := getattr(getattr(module, name), f"{field}AsNumpy", None):
            kind = "[" + CODES[re.search(r"(\w+)Flags, o\)", inspect.getsource(items))[1]]
        found[field.lower()] = slot, kind, default
    return found


@pytest.mark.parametrize("table", schema.TABLES)
def test_fields(table):
    theirs = published(table)
    for name, field in fields(table).items():
        if (table, name) != ("SubGraph", "data_format"):  # Circle has since deprecated it
            is_numeric = field.type.lstrip("[") in CODES.values()
            assert (field.slot, field.type if is_numeric else None, field.default) == theirs[name.replace("_", "")]


def test_numbers():
    assert numbers(tflite.BuiltinOperator).items() >= schema.BUILTINS.items()
    assert numbers(circle("BuiltinOperator").BuiltinOperator).items() >= schema.CIRCLE_BUILTINS.items()
    for ours, theirs in (schema.TYPES, tflite.TensorType), (schema.CIRCLE_TYPES, circle("TensorType").TensorType):
        assert numbers(theirs).items() >= {number: name.upper() for number, name in ours.items()}.items()
    options = {number: f"{name}Options" for name, (number, _) in schema.OPTIONS.items()}
    assert numbers(circle("BuiltinOptions").BuiltinOptions).items() >= options.items()
    assert numbers(tflite.BuiltinOptions).items() >= {n: name for n, name in options.items() if n < 200}.items()
