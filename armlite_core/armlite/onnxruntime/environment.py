"""The functions that concern the whole process."""

from __future__ import annotations

import operator
from dataclasses import dataclass

VERSION = "1.32.0"
"""The release whose interface this follows. Libraries compare it with the least that they need."""


@dataclass
class _Defaults:
    seed: int | None = None
    threads: int = 0


defaults = _Defaults()


def set_seed(seed: int) -> None:
    """Make the random operators of later sessions repeat their values, which are not those of ONNX Runtime."""
    defaults.seed = operator.index(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """The threads of later sessions that turn `use_per_session_threads` off."""
    defaults.threads = operator.index(intra_op_num_threads)


def get_device() -> str:
    """Whatever backend computes, arrays are on the host."""
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"armlite, with the interface of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_default_logger_severity(severity: int) -> None:
    """armlite keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """armlite keeps no log."""


def enable_telemetry_events() -> None:
    """armlite reports nothing to anyone."""


def disable_telemetry_events() -> None:
    """armlite reports nothing to anyone."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """armlite uses none of these libraries."""
