"""The caller's samples: checked as they arrive, and kept on disk so that memory does not grow with their number."""

from __future__ import annotations

import os
import pickle
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from armlite.errors import ArmliteError, require
from armlite.graph import Graph
from armlite.runtime.inputs import checked_inputs
from armlite.tensor import Array, TensorInfo
from armlite.tools.input_files import Sample, find_samples

Feed = dict[str, Array]
Progress = Callable[[Iterable[Any], str], Iterable[Any]]

MOST_CALIBRATED = 256
MOST_HELD_OUT = 16
_HELD_OUT_EVERY = 8
_DISK_BYTES = 1 << 30
NO_SAMPLES = (
    "there are no samples; give some typical inputs to calibrate on, "
    "or quantise the weights alone with weights=8 (--weights 8)"
)


@dataclass(frozen=True)
class Titled:
    """A sample with the name that an error gives it."""

    title: str
    feed: Feed


class Shelf:
    """A random choice of the samples that it is offered, in their order."""

    def __init__(self, room: int) -> None:
        self._room, self._offered = room, 0
        self._random = random.Random(0)
        self._folder = tempfile.TemporaryDirectory(prefix="armlite-samples-")
        self._kept: list[int] = []

    def offer(self, feed: Feed) -> None:
        nbytes = sum(array.nbytes for array in feed.values())
        if len(self._kept) < min(self._room, max(_DISK_BYTES // (nbytes + 1), MOST_HELD_OUT)):
            self._keep(feed)
        elif (place := self._random.randrange(self._offered + 1)) < len(self._kept):
            self._path(self._kept.pop(place)).unlink()
            self._keep(feed)
        self._offered += 1

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Feed]:
        return self.spread(len(self))

    def spread(self, count: int) -> Iterator[Feed]:
        """At most so many, from all over."""
        count = min(count, len(self))
        for index in range(count):
            yield pickle.loads(self._path(self._kept[index * len(self) // count]).read_bytes())

    def close(self) -> None:
        self._folder.cleanup()

    def _keep(self, feed: Feed) -> None:
        try:
            self._path(self._offered).write_bytes(pickle.dumps(feed))
        except OSError as error:
            raise ArmliteError(
                f"cannot keep the samples in {self._folder.name}: {error.strerror}; set TMPDIR to a folder with room"
            ) from None
        self._kept.append(self._offered)

    def _path(self, number: int) -> Path:
        return Path(self._folder.name, str(number))


Feeds = Sequence[Feed] | Shelf


class Samples:
    """Those to calibrate on, and those that are held out to judge the result by."""

    def __init__(self) -> None:
        self.calibration, self.held_out = Shelf(MOST_CALIBRATED), Shelf(MOST_HELD_OUT)

    def read(self, source: Any, graph: Graph, progress: Progress) -> None:
        infos = {name: tensor.info for name, tensor in graph.inputs.items()}
        waiting = None
        for index, sample in enumerate(progress(_iterable(source, graph), "Reading the samples")):
            feed = _checked(sample, index, infos)
            if index % _HELD_OUT_EVERY == 2:
                self.held_out.offer(feed)
            elif index == 1:  # of only two, this one is held out
                waiting = feed
            else:
                self.calibration.offer(feed)
            if index == 2 and waiting is not None:
                self.calibration.offer(waiting)
                waiting = None
        if waiting is not None:
            self.held_out.offer(waiting)
        require(self.calibration, NO_SAMPLES)

    @property
    def are_few(self) -> bool:
        return bool(self.held_out) and len(self.calibration) + len(self.held_out) < _HELD_OUT_EVERY

    def close(self) -> None:
        self.calibration.close()
        self.held_out.close()


class Files:
    """Samples that are read one at a time."""

    def __init__(self, found: Sequence[Sample], read: Callable[[Sample], Feed]) -> None:
        self._found, self._read = found, read

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Titled]:
        return (Titled(sample.title, self._read(sample)) for sample in self._found)


def _iterable(source: Any, graph: Graph) -> Iterable[Any]:
    if isinstance(source, str | os.PathLike):
        return _folder(os.fsdecode(source), graph)
    require(not isinstance(source, Mapping), "samples must hold the inputs of many runs; put this dict in a list")
    if isinstance(source, np.ndarray) and [tensor.info.rank for tensor in graph.inputs.values()] == [source.ndim]:
        batch = next(iter(graph.inputs.values())).shape[0] or 1
        return [source[start : start + batch] for start in range(0, len(source), batch)]
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise ArmliteError(f"samples must be a folder, or an iterable of what run takes, not {source!r:.60}")
    iterable: Iterable[Any] = source
    return iterable


def _folder(path: str, graph: Graph) -> Files:
    from armlite.tools.images import PictureReader

    names, reader = list(graph.inputs), cache(lambda name: PictureReader(graph, input=name))

    def read(sample: Sample) -> Feed:
        return sample.read(names, lambda file, name: reader(name).read(file).array)

    return Files(find_samples([path], names), read)


def _checked(sample: Any, index: int, infos: Mapping[str, TensorInfo]) -> Feed:
    title, sample = (sample.title, sample.feed) if isinstance(sample, Titled) else (f"sample {index}", sample)
    try:
        feed = dict(zip(infos, checked_inputs(_arguments(sample, infos), infos, floats=True)))
    except ArmliteError as error:
        raise ArmliteError(f"{title}: {error}") from None
    for name, array in feed.items():
        if array.dtype.kind in "fc" and not np.isfinite(array).all():
            fault = "NaN" if np.isnan(array).any() else "infinity"
            raise ArmliteError(f"{title}: input {name!r} holds {fault}; mend that sample, or leave it out")
    return feed


def _arguments(sample: Any, infos: Mapping[str, TensorInfo]) -> Sequence[Any]:
    """A list holds one array for each input, unless it is itself the values of the only one."""
    if not isinstance(sample, list | tuple):
        return [sample]
    if len(infos) != 1:
        return sample
    (info,) = infos.values()
    return sample if sample and getattr(sample[0], "ndim", None) == info.rank else [sample]
