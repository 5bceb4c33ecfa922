"""For each builtin that moves or picks values, a function from a `Maker` to operators that exercise it."""

import numpy as np

from support.tflite.formats import Maker, cases
from support.tflite.writer import Op, const, given, like, result

CASES, case = cases()


@case("RESHAPE")
def reshape(kind, m):
    yield Op(kind, [m.x(2, 3, 4), const([4, -1, 2])], [m.y()])
    yield Op(kind, [m.x(2, 3, 4)], [m.y()], new_shape=[-1])
    yield Op(kind, [m.x(1, 1), const([])], [m.y()])


@case("SQUEEZE")
def squeeze(kind, m):
    for axes in [], [-2]:
        yield Op(kind, [m.x(1, 3, 1, 2)], [m.y()], squeeze_dims=axes)


@case("EXPAND_DIMS", "TRANSPOSE", "TILE", "REVERSE_V2", "BROADCAST_TO")
def with_one_list(kind, m):
    lists = {
        "EXPAND_DIMS": (0, [-1], 2),
        "TRANSPOSE": ([2, 0, 1], [-1, 1, 0], m.rng.permutation(3).tolist()),
        "TILE": ([2, 3, 1],),
        "REVERSE_V2": ([0], [1, 2], [-1]),
        "BROADCAST_TO": ([2, 3, 5, 4],),
    }
    for values in lists[kind]:
        yield Op(kind, [m.x(3, 1, 4), const(values)], [m.y()])


@case("CONCATENATION", "PACK")
def join(kind, m):
    for axis in 0, -1, 1:
        yield Op(
            kind, [m.x(2, 3), m.c(2, 3), m.x(2, 3)], [m.y()], axis=axis, **{"values_count": 3} if kind == "PACK" else {}
        )


@case("UNPACK")
def unpack(kind, m):
    yield Op(kind, [m.x(2, 3, 4)], [m.y() for _ in range(3)], num=3, axis=-2)


@case("SPLIT")
def split(kind, m):
    yield Op(kind, [const(m.size(-3, 2)), m.x(3, 6, 9)], [m.y() for _ in range(3)], num_splits=3)


@case("SPLIT_V")
def split_v(kind, m):
    yield Op(kind, [m.x(4, 6, 9), const([1, -1, 2]), const(m.size(-3, 2))], [m.y() for _ in range(3)], num_splits=3)


@case("PAD", "PADV2", "MIRROR_PAD")
def pad(kind, m):
    for rank, mode, fill in (4, 0, m.c()), (2, 1, m.x(1)):
        inputs = [m.x(*(3, 4, 3, 5)[:rank]), const(m.rng.integers(0, 3, (rank, 2)).astype(m.pick("i4", "i8")))]
        yield Op(kind, inputs + [fill] * (kind == "PADV2"), [m.y()], **{"mode": mode} if kind == "MIRROR_PAD" else {})


@case("SLICE")
def slice_(kind, m):
    yield Op(kind, [m.x(3, 4, 5), const([1, 0, 2]), const([2, -1, 1])], [m.y()])
    yield Op(kind, [m.x(3, 4, 5), given(np.int32([1, 0, 2])), const([2, 4, 2])], [m.y()])
    yield Op(kind, [m.x(3, 4), const([1, 1]), given(np.int32([1, 2]))], [m.y()])


@case("STRIDED_SLICE")
def strided_slice(kind, m):
    for start, end, step, masks in (
        ([1, -1, 0], [9, -9, 4], [1, -2, 3], {}),
        ([1, 2, 3], [0, 3, 1], [1, 1, -1], {"end_mask": 1, "begin_mask": 4, "shrink_axis_mask": 2}),
        ([0, 0, -1], [0, 0, 0], [1, 1, 1], {"new_axis_mask": 1, "ellipsis_mask": 2, "shrink_axis_mask": 4}),
        ([1], [2], [1], {}),
        ([1, 1, 2], [1, 2, 3], [1, 1, 2], {"offset": True}),
    ):
        yield Op(kind, [m.x(3, 4, 5), const(start), const(end), const(step)], [m.y()], **{"begin_mask": 0} | masks)


@case("SELECT", "SELECT_V2")
def select(kind, m):
    for shape in (3, 4), (3,) if kind == "SELECT" else (4,), ():
        yield Op(kind, [Maker("bool", 0).x(*shape), m.x(3, 4), m.x(3, 4)], [m.y()])


@case("FILL")
def fill(kind, m):
    yield Op(kind, [const([2, 3]), m.x()], [m.y()])
    yield Op(kind, [given(np.int64([3, 1])), m.c()], [m.y()])


