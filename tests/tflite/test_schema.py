"""The importer's compact tables against the published schemas."""

import importlib
import inspect
import pkgutil
import re
from unittest import mock

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite

import armlite
from armlite.importers.tflite import operators, schema, survey
from armlite.importers.tflite.flatbuffer import fields
from support.tflite.writer import Graph, Op, given, result, write

CODES = {"Bool": "?", "Int8": "b", "Uint8": "B", "Uint16": "H", "Int32": "i", "Uint32": "I", "Int64": "q"}
CODES |= {"Uint64": "Q", "Float32": "f"}


def circle(name):
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def numbers(enumeration):
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


def published(module, name):
    """The slot, type and default of each field of a table."""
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


def published_tables():
    in_circle = pkgutil.iter_modules(importlib.import_module("circle_schema.v0_10.circle").__path__)
    for prefix, module, name in [
        *(("", tflite, name) for name in vars(tflite)),
        *(("Circle", circle(found.name), found.name) for found in in_circle),
    ]:
        if hasattr(module, f"{name}Start"):
            yield prefix, name, published(module, name)


# Tables that are never opened, with their fields.
UNREAD = {
    # The operator's tensors say the same.
    "ArgMaxOptions": "output_type",
    "ArgMinOptions": "output_type",
    "CastOptions": "in_data_type out_data_type",
    "ShapeOptions": "out_type",
    "SplitOptions": "num_splits",
    "SplitVOptions": "num_splits",
    "UniqueOptions": "idx_out_type",
    # No bearing on results.
    "SparseToDenseOptions": "validate_indices",
}
# Tables that only a refused tensor or operator leads to.
REFUSED_TENSORS = (
    "CustomQuantization MultiAxisQuantization MXQuantization VariantSubType ExternalBuffer ExternalBufferGroup"
)
IMPORTED = {kind.replace("_", "").lower() for kind in (*operators.BUILTIN_RULES, *survey.STRUCTURAL)}
BUILTINS = {kind.replace("_", "").lower() for kind in (*schema.BUILTINS.values(), *schema.CIRCLE_BUILTINS.values())}
RENAMED = {"adjointlhs": "adjx", "adjointrhs": "adjy"}  # by Circle


def test_every_published_field_is_read_or_known_not_to_matter():
    seen = set()
    for prefix, name, theirs in published_tables():
        table = prefix + name if prefix + name in schema.TABLES else name
        seen.add(table)
        if table in schema.TABLES:
            listed = [re.split("[:=]", field)[0].strip("-").replace("_", "") for field in schema.TABLES[table].split()]
            read = {field.replace("_", ""): layout for field, layout in fields(table).items()}
            for field, (slot, kind, default) in theirs.items():
                field = RENAMED.get(field, field)
                assert listed[slot : slot + 1] == [field], f"nobody has looked at {prefix}{name}.{field}"
                if ours := read.get(field):
                    assert (ours.type if ours.type.lstrip("[") in CODES.values() else None, ours.default) == (
                        kind,
                        default,
                    )
        elif name not in REFUSED_TENSORS.split() and name.lower().removesuffix("options") not in BUILTINS - IMPORTED:
            assert list(theirs) == UNREAD.get(name, "").replace("_", "").split(), f"nobody has looked at {prefix}{name}"
    assert seen >= schema.TABLES.keys()


def test_numbers():
    assert numbers(tflite.BuiltinOperator) == schema.BUILTINS
    assert numbers(circle("BuiltinOperator").BuiltinOperator).items() >= schema.CIRCLE_BUILTINS.items()
    for ours, theirs in (schema.TYPES, tflite.TensorType), (schema.CIRCLE_TYPES, circle("TensorType").TensorType):
        assert numbers(theirs).items() >= {number: name.upper() for number, name in ours.items()}.items()
    assert numbers(tflite.QuantizationDetails) == {0: "NONE"} | schema.DETAILS
    assert numbers(circle("QuantizationDetails").QuantizationDetails) == {0: "NONE"} | schema.CIRCLE_DETAILS
    options = {number: f"{name}Options" for name, (number, _) in schema.OPTIONS.items()}
    second = {n - schema.SECOND_UNION: options.pop(n) for n in list(options) if n > schema.SECOND_UNION}
    assert numbers(tflite.BuiltinOptions2).items() >= second.items()
    assert numbers(circle("BuiltinOptions").BuiltinOptions).items() >= options.items()
    assert numbers(tflite.BuiltinOptions).items() >= {n: name for n, name in options.items() if n < 200}.items()


def test_a_field_from_a_later_schema_is_refused(monkeypatch):
    def start(builder):
        builder.StartObject(2)
        builder.PrependInt32Slot(1, 7, 0)

    monkeypatch.setattr(tflite, "SoftmaxOptionsStart", start)
    data = write(Graph.around(Op("SOFTMAX", [given(np.ones((1, 3), np.float32))], [result()], beta=1.0)))
    with pytest.raises(armlite.ArmliteError, match="field number 1 of SoftmaxOptions"):
        armlite.load(data)
