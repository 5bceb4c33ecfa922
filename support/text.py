"""Folders with a tiny language model, whose tokens are the 256 bytes and three special ones."""

import json

import numpy as np
import onnx
from onnx import numpy_helper

from support.onnx.models import parsed, session

START, END, OTHER = 256, 257, 258
VOCABULARY, WIDTH, CONTEXT = 259, 8, 400
TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}a:{% endif %}"
)

_BODY = """
    words = Gather (embeddings, input_ids)
    places = Gather (positions, position_ids)
    x = Add (words, places)
    heads = Unsqueeze (x, one)
    k = MatMul (heads, keys)
    {key} = Concat <axis = 2> ("past_key_values.0.key", k)
    {value} = Concat <axis = 2> ("past_key_values.0.value", heads)
    turned = Transpose <perm = [0, 1, 3, 2]> ({key})
    scores = MatMul (heads, turned)
    seen = CumSum (attention_mask, second)
    own = Unsqueeze (position_ids, two)
    next = Add (own, {reach})
    allowed = LessOrEqual (seen, next)
    masked = Where (allowed, scores, lowest)
    shares = Softmax (masked)
    mixed = MatMul (shares, {value})
    flat = Squeeze (mixed, one)
    sum = Add (x, flat)
    normal = LayerNormalization (sum, gain)
    product = MatMul (normal, head)
    forced = Gather (script, input_ids)
    {logits} = Add (product, forced)
"""
_OUTPUTS = f"float[b, n, {VOCABULARY}] {{logits}}, float[b, 1, t, 8] {{key}}, float[b, 1, t, 8] {{value}}"


def decoder(script="", merged=False):
    """Each byte of `script` is followed by the next, and its last by END. Any other token depends on all before it.

    Merged, it has no causal mask where there is a past, like the files that were exported one token at a time.
    """
    random = np.random.default_rng(0)
    shapes = {
        "embeddings": (VOCABULARY, WIDTH),
        "positions": (CONTEXT, WIDTH),
        "keys": (WIDTH, WIDTH),
        "gain": (WIDTH,),
    }
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights["head"] = random.standard_normal((WIDTH, VOCABULARY), np.float32)
    weights["script"] = np.zeros((VOCABULARY, VOCABULARY), np.float32)
    chain = list(script.encode() if isinstance(script, str) else script)
    weights["script"][chain, [*chain[1:], END][: len(chain)]] = 100
    weights |= {"one": np.int64([1]), "two": np.int64([2]), "far": np.int64([CONTEXT])}
    weights |= {"second": np.int64(1), "lowest": np.float32(-1e30)}
    names = {"logits": "logits", "key": '"present.0.key"', "value": '"present.0.value"'}
    body = _BODY.format(**names, reach="one")
    if merged:
        inner = {name: f"inner_{name}" for name in names}
        first, later = (
            f"() => ({_OUTPUTS.format(**inner)}) {{{_BODY.format(**inner, reach=r)}}}" for r in ("one", "far")
        )
        body = f"{', '.join(names.values())} = If (use_cache_branch) <then_branch = a {later}, else_branch = b {first}>"
    model = parsed(
        f"""decoder (int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, n] position_ids,
            float[b, 1, p, 8] "past_key_values.0.key", float[b, 1, p, 8] "past_key_values.0.value"
            {", bool[1] use_cache_branch" * merged}) => ({_OUTPUTS.format(**names)}) {{{body}}}"""
    )
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def with_two_tables(model, short):
    """As Phi's are, which place every token in another way once the mask is longer than this."""
    branches = "then_branch = a () => (t) {t = Neg (positions)}, else_branch = b () => (u) {u = Identity (positions)}"
    choice = parsed(
        f"""choice () => (table) <int64 short = {{{short}}}> {{
            sizes = Shape (attention_mask)
            total = Gather (sizes, second)
            is_long = Greater (total, short)
            table = If (is_long) <{branches}>
        }}"""
    ).graph
    model.graph.node[1].input[0] = "table"
    for node in reversed(choice.node):
        model.graph.node.insert(0, node)
    model.graph.initializer.extend(choice.initializer)
    return model


def greedy(prompt, count, model=None):
    """What ONNX Runtime gives, by default for `decoder()`, reading the whole text for each token."""
    runtime, ids = session(model or decoder()), list(prompt)
    empty = dict.fromkeys(["past_key_values.0.key", "past_key_values.0.value"], np.zeros((1, 1, 0, WIDTH), np.float32))
    for _ in range(count):
        feed = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [list(range(len(ids)))]}
        ids.append(int(runtime.run(["logits"], feed | empty)[0][0, -1].argmax()))
    return ids[len(prompt) :]


def tokenizer():
    """As SentencePiece's are, with bytes for whatever it has no piece for, which here is all but b."""
    vocabulary = {"b" if n == ord("b") else f"<0x{n:02X}>": n for n in range(256)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": START + n, "content": text} | flags for n, text in enumerate(["<s>", "</s>", "<x>"])],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }


def write_folder(folder, model=None, file="model.onnx", **replaced):
    """As optimum writes one. A keyword gives the contents of a JSON file, or `None` to leave it out."""
    files = {
        "config": {"eos_token_id": END, "max_position_embeddings": CONTEXT},
        "tokenizer": tokenizer(),
        "tokenizer_config": {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE},
    }
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or decoder(), folder / file)
    for name, contents in (files | replaced).items():
        if contents is not None:
            (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder
