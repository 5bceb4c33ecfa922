"""A model that is past one of `armlite.limits` is refused soon, and before its memory is allocated."""

import io
import zipfile

import numpy as np
import pytest
from onnx import parser

import armlite
from armlite import Network, layers, limits
from tests.fuzz import seeds
from tests.fuzz.test_fuzzing import python
from tests.tflite.writer import SAME, Graph, Op, const, given, result, variable, write

HUGE = 1 << 20
ONE = np.ones((1, 1, 1, 1), np.float32)


def onnx_model(graph):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> outsized {graph}').SerializeToString()


def tflite_model(kind, *inputs, **options):
    return write(Graph.around(Op(kind, inputs, [result()], **options)))


def pool(size):
    window = {"filter_width": size, "filter_height": size, "stride_w": 1, "stride_h": 1, "padding": SAME}
    return tflite_model("MAX_POOL_2D", given(ONE), **window)


def many_large_tensors():
    copies = " ".join(f"t{index + 1} = Sin(t{index})" for index in range(12))
    total = ", ".join(f"t{index}" for index in range(13))
    return onnx_model(
        f"(float[1] x) => (y) <int64[1] s = {{{1 << 29}}}> {{ t0 = Expand(x, s) {copies} y = Max({total}) }}"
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
    "pool": (lambda: pool(30000), "operations", None),
    "widest pool": (lambda: pool((1 << 31) - 1), "operations", None),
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

UNDER_CAPS = """
import json
from tests.fuzz.fuzzer import supervise
from tests.fuzz.test_limits import OUTSIZED, refusals
names = list(OUTSIZED)
results = supervise(range(len(names)), lambda n: refusals(names[n]))
print(json.dumps({names[n]: [outcome, details] for n, outcome, details in results}))
"""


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


@pytest.fixture(scope="module")
def outcomes():
    return python("-c", UNDER_CAPS)


@pytest.mark.parametrize("name", OUTSIZED)
def test_an_outsized_model_is_refused_under_caps_on_memory_and_time(outcomes, name):
    messages, fault = outcomes[name]
    assert fault is None, messages
    assert [f"raise armlite.limits.{OUTSIZED[name][1]}" in message for message in messages] == [True, True], messages


def test_every_limit_is_tested():
    assert {limit for _, limit, _ in OUTSIZED.values()} == set(limits.__slots__)


@pytest.mark.parametrize(
    ("limit", "data"),
    [
        ("tensor_bytes", pool(3)),
        ("memory_bytes", pool(3)),
        ("operations", pool(3)),
        ("layers", loops(3)),
        ("subgraph_depth", nested_subgraphs()),
        ("loop_iterations", loops(3, nested=True)),
        ("package_bytes", dict(seeds.composed_models())["nnpackage"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_can_be_changed(monkeypatch, limit, data):
    def run():
        model = armlite.optimize(armlite.load(data), ["ref"])
        return model.run(model.sample_inputs())

    with monkeypatch.context() as patch, pytest.raises(armlite.ArmliteError, match=limit):
        patch.setattr(limits, limit, 2)
        run()
    assert run()


@pytest.mark.parametrize("backend", ["ref", "cpu"])
def test_each_run_counts_its_loops_afresh(monkeypatch, backend):
    monkeypatch.setattr(limits, "loop_iterations", 12)
    model = armlite.optimize(armlite.load(loops(3, nested=True)), [backend])
    for _ in range(3):
        assert model.run(np.float32([1, 2]))["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    "descriptor",
    [
        layers.TransposeConv2d(padding="same", output_padding=(1 << 62, 0)),
        layers.Conv2d(strides=(1 << 30,) * 2, padding=((0, 1 << 33),) * 2),
    ],
    ids=["uncropped output", "padded input"],
)
def test_an_empty_batch_does_not_hide_an_outsized_picture(descriptor):
    network = Network()
    network.output(network.apply(descriptor, network.input("x", (0, 1, 1, 1)), network.constant(ONE)))
    with pytest.raises(armlite.ArmliteError, match="tensor_bytes"):
        network.evaluate(ONE[:0])


def test_tensors_that_are_never_alive_together_do_not_add_up(monkeypatch):
    network = Network()
    x = network.input("x", (1000,))
    for _ in range(50):
        x = network.apply(layers.Unary(op="sin"), x)
    network.output(x)
    monkeypatch.setattr(limits, "memory_bytes", 10_000)
    assert len(armlite.optimize(network, ["ref"]).run(np.ones(1000, np.float32))) == 1
