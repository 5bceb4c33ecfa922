"""From nodes to ONNX's protobuf messages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from armlite.exporter.values import OPSET, Body, Node, Value, cast, constant, node
from armlite.importers.onnx.dtypes import type_code
from armlite.layers.codes import pack_codes
from armlite.tensor import Array

Sizes = Sequence[int | str | None]
Weights = list[tuple[onnx.TensorProto, Array]]
"""The large tensors of a model, which are still empty, with the contents of each."""

_SMALL_BYTES = 1024
"""Shape inference reads the constants below this size, so those are never external."""


@dataclass(frozen=True)
class Port:
    name: str
    value: Value
    sizes: Sizes | None


def model_proto(inputs: Sequence[Port], outputs: Sequence[Port]) -> tuple[onnx.ModelProto, Weights]:
    model = onnx.ModelProto()
    writer = _Writer(model, model.graph)
    for port in inputs:
        writer.names[port.value] = writer.taken.take(port.name)
        if port.value.default is not None:
            writer.store(constant(port.value.default), port.name)
    results = []
    for port in outputs:
        value = port.value
        if writer.names.get(value) != port.name:
            value = value if value.node and value not in writer.names else node("Identity", value)
            writer.names[value] = writer.taken.take(port.name)
        results.append(value)
    model.graph.node.extend(writer.protos(results, -1))
    for ports, declared in ((inputs, model.graph.input), (outputs, model.graph.output)):
        declared.extend(_declared(port.name, port.value, port.sizes) for port in ports)
    imports = [helper.make_opsetid(domain, version) for domain, version in writer.opsets.items()]
    for each in (model, *model.functions):
        each.opset_import.extend(imports)
    model.ir_version = max(helper.find_min_ir_version_for(imports[:1]), 10)  # for notes on the graph
    return model, writer.weights


def needed_inputs(results: Sequence[Value], updates: Mapping[Value, Value]) -> set[Value]:
    """Those among the keys that the results depend on, in this run or by way of their updates in a later one."""
    found: set[Value] = set()
    while True:
        wanted = [*results, *(updates[value] for value in found)]
        read = {*wanted, *(value for made in _needed(wanted, -1) for value in _read_by(made))} & updates.keys()
        if read == found:
            return found
        found = read


def storable(text: str) -> str:
    """Protobuf holds only valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = {name: itertools.count(1) for name in ("", *taken)}

    def take(self, wish: str) -> str:
        name = wish = storable(wish) or "value"
        while name in self._counts:
            name = f"{wish}_{next(self._counts[wish])}"
        self._counts[name] = itertools.count(1)
        return name


