"""Whether backends="auto" keeps up with the best single backend.

    python benchmarks/auto.py models/*.tflite models/*.onnx [--backend cl,cpu] [--threads 2]

Each backend in turn is asked first, with the others behind it for the layers that it refuses. All take turns in one
process, on the same input. A time is the median of the turns. The last backend is timed twice, as two models, and the
ratio of those shows the noise.
"""

import statistics
from functools import partial

import models
from turns import one_turn, take_turns

import armlite

SECONDS_PER_TURN = 0.005


def contenders(path, names, threads):
    """For each single backend, for the last of them again and for "auto", a function that makes its model."""
    network = armlite.load(path, shapes=models.shapes(path))
    orders = [[first, *(name for name in names if name != first)] for first in (*names, names[-1])]
    return [partial(armlite.optimize, network, order, threads=threads) for order in (*orders, ["auto", *names])]


def settled_turn(run):
    one_turn(run, SECONDS_PER_TURN)  # while the threads of the one before still spin
    return one_turn(run, SECONDS_PER_TURN, calls=5)


def row(path, built, inputs, rounds):
    records = take_turns([partial(settled_turn, partial(model.run, inputs)) for model in built], rounds)
    *single, again, auto = map(statistics.median, records)
    used = ", ".join(sorted({record.backend for record in built[-1].placement}))
    times = (f"{1e3 * seconds:.3f}" for seconds in (*single, auto))
    return " | ".join(["", path.stem, *times, used, f"{auto / min(single):.2f}", f"{again / single[-1]:.2f}", ""])


def main():
    parser = models.parser(__doc__, rounds=25)
    parser.set_defaults(backend="cl,cpu")
    arguments = parser.parse_args()
    names = arguments.backend.split(",")
    print("| Model |", *(f"{name}, ms |" for name in (*names, "auto")), "It chose | Over the best | Noise |")
    print("| --- |" + " ---: |" * (len(names) + 1) + " --- | ---: | ---: |")
    for path in arguments.models:
        built = [make() for make in contenders(path, names, arguments.threads)]
        print(row(path, built, models.benchmark(path, arguments.threads).inputs, arguments.rounds).strip(), flush=True)


if __name__ == "__main__":
    main()
