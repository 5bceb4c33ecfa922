"""What a layer type is: its parameters, the outputs that follow from its inputs, and its meaning in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from armlite.errors import ArmliteError, require
from armlite.frozen import Frozen
from armlite.frozen.manual import Documented
from armlite.sizes import Symbol, symbols_in
from armlite.tensor import Array, Tensor, TensorInfo

Infos = Sequence[TensorInfo]
Arrays = Sequence[Array]


class Descriptor(Frozen, metaclass=Documented):
    """Subclass this, with `infer` and `evaluate`, to add a layer type. Weights are inputs, not fields."""

    arity: ClassVar[tuple[int, int | None]] = (1, 1)
    """The least and the greatest number of inputs."""
    rescales: ClassVar[bool] = False
    """Whether a quantised output may have a scale, zero point and type of its own."""
    per_channel_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs that may have a scale for each channel."""
    takes_unranked: ClassVar[bool] = False
    folds_on_import: ClassVar[bool] = True
    """False keeps the layer, even with constant inputs, until the optimizer has seen it."""
    gives_views: ClassVar[bool] = False
    """Whether `evaluate` gives views as a rule, so that folding the layer takes no memory."""

    def infer(self, inputs: Infos) -> Infos:
        """The outputs that these inputs give. Raises `ArmliteError` for inputs that the layer cannot take."""
        raise NotImplementedError

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        """The reference answer. It leaves `arrays` untouched, and may return views of them."""
        raise NotImplementedError

    def check_output(self, inputs: Infos, inferred: TensorInfo, declared: TensorInfo) -> None:
        """Refuse an output whose declared type or quantisation the layer cannot produce."""
        if self.rescales and inferred.quantization and declared.quantization:
            require(declared.quantization.axis is None, "the output must have one scale, not one for each channel")
            if declared.dtype.itemsize > 4:
                raise ArmliteError(f"cannot give a quantised {declared.dtype} output")
        elif (inferred.dtype, inferred.quantization) != (declared.dtype, declared.quantization):
            raise ArmliteError(f"gives {inferred}, but its output is declared as {declared}")

    def features(self, inputs: Infos) -> set[str]:
        """What this layer uses beyond the basic form of its type. A backend gets it only if it names them all."""
        return set()

    def macs(self, inputs: Infos, outputs: Infos) -> int:
        """The multiply-accumulates in one run, for layers that are made of them."""
        return 0

    def operations(self, inputs: Infos, outputs: Infos) -> int:
        """A rough cost in multiply-accumulates, for layers whose work the sizes of their tensors do not bound."""
        return self.macs(inputs, outputs)

    def found(self, outputs: Sequence[Tensor], results: Arrays) -> list[tuple[Symbol, int]]:
        """The value of each symbol that the outputs find."""
        return [(symbol, result.shape[axis]) for t, result in zip(outputs, results) for axis, symbol in t.finds]

    @property
    def is_repeatable(self) -> bool:
        """Whether the same inputs always give the same outputs, so that the layer may be folded or merged."""
        return True

    @property
    def symbols(self) -> set[Symbol]:
        """Those of the open sizes in its fields."""
        return symbols_in(self)

    @property
    def label(self) -> str:
        """The type, with whatever tells its variants apart."""
        variant = self.__dict__.get("op")
        return f"{type(self).__name__}({variant})" if variant else type(self).__name__
