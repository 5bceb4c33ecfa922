"""Tiny decoders with a cache of keys and values, in the forms that exporters write."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.onnx.models import IR_VERSION, ints, reals

HEADS, KEY_HEADS, SIZE, CONTEXT = 4, 2, 16, 700
CARRY = {"present_key": "past_key", "present_value": "past_value"}


class Writer:
    """`writer.Add(a, b)` adds a node, and gives the name of its result. Arrays become constants."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def __getattr__(self, kind):
        def add(*inputs, outputs=None, **attributes):
            outputs = outputs or [f"{kind}{len(self.nodes)}"]
            self.nodes.append(helper.make_node(kind, list(map(self._named, inputs)), outputs, **attributes))
            return outputs[0]

        return add

    def _named(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, key_heads=KEY_HEADS, opset=17):
        cache = ["batch", key_heads, "past", SIZE]
        shapes = {"x": ["batch", "tokens", HEADS * SIZE], "past_key": cache, "past_value": cache}
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
        inputs.append(helper.make_tensor_value_info("mask", TensorProto.INT64, ["batch", "total"]))
        outputs = [onnx.ValueInfoProto(name=name) for name in ("y", *CARRY)]
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def projected(self, heads):
        return self.MatMul("x", reals(HEADS * SIZE, heads * SIZE) / 4)

    def size(self, tensor, axis):
        return self.Gather(self.Shape(tensor), np.int64(axis))


def tables(pairs):
    angles = np.outer(np.arange(CONTEXT), 100.0 ** -np.linspace(0, 1, pairs))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def group_query(packed=True, pairs=SIZE // 2, **attributes):
    """As onnxruntime-genai's builder writes it."""
    w = Writer()
    parts = [w.projected(HEADS + 2 * KEY_HEADS), None, None]
    parts = parts if packed else [w.projected(heads) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    last = w.Cast(w.Sub(w.ReduceSum("mask", ints(1), keepdims=0), ints(1)), to=TensorProto.INT32)
    inputs = *parts, "past_key", "past_value", last, w.Cast(w.size("mask", 1), to=TensorProto.INT32)
    attributes |= {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": int(pairs > 0)}
    rotation = tables(pairs) if pairs else ()
    w.GroupQueryAttention(*inputs, *rotation, outputs=["y", *CARRY], domain="com.microsoft", **attributes)
    return w.model()


def standard():
    w = Writer()
    parts = [w.projected(heads) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    heads = {"q_num_heads": HEADS, "kv_num_heads": KEY_HEADS}
    w.Attention(*parts, None, "past_key", "past_value", outputs=["y", *CARRY], is_causal=1, **heads)
    return w.model(opset=23)


def multi_head():
    w = Writer()
    inputs = *(w.projected(HEADS) for _ in range(3)), None, w.Cast("mask", to=TensorProto.INT32), None
    attributes = {"num_heads": HEADS, "unidirectional": 1, "domain": "com.microsoft"}
    w.MultiHeadAttention(*inputs, "past_key", "past_value", outputs=["y", *CARRY], **attributes)
    return w.model(key_heads=HEADS)


def spelled_out():
    """As optimum exports Llama: rotated halves, a Concat for each cache, and repeated heads."""
    w = Writer()
    places = w.Range(w.size("past_key", 2), w.size("mask", 1), np.int64(1))
    cos, sin = (w.Unsqueeze(w.Gather(np.tile(table, 2), places), ints(0, 1)) for table in tables(SIZE // 2))

    def by_head(heads):
        return w.Transpose(w.Reshape(w.projected(heads), ints(0, 0, heads, SIZE)), perm=[0, 2, 1, 3])

    def rotated(x):
        first, second = (w.Slice(x, ints(start), ints(start + SIZE // 2), ints(3)) for start in (0, SIZE // 2))
        return w.Add(w.Mul(x, cos), w.Mul(w.Concat(w.Neg(second), first, axis=-1), sin))

    def repeated(x):
        spread = w.Expand(w.Unsqueeze(x, ints(2)), ints(1, 1, HEADS // KEY_HEADS, 1, 1))
        return w.Reshape(spread, w.Concat(w.Shape(x, end=1), ints(HEADS, -1, SIZE), axis=0))

    key = repeated(w.Concat("past_key", rotated(by_head(KEY_HEADS)), axis=-2, outputs=["present_key"]))
    value = repeated(w.Concat("past_value", by_head(KEY_HEADS), axis=-2, outputs=["present_value"]))
    scores = w.Mul(w.MatMul(rotated(by_head(HEADS)), w.Transpose(key, perm=[0, 1, 3, 2])), np.float32(0.25))
    later = w.Greater(w.Range(np.int64(0), w.size("mask", 1), np.int64(1)), w.Unsqueeze(places, ints(1)))
    weights = w.Softmax(w.Add(scores, w.Where(later, np.float32(-1e30), np.float32(0))), axis=-1)
    w.Reshape(w.Transpose(w.MatMul(weights, value), perm=[0, 2, 1, 3]), ints(0, 0, -1), outputs=["y"])
    return w.model()


def sliced():
    """As transformers keeps a sliding window: what is carried is the end of what attention reads."""
    written = standard()
    written.graph.node[-1].output[1:] = ["keys", "values"]
    for name, value in {"from": -6, "to": 1 << 62, "axis": 2}.items():
        written.graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [1], [value]))
    for whole, present in zip(("keys", "values"), CARRY):
        written.graph.node.append(helper.make_node("Slice", [whole, "from", "to", "axis"], [present]))
    return written


def windowed():
    return group_query(local_window_size=6, sliding_window_cache=1)


def halved(written):
    for port in written.graph.input[:3]:
        port.type.tensor_type.elem_type = TensorProto.FLOAT16
    for each in written.graph.initializer:
        if each.data_type == TensorProto.FLOAT:
            each.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each).astype(np.float16), each.name))
    return written


def step(tokens, total, batch=1):
    return {"x": reals(batch, tokens, HEADS * SIZE), "mask": np.ones((batch, total), np.int64)}


def blank(model, length=0, batch=1):
    """A past for the first run."""
    heads = model.graph.input[1].type.tensor_type.shape.dim[1].dim_value
    return {name: np.zeros((batch, heads, length, SIZE), np.float32) for name in CARRY.values()}
