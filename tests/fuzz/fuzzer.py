"""Damages models, and checks that each ends in a result or an `ArmliteError`.

    python -m tests.fuzz.fuzzer --cases 100000 --seed 1 --keep FOLDER

Cases run in a worker process under caps on memory and time, so that a crash or a hang is a finding like any other.
The seed and a case's number settle the case: `--first N --cases 1` runs it again.
"""

import argparse
import collections
import faulthandler
import json
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import armlite
from armlite.backends import discovery
from armlite.layers.recurrent import Recurrent
from armlite.testing.trial import Trial
from tests.fuzz import seeds
from tests.fuzz.geometry import hostile_layer
from tests.fuzz.mutations import hostile_integer, mutate

# Small limits keep sound but large cases quick, so that whatever overruns a cap is something that no limit bounds.
LIMITS = {
    "tensor_bytes": 1 << 20,
    "memory_bytes": 16 << 20,
    "layers": 500,
    "loop_iterations": 50,
    "operations": 1 << 29,
}
SPARE_BYTES, CPU_SECONDS, WALL_SECONDS = 1 << 30, 5, 120
# How armlite reports an exception that escaped from a backend. Validation should have come first.
_ESCAPED = re.compile(r"backend '\w+'.* failed (with|to)")


def exercise(data, rng, backends=("ref", "cpu")):
    """Load, optimise and run, and say how far that got."""
    stage, inputs, answers = "refused by load", None, []
    try:
        network = armlite.load(data)
        for backend in backends:
            stage = "refused by optimize"
            model = armlite.optimize(network, [backend], threads=1)
            inputs = inputs or _inputs(model, rng)
            stage = "refused by run"
            try:
                answers.append(model.run(inputs))
            except armlite.ArmliteError as error:
                _check_message(error)
                answers.append(None)
            _check_text(model.explain())
    except armlite.ArmliteError as error:
        _check_message(error)
        return stage
    tensors = [tensor for layer in network.layers for tensor in (*layer.inputs[:1], *layer.outputs)]
    if None not in answers and all(tensor.dtype.itemsize == 1 for tensor in tensors):
        np.testing.assert_equal(answers[-1], answers[0], "the backends give different bytes")
    return stage if None in answers else "ran"


def exercise_layer(rng):
    """If the reference can run a hostile layer, cpu must give its answer and stay within its buffers."""
    stage = "refused by validation"
    try:
        network, inputs = hostile_layer(rng)
        stage = "refused by optimize or run"
        for backend in "cpu", "ref":
            armlite.optimize(network, [backend], threads=1).run(inputs)
        network.evaluate(*inputs.values())
    except armlite.ArmliteError as error:
        _check_message(error)
        return stage
    descriptor = network.layers[0].descriptor
    # Over a long sequence, random weights amplify rounding without bound. Only the buffers are judged then.
    tolerance = 1e9 if isinstance(descriptor, Recurrent) else 1e-4
    Trial(discovery.create("cpu", {}, 1), tolerance=tolerance).hold(network, [(repr(descriptor), inputs)])
    return "ran"


def _inputs(model, rng):
    inputs = model.sample_inputs()
    for array in inputs.values():
        if array.size and array.dtype.kind == "i" and array.itemsize >= 4 and rng.random() < 0.3:
            array.flat[rng.randrange(array.size)] = np.array(hostile_integer(rng)).astype(array.dtype)
    return inputs


def _check_message(error):
    assert not isinstance(error, MemoryError), f"a limit should have come first: {error}"
    assert not _ESCAPED.search(str(error)), error
    _check_text(str(error))


def _check_text(text):
    assert text.replace("\n", "").isprintable(), f"control codes in {text!r}"


def cap_memory(spare=SPARE_BYTES):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare, resource.getrlimit(resource.RLIMIT_AS)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _work(numbers, run_case, pipe, log, cpu_seconds):
    os.dup2(log.fileno(), 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGPROF, log, chain=True)
    warnings.simplefilter("error")
    cap_memory()
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.alarm(WALL_SECONDS)
        try:
            pipe.send((run_case(number), None))
        except Exception as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if "armlite" in frame.filename][-1:] or frames[-1:]
            where = f"{Path(place[0].filename).name}:{place[0].lineno}"
            pipe.send((f"{type(error).__name__} at {where}", ascii(str(error))[:400]))


def supervise(numbers, run_case, cpu_seconds=CPU_SECONDS):
    """Yield each case's number, its outcome and, if that is a fault, the details. A worker that dies is replaced."""
    context, numbers = multiprocessing.get_context("fork"), collections.deque(numbers)
    while numbers:
        receiver, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            worker = context.Process(
                target=_work, args=(list(numbers), run_case, sender, log, cpu_seconds), daemon=True
            )
            worker.start()
            sender.close()
            try:
                while numbers:
                    outcome = receiver.recv()
                    yield numbers.popleft(), *outcome
            except EOFError:
                worker.join()
                log.seek(0)
                hung = -worker.exitcode in (signal.SIGPROF, signal.SIGALRM)
                yield numbers.popleft(), "hang" if hung else f"crash with status {worker.exitcode}", log.read(1500)
            worker.join()


def sound_models(corpus=()):
    """Half of all cases start from the models of several operators, and half from the rest."""
    singles = [*seeds.one_operator_models(), *((path.name, path.read_bytes()) for path in corpus)]
    return list(seeds.composed_models()), [(name, data) for name, data in singles if _loads(data)]


def _loads(data):
    try:
        armlite.load(data)
    except armlite.ArmliteError:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--corpus", type=Path, help="a folder of further models to start from")
    parser.add_argument("--keep", type=Path, help="a folder for the files that show a fault")
    parser.add_argument("--layers", action="store_true", help="build hostile layers in place of damaging files")
    arguments = parser.parse_args()
    for limit, value in LIMITS.items():
        setattr(armlite.limits, limit, value)
    groups = sound_models(sorted(arguments.corpus.iterdir()) if arguments.corpus else ())
    exercise(groups[0][0][1], random.Random(0))  # so that a new worker need not import and warm up

    def case(number):
        rng = random.Random(f"{arguments.seed}/{number}")
        if arguments.layers:
            return "a layer", None, rng
        name, data = rng.choice(groups[number % 2])
        return name, mutate(data, rng), rng

    def run_case(number):
        _, data, rng = case(number)
        return exercise_layer(rng) if data is None else exercise(data, rng)

    outcomes, faults = collections.Counter(), []
    numbers = range(arguments.first, arguments.first + arguments.cases)
    for number, outcome, details in supervise(numbers, run_case):
        outcomes[outcome if details is None else "fault"] += 1
        if details is not None:
            name, data, _ = case(number)
            faults.append(fault := {"case": number, "model": name, "fault": outcome, "details": details})
            print(json.dumps(fault), file=sys.stderr, flush=True)
            if arguments.keep and data is not None:
                arguments.keep.mkdir(parents=True, exist_ok=True)
                (arguments.keep / f"{arguments.seed}-{number}").write_bytes(data)
        if outcomes.total() % 5000 == 0:
            print(dict(outcomes), file=sys.stderr, flush=True)
    print(json.dumps({"outcomes": outcomes, "faults": faults}))
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
