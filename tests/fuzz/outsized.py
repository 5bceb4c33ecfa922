"""Tiny models that ask for more than `armlite.limits` allows."""

import io
import zipfile

import numpy as np
from onnx import parser

import armlite
from armlite import limits
from support.tflite.writer import SAME, Graph, Op, const, given, result, variable, write

HUGE = 1 << 20
ONE = np.ones((1, 1, 1, 1), np.float32)


def onnx_model(graph):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> outsized {graph}').SerializeToString()


def tflite_model(kind, *inputs, **options):
    return write(Graph.around(Op(kind, inputs, [result()], **options)))


def pool(size, picture=(1, 1)):
    window = {"filter_width": size, "filter_height": size, "stride_w": 1, "stride_h": 1, "padding": SAME}
    return tflite_model("MAX_POOL_2D", given(np.ones((1, *picture, 1), np.float32)), **window)


def many_large_tensors():
    copies = " ".join(f"t{index + 1} = Sin(t{index})" for index in range(12))
    total = ", ".join(f"t{index}" for index in range(13))
    return onnx_model(
        f"(float[1] x) => (y) <int64[1] s = {{{1 << 29}}}, int64 axis = {{0}}>"
        f"{{ wide = Expand(x, s) t0 = CumSum(wide, axis) {copies} y = Max({total}) }}"
    )


def doubling_subgraphs():
    """Each of 30 subgraphs runs the next one twice."""
    graphs = []
    for index in range(30):
        flag, x, y = given(True), given(ONE), result()
        step = Op("IF", [flag, flag, x], [y], then_subgraph_index=index + 1, else_subgraph_index=index + 1)
        graphs.append(Graph([flag, x], [y], [step]))
    return write(*graphs, Graph([given(True), x := given(ONE)], [x], []))


def nested_subgraphs():
    branch = "y = Neg(x)"
    for _ in range(5):
        branch = f"y = If(c) <then_branch = a() => (y) {{ {branch} }}, else_branch = b() => (z) {{ z = Abs(x) }}>"
    return onnx_model(f"(bool c, float[2] x) => (y) {{ {branch} }}")


def loops(turns, nested=False):
    inner = "inner(int64 j, bool e, float[2] u) => (bool f, t) { f = Identity(e) t = Neg(u) }"
    body = f"w = Loop(n, c, v) <body = {inner}>" if nested else "w = Neg(v)"
    graph = f"body = outer(int64 i, bool c, float[2] v) => (bool d, w) {{ d = Identity(c) {body} }}"
    return onnx_model(
        f"(float[2] x) => (y) <int64 n = {{{turns}}}, bool go = {{1}}> {{ y = Loop(n, go, x) <{graph}> }}"
    )


def zip_bomb():
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("metadata/MANIFEST", '{"models": ["model.tflite"], "model-types": ["tflite"]}')
        archive.writestr("model.tflite", bytes(4 << 20))
    return stream.getvalue()


def folded_copies():
    copies = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(400))
    return onnx_model(
        f"(float[1] x) => (y) <int64[1] s = {{{HUGE}}}> {{ t0 = ConstantOfShape(s) {copies} y = Add(x, t400) }}"
    )


def from_data(steps, outputs="y", size=HUGE):
    """`wide` has a size that only the run tells."""
    start = f"<int64[1] s = {{{size}}}> {{ z = Sub(x, x) i = Cast<to = 7>(z) n = Add(i, s) wide = Expand(x, n)"
    return onnx_model(f"(float[1] x) => ({outputs}) {start} {steps} }}")


def live_tensors_from_data():
    steps = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(400))
    return from_data(f"t0 = Neg(wide) {steps} y = Concat<axis = 0>({', '.join(f't{n}' for n in range(401))})")


def views_from_data():
    """Each costs nothing until it is copied out."""
    names = [f"y{index}" for index in range(400)]
    steps = (f"c{n} = Constant<value_float = {n}.5>() a{n} = Add(x, c{n}) y{n} = Expand(a{n}, n)" for n in range(400))
    return from_data(" ".join(steps), ", ".join(names))


def stacks():
    items = ", ".join(f"s{index}" for index in range(8))
    steps = " ".join(f"s{index} = Neg(wide)" for index in range(8))
    body = f"turn(int64 j, bool c) => (bool d, {items}) {{ d = Identity(c) {steps} }}"
    outputs = items.replace("s", "y")
    loop = f'turns = Constant<value_int = 100>() {outputs} = Loop(turns, "") <body = {body}>'
    return from_data(loop, outputs)


