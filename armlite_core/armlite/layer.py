"""One operation of a graph: checking it, and computing it with NumPy."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from armlite._limits import limits
from armlite._tally import count_arrays, expect
from armlite.constants import derive
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import ArmliteError, NotYetKnown, OutOfMemory, require
from armlite.sizes import Misfit, RunSizes, Symbol, symbols_in
from armlite.tensor import Array, Tensor, TensorInfo

_MODEST_BYTES = 32 << 20
_MODEST_GROWTH = 8


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Layer:
    """One operation in a graph."""

    name: str
    descriptor: Descriptor
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origins: tuple[str, ...] = ()
    """The names of the layers that the optimizer folded into this one."""

    @property
    def type(self) -> str:
        return type(self.descriptor).__name__

    @property
    def input_infos(self) -> list[TensorInfo]:
        return [tensor.info for tensor in self.inputs]

    @property
    def output_infos(self) -> list[TensorInfo]:
        return [tensor.info for tensor in self.outputs]

    @property
    def is_static(self) -> bool:
        return all(tensor.info.is_static for tensor in self.inputs + self.outputs)

    @property
    def is_open(self) -> bool:
        """Whether it has a size, in a tensor or in a field, that differs from run to run."""
        return any(tensor.info.is_open or tensor.finds for tensor in self.inputs + self.outputs) or bool(
            self.descriptor.symbols
        )

    @property
    def symbols(self) -> set[Symbol]:
        """Those of all its open sizes."""
        return self.descriptor.symbols | symbols_in(tuple(tensor.shape for tensor in self.inputs + self.outputs))

    @property
    def finds(self) -> list[Symbol]:
        """The sizes that are known only once it has run."""
        return [symbol for tensor in self.outputs for _, symbol in tensor.finds]

    @property
    def macs(self) -> int:
        return self.descriptor.macs(self.input_infos, self.output_infos) if self.is_static else 0

    def evaluate(self, *arrays: Array) -> list[Array]:
        """The reference answer for these inputs."""
        descriptor, inputs, outputs = self.descriptor, self.input_infos, self.output_infos
        try:
            if is_open := self.is_open:
                run = RunSizes.current()
                descriptor, outputs = run.of(descriptor), [run.of(tensor.unfound) for tensor in self.outputs]
            if is_open or not self.is_static:
                inputs = [info.with_shape(array.shape) for info, array in zip(inputs, arrays)]
                if not descriptor.symbols:  # bodies keep their open sizes, and have guards of their own
                    outputs = infer_outputs(descriptor, inputs, outputs)
            _check_limits(descriptor, inputs, outputs)
            expect(0 if descriptor.gives_views else sum(info.extent for info in outputs))
            with np.errstate(all="ignore"):
                results = [np.asarray(result) for result in descriptor.evaluate(arrays, inputs, outputs)]
            for result, info in zip(results, outputs, strict=True):
                if result.dtype != info.dtype or not info.admits(result.shape):
                    raise ArmliteError(f"gave {result.dtype}{list(result.shape)} where {info} was declared")
            count_arrays(results, arrays)
        except Misfit:
            raise
        except ArmliteError as error:
            raise in_layer(error, self.name, self.descriptor) from None
        except MemoryError:
            raise in_layer(OutOfMemory.trying_to("compute it"), self.name, self.descriptor) from None
        return results

    def settle(self, results: Arrays) -> Infos:
        """Tell the run the sizes that these results show, and give what the outputs must then be."""
        run = RunSizes.current()
        if self.finds:
            for tensor, result in zip(self.outputs, results):
                require(result.ndim == tensor.info.rank, f"gave the shape {result.shape} for {tensor.info}")
            run.find(self.descriptor.found(self.outputs, results))
        return run.of(tuple(self.output_infos))

    def check_limits(self) -> None:
        """Refuse a layer that is too large, or that would take too long."""
        try:
            _check_limits(self.descriptor, self.input_infos, self.output_infos)
        except ArmliteError as error:
            raise in_layer(error, self.name, self.descriptor) from None

    @property
    def is_foldable(self) -> bool:
        """Whether the inputs are constants, and the outputs are not too large to keep in their place."""
        for tensor in self.inputs:
            if tensor.value is None:
                return False
        if not self.descriptor.is_repeatable or self.is_open:
            return False
        size = sum(tensor.info.nbytes for tensor in self.outputs if tensor.info.is_static)
        if size <= _MODEST_BYTES or self.descriptor.gives_views:
            return True
        return size <= _MODEST_GROWTH * sum(_stored_bytes(tensor.contents) for tensor in self.inputs)

    def fold(self) -> tuple[Tensor, ...]:
        """The outputs as constants, for a layer whose inputs are constants."""
        arrays = [tensor.contents for tensor in self.inputs]
        values: Arrays
        if len(self.outputs) == 1 and any(array.size > 4096 for array in arrays):
            recipe = (self.descriptor, *self.input_infos, self.outputs[0].info)
            values = [derive(recipe, arrays, lambda: self.evaluate(*arrays)[0], interim=True)]
        else:
            values = self.evaluate(*arrays)
        for value in values:
            value.flags.writeable = False
        return tuple(Tensor(t.name, t.info.with_shape(v.shape), v, t.index) for t, v in zip(self.outputs, values))

    def __repr__(self) -> str:
        return f"<Layer {self.name!r} {self.descriptor.label}>"


def infer_outputs(descriptor: Descriptor, inputs: Infos, declared: Infos | None) -> list[TensorInfo]:
    least, most = descriptor.arity
    if len(inputs) < least or (most is not None and len(inputs) > most):
        wanted = least if least == most else f"{least} or more" if most is None else f"{least} to {most}"
        raise ArmliteError(f"takes {wanted} inputs, not {len(inputs)}")
    for index, info in enumerate(inputs):
        if not info.ranked and not descriptor.takes_unranked:
            raise NotYetKnown(f"the rank of input {index} depends on data")
        if info.quantization and info.quantization.axis is not None:
            require(index in descriptor.per_channel_inputs, f"input {index} must have one scale, not one a channel")
    inferred = list(descriptor.infer(inputs))
    if declared is None:
        return inferred
    require(len(declared) == len(inferred), f"has {len(inferred)} outputs, but {len(declared)} are declared")
    for index, (found, stated) in enumerate(zip(inferred, declared)):
        if found.ranked and not stated.admits(found.shape):
            raise ArmliteError(f"gives {found}, but its output is declared as {stated}")
        if (found.dtype, found.quantization) != (stated.dtype, stated.quantization):
            inferred[index] = found.replace(dtype=stated.dtype, quantization=stated.quantization)
            descriptor.check_output(inputs, found, inferred[index])
    return inferred


def _check_limits(descriptor: Descriptor, inputs: Infos, outputs: Infos) -> None:
    for info in outputs:
        if info.extent > limits.tensor_bytes:
            limits.check("tensor_bytes", info.extent, f"an output of {info}")
    if all(info.is_static for info in (*inputs, *outputs)):
        limits.check("operations", descriptor.operations(inputs, outputs), "the work")


def _stored_bytes(array: Array) -> int:
    """The memory behind an array, which is less than its size where it is broadcast."""
    return array.itemsize * math.prod(size for size, stride in zip(array.shape, array.strides) if stride)


def in_layer(error: ArmliteError, name: str, descriptor: Descriptor) -> ArmliteError:
    if str(error).startswith(f"layer {name!r}"):
        return error
    return type(error)(f"layer {name!r} ({descriptor.label}): {error}")
