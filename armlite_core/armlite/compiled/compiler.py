"""`compile`: from a network to a file."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from armlite.compiled.builds import Build, image_record
from armlite.compiled.first_run import first_shapes, start_rules
from armlite.compiled.names import checked_path
from armlite.compiled.notes import notes
from armlite.compiled.records import edges_record
from armlite.compiled.writer import Writer, replacing
from armlite.errors import ArmliteError, ArmliteWarning, did_you_mean, needs_memory, require
from armlite.execution.edges import CARRIED, Shapes
from armlite.execution.lease import Lease
from armlite.graph import Graph
from armlite.native import Cpu, cpuid, cpus, host
from armlite.optimizer.passes import tidy
from armlite.planning.caches import with_room
from armlite.planning.compiler_lock import CompilerLock
from armlite.planning.foresight import foresee, typical_shapes
from armlite.planning.pins import require_known
from armlite.planning.samples import has_open_inputs, is_fixed, shaped
from armlite.planning.starts import TriedStarts
from armlite.runtime.carry import apply_carry
from armlite.runtime.cores import usable_cores
from armlite.runtime.settings import Choice, Settings

if TYPE_CHECKING:
    from armlite.descriptor import Descriptor

NamedShapes = Mapping[str, Sequence[int]]


@needs_memory("compile the model")
def compile(
    network: Graph,
    path: str | os.PathLike[str],
    backends: Choice | Sequence[Choice] | None = None,
    threads: int | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    cpu: str | Sequence[str] | None = None,
    *,
    pins: Mapping[str, str] | Mapping[type[Descriptor], str] | Mapping[str | type[Descriptor], str] | None = None,
    carry: Mapping[str, str] | None = None,
    shapes: NamedShapes | Sequence[NamedShapes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    progress: Callable[[str], None] | None = None,
) -> None:
    """Compile a network into one file, which `armlite.load_compiled` runs with no compiler and no CPU plugin.

    `cpu` names the CPU to run on, or several; by default it is this machine's. `threads` is the number to tune for,
    and the default at load. `shapes` has sizes of the inputs, by name, that get code of their own, or a list of such.
    `attachments` travel with the model. `progress` is told of each stage. The rest is as for `optimize`.
    """
    require(isinstance(network, Graph), "compile takes a Network; get one from armlite.load(path)")
    require(network.outputs, "the network has no outputs; mark one with network.output(tensor)")
    title = checked_path(path, "compile")
    require(
        progress is None or callable(progress), f"progress must be a function of a line of text, not {progress!r:.60}"
    )
    settings = Settings.checked(backends, threads, True, options, pins, carry)
    require(not settings.auto, "a compiled file must not depend on timings; name the backends in place of 'auto'")
    attachments = {} if attachments is None else attachments
    is_valid = isinstance(attachments, Mapping) and all(
        isinstance(n, str) and isinstance(d, bytes) for n, d in attachments.items()
    )
    require(is_valid, "attachments must map names to bytes")
    graph = network.with_layers(network.layers)
    carried = apply_carry(graph, settings.carry)
    with contextlib.closing(Lease()) as lease, replacing(title) as file:
        warned: set[str] = set()
        builds = [Build(each, settings, lease, warned) for each in _cpus(cpu)]
        graph, writer = tidy(graph), Writer(file)
        require_known(settings.pins, network, graph)
        starts = TriedStarts(graph, CompilerLock(lease))
        planning = _Planning(graph, builds, writer, progress or (lambda _: None))
        samples = planning.plan_all(wanted := _checked_shapes(graph, starts, shapes))
        index = {
            "inputs": {name: tensor.info for name, tensor in network.inputs.items() if name not in carried},
            "outputs": {name: tensor.info for name, tensor in network.outputs.items() if name not in settings.carry},
            "carried": carried,
            "metadata": network.metadata,
            "notes": notes(network, dict(zip(graph.inputs, wanted[0])) if wanted else {}),
            "attachments": {name: np.frombuffer(data, np.uint8) for name, data in attachments.items()},
            "threads": settings.threads,
            "samples": first_shapes(graph, starts, samples),
            "edges": edges_record(graph)[0],
            "starts": start_rules(graph, starts, samples),
            "probe": image_record(cpuid.PROBE, writer) if any(b.cpu.machine == "x86_64" for b in builds) else None,
            "builds": [build.finish(writer) for build in builds],
        }
        writer.finish(index)


class _Planning:
    def __init__(self, graph: Graph, builds: Sequence[Build], writer: Writer, progress: Callable[[str], None]) -> None:
        self._graph, self._builds, self._writer, self._progress = graph, builds, writer, progress
        self._count = 0

    def plan_all(self, wanted: Sequence[Shapes]) -> Shapes:
        """Plans for single shapes come first, as they are the quicker. Gives shapes that the file is sure to take."""
        graph = self._graph
        if not has_open_inputs(graph):
            self._plan_for(shapes := tuple(tensor.info.sizes for tensor in graph.inputs.values()))
            return shapes
        first = wanted[0] if wanted else typical_shapes(graph)
        fixed = wanted or [first] * _is_usual(graph, first)
        for shapes in fixed:
            self._plan_for(shapes)
        try:
            foresee(graph, first, True, self._add)
        except ArmliteError as problem:
            if not fixed:
                self._plan_for(first)  # its error, if it has one, says more
                raise ArmliteError(f"the model cannot be compiled for open sizes, as {problem}") from None
            only = " and ".join(str(dict(zip(graph.inputs, shapes))) for shapes in fixed)
            warnings.warn(f"the file takes only {only:.400}, as {problem}", ArmliteWarning, stacklevel=4)
        return first

    def _plan_for(self, shapes: Shapes) -> None:
        if is_fixed(self._graph):
            return self._add(with_room(self._graph))
        try:
            return foresee(self._graph, shapes, False, self._add)
        except ArmliteError:  # without tracing, the error names the layer
            return self._add(with_room(tidy(shaped(self._graph, shapes))))

    def _add(self, graph: Graph) -> None:
        """To every build, or to none."""
        sizes = ", ".join(f"[{', '.join(map(str, tensor.shape))}]" for tensor in [*graph.inputs.values()][:3])
        planned = []
        for build in self._builds:
            self._progress(f"plan {self._count + 1} for {build.cpu.name}: {sizes}{', ...' * (len(graph.inputs) > 3)}")
            planned.append(build.planned(graph))
        for build, plans in zip(self._builds, planned):
            build.write(plans, self._writer)
        self._count += 1


def _cpus(given: Any) -> list[Cpu]:
    names = ["native"] if given is None else given.split(",") if isinstance(given, str) else given
    is_valid = isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)
    require(is_valid, f"cpu must be a name such as 'cortex-a76', or a list of them, not {given!r:.80}")
    found = (host.cpu(usable_cores()) if name.strip().lower() == "native" else cpus.named(name) for name in names)
    return list({cpu[1:]: cpu for cpu in reversed([*found])}.values())[::-1]  # a board and its core need one build


def _checked_shapes(graph: Graph, starts: TriedStarts, given: Any) -> list[Shapes]:
    lists = [] if given is None else [given] if isinstance(given, Mapping) else given
    advice = "shapes must map input names to sizes, as in {'image': (1, 3, 224, 224)}, or be a list of such"
    require(isinstance(lists, Sequence) and all(isinstance(each, Mapping) for each in lists), advice)
    checked = []
    for named in lists:
        known = {name: tensor.info.sizes for name, tensor in graph.inputs.items() if tensor.info.is_static}
        for name, shape in named.items():
            require(name in graph.inputs, f"shapes names no input: {name!r}{did_you_mean(name, graph.inputs)}")
            info = graph.inputs[name].info
            known[name] = info.replace(shape=shape, ranked=True).sizes
            require(info.admits(known[name]), f"input {name!r} is {info}, so it cannot have the shape {shape}")
        for name in graph.inputs.keys() - known.keys():
            require(CARRIED + name in graph.outputs, f"shapes must give the sizes of {name!r} too")
        known |= starts.shapes(graph, known)
        checked.append(tuple(known[name] for name in graph.inputs))
        shaped(graph, checked[-1])
    return list(dict.fromkeys(checked))


def _is_usual(graph: Graph, shapes: Shapes) -> bool:
    """Whether most runs will have these shapes: the file was saved with them, or they are a batch of one."""
    return all(
        tensor.info.is_static or tensor.stored_shape == shape or (len(shape) > 1 and tensor.shape[1:] == shape[1:])
        for tensor, shape in zip(graph.inputs.values(), shapes)
    )
