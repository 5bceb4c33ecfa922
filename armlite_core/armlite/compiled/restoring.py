"""From a file's builds to the routines of the one that suits this CPU best."""

import errno
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from armlite.compiled.held_file import HeldFile
from armlite.compiled.reader import read_document
from armlite.compiled.records import Record, edges_from, program_from
from armlite.errors import ArmliteError
from armlite.execution.lease import Lease
from armlite.execution.memory import HOST, Memory
from armlite.execution.routine import Routine, Runnable
from armlite.native import host
from armlite.native.executable import Executable, Function
from armlite.native.linker import Image
from armlite.native.mapping import MappedImage
from armlite.tensor import Tensor

Options = Mapping[str, Mapping[str, Any]]


class StoredStep(NamedTuple):
    workload: Runnable
    memory: Memory
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def best_build(file: HeldFile, index: Record, title: str) -> Record:
    """Of those that run here, the one that uses most of the CPU, and then the one with the nearest size of cache."""
    builds: list[Record] = [build for build in index["builds"] if build["machine"] == host.machine()]
    if not builds:
        made_for = ", ".join(f"{build['cpu']} ({build['machine']})" for build in index["builds"])
        raise ArmliteError(
            f"{title!r} is compiled for {made_for}, and this is {host.describe()}; "
            "compile it again with this machine's CPU among --cpu, and use a 64-bit system"
        )
    features = host.features(lambda _: _mapped(file, index["probe"]))

    def fit(build: Record) -> tuple[int, ...]:
        """Code may be tuned by features that it does not need."""
        unlike = features.symmetric_difference(build["features"])
        return len(build["needs"]), -len(unlike), -abs(build["cache_bytes"] - host.cache_bytes())

    if usable := [build for build in builds if features.issuperset(build["needs"])]:
        return max(usable, key=fit)
    least = min(builds, key=lambda build: len(build["needs"]))
    lacking = ", ".join(need for need in least["needs"] if need not in features)
    raise ArmliteError(
        f"{title!r} is compiled for {least['cpu']}, and this CPU lacks {lacking}; "
        "compile it again with this machine's CPU, or an older one, among --cpu"
    )


class Restorer:
    def __init__(self, file: HeldFile, build: Record, threads: int, options: Options, lease: Lease) -> None:
        self._file, self._build, self._threads, self._options, self._lease = file, build, threads, options, lease
        self._backends: dict[str, Any] = {}

    def routines(self) -> list[Routine[StoredStep]]:
        spans = self._build["plans"]["one thread" if self._threads == 1 else "several threads"]
        routines = [self._routine(read_document(self._file, span)) for span in spans]
        for name in self._options.keys() - self._backends.keys():
            taking = " or ".join(map(repr, self._backends)) or "none"
            raise ArmliteError(f"the backend {name!r} takes no options from this file, {taking} does; compile it again")
        return routines

    @functools.cached_property
    def _code(self) -> MappedImage:
        return _mapped(self._file, self._build["code"])

    def _routine(self, plan: Record) -> Routine[StoredStep]:
        graph, tensors = edges_from(plan["edges"])
        steps = [self._step(step, tensors, len(plan["steps"]) == 1) for step in plan["steps"]]
        return Routine(graph, steps, plan["is_open"], plan["is_static"])

    def _step(self, step: Record, tensors: Sequence[Tensor], is_alone: bool) -> StoredStep:
        inputs, outputs = (tuple(tensors[number] for number in step[side]) for side in ("inputs", "outputs"))
        if "program" not in step:
            workload, memory = self._through_plugin(step, inputs, outputs)
            return StoredStep(workload, memory, inputs, outputs)
        program = program_from(step["program"])
        functions = {name: Function(self._code, name) for name in program.functions}
        executable = Executable(program, functions, self._threads, lambda: is_alone)
        executable.housed = {tensors[number]: offset for number, offset in step["housed"].items()}
        return StoredStep(executable, HOST, inputs, outputs)

    def _through_plugin(
        self, step: Record, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Runnable, Memory]:
        from armlite.backends import Unavailable, Workload, discovery

        name = step["backend"]
        try:
            if name not in self._backends:
                allowed = discovery.backend_class(name).load_options
                for key in self._options.get(name, {}).keys() - set(allowed):
                    others = ", ".join(allowed) or "none"
                    raise ArmliteError(
                        f"the option {key!r} of {name} cannot change at load, as {others} can; compile again"
                    )
                options = {**self._build["options"].get(name, {}), **self._options.get(name, {})}
                self._backends[name] = self._lease.add(discovery.create(name, options, self._threads))
            workload = self._backends[name].restore(step["saved"], inputs, outputs)
            if not isinstance(workload, Workload):
                raise TypeError(f"it gave a {type(workload).__name__}, not a Workload")
        except Unavailable as reason:
            raise ArmliteError(f"the compiled file needs the backend {name!r}, but {reason}") from None
        except (ArmliteError, MemoryError):
            raise
        except Exception as error:
            raise ArmliteError(
                f"backend {name!r} failed to restore its part of the file ({type(error).__name__}: {error}); "
                "compile the model again, and report this to the backend's authors"
            ) from error
        return workload, self._backends[name].memory


def _mapped(file: HeldFile, code: Record) -> MappedImage:
    start, length = code["span"]

    def stored() -> tuple[int, int]:
        if file.descriptor is None:
            raise OSError(errno.EPERM, f"{os.strerror(errno.EPERM)}, as the compiled file is not this user's own")
        file.holds_code = True
        return file.descriptor, start

    return MappedImage(Image(code["machine"], file[start : start + length], code["symbols"], code["imports"]), stored)
