"""armlite beside ONNX Runtime on streams of calls whose sizes do not repeat.

    python benchmarks/fetch_models.py FOLDER --streams
    python benchmarks/streams.py FOLDER [STREAM...]

Each turn is a new process. It warms up on other sizes, and is then timed over the whole stream, so whatever is still
compiled by then counts. armlite carries a decoder's cache; ONNX Runtime is handed it back. The exit status is 1 if
their answers differ.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from stream_calls import STREAMS, past
from turns import take_turns


class Runtime:
    """What the two have in common. `shapes` has those of the inputs, with no number where one is open."""

    def empty_caches(self, part):
        caches = {name: shape for name, shape in self.shapes.items() if name.startswith("past") and part in name}
        return {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in caches.items()}

    def run(self, feed):
        """Exporters differ in the inputs that they keep."""
        return self.call({name: array for name, array in feed.items() if name in self.shapes})


class Armlite(Runtime):
    def __init__(self, path, carried, arguments):
        import armlite

        network = armlite.load(path)
        carry = {name: past(name) for name in network.outputs if carried and carried in name}
        self.model = armlite.optimize(network, arguments.backend, arguments.threads, carry=carry)
        self.shapes = {name: info.shape for name, info in self.model.inputs.items()}
        self.call, self.reset = self.model.run, self.model.reset_state

    def layers_on_ref(self):
        return sum(record.backend == "ref" for record in self.model.placement)


class OnnxRuntime(Runtime):
    def __init__(self, path, carried, arguments):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = arguments.threads, 3
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.shapes = {port.name: port.shape for port in self.session.get_inputs()}
        self.names = [port.name for port in self.session.get_outputs()]
        self.carry = {name: past(name) for name in self.names if carried and carried in name}
        self.reset()

    def reset(self):
        self.cache = {name: array for name, array in self.empty_caches("").items() if name in self.carry.values()}

    def call(self, feed):
        outputs = dict(zip(self.names, self.session.run(None, feed | self.cache)))
        self.cache = {name: outputs.pop(output) for output, name in self.carry.items()}
        return outputs

    def layers_on_ref(self):
        return 0


class Turn(NamedTuple):
    seconds: float
    peak_bytes: int | None
    layers_on_ref: int
    answers: list


def turn(kind, name, arguments):
    stream = STREAMS[name]
    runtime = kind(arguments.folder / stream.file, stream.carried, arguments)
    for _ in stream.answers(runtime, np.random.default_rng(1), warming=True):
        pass
    start = time.perf_counter()
    answers = [np.array(answer) for answer in stream.answers(runtime, np.random.default_rng(0), warming=False)]
    return Turn(time.perf_counter() - start, peak_bytes(), runtime.layers_on_ref(), answers)


def peak_bytes():
    status = Path("/proc/self/status")
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines()) if status.exists() else {}
    return int(fields["VmHWM"].split()[0]) * 1024 if "VmHWM" in fields else None


def in_new_process(*arguments):
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        os.environ["ARMLITE_CACHE_DIR"] = cache  # or an earlier turn would have compiled for this one
        return pool.submit(turn, *arguments).result()


def error(ours, theirs):
    if ours.shape != theirs.shape:
        return np.inf
    return float(np.nan_to_num(np.abs(ours - theirs).max() / np.abs(theirs).max(), nan=np.inf))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("streams", nargs="*", help=f"some of {', '.join(STREAMS)}")
    parser.add_argument("--backend", default="cpu", help="armlite's backend (cpu)")
    parser.add_argument("--threads", type=int, default=1, help="for both runtimes (1)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each runtime (3)")
    arguments = parser.parse_args()
    names = arguments.streams or list(STREAMS)
    for name in names:
        if name not in STREAMS:
            parser.error(f"there is no stream {name}; choose from {', '.join(STREAMS)}")
        if not (path := arguments.folder / STREAMS[name].file).exists():
            parser.error(f"there is no {path}; run fetch_models.py {arguments.folder} --streams")
    print("| Stream | Calls | armlite, s | ONNX Runtime, s | Speed-up | Peak MiB, each | Error | Layers on `ref` |")
    print("| --- |" + " ---: |" * 7)
    ratios, wrong = [], []
    for name in names:
        measures = [partial(in_new_process, kind, name, arguments) for kind in (Armlite, OnnxRuntime)]
        ours, theirs = records = take_turns(measures, arguments.rounds)
        seconds = [statistics.median(each.seconds for each in record) for record in records]
        peaks = " and ".join(f"{r[-1].peak_bytes / 2**20:.0f}" if r[-1].peak_bytes else "-" for r in records)
        worst = max(map(error, ours[-1].answers, theirs[-1].answers))
        ratios.append(seconds[1] / seconds[0])
        wrong += [name] * (worst > STREAMS[name].tolerance)
        cells = [name, len(ours[-1].answers), *(f"{each:.2f}" for each in seconds), f"{ratios[-1]:.2f}x", peaks]
        print("|", " | ".join(map(str, [*cells, f"{worst:.0e}", ours[-1].layers_on_ref])), "|", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")
    return f"The answers differ in {', '.join(wrong)}." if wrong else None


if __name__ == "__main__":
    sys.exit(main())
