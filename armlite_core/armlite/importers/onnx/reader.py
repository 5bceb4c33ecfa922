"""From the protobuf to plain records, noting on the way everything that armlite does not support."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from armlite._limits import limits
from armlite.backends import discovery
from armlite.errors import ArmliteError, printable, require
from armlite.importers import metadata
from armlite.importers.onnx import definitions, saved, wire
from armlite.importers.onnx.control.operators import CONTROL_FLOW
from armlite.importers.onnx.control.sequences import SEQUENCES
from armlite.importers.onnx.dtypes import Unsupported, numpy_type
from armlite.importers.onnx.messages import pb
from armlite.importers.onnx.operators import OPERATORS
from armlite.importers.onnx.records import Body, Record, running_order
from armlite.importers.onnx.registry import NEWEST_OPSET, OLDEST_OPSET
from armlite.importers.onnx.tensors import Tensors
from armlite.tensor import Array, Tensor, TensorInfo

_NIBBLES = (pb.TensorProto.INT4, pb.TensorProto.UINT4)
_BLOCK_GATHER = "com.microsoft.GatherBlockQuantized"
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@dataclass(frozen=True)
class _Context:
    """What a node inherits from the model, and from the function call that it is part of."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0


class Reader:
    def __init__(self, data: bytes | wire.Span, folder: Path | None) -> None:
        self._model, left_out = wire.parse(data)
        self._tensors = Tensors(folder, left_out, wire.external_tensors(self._model))
        self._functions = {(_kind(f.domain, f.name), getattr(f, "overload", "")): f for f in self._model.functions}
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._nodes = 0

    def read(self) -> Body:
        require(self._model.graph.output, "the ONNX model has no outputs; the file is damaged or cut short")
        body = self._graph(self._model.graph, _Context(_opsets(self._model.opset_import)))
        self._report()
        notes = (_text(entry.value) for entry in self._model.graph.metadata_props if entry.key == saved.KEY)
        body.notes = saved.Notes.from_text(next(notes, ""))
        body.metadata = body.notes.metadata | _metadata(self._model)
        for port in (*self._model.graph.output, *self._model.graph.input):
            dims = port.type.tensor_type.shape.dim
            body.axis_names[_text(port.name)] = tuple(_text(dim.dim_param) or None for dim in dims)
        if self._model.ir_version >= 4:  # before that, every weight had to be listed among the inputs
            for port in self._model.graph.input:
                with contextlib.suppress(Unsupported):
                    if port.name not in body.inputs and (info := _declared(port.type)):
                        body.optional.append(_text(port.name))
                        body.declared[_text(port.name)] = info
        # A tool may have cut the file since it was saved.
        pairs = body.notes.states.items()
        body.notes.states = {a: b for a, b in pairs if a in body.inputs + body.optional and b in body.outputs}
        body.optional = [name for name in body.optional if name not in body.notes.states]
        return body

    def _graph(self, graph: pb.GraphProto, context: _Context) -> Body:
        body = self._body([_text(v.name) for v in graph.input], [_text(v.name) for v in graph.output], graph, context)
        stored: dict[str, pb.TensorProto | pb.SparseTensorProto] = {_text(t.name): t for t in graph.initializer}
        stored |= {_text(each.values.name): each for each in graph.sparse_initializer}
        body.inputs = [name for name in body.inputs if name not in stored]
        read_as_is = {*body.outputs, *(name for record in body.records for name in record.captured)}
        for record in body.records:
            table = stored.get(record.inputs[0]) if record.kind == _BLOCK_GATHER and record.inputs else None
            if isinstance(table, pb.TensorProto) and table.data_type in _NIBBLES:
                record.attributes["widened"] = 1
            elif not record.kind.endswith("DequantizeLinear"):
                read_as_is.update(record.inputs)
        for name in dict.fromkeys(body.captured):
            if name in stored:
                with self._noting(f"tensor {name!r}"):
                    body.constants[name] = self._constant(stored[name], only_dequantised=name not in read_as_is)
        custom = {name for record in body.records if record.custom for name in record.outputs}
        for port in (*graph.input, *graph.output, *(port for port in graph.value_info if port.name in custom)):
            if context.depth and port.type.HasField("sequence_type"):
                continue
            if port.name not in stored and port.name not in body.declared:
                with self._noting(f"tensor {port.name!r}"):
                    if info := _declared(port.type):
                        body.declared[port.name] = info
        return body

    def _constant(self, stored: pb.TensorProto | pb.SparseTensorProto, only_dequantised: bool) -> Array:
        if isinstance(stored, pb.SparseTensorProto):
            return self._tensors.sparse(stored)
        if only_dequantised and stored.data_type in _NIBBLES:
            return self._tensors.nibbles(stored)
        return self._tensors.dense(stored)

    def _body(
        self, inputs: list[str], outputs: list[str], source: pb.GraphProto | pb.FunctionProto, context: _Context
    ) -> Body:
        limits.check("subgraph_depth", context.depth, "the nesting of subgraphs and functions")
        self._nodes += len(source.node) + 1
        limits.check("layers", self._nodes, "the model")
        records = running_order([self._record(node, context) for node in source.node], outputs)
        for record in records:
            if record.problem:
                self._problems[record.problem].append(f"node {record.name!r}")
        return Body(inputs, outputs, records)

    def _record(self, node: pb.NodeProto, context: _Context) -> Record:
        inputs, outputs = list(map(_text, node.input)), list(map(_text, node.output))
        while outputs and not outputs[-1]:
            outputs.pop()
        name = context.prefix + (_text(node.name) or next(filter(None, outputs), ""))
        record = Record(
            _kind(node.domain, node.op_type), name, context.opsets.get(_domain(node.domain), 0), inputs, outputs
        )
        inner = replace(context, depth=context.depth + 1)
        try:
            for attribute in node.attribute:
                if not attribute.ref_attr_name:
                    record.attributes[_text(attribute.name)] = self._attribute(attribute, inner)
                elif attribute.ref_attr_name in context.arguments:
                    record.attributes[_text(attribute.name)] = context.arguments[attribute.ref_attr_name]
            self._resolve(record, node, replace(inner, prefix=f"{name}/"))
        except Unsupported as error:
            record.problem = str(error)
        return record

    def _resolve(self, record: Record, node: pb.NodeProto, context: _Context) -> None:
        """Find what defines an operator: the model, armlite, a plugin or the onnx package."""
        if node.domain == saved.DOMAIN and (layer := saved.SavedLayer.described(record.attributes.get("layer"))):
            record.custom = layer
            return
        if function := self._functions.get((record.kind, getattr(node, "overload", ""))):
            record.function = functools.partial(_whatever_the_inputs, self._function(function, record, {}, context))
            return
        domain = _domain(node.domain)
        if not domain:
            _check_opset(record)
        lowering = OPERATORS.get(record.kind) or CONTROL_FLOW.get(record.kind) or SEQUENCES.get(record.kind)
        if lowering and not record.kind.startswith("armlite."):  # those are steps of other operators
            lowering.check(record.kind, record.attributes)
            for name in _TYPE_ATTRIBUTES:
                if record.attributes.get(name):
                    numpy_type(record.attributes[name])
        elif custom := self._custom.get(record.kind):
            record.custom = custom
        elif not domain and definitions.function_schema(record):
            record.function = functools.partial(_expansion, record, context)
        else:
            raise Unsupported(f"the operator {printable(record.kind)}")

    def expand(self, record: Record, context: _Context, inputs: Sequence[Tensor | None]) -> Body:
        """The body that the onnx package defines for an operator."""
        schema = definitions.function_schema(record)
        defaults = {name: self._attribute(value, context) for name, value in definitions.defaults(schema).items()}
        body = self._function(definitions.function(schema, record, inputs), record, defaults, context)
        self._report()
        return body

    def _function(
        self, function: pb.FunctionProto, call: Record, defaults: Mapping[str, Any], context: _Context
    ) -> Body:
        """The body of a function, with only those outputs that the call asks for."""
        require(len(call.outputs) <= len(function.output), f"node {call.name!r} has more outputs than its function")
        own = {attribute.name: self._attribute(attribute, context) for attribute in function.attribute_proto}
        opsets = {**context.opsets, **_opsets(function.opset_import)}
        context = replace(context, opsets=opsets, arguments={**defaults, **own, **call.attributes})
        outputs = [_text(name) for name, wanted in zip(function.output, call.outputs) if wanted]
        return self._body(list(map(_text, function.input)), outputs, function, context)

    def _attribute(self, attribute: pb.AttributeProto, context: _Context) -> Any:
        match attribute.type:
            case pb.AttributeProto.INT:
                return attribute.i
            case pb.AttributeProto.FLOAT:
                return attribute.f
            case pb.AttributeProto.STRING:
                return _text(attribute.s)
            case pb.AttributeProto.INTS:
                return tuple(attribute.ints)
            case pb.AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case pb.AttributeProto.STRINGS:
                return tuple(map(_text, attribute.strings))
            case pb.AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case pb.AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case pb.AttributeProto.GRAPH:
                return self._graph(attribute.g, context)
        raise Unsupported(f"the kind of value that the attribute {attribute.name!r} has")

    @functools.cached_property
    def _custom(self) -> dict[str, Callable[..., Any]]:
        return discovery.custom_operators("onnx")

    @contextlib.contextmanager
    def _noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self._problems[str(error)].append(place)

    def _report(self) -> None:
        lines = []
        for problem, places in self._problems.items():
            more = f" and {len(places) - 5} more" if len(places) > 5 else ""
            lines.append(f"\n  {problem}: {', '.join(places[:5])}{more}")
        if lines:
            remedy = "Export the model without these, or install a plugin that imports the missing operators."
            raise ArmliteError(f"this model uses what armlite does not support:{''.join(lines)}\n{remedy}")


