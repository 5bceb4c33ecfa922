"""Count the AArch64 instructions of one inference on emulated cores, for armlite, LiteRT with XNNPACK, ncnn and MNN.

    python -m benchmarks.count_instructions MODEL... [--core cortex-a76] [--runtime neon-fp16] [--runtime ncnn-fp16]

ncnn and MNN read a converted model that lies beside the original, as for `armlite bench --peers`: NAME.ncnn.param and
its .bin from `pnnx`, and NAME.mnn from `mnnconvert`. A runtime that cannot read a model is passed over.

Run it from the root of the repository. It needs a C compiler, qemu-user 7.2 and the `dev` extra. A count is not a
time: it knows nothing of caches, or of how many instructions a core issues at once.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import armlite
from armlite.tools._timed_process import PREPARE, Job

CORES = {
    "cortex-a53": "cortex-a53",
    "cortex-a72": "cortex-a72",
    "cortex-a76": "cortex-a76",
    "max,sme=off": "neoverse-v1",
}
"""qemu's name for each, and what armlite compiles for."""
RUNTIMES = ("neon", "neon-fp16", "cpu", "litert", "ncnn", "ncnn-fp16", "mnn", "mnn-fp16")
CONVERTED = {"ncnn": ".ncnn.param", "mnn": ".mnn"}
WHEELS = ("ai-edge-litert", "ncnn", "MNN")


def describe(path: Path, core: str, runtime: str, folder: Path) -> Job:
    """What the guest needs to start a runtime. armlite compiles out here, as LLVM is slow under emulation."""
    name, _, precision = runtime.partition("-")
    network = armlite.load(path)
    shapes = {key: [size or 1 for size in tensor.shape] for key, tensor in network.inputs.items()}
    inputs = {key: (shapes[key], tensor.dtype.name) for key, tensor in network.inputs.items()}
    job: Job = {"runtime": name, "model": str(path), "threads": 1, "inputs": inputs, "signature": None, "options": None}
    if name in CONVERTED:
        converted = path.with_suffix(CONVERTED[name])
        if not converted.exists():
            raise armlite.ArmliteError(f"there is no {converted.name}")
        return job | {"converted": str(converted), "half": bool(precision), "channels_last": path.suffix != ".onnx"}
    if name == "litert":
        if path.suffix != ".tflite":
            raise armlite.ArmliteError("it reads only .tflite files")
        return job
    compiled, options = folder / "model.armlite", {name: {"precision": precision}} if precision else None
    armlite.compile(armlite.load(path, shapes), compiled, [name], threads=1, options=options, cpu=CORES[core])
    return job | {"runtime": "compiled", "model": str(compiled)}


def noise(shape: list[int], dtype: str) -> Any:
    values = np.random.default_rng(0).random(shape)
    return (values if np.dtype(dtype).kind == "f" else values * 127).astype(dtype)


def run_as_guest(job: Job) -> None:
    """The plugin logs a count at each `getppid`, so the last is that of one warm inference."""
    infer = PREPARE[job["runtime"]](job, {key: noise(*form) for key, form in job["inputs"].items()}, {})
    for _ in range(2):
        infer()
        os.getppid()


def count(cores: list[str], runtimes: list[str], paths: list[Path]) -> None:
    from support.emulator import Emulator, lacking

    if reason := lacking():
        sys.exit(reason)
    emulator = Emulator(WHEELS)
    with tempfile.TemporaryDirectory() as folder:
        plugin, log = Path(folder, "plugin.so"), Path(folder, "counts")
        subprocess.run(["cc", "-O2", "-fPIC", "-shared", Path(__file__).with_suffix(".c"), "-o", plugin], check=True)
        for path, core, runtime in itertools.product(paths, cores, runtimes):
            print(f"{path.name:<40}{core:<14}{runtime:<10}", end="", flush=True)
            try:
                job = describe(path, core, runtime, Path(folder))
            except armlite.ArmliteError as error:
                print(f"not counted: {error}")
                continue
            python = emulator.command(core, "-plugin", str(plugin), "-d", "plugin", "-D", str(log))
            done = subprocess.run([*python, __file__, "--guest", json.dumps(job)], capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"it failed:\n{done.stderr}")
            print(f"{int(log.read_text().split()[-1]) / 1e6:8.1f} million")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--core", action="append", choices=CORES)
    parser.add_argument("--runtime", action="append", choices=RUNTIMES)
    arguments = parser.parse_args()
    runtimes = arguments.runtime or ["neon", "litert", "ncnn", "mnn"]
    count(arguments.core or ["cortex-a72", "cortex-a76"], runtimes, arguments.models)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--guest"]:
        run_as_guest(json.loads(sys.argv[2]))
    else:
        main()
