"""The time of a run, arrays in to arrays out, beside LiteRT, ONNX Runtime and OpenVINO, on your own models.

    pip install ai-edge-litert onnxruntime && pip install --no-deps openvino
    python benchmarks/speed.py MODEL... [--threads 2]

The runtimes take turns, each in a fresh process with the same random input. A figure is the best of the rounds'
medians, as a busy machine only ever adds time. A runtime that is missing, or cannot run a model, shows a dash.
"""

import statistics
import sys

import models

from armlite import ArmliteError


def best_medians(bench, names, rounds, seconds):
    medians = {name: [] for name in names}
    for _ in range(rounds):
        for name in list(medians):
            timing = bench.time(name, seconds)
            if timing.problem:
                print(f"{name}: {timing.problem:.200}", file=sys.stderr)
                del medians[name]
            else:
                medians[name].append(timing.percentiles["p50"])
    return {name: min(times) for name, times in medians.items()}


def main():
    parser = models.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each round (1)")
    arguments = parser.parse_args()
    columns, ratios = [arguments.backend, "litert", "onnxruntime", "openvino"], []
    print(f"| model | {' | '.join(f'{name} (ms)' for name in columns)} | against the fastest peer |\n{'| --- ' * 6}|")
    for model in arguments.models:
        names = [arguments.backend, models.own_runtime(model), "openvino"]
        times = best_medians(models.benchmark(model, arguments.threads), names, arguments.rounds, arguments.seconds)
        cells = [f"{times[name] * 1e3:.3f}" if name in times else "-" for name in columns]
        ours, ratio = times.pop(arguments.backend, None), "-"
        if ours and times:
            ratios.append(min(times.values()) / ours)
            ratio = f"{ratios[-1]:.2f}x"
        print(f"| {model.name} | {' | '.join(cells)} | {ratio} |", flush=True)
    if ratios:
        print(f"\nGeometric mean over {len(ratios)} models: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    try:
        main()
    except ArmliteError as error:
        sys.exit(str(error))
