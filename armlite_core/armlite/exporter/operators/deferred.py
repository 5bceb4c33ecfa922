"""Operators of an ONNX file that wait for their shapes. They are written as they came, in the file's opset."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from armlite import layers
from armlite.exporter.scope import Call, Results, writes
from armlite.exporter.values import END, OPSET, NoForm, Value, cast, moved, node, nodes, reshaped, since, sliced
from armlite.importers.onnx.node import Node

Inputs = Sequence[Value | None]

_CONVERSIONS: dict[str, Callable[[Value, Value], Value]] = {
    "Clip": lambda x, value: reshaped(cast(value, x.dtype), ()),
    "Pad": lambda x, value: cast(value, x.dtype) if value.dtype.kind == "f" else value,
    "GatherND": lambda _, value: cast(value, np.int64),
    "TopK": lambda _, value: reshaped(value, (1,)),
}
"""For the inputs after the first, where other opsets give them in other types or as attributes."""
_CHANGED_IN = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "Resize": 11, "OneHot": 11, "GroupNormalization": 21}
_GREW_UNTIL = {"QuantizeLinear": 23, "DequantizeLinear": 23, "GroupNormalization": 21, "Attention": 24}
"""These gained types or meanings after the opset that files get by default."""
_SELDOM_RUN = (("layout", 1), ("reduction", "mean"))
"""ONNX Runtime lacks these, so the operator is lowered first."""
_RENAMED = {"Scatter": "ScatterElements"}
_CHECKS = ("armlite.WithLength", "armlite.SameLength", "armlite.OneForEach")
"""Steps of the importer's own that give their first input."""


@writes(layers.Deferred)
def deferred(call: Call, op: layers.Deferred, *present: Value) -> Results:
    source = op.operator
    if not isinstance(source, Node) or any(source.attributes.get(name) == value for name, value in _SELDOM_RUN):
        raise NoForm("it cannot be written while its sizes are open")
    given = iter(present)
    inputs = [next(given) if is_given else None for is_given in source.given]
    if source.kind.startswith("armlite."):
        return _own_step(call, source, inputs, present[0])
    if source.opset < _CHANGED_IN.get(source.kind, 0) or source.kind == "Upsample":
        return _as_it_was(source, *present)
    kind, attributes = _RENAMED.get(source.kind, source.kind), dict(source.attributes)
    if convert := _CONVERSIONS.get(kind):
        inputs[1:] = [value and convert(present[0], value) for value in inputs[1:]]
    if kind == "ScatterND":
        inputs[1] = cast(present[1], np.int64)
    if kind == "DFT" and source.opset < 20 and not inputs[2]:
        inputs[2] = node("Identity", np.array(1, np.int64))
    if kind == "RoiAlign" and source.opset < 16:
        attributes["coordinate_transformation_mode"] = "output_half_pixel"
    if kind == "GridSample" and "mode" in attributes:
        attributes["mode"] = attributes["mode"].removeprefix("bi")
    if kind == "Split" and not any(inputs[1:]):
        attributes["num_outputs"] = source.outputs
    if attributes.pop("widened", 0):
        for value in filter(None, (inputs[0], inputs[3])):
            value.nibbles = True
    types = [present[0].dtype if each.dtype.kind == "c" else each.dtype for each in call.layer.outputs]
    results = nodes(kind, inputs, types, **attributes)
    since(_opset_for(source, kind, set(attributes), results[0]), results[0])
    return results


def _opset_for(source: Node, kind: str, attributes: set[str], result: Value) -> int:
    """The oldest one that has the operator as it is used."""
    if "." in kind or kind == "SimplifiedLayerNormalization":
        return OPSET
    assert result.node
    newest = onnx.defs.onnx_opset_version()
    for opset in range(max(min(source.opset, _GREW_UNTIL.get(kind, 0)), OPSET), newest + 1):
        if onnx.defs.has(kind, opset):
            schema = onnx.defs.get_schema(kind, opset)
            has_all = attributes <= set(schema.attributes) and len(result.node.inputs) <= schema.max_input
            if has_all and not schema.deprecated:
                return opset
    raise NoForm("today's ONNX does not have the operator in this form")


def _as_it_was(source: Node, x: Value, *others: Value) -> Value:
    """For operators whose meaning has changed."""
    kind, attributes = source.kind, source.attributes
    if kind in ("Softmax", "LogSoftmax", "Hardmax"):
        if (axis := attributes.get("axis", 1)) == -1:
            return node(kind, x, axis=-1)
        return node("Reshape", node(kind, node("Flatten", x, axis=axis), axis=1), node("Shape", x), allowzero=1)
    if kind not in ("Resize", "Upsample"):
        raise NoForm("it cannot be written while its sizes are open")
    scales, mode = cast(others[0], np.float32), attributes.get("mode", "nearest").removeprefix("bi")
    steps = [(scales, "floor")]
    if kind == "Resize" and mode == "nearest" and (scales.array is None or (scales.array < 1).any()):
        steps = [(node("Min", scales, 1), "ceil"), (node("Max", scales, 1), "floor")]
    for factors, rounding in steps:
        x = node(
            "Resize", x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
        )
    return x


def _own_step(call: Call, source: Node, inputs: Inputs, x: Value) -> Value:
    attributes = source.attributes
    if source.kind in _CHECKS:
        return x
    if source.kind == "armlite.Scalar":
        return reshaped(x, ())
    if source.kind == "armlite.FinalState":
        time = node("Gather", node("Shape", inputs[1]), [attributes["time_axis"]])
        return node("Where", node("Greater", reshaped(inputs[2] or time, (-1, 1)), 0), x, 0)
    if source.kind == "armlite.Orient" and (call.x.ranked or attributes["source"] == attributes["target"]):
        x = sliced(x, attributes["source"], -1, -END, -1) if attributes["reverse"] else x
        return moved(x, call.x.rank, attributes["source"], attributes["target"]) if call.x.ranked else x
    raise NoForm("it cannot be written while its sizes are open")
