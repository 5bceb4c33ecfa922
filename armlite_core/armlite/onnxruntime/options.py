"""`SessionOptions` and `RunOptions`. What cannot change a result is kept and has no effect; the rest is honoured or
refused."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from armlite._deadline import until
from armlite.errors import TimedOut
from armlite.onnxruntime import errors

__all__ = ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]

Result = TypeVar("Result")

_REFUSED_ENTRIES = {
    ("session.set_denormal_as_zero", "1"): "armlite has no switch for flushing denormal numbers",
    ("optimization.enable_gelu_approximation", "1"): "armlite computes GELU as the file spells it",
    ("session.load_model_format", "ORT"): "armlite reads the ONNX file that a .ort file was made from",
    ("session.save_model_format", "ORT"): "armlite writes no .ort files",
}
_TERMINATED = "Exiting due to terminate flag being set to true."  # programs look for ONNX Runtime's words


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if reason := _REFUSED_ENTRIES.get((key, value)):
            raise errors.NotImplemented(f"{key}={value} is not supported: {reason}; leave that entry out")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = _size(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = _size(size)

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented(f"armlite cannot load the operators in {path}; install a plugin that imports them")

    def add_initializer(self, *_: object) -> NoReturn:
        raise errors.NotImplemented("armlite takes weights only from the model's files; save them with the model")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


class RunOptions:
    """Set `terminate`, from any thread, to end the runs that were given these options."""

    __slots__ = (
        "_entries",
        "log_severity_level",
        "log_verbosity_level",
        "logid",
        "only_execute_path_to_fetches",
        "terminate",
    )

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self.terminate = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise errors.NotImplemented("armlite loads no adapters; give their weights to run() as inputs")

    def _governing(self, work: Callable[[], Result]) -> Result:
        if self.terminate:
            raise errors.Fail(_TERMINATED)
        try:
            return until(lambda: self.terminate, work)
        except TimedOut:
            raise errors.Fail(_TERMINATED) from None


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise errors.CannotRun(f"there is no configuration entry {key!r}; add it first")
    return entries[key]


def _size(size: int) -> int:
    if operator.index(size) < 0:
        raise errors.InvalidArgument(f"a dimension's size must be from 0 up, not {size}")
    return operator.index(size)
