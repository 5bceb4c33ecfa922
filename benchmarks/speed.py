"""The time of a run, arrays in to arrays out, beside LiteRT, ONNX Runtime and OpenVINO.

    pip install ai-edge-litert onnxruntime && pip install --no-deps openvino
    python benchmarks/fetch_models.py models
    python benchmarks/speed.py models/*.tflite models/*.onnx [--threads 2]

Each runtime has a process of its own and the same input, and they take turns. A time is the median of the turns, and a
ratio the median of the turns' ratios. A runtime that is missing, or cannot run a model, shows a dash.
"""

import contextlib
import multiprocessing
import os
import signal
import statistics
import sys

import models
from turns import one_turn, take_turns

from armlite import ArmliteError

PEERS = ("litert", "onnxruntime", "openvino")


def work(channel, bench, name, seconds):
    """Say what is wrong, or that nothing is; then take a turn whenever asked."""
    try:
        run = bench.prepare(name)
        run()
    except Exception as error:
        channel.send(" ".join(str(error).split()) or repr(error))
        return
    channel.send(None)
    while True:
        channel.recv()
        channel.send(one_turn(run, seconds, calls=3))


class Runtime:
    """A runtime in a process of its own. That is stopped between turns, as idle thread pools spin."""

    def __init__(self, bench, name, seconds):
        context = multiprocessing.get_context("spawn")
        self._channel, far_end = context.Pipe()
        self._process = context.Process(target=work, args=(far_end, bench, name, seconds))
        self._process.start()
        far_end.close()

    def problem(self):
        try:
            return self._answer()
        except EOFError:
            return "its process died"

    def turn(self):
        self._signal("SIGCONT")
        self._channel.send(None)
        return self._answer()

    def close(self):
        self._process.kill()
        self._process.join()

    def _answer(self):
        answer = self._channel.recv()
        self._signal("SIGSTOP")
        return answer

    def _signal(self, name):
        if hasattr(signal, name):  # Windows has neither
            os.kill(self._process.pid, getattr(signal, name))


def race(bench, names, rounds, seconds):
    """The time of each turn, for each runtime that can run the model."""
    with contextlib.ExitStack() as stack:
        turns = {}
        for name in names:
            runtime = stack.enter_context(contextlib.closing(Runtime(bench, name, seconds)))
            if problem := runtime.problem():
                print(f"{name}: {problem:.200}", file=sys.stderr)
            else:
                turns[name] = runtime.turn
        return dict(zip(turns, take_turns(turns.values(), rounds)))


def main():
    parser = models.parser(__doc__, rounds=11)
    parser.add_argument("--seconds", type=float, default=0.08, help="of each turn (0.08)")
    arguments = parser.parse_args()
    columns, ratios = [arguments.backend, *PEERS], []
    print(f"| model | {' | '.join(f'{name} (ms)' for name in columns)} | against the fastest peer |\n{'| --- ' * 6}|")
    for model in arguments.models:
        names = [arguments.backend, models.own_runtime(model), "openvino"]
        times = race(models.benchmark(model, arguments.threads), names, arguments.rounds, arguments.seconds)
        cells = [f"{statistics.median(times[name]) * 1e3:.3f}" if name in times else "-" for name in columns]
        ours, ratio = times.pop(arguments.backend, None), "-"
        if ours and times:
            fastest = min(times.values(), key=statistics.median)
            ratios.append(statistics.median(theirs / own for theirs, own in zip(fastest, ours)))
            ratio = f"{ratios[-1]:.2f}x"
        print(f"| {model.name} | {' | '.join(cells)} | {ratio} |", flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean over {len(ratios)} models: {mean:.2f}x; the least is {min(ratios):.2f}x")


if __name__ == "__main__":
    try:
        main()
    except ArmliteError as error:
        sys.exit(str(error))
