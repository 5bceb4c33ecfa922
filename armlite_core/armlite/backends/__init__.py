"""The plugin contract: everything that a backend needs from core, besides `armlite.layers`."""

from typing import TYPE_CHECKING

from armlite._deadline import check_deadline, time_left
from armlite._locks import import_whole
from armlite.backends.cache import DiskCache
from armlite.backends.contract import CONTRACT, Backend, PlainOptions, Rejected, Unavailable
from armlite.backends.discovery import register_plugin, unregister_plugin
from armlite.backends.fingerprint import core_digest, source_digest
from armlite.backends.hooks import hookimpl
from armlite.backends.registry import LayerRegistry
from armlite.backends.workload import Group, Subgraph, Workload
from armlite.constants import derive
from armlite.decompositions import decompose, decomposes
from armlite.execution.arena import Block, plan_arena
from armlite.execution.memory import HOST, DeviceArray, HostMemory, Memory, Slot, Stored
from armlite.execution.routine import Task
from armlite.graph import Graph, Layer
from armlite.native.linker import Image, link
from armlite.native.mapping import MappedImage
from armlite.storage import release
from armlite.tensor import Array

if TYPE_CHECKING:
    from armlite.backends.options import Options

__all__ = [
    "CONTRACT",
    "HOST",
    "Array",
    "Backend",
    "Block",
    "DeviceArray",
    "DiskCache",
    "Graph",
    "Group",
    "HostMemory",
    "Image",
    "Layer",
    "LayerRegistry",
    "MappedImage",
    "Memory",
    "Options",
    "PlainOptions",
    "Rejected",
    "Slot",
    "Stored",
    "Subgraph",
    "Task",
    "Unavailable",
    "Workload",
    "check_deadline",
    "core_digest",
    "decompose",
    "decomposes",
    "derive",
    "hookimpl",
    "link",
    "plan_arena",
    "register_plugin",
    "release",
    "source_digest",
    "time_left",
    "unregister_plugin",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "Options":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_whole(f"{__name__}.options").Options
