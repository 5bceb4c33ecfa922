"""Making the quantised graph that a recipe describes.

The float tensors of the original keep their identity: an integer layer is followed by a `Dequantize` that writes the
tensor that the float layer wrote. So all other layers are taken over as they are.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from armlite import layers
from armlite.descriptor import Descriptor
from armlite.frozen.fields import DType
from armlite.graph import Graph, Layer
from armlite.layers.codes import Bits
from armlite.layers.control import ControlFlow
from armlite.optimizer.simplify.redundancy import remove_dead_layers
from armlite.quantizer import blocks, channels, regions
from armlite.quantizer.calibration import Calibration
from armlite.quantizer.forms import Form, Recipe, can_be_packed, weights_of
from armlite.quantizer.ranges import Range
from armlite.tensor import Array, Quantization, Tensor, TensorInfo

_BYTE_BLOCK = 64


@dataclass
class Rebuilder:
    graph: Graph
    seen: Calibration
    block: int
    dtype: DType
    """Of the tensors between integer layers."""
    integer_inputs: Sequence[Tensor] = ()
    integer_outputs: Sequence[Tensor] = ()
    output_type: DType | None = None
    _rounded: dict[Hashable, tuple[Tensor, ...]] = field(default_factory=dict)

    def build(self, recipe: Recipe, float_ends: bool = False) -> Graph:
        integer, ranges = self.regions(recipe)
        draft = Draft(self, self.graph, ranges)
        draft.take_bytes(() if float_ends else self.integer_inputs)
        for layer in self.graph.layers:
            if layer in integer:
                draft.integer(layer)
            else:
                draft.real(layer, recipe.get(layer, Form.FLOAT))
        draft.give_bytes(() if float_ends else self.integer_outputs)
        return remove_dead_layers(draft.graph)

    def regions(self, recipe: Recipe) -> tuple[set[Layer], dict[Tensor, Range]]:
        """The integer layers, and the range of each tensor that they touch."""
        integer = regions.integer_layers(self.graph, {layer for layer, form in recipe.items() if form is Form.INT8})
        return set(integer), regions.choose_ranges(self.graph, integer, self.seen.tensors)

    def blocks(self, matrix: Tensor, bits: Bits) -> tuple[layers.Unpack, tuple[Tensor, ...]]:
        """Layers that share weights, as an embedding and the last product often do, get the same tensors."""
        form = layers.Unpack(bits=bits, depth=matrix.info.sizes[1], block=self.block if bits == 4 else _BYTE_BLOCK)
        if (key := (identity(matrix.contents), bits)) not in self._rounded:
            users = (its for layer, its in self.seen.moments.items() if identity(layer.inputs[1].contents) == key[0])
            arrays = blocks.in_blocks(matrix.contents, bits, form.block, next(users, None) if bits == 4 else None)
            self._rounded[key] = tuple(
                self.graph.constant(array, name=f"{matrix.name}/{role}") for role, array in arrays._asdict().items()
            )
        return form, self._rounded[key]

    def channels(self, layer: Layer, weights: Tensor) -> Tensor:
        """For a layer that computes in float."""
        if (key := (identity(weights.contents), layer.type)) not in self._rounded:
            rounded = channels.by_channel(layer.descriptor, weights.contents, self.seen.moments.get(layer))
            self._rounded[key] = (self.graph.constant(*rounded, weights.name),)
        return self._rounded[key][0]

    def integer_weights(self, layer: Layer, input_scale: float) -> tuple[Tensor, ...]:
        """With the bias."""
        if (key := (layer, input_scale)) not in self._rounded:
            x, weights, *bias = layer.inputs
            least = channels.least_scales(bias[0].contents, input_scale) if bias else 0
            rounded = channels.by_channel(layer.descriptor, weights.contents, self.seen.moments.get(layer), least)
            steps = channels.integer_bias(layer, rounded, input_scale, self.seen.tensors[x].mean)
            self._rounded[key] = (
                self.graph.constant(*rounded, weights.name),
                self.graph.constant(steps, name=f"{layer.name}/bias"),
            )
        return self._rounded[key]


class Draft:
    """A graph that is being made of the layers of `old`."""

    def __init__(self, rebuilder: Rebuilder, old: Graph, ranges: Mapping[Tensor, Range]) -> None:
        self.graph = old.with_layers(())
        self.graph.folding = "none"
        self._rebuilder, self._old, self._ranges = rebuilder, old, ranges
        self._bytes: dict[Tensor, Tensor] = {}

    def take_bytes(self, inputs: Sequence[Tensor]) -> None:
        """Make these inputs quantised."""
        for x in inputs:
            info = x.info.replace(dtype=self._rebuilder.dtype, quantization=self._edge(x, self._rebuilder.dtype))
            self._bytes[x] = replace(x, info=info)
        self.graph.inputs = {name: self._bytes.get(x, x) for name, x in self.graph.inputs.items()}
        self.graph = self.graph.with_layers(())
        for x in inputs:
            self._dequantize(self._bytes[x], x)

    def give_bytes(self, outputs: Sequence[Tensor]) -> None:
        """Make these outputs quantised."""
        dtype = self._rebuilder.output_type
        for name, y in self.graph.outputs.items():
            if y in outputs and dtype is not None:
                self.graph.outputs[name] = self._converted(y, dtype, self._edge(y, dtype))

    def integer(self, layer: Layer, outputs: Sequence[Tensor] = ()) -> None:
        """Add its integer form, with `outputs` for the real values of its results if they are not to be its own."""
        op, dtype = layer.descriptor, self._rebuilder.dtype
        if isinstance(op, layers.Deferred):  # the optimizer moves it between the bytes, once it is lowered
            self.graph.append(layer)
            return
        made = [y.info.replace(dtype=dtype, quantization=self._ranges[y].quantization(dtype)) for y in layer.outputs]
        if isinstance(op, layers.Concat) or regions.keeps_range(layer):
            inputs = [self._converted(x, dtype, made[0].quantization) for x in regions.operands(layer)]
        else:
            inputs = [self._as_bytes(x) for x in regions.operands(layer)]
        if isinstance(op, layers.Weighted):
            inputs += self._rebuilder.integer_weights(layer, inputs[0].info.scale)
        elif isinstance(op, layers.Pad):
            op = op.replace(value=None)
        elif isinstance(op, layers.Resize) and not (op.op == "nearest" or op.is_fixed_point(inputs[0].info)):
            self.graph.append(layer)
            return
        results = self._apply(layer, op, [*inputs, *layer.inputs[len(inputs) :]], made)
        for stored, y in zip(results, outputs or layer.outputs):
            self._bytes[y] = stored
            self._dequantize(stored, y)

    def real(self, layer: Layer, form: Form, outputs: Sequence[Tensor] = ()) -> None:
        """Add it with float inputs and outputs, and weights of this form."""
        op, inputs = layer.descriptor, layer.inputs
        if form is Form.FLOAT:
            pass
        elif isinstance(op, ControlFlow):
            op = op.with_bodies(lambda body: self._body(body, form))
        elif can_be_packed(layer):
            op, inputs = self._packed(layer, 4 if form is Form.WEIGHTS_4 else 8)
        else:
            own = weights_of(layer)
            inputs = tuple(self._rounded(layer, x) if x in own else x for x in inputs)
        self.graph.append(Layer(layer.name, op, inputs, tuple(outputs) or layer.outputs, layer.origins))

    def _body(self, body: Graph, form: Form) -> Graph:
        draft = Draft(self._rebuilder, body, {})
        for layer in body.layers:
            draft.real(layer, form if weights_of(layer) else Form.FLOAT)
        draft.graph.folding = body.folding
        return draft.graph

    def _packed(self, layer: Layer, bits: Bits) -> tuple[Descriptor, tuple[Tensor, ...]]:
        first, second, *bias = layer.inputs
        if isinstance(op := layer.descriptor, layers.FullyConnected):
            form, matrix = self._rebuilder.blocks(second, bits)
            return form.format_as(layers.PackedFullyConnected, clamp=op.clamp, dynamic="block"), (first, *matrix, *bias)
        form, matrix = self._rebuilder.blocks(first, bits)
        return form.format_as(layers.PackedGather), (*matrix, second)

    def _rounded(self, layer: Layer, weights: Tensor) -> Tensor:
        stored = self._rebuilder.channels(layer, weights)
        return self.graph.apply(layers.Dequantize(), stored, name=f"{weights.name}/dequantize")

    def _as_bytes(self, x: Tensor) -> Tensor:
        dtype = self._rebuilder.dtype
        if x not in self._bytes:
            self._bytes[x] = self._converted(x, dtype, self._ranges[x].quantization(dtype))
        return self._bytes[x]

    def _converted(self, x: Tensor, dtype: DType, quantization: Quantization | None) -> Tensor:
        assert quantization
        source = self._bytes.get(x, x)
        if (source.dtype, source.info.quantization) == (dtype, quantization):
            return source
        op = layers.Quantize(dtype=dtype, quantization=quantization)
        result = Tensor(f"{x.name}/quantized", x.info.replace(dtype=dtype, quantization=quantization))
        self.graph.append(Layer(f"{x.name}/quantize", op, (source,), (result,)))
        return result

    def _edge(self, tensor: Tensor, dtype: DType) -> Quantization:
        """For an input or an output."""
        whole = self._ranges.get(tensor) or regions.own_range(
            self._old, tensor, self._rebuilder.seen.tensors[tensor], True
        )
        return whole.quantization(dtype)

    def _apply(self, like: Layer, op: Descriptor, inputs: Sequence[Tensor], made: Sequence[TensorInfo]) -> list[Tensor]:
        """Add a layer, validated, in the place of another."""
        results = self.graph.apply_all(op, *inputs, name=like.name, outputs=made)
        for new, old in zip(results, like.outputs):
            new.name = f"{old.name}/quantized"
        return list(results)

    def _dequantize(self, stored: Tensor, real: Tensor) -> None:
        self.graph.append(Layer(f"{real.name}/dequantize", layers.Dequantize(), (stored,), (real,)))


def identity(array: Array) -> Hashable:
    """The same for two views of the same values."""
    return array.ctypes.data, array.shape, array.strides
