"""The plugin contract: everything that a backend needs from core, besides `armlite.layers`."""

from armlite.backends.arena import Block, plan_arena
from armlite.backends.cache import DiskCache
from armlite.backends.contract import CONTRACT, Backend, Options, Rejected, Unavailable
from armlite.backends.discovery import register_plugin, unregister_plugin
from armlite.backends.hooks import hookimpl
from armlite.backends.memory import HOST, HostMemory, Memory
from armlite.backends.registry import LayerRegistry
from armlite.backends.workload import Group, Subgraph, Task, Workload
from armlite.constants import derive
from armlite.graph import Graph, Layer
from armlite.tensor import Array

__all__ = [
    "CONTRACT",
    "HOST",
    "Array",
    "Backend",
    "Block",
    "DiskCache",
    "Graph",
    "Group",
    "HostMemory",
    "Layer",
    "LayerRegistry",
    "Memory",
    "Options",
    "Rejected",
    "Subgraph",
    "Task",
    "Unavailable",
    "Workload",
    "derive",
    "hookimpl",
    "plan_arena",
    "register_plugin",
    "unregister_plugin",
]
