"""Weights in each way that a file can store them."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import armlite
from support.tflite.formats import Maker
from support.tflite.judge import assert_agrees, assert_close, compiled, litert, outputs
from support.tflite.writer import SAME, Graph, Op, assemble, const, given, pack, result, write

WINDOW = {"padding": SAME, "stride_h": 2, "stride_w": 1}


def product(kind, m, weights, bias, y):
    if kind == "FULLY_CONNECTED":
        return Op(kind, [m.x(3, 8), weights, bias], [y], keep_num_dims=False)
    if kind == "TRANSPOSE_CONV":
        return Op(kind, [const([2, 10, 4, 6]), weights, m.x(2, 5, 4, 8), bias], [y], **WINDOW)
    more = {"depth_multiplier": 1} if kind == "DEPTHWISE_CONV_2D" else {}
    return Op(kind, [m.x(2, 5, 4, 6 if more else 8), weights, bias], [y], **WINDOW, **more)


SHAPES = {
    "FULLY_CONNECTED": ((6, 8), 0),
    "CONV_2D": ((6, 3, 3, 8), 0),
    "DEPTHWISE_CONV_2D": ((1, 3, 3, 6), 3),
    "TRANSPOSE_CONV": ((6, 3, 3, 8), 0),
}


def packed(values, bits=4):
    fields = (values.astype(np.uint8) & (2**bits - 1)).reshape(-1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(axis=1).astype(np.uint8)


def narrowed(weights, bits=4):
    weights.value, weights.scale = packed(weights.value >> (8 - bits), bits), weights.scale * 2 ** (8 - bits)
    weights.dtype = f"int{bits}"
    return weights


@pytest.mark.parametrize(
    ("kind", "per_channel", "asymmetric"),
    [
        *(
            ("FULLY_CONNECTED", per_channel, asymmetric)
            for per_channel in (False, True)
            for asymmetric in (False, True)
        ),
        *((kind, True, None) for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")),
        ("CONV_2D", False, None),
    ],
)
def test_dynamic_range_is_computed_in_integers(kind, per_channel, asymmetric):
    m, (shape, axis) = Maker("float32", 1), SHAPES[kind]
    op = product(kind, m, m.symmetric(*shape, axis=axis if per_channel else None), m.c(6), result())
    op.options |= {"asymmetric_quantize_inputs": True} if asymmetric else {}
    assert_agrees(op)  # to rounding: computing in floats would be a hundred times further off


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("flip", [False, True])
def test_dynamic_range_batch_matmul(flip, asymmetric):
    m = Maker("float32", 0)
    inputs = [m.x(2, 3, 8), m.symmetric(*(5, 8) if flip else (8, 5))]
    assert_agrees(Op("BATCH_MATMUL", inputs, [result()], adj_y=flip, asymmetric_quantize_inputs=asymmetric))


def test_old_dynamic_range_weights_are_signed_though_called_uint8():
    m = Maker("float32", 0)
    op = product("FULLY_CONNECTED", m, m.symmetric(6, 8), m.c(6), result())
    wanted = outputs(Graph.around(op))
    op.inputs[1].dtype = "uint8"
    assert_close(outputs(Graph.around(op)), wanted)


@pytest.mark.parametrize(
    ("kind", "format"),
    [*((kind, "qint8") for kind in SHAPES if kind != "TRANSPOSE_CONV"), ("FULLY_CONNECTED", "float32")],
)
def test_int4_weights(kind, format):
    m, (shape, axis) = Maker(format, kind), SHAPES[kind]
    weights = narrowed(m.symmetric(*shape, axis=axis))
    bias = const(np.arange(6, dtype=np.int32), m.x().scale * weights.scale) if m.is_quantised else m.c(6)
    assert_agrees(product(kind, m, weights, bias, m.y(-9, 9)), tolerance=2e-5 if m.is_quantised else 1e-2)


@pytest.mark.parametrize(("bits", "asymmetric"), [(4, False), (4, True), (2, True)])
def test_large_narrow_weights_stay_packed(bits, asymmetric):
    m = Maker("float32", 0)
    inputs = [m.x(5, 256), narrowed(m.symmetric(260, 256, axis=0), bits), m.c(260)]
    op = Op("FULLY_CONNECTED", inputs, [result()], keep_num_dims=False, asymmetric_quantize_inputs=asymmetric)
    model = assert_agrees(op, backend="cpu", tolerance=1e-2)
    assert [place.type for place in model.placement] == ["PackedFullyConnected"]


def test_int4_embedding():
    m = Maker("float32", 0)
    assert_agrees(Op("EMBEDDING_LOOKUP", [m.indices(5, 7), narrowed(m.symmetric(5, 4, axis=0))], [result()]))


def dequantised(stored):
    return outputs(Graph.around(Op("DEQUANTIZE", [stored], [result()])))[0].tolist()


def test_narrow_types_are_unpacked_lowest_bits_first():
    assert dequantised(const(np.uint8([0x8F, 0x07]), 0.5, dtype="int4", shape=(3,))) == [-0.5, -4, 3.5]
    assert dequantised(const(np.uint8([0x8F, 0x07]), 0.5, 1, dtype="uint4", shape=(3,))) == [7, 3.5, 3]
    assert dequantised(const(np.uint8([0b11100100]), 2.0, dtype="int2", shape=(4,))) == [0, 2, -4, -2]
    assert dequantised(const(np.uint16([0x3FC0, 0xC000]), dtype="bfloat16")) == [1.5, -2]


def blockwise(x, y, scales, zero_points=None, bias=None, **fields):
    """A fully connected layer with 4 by 64 weights. Unless `fields` says otherwise, zero points are left out."""
    details, parameters = schema.BlockwiseQuantizationT(), schema.QuantizationParametersT()
    parameters.detailsType, parameters.details = schema.QuantizationDetails.BlockwiseQuantization, details
    weights = const(packed(STEPS), dtype="int4", shape=STEPS.shape, fields={"quantization": parameters})
    graph = Graph.around(Op("FULLY_CONNECTED", [x, weights, bias], [y], keep_num_dims=False))
    first = 3 + (bias is not None)
    graph.outputs = [y, const(scales), *([] if zero_points is None else [const(zero_points)])]
    vars(details).update({"scales": first, "zeroPoints": 0 if zero_points is None else first + 1} | fields)
    model = assemble(graph)
    model.subgraphs[0].outputs = model.subgraphs[0].outputs[:1]
    return pack(model)


STEPS = np.random.default_rng(0).integers(-8, 8, (4, 64))
EYE = np.eye(64, dtype=np.float32)


@pytest.mark.parametrize(
    ("fields", "block", "scales", "zero_points"),
    [
        ({"blockSize": 32}, (1, 32), (4, 2), None),
        ({"blockSize": 32, "zeroPoints": -1}, (1, 32), (4, 2), None),
        ({"blockSize": 32}, (1, 32), (4, 2), (4, 2)),
        ({"blockShape": [2, 16], "zeroPoints": -1}, (2, 16), (2, 4), None),
        ({"blockShape": [2, 16], "blockSize": 32, "zeroPoints": -1}, (2, 16), (2, 4), None),
        ({"blockShape": [3, 24]}, (3, 24), (2, 3), (2, 3)),
        ({"blockShape": [1, 16]}, (1, 16), (1, 4), (4, 1)),
        ({"blockShape": [1, 2**31 - 1]}, (1, 64), (4, 1), (1, 1)),
    ],
)
def test_weights_with_a_scale_for_each_block(fields, block, scales, zero_points):
    rng = np.random.default_rng(1)
    scales = rng.uniform(0.5, 2, scales).astype(np.float16)
    zero_points = zero_points and rng.integers(-3, 3, zero_points).astype(np.float32)
    data = blockwise(given(EYE), result(), scales, zero_points, **fields)
    (found,) = compiled(data).run(EYE).values()
    # LiteRT's reference kernel takes block_shape alone, and wants -1 for no zero points.
    plainly = {"blockShape": block} | ({"zeroPoints": -1} if zero_points is None else {})
    assert_close(found, *litert(blockwise(given(EYE), result(), scales, zero_points, **plainly))(EYE))
    if fields == {"blockSize": 32} and zero_points is None:
        assert_close(found, *litert(data, "AUTO")(EYE), tolerance=0.01)


@pytest.mark.parametrize("fields", [{"blockShape": [1, 32]}, {"blockSize": 32, "zeroPoints": -1}])
def test_blocks_along_the_rows_stay_packed_and_meet_a_dynamic_range(fields):
    m = Maker("float32", 0)
    x, scales = m.x(5, 64), m.rng.uniform(0.5, 2, (4, 2)).astype(np.float16)
    zero_points = None if "blockSize" in fields else np.float32([[1, -2]] * 4)
    data = blockwise(x, result(), scales, zero_points, m.c(4), **fields)
    model = compiled(data, "cpu")
    assert [place.type for place in model.placement] == ["PackedFullyConnected"]
    assert_close(*model.run(x.value).values(), *litert(data, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")(x.value))


def test_a_first_tensor_that_looks_like_scales_is_not_taken_for_zero_points():
    scales = np.full((4, 2), 2, np.float16)
    model = schema.ModelT.InitFromPackedBuf(blockwise(given(EYE), result(), scales, blockSize=32))
    (main,) = model.subgraphs
    main.tensors = [main.tensors[3], *main.tensors[1:], main.tensors[0]]
    main.inputs, main.operators[0].inputs = [4], [4, 1, -1]
    np.testing.assert_allclose(*compiled(pack(model)).run(EYE).values(), 2 * STEPS.T, rtol=1e-6)


def test_blockwise_weights_between_quantised_tensors():
    m = Maker("qint8", 0)
    x, scales = m.x(3, 64), m.rng.uniform(0.01, 0.05, (2, 4)).astype(np.float32)
    data = blockwise(x, m.y(-9, 9), scales, bias=const([100, -50, 0, 7], 0.01), blockShape=[2, 16], zeroPoints=-1)
    assert_close(*compiled(data).run(x.value).values(), *litert(data)(x.value), steps=1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"blockShape": [64]}, "block_shape"), ({"blockSize": 0}, "block_size"), ({"blockSize": 16}, "for each block")],
)
def test_blocks_that_do_not_fit(fields, message):
    with pytest.raises(armlite.ArmliteError, match=message):
        armlite.load(blockwise(given(EYE), result(), np.ones((4, 2), np.float16), **fields))


def test_quantisation_that_is_not_supported_is_refused_by_name():
    m = Maker("float32", 0)
    op = Op("FULLY_CONNECTED", [m.x(1, 32), m.symmetric(4, 32)], [result()], quant_spec=[1, 2, 3])
    with pytest.raises(armlite.ArmliteError, match="quant_spec"):
        armlite.load(write(Graph.around(op)))
    op.options = {}
    model = assemble(Graph.around(op))
    parameters = model.subgraphs[0].tensors[1].quantization
    parameters.detailsType, parameters.details = 3, schema.MultiAxisQuantizationT()
    with pytest.raises(armlite.ArmliteError, match="MultiAxisQuantization"):
        armlite.load(pack(model))


def test_float16_weights_fold_away():
    m, weights = Maker("float32", 0), result(shape=(6, 3, 3, 8))
    widen = Op("DEQUANTIZE", [Maker("float16", 0).c(6, 3, 3, 8)], [weights])
    model = assert_agrees(widen, product("CONV_2D", m, weights, m.c(6), result()))
    assert [place.type for place in model.placement] == ["Conv2d"]


def test_shuffled_uint8_weights():
    m = Maker("quint8", 0)
    x = given(m.values((1, 32), -1, 1), 1 / 128, 128)
    weights = const(m.rng.integers(1, 128, (8, 32), np.uint8), 0.004, 128)
    bias, y = const(np.arange(8, dtype=np.int32), x.scale * weights.scale), result("int16", 2.0**-12)
    op = Op("FULLY_CONNECTED", [x, weights, bias], [y, result("uint8", shape=(1, 32))], weights_format=1)
    assert_agrees(Graph([x], [y], [op]))


def level(size=None, segments=None, indices=None, table="Int32Vector"):
    made = schema.DimensionMetadataT()
    made.format, made.denseSize = size is None, size or 0
    for name, values in (("arraySegments", segments), ("arrayIndices", indices)) if size is None else ():
        vector = getattr(schema, f"{table}T")()
        vector.values = values
        setattr(made, name, vector)
        setattr(made, f"{name}Type", getattr(schema.SparseIndexVector, table))
    return made


def sparse(count, order, levels, blocks=None, dtype="float32"):
    layout = schema.SparsityParametersT()
    layout.traversalOrder, layout.blockMap, layout.dimMetadata = order, blocks, levels
    stored = const(np.arange(1, count + 1).astype(dtype), shape=(4, 6), fields={"sparsity": layout})
    return Op("DENSIFY", [stored], [result(dtype, shape=(4, 6))])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(
    "layout",
    [
        (3, [0, 1], [level(4), level(None, [0, 2, 2, 2, 3], [1, 5, 0])]),
        (3, [1, 0], [level(None, [0, 2], [1, 4], "Uint8Vector"), level(None, [0, 1, 3], [3, 0, 2], "Uint16Vector")]),
        (12, [0, 1, 2, 3], [level(2), level(None, [0, 1, 2], [1, 0]), level(2), level(3)], [0, 1]),
        (4, [0, 1, 2], [level(4), level(None, [0, 0, 1, 1, 2], [2, 0]), level(2)], [1]),
    ],
    ids=["rows", "columns", "blocks", "one blocked axis"],
)
def test_sparse_weights(layout, dtype):
    assert_agrees(sparse(*layout, dtype=dtype))


@pytest.mark.parametrize(
    "layout",
    [
        (3, [0, 1], [level(4), level(None, [0, 2, 2, 2, 3], [1, 6, 0])]),
        (3, [0, 1], [level(4), level(None, [0, 2, 1, 2, 3], [1, 5, 0])]),
        (3, [0, 1], [level(4), level(None, [0, 3], [1, 5, 0])]),
        (2, [0, 1], [level(4), level(None, [0, 2, 2, 2, 3], [1, 5, 0])]),
        (24, [0, 0], [level(4), level(6)]),
        (24, [0, 1, 2], [level(4), level(1), level(4)], [1]),
    ],
)
def test_a_damaged_sparse_layout_is_refused(layout):
    with pytest.raises(armlite.ArmliteError, match="damaged"):
        armlite.load(write(Graph.around(sparse(*layout))))


def test_a_channel_of_zeros_may_have_no_scale():
    m = Maker("qint8", 0)
    x = m.x(3, 8)
    weights, bias = m.weights(x, 6, 8)
    weights.scale[2] = bias.scale[2] = weights.value[2] = bias.value[2] = 0
    assert_agrees(Op("FULLY_CONNECTED", [x, weights, bias], [m.y(-9, 9)], keep_num_dims=False))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [0x7F800001, 0x7F800000, 0xBF800000], ids=["signalling NaN", "infinite", "negative"])
def test_a_bad_scale_is_refused_without_a_warning(bits):
    with pytest.raises(armlite.ArmliteError, match=r"tensor 't0'.*scale"):
        dequantised(const(np.int8([1]), np.uint32([bits]).view(np.float32)))


def small_model():
    graph = Graph.around(Op("ADD", [given(np.float32([1, 2])), const([10.0, 20.0])], [result()]))
    return graph, assemble(graph)


def test_buffers_stored_after_the_flatbuffer():
    graph, model = small_model()
    buffer = model.buffers[1]
    payload, buffer.data, buffer.offset, buffer.size = buffer.data.tobytes(), None, 1024, 8
    data = pack(model).ljust(1024, b"\0") + payload
    assert_close(list(compiled(data).run(*graph.feeds).values()), litert(data)(*graph.feeds))
    with pytest.raises(armlite.ArmliteError, match="truncated"):
        armlite.load(data[:-1])


def test_only_the_deprecated_opcode():
    graph, model = small_model()
    model.operatorCodes[0].builtinCode, model.operatorCodes[0].deprecatedBuiltinCode = 0, schema.BuiltinOperator.MUL
    assert_close(*compiled(pack(model)).run(*graph.feeds).values(), np.float32([10, 40]))


def test_weights_are_read_only_views_of_the_file():
    data = pack(small_model()[1])
    weights = armlite.load(data).layers[0].inputs[1].value
    assert np.shares_memory(weights, np.frombuffer(data, np.uint8))
    assert not weights.flags.writeable