@case("SHAPE", "RANK")
def shape(kind, m):
    yield Op(kind, [m.x(2, 1, 3)], [result("int32")], **{"out_type": 2} if kind == "SHAPE" else {})


@case("BROADCAST_ARGS")
def broadcast_args(kind, m):
    yield Op(kind, [given(np.array(shape, m.dtype)) for shape in ([2, 1, 3], [4, 1])], [result(m.dtype)])


@case("GATHER")
def gather(kind, m):
    yield Op(kind, [m.x(3, 4, 5), m.indices(3, 2, 2)], [m.y()], axis=0)
    yield Op(kind, [m.x(3, 4, 5), m.indices(5, 3, 2, dtype="int64")], [m.y()], axis=-1, batch_dims=-1)


@case("GATHER_ND")
def gather_nd(kind, m):
    yield Op(kind, [m.x(3, 4, 5), m.indices(3, 4, 2)], [m.y()])


@case("EMBEDDING_LOOKUP")
def embedding_lookup(kind, m):
    yield Op(kind, [m.indices(5, 7), m.c(5, 2, 3)], [m.y()])
    for axis in (None, 0) if m.format == "qint8" else ():
        yield Op(kind, [m.indices(5, 7), m.symmetric(5, 4, axis=axis)], [result()])


@case("SCATTER_ND")
def scatter_nd(kind, m):
    yield Op(kind, [m.indices(2, 5, 2), m.x(5, 3), const([2, 4, 3])], [m.y()])


@case("SPARSE_TO_DENSE")
def sparse_to_dense(kind, m):
    yield Op(kind, [given(np.int32([[0, 1], [2, 2]])), const([3, 4]), m.x(2), m.x()], [m.y()])
    yield Op(kind, [given(np.int32([0, 3])), const([5]), m.x(), m.c()], [m.y()])


@case("SEGMENT_SUM")
def segment_sum(kind, m):
    yield Op(kind, [m.x(5, 3), given(np.int32([0, 0, 1, 2, 2]))], [m.y()])


@case(*(f"UNSORTED_SEGMENT_{op}" for op in ("SUM", "PROD", "MAX", "MIN")))
def unsorted_segment(kind, m):
    yield Op(kind, [m.x(2, 3, 4), given(np.int32([[2, -1, 0], [2, 0, 2]])), const(4)], [m.y()])


@case("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(kind, m):
    for start in [1, 0, 2], [9, 9, -4]:
        yield Op(kind, [m.x(3, 4, 5), m.x(1, 4, 2), given(np.int32(start))], [m.y()])
        yield Op(kind, [m.x(3, 4, 5), m.x(3, 4, 2), given(np.int32(start))], [m.y()])


@case("REVERSE_SEQUENCE")
def reverse_sequence(kind, m):
    for axis, batch in (1, 0), (0, 2):
        yield Op(kind, [m.x(4, 4, 4), given(np.int32([0, 4, 3, 1]))], [m.y()], seq_dim=axis, batch_dim=batch)


@case("MATRIX_DIAG")
def matrix_diag(kind, m):
    yield Op(kind, [m.x(2, 3)], [m.y()])


@case("MATRIX_SET_DIAG")
def matrix_set_diag(kind, m):
    for shape in (2, 3, 3), (2, 3, 4):
        yield Op(kind, [m.x(*shape), m.x(2, 3)], [m.y()])


@case("ONE_HOT")
def one_hot(kind, m):
    for axis in -1, 0:
        yield Op(kind, [m.indices(5, 2, 4, low=-1), const(4), m.x(), m.c()], [m.y()], axis=axis)


@case("RANGE")
def range_(kind, m):
    for values in (1, 9, 3), (7, 2, -2):
        start, limit, step = np.array(values).astype(m.dtype)
        yield Op(kind, [const(start), given(limit), const(step)], [result(m.dtype)])


@case("WHERE")
def where(kind, m):
    x = m.x(3, 4)
    x.value[1] = 0
    yield Op(kind, [x], [result("int64")])


@case("TOPK_V2")
def top_k(kind, m):
    for k in const(3), given(np.int32(1)):
        yield Op(kind, [m.x(2, 3, 9), k], [m.y(), result("int32")])


@case("UNIQUE")
def unique(kind, m):
    x = m.x(12)
    x.value[7:] = x.value[:5]
    yield Op(kind, [x], [like(x), result("int64")], idx_out_type=4)


@case("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(kind, m):
    soft = kind.endswith("5")
    for limit, sigma in (4, 0.0), (30, 0.0), (30, 0.4):
        inputs = [m.x(20, 4), m.x(20), const(limit), const(0.2), const(0.1), *[const(sigma)] * soft]
        yield Op(kind, inputs, [result("int32"), *[result()] * soft, result("int32")])
