"""The time from the start of a process to its first answer, and its peak memory, beside LiteRT or ONNX Runtime.

    pip install ai-edge-litert onnxruntime
    python benchmarks/startup.py MODEL...

armlite is measured with an empty cache, where it compiles its kernels, and again with the cache that this filled.
Each figure is the best of the rounds, and includes Python and NumPy.
"""

import sys
import tempfile
from pathlib import Path

import models

from armlite import ArmliteError


def one_round(bench, backend, peer):
    with tempfile.TemporaryDirectory() as cache:
        return [bench.time(name, runs=1, cache=Path(cache)) for name in (backend, backend, peer)]


def cell(timings):
    if problem := timings[0].problem:
        print(f"{timings[0].name}: {problem:.200}", file=sys.stderr)
        return "-"
    seconds, peaks = min(timing.first_answer for timing in timings), [timing.peak_bytes for timing in timings]
    return f"{seconds:.2f} s" + (f", {min(peaks) / 2**20:.0f} MiB" if all(peaks) else "")


def main():
    arguments = models.parser(__doc__).parse_args()
    print(f"| model | empty cache | warm cache | LiteRT or ONNX Runtime |\n{'| --- ' * 4}|")
    for model in arguments.models:
        bench, peer = models.benchmark(model, arguments.threads), models.own_runtime(model)
        rounds = [one_round(bench, arguments.backend, peer) for _ in range(arguments.rounds)]
        print(f"| {model.name} | {' | '.join(map(cell, zip(*rounds)))} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except ArmliteError as error:
        sys.exit(str(error))
