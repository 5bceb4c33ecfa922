"""The tiny, sound models that the fuzzer damages."""

import io
import itertools
import json
import zipfile

import numpy as np
from flatbuffers import flexbuffers
from onnx import parser

from support.tflite import cases_computing, cases_moving, cases_stablehlo
from support.tflite.formats import Maker
from support.tflite.writer import RELU6, SAME, TANH, Graph, Op, const, given, like, result, variable, write

# Each is the text of a graph. A weight that is written `{}` gets small whole numbers.
_ONNX = """
(float[1,2,5,5] x) => (y) <float[4,1,3,3] w = {}, float[4] b = {}> { c = Conv<group=2, pads=[1,0,1,2], strides=[2,1], dilations=[1,2]>(x, w, b) y = Relu(c) }
(float[n,2,h,w] x) => (y) <float[2,2,1,1] k = {}, float[2] b = {}> { c = Conv(x, k) d = BatchNormalization(c, b, b, b, b) y = Add(d, x) }
(float[1,2,3,3] x) => (y) <float[2,1,2,2] w = {}> { y = ConvTranspose<strides=[2,2], output_padding=[1,0], pads=[0,1,0,0]>(x, w) }
(float[1,2,6,5] x) => (y, i) { y, i = MaxPool<kernel_shape=[2,3], strides=[2,1], pads=[1,1,0,0], ceil_mode=1>(x) }
(float[1,2,7] x) => (y) { p = AveragePool<kernel_shape=[3], auto_pad="SAME_UPPER", dilations=[2]>(x) y = GlobalMaxPool(p) }
(float[2,3] x) => (y) <float[4,3] w = {}, float[4] b = {}> { g = Gemm<transB=1, alpha=0.5>(x, w, b) y = Softmax<axis=1>(g) }
(float[2,t,4] x) => (y) <float[4] g = {}> { k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) p = Softmax(s) v = MatMul(p, x) y = LayerNormalization<axis=-1>(v, g, g) }
(float[n,2,3] x) => (y) <int64[1] zero = {0}, int64[1] rest = {-1}> { s = Shape(x) n = Gather(s, zero) t = Concat<axis=0>(n, rest) y = Reshape(x, t) }
(float[4,6] x) => (y) <int64[2] a = {0,5}, int64[2] b = {3,0}, int64[2] c = {0,1}, int64[2] d = {1,-2}> { y = Slice(x, a, b, c, d) }
(float[2,3] x) => (y) <int64[4] p = {1,0,0,2}> { r = Pad<mode="reflect">(x, p) y = Pad(r, p) }
(float[2,6] x) => (y) <int64[2] s = {2,4}> { a, b = Split<axis=1>(x, s) y = Concat<axis=-1>(b, a, b) }
(float[2,1] x) => (y) <int64[2] s = {2,3}, int64[1] a = {1}> { e = Expand(x, s) t = Tile(e, s) u = Unsqueeze(t, a) y = ReduceMean<keepdims=0>(u, a) }
(float[1,2,3,3] x) => (y) <float[4] s = {1,1,2,1.5}> { y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", s) }
(float[1,1,4,4] x) => (y) <int64[4] s = {1,1,3,7}> { y = Resize<mode="cubic", antialias=1>(x, "", "", s) }
(float[1,8,2,2] x) => (y) { d = DepthToSpace<blocksize=2>(x) n = LRN<size=3>(d) y = SpaceToDepth<blocksize=2>(n) }
(int64[2,2] i) => (y, z) <float[5,3] t = {}> { y = Gather(t, i) z = GatherND(t, i) }
(float[3,2] x, int64[2,2] i) => (y) { g = GatherElements(x, i) y = ScatterElements<reduction="add">(x, i, g) }
(float[2,5] x) => (v, i, m) <int64[1] k = {2}, int64 a = {1}> { c = CumSum(x, a) v, i = TopK(c, k) m = ArgMax<axis=1>(x) }
(int64[3] i) => (y, r) <int64 d = {4}, int64 a = {1}, float[2] v = {0,1}> { y = OneHot(i, d, v) r = Range(a, d, a) }
(int64[2] s) => (y) { z = ConstantOfShape(s) n = NonZero(z) y = Cast<to=1>(n) }
(float[3,3] x) => (y) <int64 k = {1}> { t = Trilu(x, k) e = Einsum<equation="ij,jk->ik">(t, x) l = Less(e, x) y = Where(l, e, x) }
(float[1,2,4,4] x) => (y) <float s = {0.1}, int8 z = {0}, int8[2,2,3,3] w = {}> { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s, z) c = Conv(d, v) y = QuantizeLinear(c, s, z) }
(uint8[1,2,4,4] x) => (y) <float s = {0.1}, uint8 z = {3}, uint8[2,2,1,1] w = {}> { y = QLinearConv(x, s, z, w, s, z, s, z) }
(float[2,3] x) => (y) <int8[3,4] w = {}> { q, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, z) f = Cast<to=1>(m) y = Mul(f, s) }
(float[3,1,2] x) => (y, h) <float[2,8,2] w = {}> { y, h = LSTM<hidden_size=2, direction="bidirectional">(x, w, w) }
(float[3,1,2] x) => (y) <float[1,6,2] w = {}> { y = GRU<hidden_size=2, linear_before_reset=1>(x, w, w) }
(float[1,3,4] b, float[1,2,3] s) => (y) <int64[1] n = {2}, float[1] t = {0.5}> { y = NonMaxSuppression(b, s, n, t) }
(bool c, float[2] x) => (y) { y = If(c) <then_branch = a() => (p) { p = Neg(x) }, else_branch = b() => (q) { q = Concat<axis=0>(x, x) }> }
(float[2] x) => (y, z) <int64 n = {3}, bool go = {1}> { y, z = Loop(n, go, x) <body = a(int64 i, bool c, float[2] v) => (bool d, w, u) { d = Identity(c) w = Add(v, x) u = Abs(w) }> }
(float[2] s, float[3,2] x) => (y, z) { y, z = Scan(s, x) <num_scan_inputs=1, body = a(float[2] p, float[2] q) => (v, w) { v = Add(p, q) w = Tanh(v) }> }
"""  # noqa: E501


