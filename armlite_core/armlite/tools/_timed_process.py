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


def _compiled(job: Job, arrays: dict[str, Any], figures: Job) -> Run:
    import armlite

    model = armlite.load_compiled(job["model"], job["threads"], options=job["options"])
    figures["layers"] = model.layers
    inputs = list(arrays.values())

    def run() -> object:
        model.reset_state()  # or a cache would grow without end
        return model.run(*inputs)

    return run if model.carried else lambda: model.run(*inputs)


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


def _ncnn(job: Job, arrays: dict[str, Any], figures: Job) -> Run:
    import ncnn

    net, graph = ncnn.Net(), Path(job["converted"])
    net.opt.num_threads, net.opt.use_vulkan_compute, net.opt.use_bf16_storage = job["threads"], False, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = job["half"]
    if net.load_param(str(graph)) or net.load_model(str(graph.with_suffix(".bin"))):
        raise ValueError(f"it cannot read {graph.name} and the .bin beside it; convert the model again")
    inputs = {}
    for name, array in _paired(net.input_names(), arrays).items():
        if array.dtype.kind == "f" and array.ndim > 1 and len(array) > 1:
            raise ValueError(f"it takes a batch of 1, not {len(array)}")
        inputs[name] = _for_ncnn(array, job["channels_last"])

    def run() -> Sequence[Any]:
        with net.create_extractor() as extractor:
            for name, array in inputs.items():
                extractor.input(name, ncnn.Mat(array).clone())  # a layer may write over its input
            results = [extractor.extract(name) for name in net.output_names()]
            if any(status for status, _ in results):
                raise ValueError(f"{graph.name} fails on these inputs; convert the model for their shapes")
            return [mat.numpy().copy() for _, mat in results]

    return run


def _for_ncnn(array: Any, channels_last: bool) -> Any:
    """It has no batch axis, keeps channels first, and takes pixels as floats and indices in 32 bits."""
    array = array.transpose(0, 3, 1, 2) if channels_last and array.ndim == 4 else array
    array = array[0] if array.ndim > 1 and len(array) == 1 else array
    return array.astype("i4" if array.dtype.kind == "i" and array.itemsize >= 4 else "f4", order="C")


def _mnn(job: Job, arrays: dict[str, Any], figures: Job) -> Run:
    import MNN

    interpreter = MNN.Interpreter(job["converted"])
    precision = "low" if job["half"] else "high"
    session = interpreter.createSession({"backend": "CPU", "numThread": job["threads"], "precision": precision})
    ports = interpreter.getSessionInputAll(session)
    arrays = _paired(list(ports), arrays)
    for name, array in arrays.items():
        interpreter.resizeTensor(ports[name], array.shape)
    interpreter.resizeSession(session)
    # A host tensor like the port, in its type and with its channels unpacked.
    layout = MNN.Tensor_DimensionType_Tensorflow if job["channels_last"] else MNN.Tensor_DimensionType_Caffe
    inputs = [(ports[name], MNN.Tensor(ports[name], layout), array) for name, array in arrays.items()]
    outputs = [(port, MNN.Tensor(port, layout)) for port in interpreter.getSessionOutputAll(session).values()]
    try:
        for host in [each[1] for each in (*inputs, *outputs)]:
            host.getNumpyData()
    except SystemError:
        raise ValueError(
            "its Python package has no arrays of this model's types; give the model float32 ports"
        ) from None

    def run() -> Sequence[Any]:
        for port, host, array in inputs:
            host.getNumpyData()[...] = array
            port.copyFrom(host)
        if status := interpreter.runSession(session):
            raise ValueError(f"{Path(job['converted']).name} fails on these inputs, with status {status}")
        for port, host in outputs:
            port.copyToHostTensor(host)
        return [host.getNumpyData().copy() for _, host in outputs]

    return run


def _paired(names: Sequence[str], arrays: dict[str, Any]) -> dict[str, Any]:
    """The arrays by a converted model's names: its own, if it has kept them, and otherwise in order."""
    if len(names) != len(arrays):
        raise ValueError(f"the converted file has {len(names)} inputs and the model {len(arrays)}; convert it again")
    return arrays if arrays.keys() == set(names) else dict(zip(names, arrays.values()))


PREPARE = {
    "armlite": _armlite,
    "compiled": _compiled,
    "litert": _litert,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "ncnn": _ncnn,
    "mnn": _mnn,
}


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
    start = clock()
    run = PREPARE[job["runtime"]](job, arrays, figures)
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
