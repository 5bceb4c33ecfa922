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
from armlite.importers.onnx import definitions, wire
from armlite.importers.onnx.control import CONTROL_FLOW
from armlite.importers.onnx.dtypes import Unsupported, numpy_type
from armlite.importers.onnx.messages import pb
from armlite.importers.onnx.operators import OPERATORS
from armlite.importers.onnx.records import Body, Step, running_order, without_sequences
from armlite.importers.onnx.registry import NEWEST_OPSET, OLDEST_OPSET
from armlite.importers.onnx.tensors import Tensors
from armlite.tensor import Array, Tensor, TensorInfo

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@dataclass(frozen=True)
class _Context:
    """What a node inherits from the model, and from the function call that it is part of."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0


class Reader:
    def __init__(self, data: bytes, folder: Path | None) -> None:
        self._model, self._initializers = wire.parse(data)
        self._tensors = Tensors(folder)
        self._functions = {(_kind(f.domain, f.name), getattr(f, "overload", "")): f for f in self._model.functions}
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._nodes = 0

    def read(self) -> Body:
        require(self._model.graph.output, "the ONNX model has no outputs; the file is damaged or cut short")
        body = self._graph(self._model.graph, self._initializers, _Context(_opsets(self._model.opset_import)))
        self._report()
        return body

    def _graph(self, graph: pb.GraphProto, initializers: Iterable[wire.Stored], context: _Context) -> Body:
        body = self._body([_text(v.name) for v in graph.input], [_text(v.name) for v in graph.output], graph, context)
        stored: dict[str, wire.Stored | pb.SparseTensorProto] = {_text(each.proto.name): each for each in initializers}
        stored |= {_text(each.values.name): each for each in graph.sparse_initializer}
        body.inputs = [name for name in body.inputs if name not in stored]  # old exporters list the weights there
        read_as_is = {*body.outputs, *(name for step in body.steps for name in step.captured)}
        read_as_is.update(
            name for step in body.steps if not step.kind.endswith("DequantizeLinear") for name in step.inputs
        )
        for name in dict.fromkeys(body.captured):
            if name in stored:
                with self._noting(f"tensor {name!r}"):
                    body.constants[name] = self._constant(stored[name], only_dequantised=name not in read_as_is)
        custom = {name for step in body.steps if step.custom for name in step.outputs}
        for port in (*graph.input, *graph.output, *(port for port in graph.value_info if port.name in custom)):
            if port.name not in stored and port.name not in body.declared:
                with self._noting(f"tensor {port.name!r}"):
                    if info := _declared(port.type):
                        body.declared[port.name] = info
        return body

    def _constant(self, stored: wire.Stored | pb.SparseTensorProto, only_dequantised: bool) -> Array:
        if not isinstance(stored, wire.Stored):
            return self._tensors.sparse(stored)
        if only_dequantised and stored.proto.data_type in (pb.TensorProto.INT4, pb.TensorProto.UINT4):
            return self._tensors.nibbles(stored.proto, stored.raw_data)
        return self._tensors.dense(stored.proto, stored.raw_data)

    def _body(
        self, inputs: list[str], outputs: list[str], source: pb.GraphProto | pb.FunctionProto, context: _Context
    ) -> Body:
        limits.check("subgraph_depth", context.depth, "the nesting of subgraphs and functions")
        self._nodes += len(source.node) + 1
        limits.check("layers", self._nodes, "the model")
        steps = running_order(without_sequences([self._step(node, context) for node in source.node]), outputs)
        for step in steps:
            if step.problem:
                self._problems[step.problem].append(f"node {step.name!r}")
        return Body(inputs, outputs, steps)

    def _step(self, node: pb.NodeProto, context: _Context) -> Step:
        inputs, outputs = list(map(_text, node.input)), list(map(_text, node.output))
        while outputs and not outputs[-1]:
            outputs.pop()
        name = context.prefix + (_text(node.name) or next(filter(None, outputs), ""))
        step = Step(
            _kind(node.domain, node.op_type), name, context.opsets.get(_domain(node.domain), 0), inputs, outputs
        )
        inner = replace(context, depth=context.depth + 1)
        try:
            for attribute in node.attribute:
                if not attribute.ref_attr_name:
                    step.attributes[_text(attribute.name)] = self._attribute(attribute, inner)
                elif attribute.ref_attr_name in context.arguments:
                    step.attributes[_text(attribute.name)] = context.arguments[attribute.ref_attr_name]
            self._resolve(step, node, replace(inner, prefix=f"{name}/"))
        except Unsupported as error:
            step.problem = str(error)
        return step

    def _resolve(self, step: Step, node: pb.NodeProto, context: _Context) -> None:
        """Find what defines an operator: the model, armlite, a plugin or the onnx package."""
        if function := self._functions.get((step.kind, getattr(node, "overload", ""))):
            body = self._function(function, step, {}, context)
            step.function = lambda _: body
            return
        domain = _domain(node.domain)
        if not domain:
            _check_opset(step)
        if lowering := OPERATORS.get(step.kind) or CONTROL_FLOW.get(step.kind):
            lowering.check(step.kind, step.attributes)
            for name in _TYPE_ATTRIBUTES:
                if step.attributes.get(name):
                    numpy_type(step.attributes[name])
        elif custom := self._custom.get(step.kind):
            step.custom = custom
        elif not domain and (schema := definitions.function_schema(step)):
            step.function = functools.partial(self._expand, step, schema, context)
        else:
            raise Unsupported(f"the operator {printable(step.kind)}")

    def _expand(self, step: Step, schema: Any, context: _Context, inputs: Sequence[Tensor | None]) -> Body:
        defaults = {name: self._attribute(value, context) for name, value in definitions.defaults(schema).items()}
        body = self._function(definitions.function(schema, step, inputs), step, defaults, context)
        self._report()
        return body

    def _function(self, function: pb.FunctionProto, call: Step, defaults: Mapping[str, Any], context: _Context) -> Body:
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
                return self._graph(attribute.g, map(wire.Stored, attribute.g.initializer), context)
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


def _check_opset(step: Step) -> None:
    if step.opset > NEWEST_OPSET or (step.opset < OLDEST_OPSET and not definitions.is_unchanged(step, OLDEST_OPSET)):
        raise Unsupported(f"opset {step.opset} (convert the model to one from {OLDEST_OPSET} to {NEWEST_OPSET})")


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
