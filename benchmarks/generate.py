"""armlite beside onnxruntime-genai, reading a prompt and then generating greedily.

    pip install ".[text]" onnxruntime-genai torch transformers onnx-ir    # the last three only for the builder
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o FOLDER
    python benchmarks/generate.py FOLDER [--prompts 64,1024] [--threads 2]

Each turn is a new process, which warms up on a short prompt that shares nothing with the timed one. A first round,
which fills armlite's cache of compiled code, is not counted. Without onnxruntime-genai, or for a folder that its
builder did not write, armlite is timed alone.

On one thread, armlite's decoding is also given as a share of the rate at which NumPy reads memory. That counts the
weights of the products, with scales in the narrowest type that holds them, and the cache at its mean length.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import random
import statistics
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from streams import peak_bytes
from turns import take_turns


def armlite_tokens(arguments):
    from armlite.text import Generator

    return partial(Generator(arguments.folder, arguments.backend, arguments.threads).tokens, stop=())


def genai_tokens(arguments):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    config = genai.Config(str(arguments.folder))
    options = {"session_options": {"intra_op_num_threads": arguments.threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)

    def tokens(prompt, count):
        search, length = genai.GeneratorParams(model), len(prompt) + count
        search.set_search_options(do_sample=False, min_length=length, max_length=length + 1)
        generator = genai.Generator(model, search)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return tokens


def turn(start, length, arguments):
    """The seconds to load, the tokens a second in the prompt and after it, and the peak in MiB."""
    began = time.perf_counter()
    tokens = start(arguments)
    loading = time.perf_counter() - began
    list(tokens(list(range(10, 30)), 4))
    prompt, times = random.Random(0).choices(range(30, 250), k=length), [time.perf_counter()]
    times += (time.perf_counter() for _ in tokens(prompt, arguments.tokens + 1))
    speeds = length / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])
    return loading, *speeds, (peak_bytes() or float("nan")) / 2**20


def bytes_for_a_token(folder, length):
    from armlite import layers
    from armlite.optimizer.passes import tidy
    from armlite.text.folder import Folder
    from armlite.text.preparing import Prepared

    graph, ports, _ = Prepared.read(Folder(folder))
    shapes = {name: array.shape for name, array in ports.feed([0], length).items()} | ports.cache_shapes(length)
    graph = tidy(graph.specialise({name: t.info.with_shape(shapes[name]) for name, t in graph.inputs.items()}))
    total = sum(graph.inputs[name].info.nbytes for name in ports.cache)
    for layer in graph.layers:
        if isinstance(layer.descriptor, layers.FullyConnected | layers.PackedFullyConnected):
            total += sum(tensor.info.nbytes for tensor in layer.inputs[1:])
        if isinstance(layer.descriptor, layers.PackedFullyConnected):
            scales = layer.inputs[2].contents
            total -= (scales.nbytes - 2 * scales.size) * bool((scales.astype(np.float16) == scales).all())
    return total


def bandwidth(nbytes):
    """The most bytes a second at which NumPy reads so many, again and again."""
    array = np.ones(nbytes // 4, np.float32)
    return array.nbytes / min(timeit.repeat(array.max, number=1, repeat=100))


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(turn, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompts", default="64,1024", help="their lengths in tokens (64,1024)")
    parser.add_argument("--tokens", type=int, default=64, help="how many are timed after each (64)")
    parser.add_argument("--backend", help="armlite's backend; by default the best for the CPU")
    parser.add_argument("--threads", type=int, default=1, help="for both runtimes (1)")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each runtime (5)")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"there is no folder {arguments.folder}; --help says how to make one")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    runtimes = {"armlite": armlite_tokens}
    if importlib.util.find_spec("onnxruntime_genai") and (arguments.folder / "genai_config.json").exists():
        runtimes["onnxruntime-genai"] = genai_tokens
    print("| Prompt | Runtime | Load, s | Prompt, tokens/s | After it, tokens/s | Peak MiB |")
    print("| ---: | --- |" + " ---: |" * 4)
    shares = []
    for length in map(int, arguments.prompts.split(",")):
        measures = [partial(in_new_process, start, length, arguments) for start in runtimes.values()]
        records = take_turns(measures, arguments.rounds + 1)
        medians = [list(map(statistics.median, zip(*record[1:]))) for record in records]
        for name, figures in zip(runtimes, medians):
            print("| {} | {} | {:.1f} | {:.0f} | {:.1f} | {:.0f} |".format(length, name, *figures), flush=True)
        if len(medians) > 1:
            print(f"| {length} | The ratio |", *(f"{ours / theirs:.2f}x |" for ours, theirs in zip(*medians)))
        if arguments.threads == 1:
            most = bandwidth(read := bytes_for_a_token(arguments.folder, length + arguments.tokens // 2))
            share = f"{read * medians[0][2] / most:.0%} of {most / 1e9:.1f} GB/s"
            shares.append(f"After {length} tokens armlite reads {read / 1e6:.1f} MB for each, at {share}.")
    print("", *shares, sep="\n")


if __name__ == "__main__":
    main()