def _onnx_models():
    for line in _ONNX.strip().splitlines():
        model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> seed {line}')
        for tensor in model.graph.initializer:
            numbers = tensor.float_data if tensor.data_type == tensor.FLOAT else tensor.int32_data
            if not numbers and not tensor.int64_data:
                numbers.extend(1 + index % 3 for index in range(np.prod(tensor.dims)))
        yield f"onnx {model.graph.node[0].op_type}", model.SerializeToString()


def _one_operator_models(formats):
    cases = cases_computing.CASES | cases_moving.CASES | cases_stablehlo.CASES
    for (kind, case), form in itertools.product(cases.items(), formats):
        for operator in case(kind, Maker(form, kind)):
            yield f"tflite {kind} {form}", write(Graph.around(operator))


def _block(form):
    m = Maker(form, "block")
    x, wide, filtered, total = m.x(1, 5, 5, 4), m.y(0, 6), m.y(), m.y()
    x.signature = (-1, 5, 5, 4)
    window = {"padding": SAME, "stride_w": 1, "stride_h": 1}
    return Graph.around(
        Op("CONV_2D", [x, *m.weights(x, 4, 1, 1, 4)], [wide], fused_activation_function=RELU6, **window),
        Op("DEPTHWISE_CONV_2D", [wide, *m.weights(wide, 1, 3, 3, 4, axis=3)], [filtered], **window),
        Op("ADD", [filtered, x], [total]),
        Op("MEAN", [total, const([1, 2])], [m.y()]),
    )


