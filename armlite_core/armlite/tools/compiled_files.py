"""What a compiled file holds. None of its code is run, so it may be for any CPU."""

from __future__ import annotations

import os
import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from armlite import _text
from armlite.compiled.reader import read_document
from armlite.compiled.records import Record, edges_from
from armlite.errors import ArmliteError, require
from armlite.tensor import TensorInfo
from armlite.tools.inspection import describe, metadata_table, named_sizes, ports_table

if TYPE_CHECKING:
    from armlite.compiled.held_file import HeldFile

Named = dict[str, tuple[int, ...]]
_PORTS = ("inputs", "outputs", "states", "carried")
_MOST_SHOWN = 4


@dataclass(frozen=True)
class BuildFacts:
    cpu: str
    machine: str
    needs: list[str]
    """The features that a CPU must have."""
    layers: dict[str, int]
    """How many each backend has."""
    options: dict[str, dict[str, Any]]
    plugins: list[str]
    """The backends that must be installed where it runs."""


@dataclass(frozen=True)
class Contents:
    version: int
    file_bytes: int
    builds: list[BuildFacts]
    threads: int | None
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    states: dict[str, TensorInfo]
    carried: dict[str, TensorInfo]
    axis_names: dict[str, tuple[str | None, ...]]
    shapes: list[Named]
    """The sizes of the inputs that have code of their own."""
    is_open: bool
    """Whether it takes other sizes too."""
    metadata: dict[str, str]
    attachments: dict[str, int]
    """The size of each."""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Contents:
        file = _opened(os.fsdecode(path))
        index = read_document(file, (file.header.index_start, file.header.index_bytes))
        graph, _ = edges_from(index["edges"])
        stored = [[read_document(file, span) for span in build["plans"]["one thread"]] for build in index["builds"]]
        plans = [edges_from(plan["edges"])[0] for plan in stored[0]]
        exact = [plan for plan in plans if not any(tensor.finds for tensor in plan.inputs.values())]
        shapes = dict.fromkeys(tuple(plan.inputs[name].info.sizes for name in index["inputs"]) for plan in exact)
        return cls(
            file.header.version,
            len(file),
            list(map(_facts, index["builds"], stored)),
            index["threads"],
            index["inputs"],
            index["outputs"],
            {state.tensor.name: state.tensor.info for state in graph.states},
            index["carried"],
            {name: t.axis_names for name, t in (graph.outputs | graph.inputs).items() if any(t.axis_names)},
            [dict(zip(index["inputs"], each)) for each in shapes],
            len(exact) < len(plans),
            index["metadata"],
            {name: data.size for name, data in index["attachments"].items()},
        )

    @property
    def plugins(self) -> list[str]:
        return sorted({name for build in self.builds for name in build.plugins})

    def to_dict(self) -> dict[str, Any]:
        ports = {kind: [describe(*port) for port in getattr(self, kind).items()] for kind in _PORTS}
        shapes = {name: [each[name] for each in self.shapes] for name in self.inputs}
        return {**vars(self), **ports, "shapes": shapes, "builds": list(map(asdict, self.builds))}

    def summary(self) -> str:
        """The CPUs, and the sizes that it takes."""
        rows = [(b.cpu, b.machine, _homes(b.layers), " ".join(b.needs), _options(b.options)) for b in self.builds]
        headings = "CPU", "machine", "layers", "needs", "options" * any(build.options for build in self.builds)
        needed = f"\nIt needs the plugin of {' and '.join(self.plugins)} where it runs." * bool(self.plugins)
        return f"{_text.table(headings, rows)}\n\n{self._sizes()}{needed}"

    def table(self) -> str:
        ports = ports_table({kind.removesuffix("s"): getattr(self, kind) for kind in _PORTS}, self.axis_names)
        attached = _text.table(("attachment", ">size"), [(n, _text.size(size)) for n, size in self.attachments.items()])
        threads = _text.plural(self.threads, "thread") if self.threads else "a thread for each core"
        facts = f"A compiled file of {_text.size(self.file_bytes)}, in version {self.version} of the format"
        parts = ports, metadata_table(self.metadata), attached, f"{self.summary()}\n{facts}; by default {threads}."
        return "\n\n".join(filter(None, parts))

    def __str__(self) -> str:
        return self.table()

    def _sizes(self) -> str:
        own = "; ".join(_listed({name: _text.dimensions(s) for name, s in each.items()}) for each in self.shapes)
        if not self.is_open:
            return f"It takes only {own}." if self.inputs else "It takes no inputs."
        declared = {
            name: _text.dimensions(named_sizes(info, self.axis_names.get(name, ())))
            for name, info in self.inputs.items()
        }
        return f"It takes open sizes: {_listed(declared)}." + f" These have code of their own: {own}." * bool(own)


def _opened(title: str) -> HeldFile:
    require(sys.platform == "linux", "compiled files are read on Linux only")
    from armlite.compiled.held_file import HeldFile

    try:
        return HeldFile.open(title)
    except OSError as error:
        raise ArmliteError(f"cannot read {title!r}: {error.strerror}; check the path and its permissions") from None


def _facts(build: Record, plans: list[Record]) -> BuildFacts:
    plugins = sorted({step["backend"] for plan in plans for step in plan["steps"] if "backend" in step})
    return BuildFacts(build["cpu"], build["machine"], build["needs"], build["layers"], build["options"], plugins)


def _homes(layers: dict[str, int]) -> str:
    return ", ".join(f"{count} on {backend}" for backend, count in layers.items()) or "none"


def _options(options: dict[str, dict[str, Any]]) -> str:
    return " ".join(f"{backend}.{key}={value}" for backend, own in options.items() for key, value in own.items())


def _listed(sizes: dict[str, str]) -> str:
    shown = ", ".join(f"{name!r} {text}" for name, text in [*sizes.items()][:_MOST_SHOWN])
    return shown + f" and {len(sizes) - _MOST_SHOWN} more" * (len(sizes) > _MOST_SHOWN)