@dataclass
class _Writer:
    """Of the main graph or of a function, with the subgraphs in it."""

    model: onnx.ModelProto
    graph: onnx.GraphProto | None
    """What holds the constants. In a function they are nodes."""
    opsets: dict[str, int] = field(default_factory=lambda: {"": OPSET})
    names: dict[Value, str] = field(default_factory=dict)
    taken: Names = field(default_factory=Names)
    weights: Weights = field(default_factory=list)
    first: list[onnx.NodeProto] = field(default_factory=list)
    """The nodes that give constants."""
    _node_names: Names = field(default_factory=Names)
    _constants: dict[Hashable, str] = field(default_factory=dict)
    _owners: dict[Hashable, Value] = field(default_factory=dict)

    def protos(self, results: Sequence[Value], after: int) -> list[onnx.NodeProto]:
        made = self._nodes(results, after)
        return [*self.first, *made]

    def store(self, value: Value, name: str) -> None:
        assert value.array is not None
        array, code = value.array, type_code(value.dtype)
        tensor = self.graph.initializer.add() if self.graph else onnx.TensorProto()
        tensor.dims.extend(array.shape)
        if value.nibbles:
            code = onnx.TensorProto.INT4 if value.dtype.kind == "i" else onnx.TensorProto.UINT4
            self.opsets[""] = max(self.opsets[""], 21)
            array = pack_codes(array.reshape(1, -1), 4)
        tensor.name, tensor.data_type = name, code
        if self.graph and array.nbytes >= _SMALL_BYTES:
            self.weights.append((tensor, array))
        else:
            tensor.raw_data = array.tobytes()
        if not self.graph:
            self.first.append(helper.make_node("Constant", [], [name], value=tensor))

    def _nodes(self, results: Sequence[Value], after: int) -> list[onnx.NodeProto]:
        return [self._node(each) for each in sorted(_needed(results, after), key=lambda each: each.serial)]

    def _node(self, made: Node) -> onnx.NodeProto:
        domain, _, kind = made.kind.rpartition(".")
        self.opsets[""] = max(self.opsets[""], made.opset)
        self.opsets.setdefault(domain, 1)
        name = self._node_names.take(made.name or kind)
        for value in made.outputs:
            value.name = value.name or name
        if made.function:
            kind = self._function(domain, kind, made.function, list(made.attributes))
        inputs = [self._name(value) if value else "" for value in made.inputs]
        proto = helper.make_node(kind, inputs, list(map(self._name, made.outputs)), name, domain=domain or None)
        proto.attribute.extend(self._attribute(*pair) for pair in made.attributes.items())
        return proto

    def _attribute(self, name: str, value: Any) -> onnx.AttributeProto:
        if isinstance(value, Body):
            ports = [
                [_declared(self._name(each), each, value.shapes.get(each)) for each in side]
                for side in (value.inputs, value.outputs)
            ]
            value = helper.make_graph(self._nodes(value.outputs, value.serial), name, ports[0], ports[1])
        elif isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        is_empty = isinstance(value, list | tuple) and not value
        return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if is_empty else None)

    def _function(self, domain: str, kind: str, body: Body, attributes: list[str]) -> str:
        inner = _Writer(self.model, None, self.opsets)
        inputs = list(map(inner._name, body.inputs))
        protos = inner.protos(body.outputs, body.serial)
        outputs, name = list(map(inner._name, body.outputs)), f"{kind}_{len(self.model.functions)}"
        self.model.functions.append(helper.make_function(domain, name, inputs, outputs, protos, [], attributes))
        return name

    def _name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = self.taken.take(value.name) if value.array is None else self._constant(value)
        return self.names[value]

    def _constant(self, value: Value) -> str:
        """Equal constants are stored once, and a large view of another, such as tied weights, not at all."""
        array = value.array
        assert array is not None
        is_small = array.nbytes < _SMALL_BYTES
        contents = array.tobytes() if is_small else (array.ctypes.data, array.strides)
        key = (array.dtype, array.shape, value.nibbles, contents)
        if key not in self._constants:
            if view := None if is_small or value.nibbles else self._as_view(value, array):
                view.name = value.name
                self.first += self._nodes([view], -1)
                self._constants[key] = self._name(view)
            else:
                self._constants[key] = self.taken.take(value.name or "constant")
                self.store(value, self._constants[key])
        return self._constants[key]

    def _as_view(self, value: Value, array: Array) -> Value | None:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if distinct.nbytes + (1 << 16) < array.nbytes:
            return node("Expand", distinct, array.shape)
        order, owner = _memory_order(array), value
        if array.transpose(order).flags.c_contiguous:
            owner = self._owners.setdefault((array.dtype, array.ctypes.data, array.size), value)
        if owner is value or owner.array is None:
            return cast(constant(array, np.float16, value.name), array.dtype) if _was_half(array) else None
        view, own = owner, _memory_order(owner.array)
        shape = array.transpose(order).shape
        steps: list[tuple[bool, Callable[[Value], Value]]] = [
            (own != sorted(own), lambda x: node("Transpose", x, perm=own)),
            (owner.array.transpose(own).shape != shape, lambda x: node("Reshape", x, shape)),
            (order != sorted(order), lambda x: node("Transpose", x, perm=np.argsort(order).tolist())),
        ]
        for is_needed, step in steps:
            view = step(view) if is_needed else view
        return view if view is not owner else None


def _was_half(array: Array) -> bool:
    """Whether these weights were widened from float16: they use its last bit, and need no more."""
    if array.dtype != np.float32 or array.nbytes < 16 * _SMALL_BYTES:
        return False
    bits = array.flat[:1024].view(np.uint32)
    if (bits & 0x1FFF).any() or not (bits & 0x2000).any():
        return False
    with np.errstate(over="ignore"):
        return bool((array.astype(np.float16) == array).all())


def _memory_order(array: Array) -> list[int]:
    if array.flags.c_contiguous:
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def _needed(results: Iterable[Value], after: int) -> set[Node]:
    """The nodes behind the results that were made after a point, without those inside subgraphs."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        if (made := pending.pop().node) and made.serial > after and made not in found:
            found.add(made)
            pending += _read_by(made)
    return found


def _read_by(made: Node) -> Iterator[Value]:
    yield from filter(None, made.inputs)
    for body in made.attributes.values():
        for inner in _needed(body.outputs, body.serial) if isinstance(body, Body) else ():
            yield from (value for value in _read_by(inner) if not value.node or value.node.serial < body.serial)


def _declared(name: str, value: Value, sizes: Sizes | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, type_code(value.dtype), sizes)
