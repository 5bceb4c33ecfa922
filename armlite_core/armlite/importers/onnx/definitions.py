"""What the onnx package knows about operators, chiefly those that it defines as functions of others.

The package is slow to import, and most models never get here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from armlite.errors import ArmliteError
from armlite.importers.onnx.dtypes import Unsupported, type_code
from armlite.importers.onnx.messages import pb
from armlite.importers.onnx.records import Record
from armlite.tensor import Tensor


def is_unchanged(record: Record, opset: int) -> bool:
    """Whether the operator means in this opset what it means in its own."""
    own, other = _schema(record.kind, record.opset), _schema(record.kind, opset)
    return bool(own and other and own.since_version == other.since_version)


def function_schema(record: Record) -> Any:
    """The operator's schema if that defines it as a function, and otherwise `None`."""
    schema = _schema(record.kind, record.opset)
    if not (schema and (schema.has_function or schema.has_context_dependent_function)):
        return None
    for name, value in record.attributes.items():
        if name not in schema.attributes:
            raise Unsupported(f"{record.kind} with the attribute {name!r}")
        if not isinstance(value, int | float | str | tuple) or value == ():
            raise Unsupported(f"the operator {record.kind}")
    return schema


def defaults(schema: Any) -> dict[str, pb.AttributeProto]:
    return {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}


def function(schema: Any, record: Record, inputs: Sequence[Tensor | None]) -> pb.FunctionProto:
    """The definition, which may depend on the attributes and on the types of the inputs."""
    import onnx
    from onnx.shape_inference import InferenceError

    dependent = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    version = max((version for version in versions if version <= record.opset), default=min(versions))
    node = onnx.helper.make_node(record.kind, record.inputs, record.outputs, **record.attributes)
    types = [_type(tensor).SerializeToString() for tensor in inputs]
    try:
        if dependent:
            data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        else:
            data = schema.get_function_with_opset_version(version)
    except (RuntimeError, ValueError, IndexError, onnx.checker.ValidationError, InferenceError) as error:
        raise ArmliteError(f"the onnx package refuses it: {str(error)!r:.200}") from None
    definition: pb.FunctionProto = pb.FunctionProto.FromString(data)
    if not definition.node:
        raise ArmliteError("armlite does not support it with these attributes and inputs; passing shapes= may help")
    return definition


def _schema(kind: str, opset: int) -> Any:
    import onnx

    try:
        return onnx.defs.get_schema(kind, max(opset, 0))
    except onnx.defs.SchemaError:
        return None


def _type(tensor: Tensor | None) -> pb.TypeProto:
    from onnx import helper

    if tensor is None:
        return pb.TypeProto()
    return helper.make_tensor_type_proto(type_code(tensor.dtype), tensor.shape if tensor.info.ranked else None)
