"""The time from the start of a process to its first answer, and its peak memory, beside LiteRT or ONNX Runtime.

    pip install ai-edge-litert onnxruntime
    python benchmarks/startup.py MODEL...

armlite is measured with an empty cache, where it compiles its kernels, again with the cache that this filled, and
from a compiled file. Each figure is the best of the rounds, and includes Python and NumPy. Install from wheels: without
cached bytecode, most of the time goes on compiling Python.
"""

import sys
import tempfile
from pathlib import Path

import models

import armlite
from armlite import ArmliteError
from armlite.tools.benchmark import CompiledBenchmark


def compiled_benchmark(model, bench, backend, folder):
    path = str(Path(folder, "model.armlite"))
    shapes = {name: array.shape for name, array in bench.inputs.items()}
    armlite.compile(armlite.load(model, shapes), path, [backend], bench.threads)
    with armlite.load_compiled(path, bench.threads) as loaded:
        return CompiledBenchmark(path, loaded, bench.inputs, {})


def one_round(bench, compiled, backend, peer):
    turns = (bench, backend), (bench, backend), (compiled, "compiled file"), (bench, peer)
    with tempfile.TemporaryDirectory() as cache:
        return [each.time(name, runs=1, cache=Path(cache)) for each, name in turns]


def cell(timings):
    if problem := timings[0].problem:
        print(f"{timings[0].name}: {problem:.200}", file=sys.stderr)
        return "-"
    seconds, peaks = min(timing.first_answer for timing in timings), [timing.peak_bytes for timing in timings]
    return f"{seconds:.3f} s" + (f", {min(peaks) / 2**20:.0f} MiB" if all(peaks) else "")


def main():
    arguments = models.parser(__doc__, rounds=3).parse_args()
    print(f"| model | empty cache | warm cache | compiled file | LiteRT or ONNX Runtime |\n{'| --- ' * 5}|")
    for model in arguments.models:
        bench, peer = models.benchmark(model, arguments.threads), models.own_runtime(model)
        with tempfile.TemporaryDirectory() as folder:
            compiled = compiled_benchmark(model, bench, arguments.backend, folder)
            rounds = [one_round(bench, compiled, arguments.backend, peer) for _ in range(arguments.rounds)]
        print(f"| {model.name} | {' | '.join(map(cell, zip(*rounds)))} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except ArmliteError as error:
        sys.exit(str(error))
