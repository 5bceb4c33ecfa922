"""Timing a model on armlite's backends and, when asked, on other runtimes. Each gets a fresh process."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from armlite import _text
from armlite.backends import discovery
from armlite.compiled.model import CompiledModel
from armlite.errors import ArmliteError, did_you_mean, require
from armlite.importers import load
from armlite.planning.samples import likely_graph, sample_inputs
from armlite.runtime.cores import usable_cores
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.settings import AUTO
from armlite.tools._timed_process import PREPARE, Run

PEERS = {"litert": "ai_edge_litert", "onnxruntime": "onnxruntime", "openvino": "openvino", "ncnn": "ncnn", "mnn": "MNN"}
"""The other runtimes, with the module of each."""
_CONVERTED = {
    "ncnn": ("pnnx", ("{}.ncnn.param", "{}.param", "{}_ncnn_model/model.ncnn.param")),
    "mnn": ("mnnconvert", ("{}.mnn",)),
}
"""For those that need a file of their own: what writes it, and its usual names beside the model."""
_LEAST_RUNS, _MOST_RUNS = 5, 100_000


@dataclass(frozen=True)
class Timing:
    """All times are in seconds, and those of runs are from arrays in to arrays out."""

    name: str
    problem: str | None = None
    load: float | None = None
    """Importing the runtime, reading the file and compiling it."""
    first_run: float | None = None
    first_answer: float | None = None
    """From the start of the process."""
    runs: int = 0
    percentiles: dict[str, float] = field(default_factory=dict)
    peak_bytes: int | None = None
    """Of the whole process, Python and NumPy included."""
    layers: dict[str, int] = field(default_factory=dict)
    """How many layers each backend took."""


class Benchmark:
    """A model file with fixed inputs, random unless they are given."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        inputs: Mapping[str, Any] | None = None,
        *,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
        signature: str | None = None,
        threads: int | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        if isinstance(path, str) and path.startswith("hf://"):
            from armlite.importers.hub import fetch

            path = fetch(path)  # the peers need a file
        network = load(path, shapes, signature=signature)
        wanted = {name: tensor.info for name, tensor in network.inputs.items()}
        arrays = sample_inputs(likely_graph(network)) if inputs is None else checked_inputs([inputs], wanted)
        self.inputs = dict(zip(wanted, arrays))
        self.threads = threads or usable_cores()
        dynamic = {name: array.shape for name, array in self.inputs.items() if not wanted[name].is_static}
        self._job: dict[str, Any] = {
            "model": os.fspath(path),
            "shapes": {**(shapes or {}), **dynamic} or None,
            "signature": signature,
            "threads": self.threads,
            "options": options,
        }

    def time(self, name: str, seconds: float = 2.0, runs: int | None = None, cache: Path | None = None) -> Timing:
        """Time a backend, "auto" or a peer, for so many seconds or else so many runs.

        What a backend refuses goes to the CPU backends. `cache` stands in for the user's cache folder.
        """
        try:
            job = self._job_for(name)
        except ArmliteError as reason:
            return Timing(name, str(reason))
        job |= {"seconds": seconds, "least_runs": runs or _LEAST_RUNS, "most_runs": runs or _MOST_RUNS}
        figures = self._in_new_process(job, {"ARMLITE_CACHE_DIR": str(cache)} if cache else {})
        if times := figures.pop("times", None):
            marks = np.percentile(times, [0, 50, 90, 99]).tolist()
            figures |= {"runs": len(times), "percentiles": dict(zip(("min", "p50", "p90", "p99"), marks))}
        return Timing(name, **figures)

    def prepare(self, name: str) -> Run:
        """What `time` times, as a function in this process."""
        job = self._job_for(name)
        return PREPARE[job["runtime"]](job, self.inputs, {})

    def _job_for(self, name: str) -> dict[str, Any]:
        peer, _, file = name.partition("=")
        if peer not in PEERS:
            return self._job | {"runtime": "armlite", "backends": self._order(name)}
        package = PEERS[peer].replace("_", "-")
        require(importlib.util.find_spec(PEERS[peer]), f"it is not installed; pip install {package}")
        if peer not in _CONVERTED:
            return self._job | {"runtime": peer}
        model, options = Path(self._job["model"]), self._job["options"] or {}
        return self._job | {
            "runtime": peer,
            "converted": str(_converted(peer, model, file)),
            "channels_last": model.suffix.lower() != ".onnx",
            "half": any(each.get("precision") == "fp16" for each in options.values()),
        }

    def _order(self, name: str) -> list[str]:
        if name == AUTO:
            return [name]
        options = self._job["options"] or {}
        # It must be able to start, or it would be skipped and credited with another's time.
        discovery.create(name, options.get(name, {}), 1).close()
        ranked = discovery.ranked()
        after = ranked[ranked.index(name) + 1 :] if name in ranked else ranked
        return [name] if name == "ref" else [name, *after]

    def _in_new_process(self, job: dict[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="armlite-bench-") as folder:
            files = {name: os.path.join(folder, f"{index}.npy") for index, name in enumerate(self.inputs)}
            for name, file in files.items():
                np.save(file, self.inputs[name])
            result = Path(folder, "result.json")
            process = subprocess.run(
                [sys.executable, "-P", str(Path(__file__).with_name("_timed_process.py"))],
                input=json.dumps(job | {"inputs": files, "result": str(result), "launched": time.time()}).encode(),
                env={**os.environ, **environment},
                capture_output=True,
            )
            if not result.exists():
                last_words = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                return {"problem": f"its process ended with status {process.returncode} {last_words}".strip()}
            figures: dict[str, Any] = json.loads(result.read_text())
            return figures


def _converted(peer: str, model: Path, given: str) -> Path:
    converter, names = _CONVERTED[peer]
    stems = model.stem, re.sub(r"\W", "_", model.stem)  # pnnx makes an identifier of it
    usual = [model.parent / name.format(stem) for name in names for stem in stems]
    for file in [Path(given).expanduser()] if given else usual:
        if file.is_file():
            return file
    raise ArmliteError(
        f"there is no {given or usual[0].name}; convert the model with {converter}, or write {peer}=FILE"
    )


class CompiledBenchmark(Benchmark):
    """A compiled file, with the threads that `model` was loaded with. The name given to `time` is only a label."""

    def __init__(
        self, path: str, model: CompiledModel, inputs: Mapping[str, Any], options: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self.inputs, self.threads = dict(zip(model.inputs, checked_inputs([inputs], model.inputs))), model.threads
        self._job = {"runtime": "compiled", "model": path, "threads": model.threads, "options": options}

    def _job_for(self, name: str) -> dict[str, Any]:
        return dict(self._job)


def contenders(backends: Sequence[str] | None = None, peers: Sequence[str] = ()) -> list[str]:
    """The names to time: these backends or else all that can run here, then the peers, which may be "name=file"."""
    for peer, _, file in (each.partition("=") for each in peers):
        require(peer in PEERS, f"there is no peer {peer!r}{did_you_mean(peer, PEERS)}; there are {', '.join(PEERS)}")
        require(not file or peer in _CONVERTED, f"{peer} reads the model itself; leave out ={file}")
    if not backends:
        backends = [s.name for s in discovery.available_backends() if s.available and s.name != "ref"] or ["ref"]
    return list(dict.fromkeys([*backends, *peers]))


def table(timings: Iterable[Timing]) -> str:
    rows = []
    for timing in timings:
        times = [timing.load, timing.first_run, *map(timing.percentiles.get, ("min", "p50", "p90", "p99"))]
        memory = _text.size(timing.peak_bytes) if timing.peak_bytes else ""
        note = timing.problem or ", ".join(f"{count} on {backend}" for backend, count in timing.layers.items())
        rows.append((timing.name, *(_text.duration(t) if t else "" for t in times), timing.runs or "", memory, note))
    return _text.table(
        ("", ">load", ">first run", ">min", ">median", ">p90", ">p99", ">runs", ">peak memory", ""), rows
    )
