"""A compiled model that takes and gives what `InferenceSession.run` does, and fails as it does."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from armlite.errors import ArmliteError, OutOfMemory, did_you_mean
from armlite.graph import Graph
from armlite.onnxruntime.environment import defaults
from armlite.onnxruntime.errors import BadType, BadValue, Fail, InvalidArgument, reported_as
from armlite.onnxruntime.foresight import Foresight
from armlite.onnxruntime.options import RunOptions, SessionOptions
from armlite.onnxruntime.ports import NodeArg
from armlite.onnxruntime.providers import Chosen
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.model import optimize
from armlite.runtime.settings import MAX_THREADS
from armlite.tensor import Array

_NO_FALLBACK = "session.disable_cpu_ep_fallback"
_MOST_EVENTS = 1_000_000


class Engine:
    def __init__(self, network: Graph, optional: Sequence[NodeArg], options: SessionOptions, chosen: Chosen) -> None:
        threads = options.intra_op_num_threads if options.use_per_session_threads else defaults.threads
        if not isinstance(threads, int | np.integer):
            raise BadType(f"intra_op_num_threads must be a whole number, not {threads!r}")
        fallback = options._entries.get(_NO_FALLBACK) != "1"
        if not fallback and not chosen.named:
            raise Fail(f"{_NO_FALLBACK} leaves nothing to run on; name one of armlite's backends in providers")
        with reported_as(Fail):
            count = min(threads, MAX_THREADS) if threads > 0 else None
            self.model = optimize(network, chosen.backends(fallback), count, fallback, chosen.options)
        self._foresight = Foresight(self.model)
        self._optional = {port.name: port._info for port in optional}
        self.started_ns = time.time_ns() if options.enable_profiling else 0
        self._profile_prefix = options.profile_file_prefix
        self._events: list[dict[str, Any]] | None = [] if options.enable_profiling else None

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None) -> list[Array]:
        if isinstance(names, str) or not isinstance(feed, Mapping):
            raise BadType("run takes a list of output names, or None for all, and a dict of inputs by name")
        outputs = self.model.outputs
        names = list(outputs if names is None else names) or list(outputs)
        for name in names:
            if name not in outputs:
                hint = did_you_mean(name, outputs)
                raise InvalidArgument(f"there is no output {name!r}{hint}; the model has {list(outputs)}")
        arrays = {
            name: v if type(v) is np.ndarray and v.ndim != 1 else self._array(name, v) for name, v in feed.items()
        }
        start = time.time_ns()
        try:
            results = self.model.run(arrays) if options is None else options._governing(partial(self.model.run, arrays))
        except OutOfMemory:
            raise
        except ArmliteError as error:
            raise self._explained(error, arrays) from None
        if (events := self._events) is not None and len(events) < _MOST_EVENTS:
            span = {"ts": (start - self.started_ns) // 1000, "dur": (time.time_ns() - start) // 1000}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            events.append({"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **span, **place})
        if self._foresight.is_watching:
            self._foresight.note_run(arrays)
        return [results[name] for name in names]

    def end_profiling(self) -> str:
        """Write a trace of the runs so far, and give its name."""
        events, self._events = self._events, None
        if events is None:
            return ""
        name = f"{self._profile_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.started_ns % 10**9}.json"
        try:
            Path(name).write_text(json.dumps(events), encoding="utf-8")
        except OSError as error:
            raise Fail(f"cannot write the profile {name!r}: {error.strerror}; change profile_file_prefix") from None
        return name

    def _array(self, name: str, value: Any) -> Any:
        """ONNX Runtime gives a list the input's type, and takes one value in a vector for a scalar."""
        if (info := self.model.inputs.get(name) or self._optional.get(name)) is None:
            return value
        if isinstance(value, list):
            try:
                value = np.array(value, info.dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise InvalidArgument(f"input {name!r} wants an array of {info}: {error}") from None
        is_scalar = info.ranked and not info.rank
        return value.reshape(()) if is_scalar and isinstance(value, np.ndarray) and value.shape == (1,) else value

    def _explained(self, error: ArmliteError, feed: Mapping[str, Any]) -> ArmliteError:
        """The class that ONNX Runtime has for the fault. Inputs are checked only now, to keep a good run short."""
        inputs = self.model.inputs
        if isinstance(error, Fail):
            return error
        if inputs.keys() - feed.keys():
            return BadValue(str(error))
        try:
            checked_inputs([feed], inputs | {name: info for name, info in self._optional.items() if name in feed})
        except ArmliteError:
            return InvalidArgument(str(error))
        return Fail(str(error))
