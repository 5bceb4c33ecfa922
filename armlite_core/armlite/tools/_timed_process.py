"""Times one runtime on one model: a job as JSON on standard input, the figures into the file that it names.

It runs as a script in a process of its own, and imports only the runtime that it measures, so that the start-up time
and the peak memory are that runtime's alone.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Run = Callable[[], object]


def _armlite(job: Job, arrays: dict[str, Any], figures: Job) -> Run:
    import armlite

    network = armlite.load(job["model"], job["shapes"], signature=job["signature"])
    model = armlite.optimize(network, job["backends"], job["threads"], options=job["options"])
    homes = [record.backend for record in model.placement]
    figures["layers"] = {backend: homes.count(backend) for backend in dict.fromkeys(homes)}
    inputs = list(arrays.values())
    return lambda: model.run(*inputs)


def _litert(job: Job, arrays: dict[str, Any], figures: Job) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(job["model"], num_threads=job["threads"])
    ports = interpreter.get_input_details()
    by_name = all(port["name"] in arrays for port in ports)
    values = [arrays[port["name"]] for port in ports] if by_name else list(arrays.values())
    for port, array in zip(ports, values, strict=True):
        if tuple(port["shape"]) != array.shape:
            interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    inputs = [(port["index"], array) for port, array in zip(ports, values)]
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def run() -> Sequence[Any]:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def _onnxruntime(job: Job, arrays: dict[str, Any], figures: Job) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(job["model"], options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, arrays)


def _openvino(job: Job, arrays: dict[str, Any], figures: Job) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it reports usage if it can import this
    import openvino

    core, inputs = openvino.Core(), list(arrays.values())
    graph = core.read_model(job["model"])
    if graph.is_dynamic():
        graph.reshape({index: list(array.shape) for index, array in enumerate(inputs)})
    # Left alone it computes float32 models in bfloat16 wherever the CPU can.
    config = {"INFERENCE_NUM_THREADS": job["threads"], "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(graph, "CPU", config).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)


def _peak_bytes() -> int | None:
    # On Linux `getrusage` would report the parent's peak, if that was higher.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def _measure(job: Job) -> Job:
    import numpy as np

    clock, figures = time.perf_counter, Job()
    arrays = {name: np.load(path) for name, path in job["inputs"].items()}
    prepare = {"armlite": _armlite, "litert": _litert, "onnxruntime": _onnxruntime, "openvino": _openvino}
    start = clock()
    run = prepare[job["runtime"]](job, arrays, figures)
    loaded = clock()
    run()
    figures |= {"load": loaded - start, "first_run": clock() - loaded, "first_answer": time.time() - job["launched"]}
    times: list[float] = []
    deadline = clock() + job["seconds"]
    while len(times) < job["least_runs"] or (clock() < deadline and len(times) < job["most_runs"]):
        start = clock()
        run()
        times.append(clock() - start)
    return figures | {"peak_bytes": _peak_bytes(), "times": times}


def main() -> None:
    job = json.load(sys.stdin)
    try:
        figures = _measure(job)
    except Exception as error:
        figures = {"problem": " ".join(str(error).split()) or type(error).__name__}
    Path(job["result"]).write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
