"""The classes and functions of LiteRT's `interpreter` module."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from armlite.importers import head_of, open_model, whole
from armlite.importers.recognition import file_format, foreign_file
from armlite.importers.tflite.file import ABSENT, ModelFile, Signature
from armlite.importers.tflite.survey import Survey, bodies
from armlite.litert.errors import BadValue, CannotRun, reported_as
from armlite.litert.session import Session
from armlite.runtime.model import optimize
from armlite.tensor import Array

Details = dict[str, Any]

_NO_DELEGATES = "armlite loads no delegates; leave them out, and choose a device with Interpreter(..., backends=[...])"


class OpResolverType(enum.Enum):
    """`BUILTIN_REF` runs on `ref`; the others make no difference."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate:
    """For annotations and `isinstance`. None can be made, as with LiteRT where a delegate's library is absent."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        load_delegate(library, options)


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    """Raises the `ValueError` on which scripts fall back to the CPU."""
    raise BadValue(f"Failed to load delegate from {library}: {_NO_DELEGATES}")


class Interpreter:
    """Runs a TFLite or Circle model through LiteRT's interface. As with LiteRT's, use it from one thread at a time.

    `backends` and `options` are armlite's own, and mean what they do in `armlite.optimize`. The `experimental_`
    arguments that tune LiteRT's delegates are ignored.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        backends: str | Sequence[str] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        **experimental: Any,
    ) -> None:
        if unknown := [name for name in experimental if not name.startswith("experimental_")]:
            raise TypeError(f"Interpreter got an unexpected keyword argument {unknown[0]!r}")
        if experimental_delegates:
            raise BadValue(_NO_DELEGATES)
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise BadValue(f"num_threads must be a whole number from 1 up, not {num_threads!r}")
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise BadValue("give either model_path or model_content")
        if backends is None and experimental_op_resolver_type == OpResolverType.BUILTIN_REF:
            backends = "ref"
        self._optimize = partial(optimize, backends=backends, threads=num_threads, options=options)
        self._keep_all = experimental_preserve_all_tensors
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points
        self._sessions: dict[int, Session] = {}
        self._invoked: set[int] = set()
        with reported_as(BadValue), open_model(source) as (data, path):
            if (found := file_format(head := head_of(data))) != "tflite":
                what = "is an ONNX model; open it with armlite.load" if found == "onnx" else foreign_file(head)
                raise BadValue(f"{repr(str(path)) if path else 'model_content'} {what}")
            self._file = ModelFile(whole(data))
            self._main = self._session(0)
            self._input_indices = self._main.subgraph.inputs
            self._output_indices = self._main.subgraph.outputs

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._input_indices]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._output_indices]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        session = self._session(subgraph_index)
        return [session.details(index) for index in range(session.subgraph.tensor_count)]

    def num_subgraphs(self) -> int:
        return self._file.subgraph_count

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of a tensor's value."""
        return self._session(subgraph_index).copy(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's current buffer, which for an input is there to be written to."""
        return partial(self._main.buffer, tensor_index)

    def invoke(self) -> None:
        self._invoke(self._main)

    def reset_all_variables(self) -> None:
        for session in self._sessions.values():
            session.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in self._file.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        if signature_key is None:
            if len(keys := list(self._file.signatures)) != 1:
                raise BadValue(f"the model has {len(keys)} signatures, {keys}; name one, or use invoke()")
            (signature_key,) = keys
        with reported_as(BadValue):
            signature = self._file.signature(signature_key)
        return SignatureRunner(signature, self._session(signature.subgraph), self._invoke)

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(sorted(signature.inputs.items())), "outputs": dict(sorted(signature.outputs.items()))}
            for key, signature in self._file.signatures.items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        return self._session(subgraph_index).details(tensor_index)

    def _get_ops_details(self) -> list[Details]:
        """The operators of the file's first subgraph, whatever they are fused into. Model analysers call this."""
        with reported_as(BadValue):
            return [self._get_op_details(index) for index in range(len(self._main.subgraph.operators))]

    def _get_op_details(self, op_index: int) -> Details:
        with reported_as(BadValue):
            operators = self._main.subgraph.operators
        if not 0 <= op_index < len(operators):
            raise BadValue(f"there is no operator {op_index}; the model has {len(operators)}")
        operator = operators[op_index]
        operands, results = (
            [self._main.details(index)["dtype"] for index in indices if index != ABSENT]
            for indices in (operator.inputs, operator.outputs)
        )
        return {
            "index": int(op_index),
            "op_name": operator.kind,
            "inputs": np.array(operator.inputs, np.int32),
            "outputs": np.array(operator.outputs, np.int32),
            "operand_types": operands,
            "result_types": results,
        }

    def _session(self, index: int) -> Session:
        if index not in self._sessions:
            if not 0 <= index < self.num_subgraphs():
                raise BadValue(f"there is no subgraph {index}; the model has {self.num_subgraphs()}")
            self._sessions[index] = Session(
                self._file, index, self._optimize, self._keep_all, self.experimental_compress_quantization_zero_points
            )
        return self._sessions[index]

    def _invoke(self, session: Session) -> None:
        if (index := session.subgraph.index) not in self._invoked:
            with reported_as(CannotRun):
                self._require_unshared(index)
        session.invoke()
        self._invoked.add(index)

    def _require_unshared(self, index: int) -> None:
        """Each signature has its own state here, so one that relies on another's would be answered wrongly."""
        for other in self._invoked:
            assigns = Survey(self._file, index).assigns or Survey(self._file, other).assigns
            if assigns and (shared := self._variables(index) & self._variables(other)):
                raise CannotRun(
                    f"two signatures share the variable {min(shared)!r}, which is not supported; "
                    "export the model with the variable as an input and an output"
                )

    def _variables(self, index: int) -> set[str]:
        names = set()
        for operator in self._file.subgraph(index).operators:
            if operator.kind == "VAR_HANDLE":
                names.add(operator.options("VarHandle")["shared_name"])
            elif operator.kind != "CALL_ONCE":
                names.update(*map(self._variables, bodies(operator)))
        return names


class InterpreterWithCustomOps(Interpreter):
    """Runs the custom operators that armlite or a plugin imports, as `Interpreter` does."""

    def __init__(self, custom_op_registerers: Sequence[object] | None = None, **arguments: Any) -> None:
        if custom_op_registerers:  # one may replace a built-in kernel, so to ignore it could change a result
            raise BadValue(
                "armlite cannot run the native kernels of custom_op_registerers; leave them out, "
                "and install a plugin that imports any operator that it then names as missing"
            )
        super().__init__(**arguments)


class SignatureRunner:
    """Call it with the signature's inputs by name. It follows their shapes, and gives the outputs by name."""

    def __init__(self, signature: Signature, session: Session, invoke: Callable[[Session], None]) -> None:
        self._inputs = dict(sorted(signature.inputs.items()))
        self._outputs = dict(sorted(signature.outputs.items()))
        self._session, self._invoke = session, invoke

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        if inputs.keys() != self._inputs.keys():
            raise BadValue(f"the signature takes the inputs {list(self._inputs)}, not {list(inputs)}")
        session = self._session
        for name, index in self._inputs.items():
            session.resize(index, np.shape(inputs[name]))
        session.allocate()
        for name, index in self._inputs.items():
            session.set(index, inputs[name])
        self._invoke(session)
        return {name: session.copy(index) for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._session.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._session.details(index) for name, index in self._outputs.items()}
