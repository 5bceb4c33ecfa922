"""For each random and StableHLO builtin, a function from a `Maker` to operators that exercise it."""

import numpy as np

from support.tflite.formats import cases
from support.tflite.writer import Graph, Op, const, given, result

CASES, case = cases()


def region(kind, dtype):
    """A subgraph that combines two scalars. Without a kind, it gives the second."""
    a, b, y = (result(dtype) for _ in range(3))
    return Graph([a, b], [y], [Op(kind, [a, b], [y])]) if kind else Graph([a, b], [b], [])


def longs(*values):
    return const(np.int64(values))


@case(*(f"STABLEHLO_{op}" for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", "AND")))
def binary(kind, m):
    yield Op(kind, [m.x(2, 3, 5), m.x(2, 3, 5)], [m.y()])


@case("STABLEHLO_SHIFT_LEFT")
def shift_left(kind, m):
    yield Op(kind, [m.x(2, 9), m.x(2, 9, low=0, high=6)], [m.y()])


@case("DILATE")
def dilate(kind, m):
    yield Op(kind, [m.x(3, 4), const([2, 3]), m.c()], [m.y()])
    yield Op(kind, [m.x(2, 1, 3, 2), given(np.int32([1, 4, 2, 1])), m.x()], [m.y()])


@case("STABLEHLO_PAD")
def pad(kind, m):
    for low, high, gaps in ([1, 0, 2], [0, 2, 1], [0, 0, 0]), ([-1, 2, -3], [2, -1, -1], [1, 0, 2]):
        for fill in m.c(), m.x():
            options = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": gaps}
            yield Op(kind, [m.x(3, 4, 5), fill], [m.y()], **options)


@case("REDUCE_WINDOW")
def reduce_window(kind, m):
    for function in (5, 6) if m.dtype == "bool" else (4, 1, 2, 3):
        geometry = longs(2, 1, 3), longs(2, 3, 1), longs(1, 1, 2)
        yield Op(kind, [m.x(5, 4, 7), m.c(), *geometry], [m.y()], reduce_function=function)


@case("STABLEHLO_REDUCE_WINDOW")
def padded_reduce_window(kind, m):
    def reduction(body, shape, window, strides, spacing, dilations, padding):
        options = {"window_dimensions": window, "window_strides": strides, "base_dilations": spacing}
        options |= {"window_dilations": dilations, "padding": padding, "body_subgraph_index": region(body, m.dtype)}
        return Op(kind, [m.x(*shape), m.c()], [m.y()], **options)

    yield reduction("STABLEHLO_MAXIMUM", (1, 7, 6, 2), [1, 3, 3, 1], [1, 2, 2, 1], [1] * 4, [1] * 4, [0, 0, 1, 1] * 2)
    yield reduction("STABLEHLO_ADD", (2, 23), [1, 23], [1, 1], [1, 1], [1, 1], [0, 0, 22, 0])
    yield reduction("STABLEHLO_MINIMUM", (6, 9), [2, 5], [3, 2], [2, 3], [1, 2], [-1, 2, 3, -2])
    yield reduction("STABLEHLO_MULTIPLY", (4, 3), [2, 1], [1, 1], [1, 1], [2, 1], [0] * 4)


@case("STABLEHLO_GATHER")
def gather(kind, m):
    def gathering(shape, indices, offsets, collapsed, indexed, vector, window):
        options = {"offset_dims": offsets, "collapsed_slice_dims": collapsed, "start_index_map": indexed}
        y = result(m.dtype, shape=(1,) * (len(offsets) + len(indices.shape) - 1))  # LiteRT wants the rank
        return Op(kind, [m.x(*shape), indices], [y], index_vector_dim=vector, slice_sizes=window, **options)

    yield gathering((6, 4), m.indices(6, 2, 3, 1), [2], [0], [0], 2, [1, 4])
    yield gathering((3, 4, 2), m.indices(6, 2, 3, 2, dtype="int64"), [2, 3], [0], [1, 0], 2, [1, 2, 2])
    yield gathering((5, 4, 6), m.indices(7, 2, 3, 4), [0, 2], [1], [2, 1], 0, [3, 1, 2])
    yield gathering((3, 7), m.indices(7, 4, 1), [0], [1], [1], 1, [3, 1])


@case("STABLEHLO_SCATTER")
def scatter(kind, m):
    def scattering(body, shape, indices, updates, offsets, inserted, indexed, vector):
        options = {"update_window_dims": offsets, "inserted_window_dims": inserted, "index_vector_dim": vector}
        options |= {"scatter_dims_to_operand_dims": indexed, "update_computation_subgraph_index": region(body, m.dtype)}
        return Op(kind, [m.x(*shape), indices, m.x(*updates)], [m.y()], **options)

    yield scattering(None, (5, 3), m.indices(7, 6, 1, low=-2), (6, 3), [1], [0], [0], 1)
    yield scattering("STABLEHLO_ADD", (3, 4, 2), m.indices(4, 2, 3, 2, low=-1), (2, 3, 2, 2), [2, 3], [0], [1, 0], 2)
    yield scattering("STABLEHLO_MAXIMUM", (5, 4, 6), m.indices(6, 2, 3, 4), (3, 3, 2, 4), [0, 2], [1], [2, 1], 0)
    yield scattering("STABLEHLO_MINIMUM", (3, 7), m.indices(7, 4, 1, dtype="int64"), (3, 4), [0], [1], [1], 1)
    yield scattering("STABLEHLO_MULTIPLY", (6,), m.indices(6, 4, 1), (4,), [], [0], [0], 1)


@case("STABLEHLO_RNG_BIT_GENERATOR")
def bit_generator(kind, m):
    for algorithm, length in (0, 2), (1, 3), (2, 2):
        generator = m.rng.integers(2**64, size=length, dtype=np.uint64)
        generator[1] = 2**32 - 2  # the counter carries into its second word
        outputs = [result("uint64", shape=(length,)), result(m.dtype, shape=(3, 7))]
        yield Op(kind, [given(generator)], outputs, algorithm=algorithm)


@case("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def noise(kind, m):
    yield Op(kind, [const([3, 7])], [m.y()], seed=-5, seed2=2**40 + 1)
    yield Op(kind, [given(np.int32([2, 4]))], [m.y()], seed=0, seed2=7)


@case("MULTINOMIAL")
def multinomial(kind, m):
    for dtype in "int64", "int32":
        yield Op(kind, [m.x(3, 6), const(9)], [result(dtype)], seed=1, seed2=2)
