"""`load_compiled`, and the `CompiledModel` that it returns."""

from __future__ import annotations

import errno
import os
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from armlite._locks import importing
from armlite.compiled.executor import StoredExecutor, StoredStarts
from armlite.compiled.names import checked_path
from armlite.compiled.records import edges_from
from armlite.errors import ArmliteError, needs_memory, require
from armlite.execution.samples import random_array
from armlite.runtime.carry import Carry
from armlite.runtime.cores import checked_threads, usable_cores
from armlite.runtime.running import Running
from armlite.tensor import Array


def load_compiled(
    path: str | os.PathLike[str], threads: int | None = None, *, options: Mapping[str, Mapping[str, Any]] | None = None
) -> CompiledModel:
    """Open a file that `armlite.compile` has written. It holds machine code, so open only one that you trust.

    `threads` defaults to those given to `compile`, or else to the cores that the process may use. `options` is for
    those of a backend that do not change its code, such as cl's device.
    """
    title = checked_path(path, "load_compiled")
    require(
        not title.startswith("hf://"), "a compiled file is code, so it is never fetched; compile the model yourself"
    )
    require(sys.platform == "linux", "compiled files run on Linux; here, use armlite.optimize")
    is_valid = options is None or (
        isinstance(options, Mapping) and all(isinstance(o, Mapping) for o in options.values())
    )
    require(is_valid, f"options go by backend, as in {{'name': {{'option': value}}}}, not {options!r:.80}")
    return CompiledModel(title, checked_threads(threads), options or {})


class CompiledModel(Running[StoredExecutor]):
    """A model from a compiled file. Any number of threads may call it at once."""

    _opener = "load_compiled"

    def __init__(self, title: str, threads: int | None, options: Mapping[str, Mapping[str, Any]]) -> None:
        super().__init__()
        try:
            with needs_memory("load the compiled file"):
                self._start(title, threads, options)
        except BaseException:
            self.close()
            raise

    def _start(self, title: str, threads: int | None, options: Mapping[str, Mapping[str, Any]]) -> None:
        with importing("armlite.compiled.restoring"):  # these need what only Linux has
            from armlite.compiled.held_file import HeldFile
            from armlite.compiled.reader import read_document
            from armlite.compiled.restoring import Restorer, best_build

        try:
            file = HeldFile.open(title)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            raise ArmliteError(f"cannot read {title!r}: {error.strerror}; check the path and its permissions") from None
        self._is_lost = False
        file.on_loss = partial(_lose, weakref.ref(self))
        index = read_document(file, (file.header.index_start, file.header.index_bytes))
        build = best_build(file, index, title)
        self._source = os.path.abspath(title), threads, dict(options), file.header.checksum
        self._sample_shapes = index["samples"]
        self.inputs, self.outputs, self.metadata = index["inputs"], index["outputs"], index["metadata"]
        self.notes: dict[str, str] = index["notes"]
        """What only the network could tell those who read pictures and answers."""
        self.attachments: dict[str, Array] = index["attachments"]
        """Files that travel with the model, such as a tokenizer, as arrays of bytes."""
        self.cpus: list[str] = [each["cpu"] for each in index["builds"]]
        """All that the file is compiled for."""
        self.cpu: str = build["cpu"]
        """The one whose code runs here."""
        self.layers: dict[str, int] = build["layers"]
        """How many each backend has."""
        self.threads: int = threads or index["threads"] or usable_cores()
        graph, _ = edges_from(index["edges"])
        executor = StoredExecutor(graph, Restorer(file, build, self.threads, options, self._lease).routines())
        carried = index["carried"]
        self._open(executor, Carry(carried, graph, StoredStarts(graph, index["starts"])) if carried else None)

    @needs_memory("make inputs")
    def sample_inputs(self, seed: int = 0) -> dict[str, Array]:
        """Seeded random inputs, of the shapes that the file was first compiled for."""
        import numpy.random

        generator, shapes = numpy.random.default_rng(seed), self._sample_shapes
        return {name: random_array(info.with_shape(shapes[name]), generator) for name, info in self.inputs.items()}

    def close(self) -> None:
        self.attachments = {}
        super().close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the file's path, and the state."""
        return _reopened, self._source, self._saved_state()

    def _tap(self, tensors: str | Sequence[str], given: tuple[str, ...]) -> StoredExecutor:
        require(not tensors, "a compiled file gives only its outputs; make the tensor one before you compile")
        return self._live()

    def _refuse_closed(self) -> NoReturn:
        require(not self._is_lost, "the model's file was written over before it could be copied; load it again")
        super()._refuse_closed()


def _reopened(path: str, threads: int | None, options: Mapping[str, Mapping[str, Any]], checksum: int) -> CompiledModel:
    model = CompiledModel(path, threads, options)
    require(model._source[-1] == checksum, f"{path!r} has changed since the model was pickled; load it again")
    return model


def _lose(reference: weakref.ref[CompiledModel]) -> None:
    if model := reference():
        model._is_lost = True
        model.close()
        patience = time.monotonic() + 40  # a forked child counts runs that it does not have
        while model._lease.users and time.monotonic() < patience:
            time.sleep(0.001)
