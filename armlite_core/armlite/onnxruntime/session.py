"""`InferenceSession`. Its private members are only those of ONNX Runtime's, so that a subclass's own cannot clash."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from armlite.errors import ArmliteError
from armlite.importers.onnx import require_onnx
from armlite.onnxruntime.binding import IOBinding
from armlite.onnxruntime.engine import Engine
from armlite.onnxruntime.errors import BadType, Fail, InvalidArgument, reported_as
from armlite.onnxruntime.options import RunOptions, SessionOptions
from armlite.onnxruntime.ports import ModelMetadata, NodeArg
from armlite.onnxruntime.providers import CPU, Chosen, Options, Providers
from armlite.onnxruntime.values import OrtValue
from armlite.tensor import Array


class InferenceSession:
    """Runs an ONNX model through ONNX Runtime's interface. Any number of threads may call it at once.

    `providers` may name armlite's backends, and their options are then the backends' own.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Options] | None = None,
        **tuning: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise BadType(f"a session takes the path or the bytes of a model, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            kind = f"{type(sess_options).__module__}.{type(sess_options).__name__}"
            raise BadType(f"sess_options must be a SessionOptions from armlite.onnxruntime, not a {kind}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = copy.deepcopy(sess_options) if sess_options else SessionOptions()
        self._enable_fallback = True
        self._create_inference_session(providers, provider_options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The outputs that are named, or else all of them."""
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self._sess.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`. The error is empty if all went well."""
        engine, feed = self._sess, dict(input_feed)

        def work() -> None:
            try:
                results, problem = engine.run(output_names, feed, run_options), ""
            except ArmliteError as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, name="armlite run").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(partial(self._sess.run, options=run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._model_meta)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return copy.deepcopy(self._provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        """Load and compile the model again. If that fails, the session stays as it was."""
        self._create_inference_session(providers, provider_options)

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on other providers, so this changes nothing."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def end_profiling(self) -> str:
        return self._sess.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.started_ns

    def _create_inference_session(self, providers: Providers | None, options: Sequence[Options] | None) -> None:
        with reported_as(Fail):
            require_onnx()
        from armlite.onnxruntime.loading import load

        with reported_as(InvalidArgument):
            chosen = Chosen.among(providers, options)
        source = self._model_bytes if self._model_bytes is not None else str(self._model_path)
        loaded = load(source, self._sess_options)
        self._sess = Engine(loaded.network, loaded.optional, self._sess_options, chosen)
        self._inputs_meta, self._outputs_meta = loaded.inputs, loaded.outputs
        self._overridable_initializers = loaded.optional
        self._model_meta = ModelMetadata.of(loaded.network.metadata)
        self._providers, self._provider_options = [*chosen.named, CPU], {**chosen.named, CPU: {}}