def _metadata(model: pb.ModelProto) -> dict[str, str]:
    facts = {
        metadata.PRODUCER: model.producer_name,
        metadata.PRODUCER_VERSION: model.producer_version,
        metadata.GRAPH_NAME: model.graph.name,
        metadata.DOMAIN: model.domain,
        metadata.DESCRIPTION: model.doc_string,
        metadata.GRAPH_DESCRIPTION: model.graph.doc_string,
        metadata.VERSION: str(model.model_version) if model.HasField("model_version") else "",
    }
    own = {metadata.key_for(_text(entry.key)): _text(entry.value) for entry in model.metadata_props}
    return {key: _text(text) for key, text in facts.items() if text} | own


def _whatever_the_inputs(body: Body, _: Sequence[Tensor | None]) -> Body:
    return body


def _expansion(record: Record, context: _Context, inputs: Sequence[Tensor | None]) -> Body:
    """With a reader of its own, so that records hold nothing of the file and can be pickled."""
    return Reader(b"", None).expand(record, context, inputs)


def _check_opset(record: Record) -> None:
    if record.opset > NEWEST_OPSET or (
        record.opset < OLDEST_OPSET and not definitions.is_unchanged(record, OLDEST_OPSET)
    ):
        raise Unsupported(f"opset {record.opset} (convert the model to one from {OLDEST_OPSET} to {NEWEST_OPSET})")


def _declared(proto: pb.TypeProto) -> TensorInfo | None:
    if (kind := proto.WhichOneof("value")) not in (None, "tensor_type"):
        raise Unsupported(f"the type {str(kind).removesuffix('_type').replace('_', ' ')}")
    if not (tensor := proto.tensor_type).elem_type:
        return None
    shape = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim]
    return TensorInfo(shape, numpy_type(tensor.elem_type), ranked=tensor.HasField("shape"))


def _opsets(imports: Iterable[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _kind(domain: str, name: str) -> str:
    return f"{_domain(domain)}.{_text(name)}" if _domain(domain) else _text(name)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")
