"""A model from a compiled file beside the same model from `optimize`: its answers, its speed, and the file's size."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import models
import numpy as np
from turns import one_turn, take_turns

import armlite


def compare(path, args, file):
    network, inputs = armlite.load(path, models.shapes(path)), models.benchmark(path, args.threads).inputs
    armlite.compile(network, file, [args.backend], args.threads)
    rivals = armlite.load_compiled(file), armlite.optimize(network, [args.backend], args.threads)
    stored, fresh = (model.run(inputs) for model in rivals)
    is_same = all(np.array_equal(stored[name], fresh[name], equal_nan=True) for name in fresh)
    turns = take_turns([partial(one_turn, partial(model.run, inputs), 0.03, 2) for model in rivals], args.rounds)
    ratio = statistics.median(a / b for a, b in zip(*turns))
    answers, size = "the same bytes" if is_same else "OTHER ANSWERS", file.stat().st_size / path.stat().st_size
    print(f"{path.stem:32} {answers}, {ratio:.3f} of the time, {size:.2f} of the model's size", flush=True)
    return ratio


if __name__ == "__main__":
    args = models.parser(__doc__, rounds=21).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ratios = [compare(path, args, Path(folder, "model.armlite")) for path in args.models]
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")
