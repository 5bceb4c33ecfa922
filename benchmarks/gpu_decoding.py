"""Tokens a second for a decoder of SmolLM2-135M's shape in 4 bits, on a machine that has no copy of that model.

    python benchmarks/gpu_decoding.py [--backends cl,cpu] [--prompts 64,1024] [--option precision=fp16]

The layers are those that onnxruntime-genai's builder writes, and the weights are random. Each backend runs it alone and
chooses greedily. With the real model, use generate.py --backend cl.
"""

import argparse
import time

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import armlite

LAYERS, HEADS, KEY_HEADS, SIZE, HIDDEN, WORDS, CONTEXT, BLOCK = 30, 9, 3, 64, 1536, 49152, 8192, 32
WIDTH = HEADS * SIZE
CARRY = {f"present.{layer}.{part}": f"past.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")}


def decoder():
    nodes, constants, rng = [], [], np.random.default_rng(0)

    def constant(array):
        constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(constants)}"))
        return constants[-1].name

    def node(kind, *inputs, also=(), **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"{kind}{len(nodes)}", *also], **attributes))
        return nodes[-1].output[0]

    def product(x, depth, columns):
        codes = constant(rng.integers(0, 256, (columns, depth // BLOCK, BLOCK // 2), np.uint8))
        scales = constant(np.float32(rng.choice([-0.2, 0.2], columns * depth // BLOCK) / depth**0.5))
        form = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return node("MatMulNBits", x, codes, scales, domain="com.microsoft", **form)

    def norm(x):
        return node("SimplifiedLayerNormalization", x, constant(np.ones(WIDTH, np.float32)))

    angles = np.outer(np.arange(CONTEXT), 1e5 ** -np.linspace(0, 1, SIZE // 2, endpoint=False))
    tables = [constant(np.float32(wave(angles))) for wave in (np.cos, np.sin)]
    one = constant(np.int64([1]))
    last = node("Cast", node("Sub", node("ReduceSum", "mask", one, keepdims=0), one), to=TensorProto.INT32)
    total = node("Cast", node("Gather", node("Shape", "mask"), constant(np.int64(1))), to=TensorProto.INT32)
    x = node("Gather", constant(rng.standard_normal((WORDS, WIDTH), np.float32)), "ids")
    for layer in range(LAYERS):
        presents = [f"present.{layer}.{part}" for part in ("key", "value")]
        inputs = product(norm(x), WIDTH, WIDTH + 2 * KEY_HEADS * SIZE), "", "", *map(CARRY.get, presents), last, total
        heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": 1, "domain": "com.microsoft"}
        x = node("Add", x, product(node("GroupQueryAttention", *inputs, *tables, also=presents, **heads), WIDTH, WIDTH))
        normed = norm(x)
        gate, up = (product(normed, WIDTH, HIDDEN) for _ in range(2))
        x = node("Add", x, product(node("Mul", node("Mul", gate, node("Sigmoid", gate)), up), HIDDEN, WIDTH))
    logits = product(norm(node("Gather", x, constant(np.int64([-1])), axis=1)), WIDTH, WORDS)
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, [1, f"{name}_length"]) for name in ("ids", "mask")]
    inputs += [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, KEY_HEADS, "past", SIZE]) for n in CARRY.values()
    ]
    graph = helper.make_graph(nodes, "decoder", inputs, [ValueInfoProto(name=n) for n in (logits, *CARRY)], constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return armlite.load(helper.make_model(graph, opset_imports=opsets).SerializeToString())


def speeds(model, length, count):
    """Tokens a second in the prompt and after it, and the logits of the prompt."""
    model.reset_state()
    ids, times, answers = np.arange(length)[None], [time.perf_counter()], []
    for total in range(length, length + count + 1):
        answers += model.run({"ids": ids, "mask": np.ones((1, total), np.int64)}).values()
        ids = answers[-1].argmax(-1)
        times.append(time.perf_counter())
    return length / (times[1] - times[0]), count / (times[-1] - times[1]), answers[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", default="cl,cpu", help="each is timed alone (cl,cpu)")
    parser.add_argument("--prompts", default="64,1024", help="their lengths in tokens (64,1024)")
    parser.add_argument("--tokens", type=int, default=64, help="how many are timed after each (64)")
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="for cl")
    arguments = parser.parse_args()
    network, options = decoder(), {"cl": dict(option.split("=", 1) for option in arguments.option)}
    names = arguments.backends.split(",")
    models = [armlite.optimize(network, [name], fallback=False, options=options, carry=CARRY) for name in names]
    print(f"| Prompt | Backend | Prompt, tokens/s | After it, tokens/s | Logits against {names[0]}'s |")
    print("| ---: | --- |" + " ---: |" * 3)
    for length in map(int, arguments.prompts.split(",")):
        rounds = [[speeds(model, length, arguments.tokens) for model in models] for _ in range(4)][1:]
        for name, turns in zip(names, zip(*rounds)):
            prompt, after = np.median([turn[:2] for turn in turns], axis=0)
            error = np.linalg.norm(turns[0][2] - rounds[0][0][2]) / np.linalg.norm(turns[0][2])
            print(f"| {length} | {name} | {prompt:.0f} | {after:.1f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
