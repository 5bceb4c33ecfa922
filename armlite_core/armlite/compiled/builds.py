"""A build: the plans and the code of a model for one CPU, as they go into a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from armlite.backends.ref import RefBackend
from armlite.compiled.records import Record, edges_record, program_record
from armlite.compiled.writer import Span, Writer
from armlite.errors import ArmliteError, require
from armlite.execution.lease import Lease
from armlite.graph import Graph
from armlite.native import Cpu, NativeCode
from armlite.native.linker import Image, link
from armlite.planning.assignment import Stage
from armlite.planning.plan import Plan
from armlite.planning.planner import Planner
from armlite.planning.specialising import Specialiser
from armlite.planning.tracing import require_sound
from armlite.runtime.pool import FramePool
from armlite.runtime.settings import Settings
from armlite.tensor import Tensor

_MOST_NAMED = 10
_PAGE_BYTES = {"x86_64": 4 << 10, "aarch64": 64 << 10}
"""The largest that a kernel may use. Code starts on a page, so that it can be run from the file itself."""

Saved = list[tuple[Stage, Any]]
"""Each stage of a plan, with what its workload saves."""


class Build:
    """Each graph is planned for one thread and for several, as a program is cut differently for the two."""

    def __init__(self, cpu: Cpu, settings: Settings, lease: Lease, warned: set[str]) -> None:
        self.cpu, self._options = cpu, settings.options
        several = settings.threads if settings.threads and settings.threads > 1 else max(cpu.cores, 2)
        self._planners = {}
        for kind, threads in (("one thread", 1), ("several threads", several)):
            backends, pinned_only = replace(settings, threads=threads).start_backends(lease, cpu, warned)
            self._planners[kind] = Planner(backends, FramePool, settings.pins, pinned_only)
        self._spans: dict[str, list[Span]] = {kind: [] for kind in self._planners}
        self._objects: dict[str, bytes] = {}
        self._needs: set[str] = set()
        self._kept: list[Plan] = []
        """So that later plans share their packed weights."""

    def planned(self, graph: Graph) -> dict[str, tuple[Plan, Saved]]:
        """It raises an error if any layer cannot go in a file."""
        plans = {kind: (plan := planner.plan(graph), _saved(plan)) for kind, planner in self._planners.items()}
        require_sound(graph)
        return plans

    def write(self, plans: Mapping[str, tuple[Plan, Saved]], writer: Writer) -> None:
        for kind, (plan, saved) in plans.items():
            ports = (tensor for stage, _ in saved for tensor in stage.inputs + stage.outputs)
            edges, numbers = edges_record(plan.graph, ports)
            steps = [self._step(stage, value, numbers) for stage, value in saved]
            record = {"edges": edges, "steps": steps, "is_open": plan.is_open, "is_static": plan.is_static}
            self._spans[kind].append(writer.document(record))
            self._kept.append(plan)

    def finish(self, writer: Writer) -> Record:
        image = link(self._objects.values()) if self._objects else None
        suits = self._needs <= self.cpu.features and (image is None or image.machine == self.cpu.machine)
        require(suits, f"a backend has made code that {self.cpu.name} cannot run; leave it out of backends=")
        layers = Counter(record.backend for _, record in self._kept[0].records())
        if image:
            image = image._replace(symbols={short: image.symbols[name] for name, short in self._names.items()})
        return {
            "cpu": self.cpu.name,
            "machine": self.cpu.machine,
            "needs": sorted(self._needs),
            "features": sorted(self.cpu.features),
            "cache_bytes": self.cpu.cache_bytes,
            "layers": dict(layers),
            "options": {
                name: {key: own[key] for key in sorted(own, key=str)} for name, own in sorted(self._options.items())
            },
            "code": image and image_record(image, writer),
            "plans": self._spans,
        }

    @property
    def _names(self) -> dict[str, str]:
        """A function's own name hangs on the very source of its generator. Its number in the file does not."""
        return {name: str(number) for number, name in enumerate(self._objects)}

    def _step(self, stage: Stage, saved: Any, numbers: Mapping[Tensor, int]) -> Record:
        step = {"inputs": [numbers[t] for t in stage.inputs], "outputs": [numbers[t] for t in stage.outputs]}
        if not isinstance(saved, NativeCode):
            return {**step, "backend": stage.backend.name, "saved": saved}
        self._objects |= saved.objects
        self._needs.update(saved.needs)
        housed = dict(sorted((numbers[tensor], offset) for tensor, offset in stage.workload.housed.items()))
        return {**step, "program": program_record(saved.program, self._names), "housed": housed}


def image_record(image: Image, writer: Writer) -> Record:
    span = writer.blob(image.code, _PAGE_BYTES[image.machine])
    return {"machine": image.machine, "span": span, "symbols": image.symbols, "imports": image.imports}


def _saved(plan: Plan) -> Saved:
    saved = [(step, _save(step)) for step in plan.steps if isinstance(step, Stage)]
    left = [
        (stage, layer) for stage, value in saved if value is None for layer in stage.in_graph(stage.subgraph.layers)
    ]
    if not left:
        return saved
    problems = []
    for stage, layer in left[:_MOST_NAMED]:
        refusals = "".join(f"; {name}: {reason}" for name, reason in plan.placement[layer].refusals.items())
        problems.append(f"{layer.name!r} ({layer.descriptor.label}) [{_obstacle(stage)}{refusals}]")
    more = f" and {len(left) - _MOST_NAMED} more" * (len(left) > _MOST_NAMED)
    is_open = any(layer.is_open or not layer.is_static for _, layer in left)
    remedy = "fix the input sizes with shapes= (--shape), " * is_open + "name a backend that takes them and can save"
    raise ArmliteError(
        f"these layers cannot go in a compiled file: {', '.join(problems)}{more}; {remedy}, or use optimize"
    )


def _save(stage: Stage) -> Any:
    try:
        return stage.workload.save()
    except (ArmliteError, MemoryError):
        raise
    except Exception as error:
        raise ArmliteError(
            f"backend {stage.backend.name!r} failed to save the layers from {stage.subgraph.layers[0].name!r} on "
            f"({type(error).__name__}: {error}); leave it out of backends=, and report this to its authors"
        ) from error


def _obstacle(stage: Stage) -> str:
    if isinstance(stage.backend, RefBackend):
        return "it is left to ref"
    if isinstance(stage.backend, Specialiser):
        return f"{stage.backend.name} compiles it only for known sizes"
    return f"the backend {stage.backend.name} cannot save"
