"""Count the AArch64 instructions of one inference on emulated cores, for armlite and for LiteRT with XNNPACK.

    python -m benchmarks.count_instructions MODEL.tflite... [--core cortex-a76] [--runtime neon]

Run it from the root of the repository. It needs a C compiler, qemu-user 7.2 and the `dev` extra. A count is not a
time: it knows nothing of caches, or of how many instructions a core issues at once.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

RUNTIMES = ("neon", "neon-fp16", "cpu", "litert")


def prepare_armlite(path: str, runtime: str) -> Callable[[], object]:
    import armlite

    backend, _, precision = runtime.partition("-")
    options = {backend: {"precision": precision}} if precision else {}
    model = armlite.optimize(armlite.load(path), backends=[backend], threads=1, options=options)
    inputs = [noise([size or 1 for size in info.shape], info.dtype) for info in model.inputs.values()]
    return lambda: model.run(*inputs)


def prepare_litert(path: str) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], noise(details["shape"], details["dtype"]))
    return interpreter.invoke


def noise(shape: list[int], dtype: np.typing.DTypeLike) -> np.ndarray:
    values = np.random.default_rng(0).random(shape)
    return (values if np.dtype(dtype).kind == "f" else values * 127).astype(dtype)


def run_as_guest(runtime: str, paths: list[str]) -> None:
    """The plugin logs a count at each `getppid`, so every second count is that of one warm inference."""
    for path in paths:
        infer = prepare_litert(path) if runtime == "litert" else prepare_armlite(path, runtime)
        infer()
        os.getppid()
        infer()
        os.getppid()


def count(cores: list[str], runtimes: list[str], paths: list[str]) -> None:
    from plugins.armlite_neon.tests.emulator import Emulator, lacking

    if reason := lacking():
        sys.exit(reason)
    emulator = Emulator(["ai-edge-litert"])
    with tempfile.TemporaryDirectory() as folder:
        plugin, log = Path(folder, "plugin.so"), Path(folder, "counts")
        subprocess.run(["cc", "-O2", "-fPIC", "-shared", Path(__file__).with_suffix(".c"), "-o", plugin], check=True)
        for core in cores:
            for runtime in runtimes:
                python = emulator.command(core, "-plugin", str(plugin), "-d", "plugin", "-D", str(log))
                done = subprocess.run([*python, __file__, "--guest", runtime, *paths], capture_output=True, text=True)
                if done.returncode:
                    sys.exit(f"{runtime} failed on {core}:\n{done.stderr}")
                for path, number in zip(paths, log.read_text().split()[1::2], strict=True):
                    print(f"{Path(path).name:<40}{core:<14}{runtime:<10}{int(number) / 1e6:8.1f} million", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--core", action="append", choices=("cortex-a53", "cortex-a72", "cortex-a76", "max,sme=off"))
    parser.add_argument("--runtime", action="append", choices=RUNTIMES)
    parser.add_argument("--guest", choices=RUNTIMES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.guest:
        run_as_guest(arguments.guest, arguments.models)
    else:
        count(arguments.core or ["cortex-a72", "cortex-a76"], arguments.runtime or ["neon", "litert"], arguments.models)


if __name__ == "__main__":
    main()