def constants_of_unknown_size():
    steps = " ".join(f"t{index + 1} = Neg(t{index}) u{index} = NonZero(t{index})" for index in range(12))
    start = f"<int64[1] s = {{{HUGE}}}, int8[1] one = {{1}}> {{ t0 = Expand(one, s)"
    return onnx_model(f"(float[1] x) => ({', '.join(f'u{n}' for n in range(12))}) {start} {steps} }}")


def constants_that_cannot_be_views():
    steps = " ".join(f"u{index} = Reshape(t, flat)" for index in range(400))
    start = f"<int64[2] s = {{{HUGE // 2}, 2}}, int64[1] flat = {{-1}}, float[2] two = {{1, 2}}> {{ t = Expand(two, s)"
    return onnx_model(f"(float[1] x) => ({', '.join(f'u{n}' for n in range(400))}) {start} {steps} }}")


# Each model, the limit that it is past, and any value that the limit is lowered to.
OUTSIZED = {
    "input": (lambda: onnx_model(f"(float[{HUGE},{HUGE}] x) => (y) {{ y = Relu(x) }}"), "tensor_bytes", None),
    "empty input": (
        lambda: onnx_model(f"(float[0,{1 << 40},{1 << 40}] x) => (y) {{ y = Relu(x) }}"),
        "tensor_bytes",
        None,
    ),
    "padding": (lambda: tflite_model("PAD", given(ONE), const([[0, HUGE]] * 4)), "tensor_bytes", None),
    "folded fill": (lambda: tflite_model("FILL", const([HUGE, HUGE]), const(1.0)), "tensor_bytes", None),
    "folded tile": (lambda: tflite_model("TILE", const(ONE), const([HUGE] * 4)), "tensor_bytes", None),
    "folded range": (lambda: tflite_model("RANGE", const(0.0), const(1e12), const(1.0)), "tensor_bytes", None),
    "size from data": (
        lambda: tflite_model("RANGE", given(np.float32(0)), const(1e12), const(1.0)),
        "tensor_bytes",
        None,
    ),
    "variable": (lambda: tflite_model("ADD", given(ONE), variable((HUGE, HUGE))), "tensor_bytes", None),
    "resize": (lambda: tflite_model("RESIZE_BILINEAR", given(ONE), const([HUGE, HUGE])), "tensor_bytes", None),
    "many tensors": (many_large_tensors, "memory_bytes", None),
    "many constants": (folded_copies, "memory_bytes", 64 << 20),
    "constants of unknown size": (constants_of_unknown_size, "memory_bytes", 32 << 20),
    "constants that cannot be views": (constants_that_cannot_be_views, "memory_bytes", 32 << 20),
    "many tensors from data": (live_tensors_from_data, "memory_bytes", 32 << 20),
    "many outputs from data": (views_from_data, "memory_bytes", 32 << 20),
    "many stacks": (stacks, "memory_bytes", 64 << 20),
    "pool": (lambda: pool(30000, (2000, 2000)), "operations", None),
    "widest pool": (lambda: pool((1 << 31) - 1, (2000, 2000)), "operations", None),
    "region samples": (
        lambda: onnx_model(
            "(float[1,1,4,4] x, float[1,4] b, int64[1] i) => (y) { y = RoiAlign<sampling_ratio=1048576>(x, b, i) }"
        ),
        "operations",
        None,
    ),
    "product": (lambda: onnx_model("(float[20000,20000] x) => (y) { y = MatMul(x, x) }"), "operations", None),
    "sequence": (
        lambda: onnx_model(
            "(float[100000000,1,1] x) => (y) <float[1,1,1] w = {1}> { y = RNN<hidden_size=1>(x, w, w) }"
        ),
        "operations",
        None,
    ),
    "subgraphs that double": (doubling_subgraphs, "layers", None),
    "nesting": (nested_subgraphs, "subgraph_depth", 4),
    "endless loop": (lambda: loops((1 << 63) - 1), "loop_iterations", 1000),
    "nested loops": (lambda: loops(999, nested=True), "loop_iterations", 1000),
    "package": (zip_bomb, "package_bytes", 1 << 20),
}


def refusals(name):
    """Runs in the fuzzer's worker, which has 1 GiB of memory and a few seconds."""
    build, limit, lowered = OUTSIZED[name]
    usual, messages = getattr(limits, limit), []
    setattr(limits, limit, lowered or usual)
    try:
        for backend in "ref", "cpu":
            try:
                model = armlite.optimize(armlite.load(build()), [backend], threads=1)
                model.run(model.sample_inputs())
            except armlite.ArmliteError as error:
                messages.append(str(error))
    finally:
        setattr(limits, limit, usual)
    return messages