def _control_flow():
    def ports():
        return [given(np.int32(0)), given(np.ones(3, np.float32))]

    (i, x), flag = ports(), result("bool")
    condition = Graph([i, x], [flag], [Op("LESS", [i, const(3)], [flag])])
    bodies = []
    for kind in "ADD", "MUL":
        (i, x), (j, y) = ports(), map(like, ports())
        bodies.append(Graph([i, x], [j, y], [Op("ADD", [i, const(1)], [j]), Op(kind, [x, x], [y])]))
    loop = Op("WHILE", ports(), map(like, ports()), cond_subgraph_index=1, body_subgraph_index=2)
    yield write(Graph.around(loop), condition, bodies[0])
    branch = Op("IF", [given(True), *ports()], map(like, ports()), then_subgraph_index=1, else_subgraph_index=2)
    yield write(Graph.around(branch), *bodies)


def _variables():
    first, second, old, new = result("resource"), result("resource"), result(shape=(2,)), result()
    start = Graph(
        [], [], [Op("VAR_HANDLE", [], [first], shared_name="v"), Op("ASSIGN_VARIABLE", [first, const([1.0, 2.0])], [])]
    )
    x = given(np.ones(2, np.float32))
    steps = [
        Op("CALL_ONCE", [], [], init_subgraph_index=1),
        Op("VAR_HANDLE", [], [second], shared_name="v"),
        Op("READ_VARIABLE", [second], [old]),
        Op("ADD", [old, x], [new]),
        Op("ASSIGN_VARIABLE", [second, new], []),
    ]
    return write(Graph([x], [new], steps), start, signatures={"main": (0, {"x": x}, {"sum": new})})


def _calls():
    x, index, middle, y = given(np.ones(2, np.float32)), given(np.int32(1)), result(shape=(2,)), result(shape=(2,))
    steps = [
        Op("STABLEHLO_COMPOSITE", [x], [middle], name="neg", decomposition_subgraph_index=1, composite_attributes=[0]),
        Op("STABLEHLO_CASE", [index, middle], [y], branch_subgraph_indices=[1, 2, 1]),
    ]
    bodies = (Graph.around(Op(kind, [given(x.value)], [result(shape=(2,))])) for kind in ("NEG", "ABS"))
    return write(Graph([x, index], [y], steps), *bodies)


def _lstm():
    m = Maker("float32", "lstm")
    weights = [*(m.c(2, 3) for _ in range(4)), *(m.c(2, 2) for _ in range(4)), *(m.c(2) for _ in range(7))]
    inputs = [m.x(1, 4, 3), *weights, None, None, variable((1, 2)), variable((1, 2))]
    return write(Graph.around(Op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [m.y()], fused_activation_function=TANH)))


def _detection():
    m, scales = Maker("float32", "detection"), dict.fromkeys(("x_scale", "y_scale", "h_scale", "w_scale"), 5.0)
    counts = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    options = flexbuffers.Dumps({"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5, **counts, **scales})
    inputs, outputs = [m.x(1, 4, 4), m.x(1, 4, 3), m.c(4, 4, low=0.1, high=1)], [m.y() for _ in range(4)]
    return write(Graph.around(Op("TFLite_Detection_PostProcess", inputs, outputs, custom=bytes(options))))


def _package(model):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        manifest = json.dumps({"models": ["model.tflite"], "model-types": ["tflite"]})
        for name, content in ("net/metadata/MANIFEST", manifest), ("net/model.tflite", model):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def composed_models():
    """Models of several operators, and ONNX ones. Every one is sound."""
    for form in "float32", "qint8", "quint8":
        yield f"tflite block {form}", write(_block(form))
    yield from (("tflite control flow", model) for model in _control_flow())
    yield from (("tflite variables", _variables()), ("tflite lstm", _lstm()), ("tflite detection", _detection()))
    yield "tflite calls", _calls()
    yield "circle block", write(_block("float32"), circle=True)
    yield "nnpackage", _package(write(_block("qint8")))
    yield from _onnx_models()


def one_operator_models():
    """Each builtin in a few formats, whether or not it is defined for them."""
    return _one_operator_models(("float32", "qint8", "int32"))
