"""Lists of tensors, as PyTorch exports them, at sizes that vary."""

import numpy as np
import pytest

import armlite
from support.onnx.models import load, parsed

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_repeat_interleave_as_pytorch_writes_it(axis):
    text = f"""g (float[A, B, C] x, int64[N] counts) => (y) <
        int64[{axis}] before = {{{",".join("1" * axis)}}}, int64[{2 - axis}] after = {{{",".join("1" * (2 - axis))}}}
    > {{
        length = Shape(counts)
        split = ConstantOfShape<value = int64[1] {{1}}>(length)
        times = SplitToSequence(counts, split)
        pieces = SplitToSequence<axis = {axis}>(x, split)
        empty = SequenceEmpty()
        items = Loop(length, "", empty) <body = turn (int64 i, bool c, so_far) => (bool c, more) {{
            count = SequenceAt(times, i)
            piece = SequenceAt(pieces, i)
            shape = Concat<axis = 0>(before, count, after)
            repeated = Expand(piece, shape)
            more = SequenceInsert(so_far, repeated)
        }}>
        y = ConcatFromSequence<axis = {axis}>(items)
    }}"""
    model = armlite.optimize(load(parsed(text)), "cpu")
    for shape in [(2, 3, 4), (3, 5, 2), (1, 1, 1), (4, 9, 17), (7, 2, 3), (2, 30, 5)]:
        x, counts = floats(*shape), RNG.integers(0, 4, shape[axis])
        np.testing.assert_array_equal(model.run(x, counts)["y"], x.repeat(counts, axis), strict=True)
        assert {place.backend for place in model.placement} == {"cpu"}
    assert len(model._executor.plans._pools) <= 3
    with pytest.raises(armlite.ArmliteError, match="cannot split"):
        model.run(x, counts[1:])


def over_pieces(inputs, split, turn):
    text = f"""g (float[A, B] x{inputs}) => (y) <int64 one = {{1}}, int64 four = {{4}}> {{
        pieces = SplitToSequence<axis = 1, keepdims = 0>(x, {split})
        count = SequenceLength(pieces)
        empty = SequenceEmpty()
        items = Loop(count, "", empty) <body = turn (int64 i, bool c, so_far) => (bool c, more) {{
            piece = SequenceAt(pieces, i)
            item = {turn}
            more = SequenceInsert(so_far, item)
        }}>
        y = ConcatFromSequence<axis = 1, new_axis = {int(split == "one")}>(items)
    }}"""
    return armlite.optimize(load(parsed(text)), "cpu")


def test_pieces_of_one_lose_their_axis_as_in_unbind():
    model = over_pieces("", "one", "Neg(piece)")
    for x in floats(2, 3), floats(4, 1), floats(3, 9):
        np.testing.assert_array_equal(model.run(x)["y"], -x, strict=True)


@pytest.mark.parametrize("split", ["four", "lengths"])
def test_a_loop_over_pieces_of_unequal_length(split):
    model = over_pieces(", int64[N] lengths", split, "CumSum(piece, one)")
    for rows, *lengths in (2, 4, 4, 1), (3, 4, 3), (1, 2), (5, 4, 4, 4, 4), (2, 4, 1), (3, 4, 4, 4, 4, 4, 2):
        x, lengths = floats(rows, sum(lengths)), np.array(lengths[:: 1 if split == "four" else -1])
        wanted = np.hstack([piece.cumsum(1) for piece in np.split(x, lengths.cumsum(), 1)])
        np.testing.assert_array_equal(model.run(x, lengths)["y"], wanted, strict=True)
        assert {place.backend for place in model.placement} == {"cpu"}
    assert len(model._executor.plans._pools) <= 3
    for bad in ([30, -8], [4, 4]) if split == "lengths" else ():
        with pytest.raises(armlite.ArmliteError, match="cannot split"):
            model.run(x, np.array(bad))


def editing(first, turn):
    text = f"""g (float[N, C] x, int64 turns) => (y) <int64 minus = {{-1}}, int64 zero = {{0}}> {{
        start = {first}
        items = Loop(turns, "", start) <body = turn (int64 i, bool c, so_far) => (bool c, more) {{
            row = Gather(x, i)
            {turn}
        }}>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(items)
    }}"""
    return armlite.optimize(load(parsed(text)), "cpu")


UNBIND = "SplitToSequence<keepdims = 0>(x)"
EDITS = {
    "prepend": ("SequenceEmpty()", "more = SequenceInsert(so_far, row, zero)", lambda x: x[::-1]),
    "append to the last": (
        UNBIND,
        "last = SequenceAt(so_far, minus) sum = Add(last, row) more = SequenceInsert(so_far, sum)",
        lambda x: np.vstack([x, x[-1] + x.cumsum(0)]),
    ),
    "assign": (
        UNBIND,
        "old = SequenceAt(so_far, i) new = Mul(old, row) rest = SequenceErase(so_far, i) "
        "more = SequenceInsert(rest, new, i)",
        np.square,
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_loop_may_read_and_edit_the_list_that_it_carries(name):
    first, turn, wanted = EDITS[name]
    model = editing(first, turn)
    for shape in (3, 4), (5, 2), (1, 1), (9, 17), (2, 3), (20, 5):
        x = floats(*shape)
        np.testing.assert_array_equal(model.run(x, np.array(len(x)))["y"], wanted(x), strict=True)
        assert {place.backend for place in model.placement} == {"cpu"}
    assert len(model._executor.plans._pools) <= 3


def test_items_of_another_rank_than_was_likely_are_read_as_they_are():
    text = """g (float[N] x, int64 turns) => (y) <int64 minus = {-1}, int64[1] axes = {0}> {
        start = SequenceConstruct(x)
        items = Loop(turns, "", start) <body = turn (int64 i, bool c, so_far) => (bool c, more) {
            last = SequenceAt(so_far, minus)
            deeper = Unsqueeze(last, axes)
            more = SequenceInsert(so_far, deeper)
        }>
        y = SequenceAt(items, minus)
    }"""
    model = armlite.optimize(load(parsed(text)), "cpu")
    for size, turns in (3, 1), (4, 1), (4, 3), (5, 0), (2, 2):
        x = floats(size)
        np.testing.assert_array_equal(model.run(x, np.array(turns))["y"], x[(None,) * turns], strict=True)


def test_items_whose_sizes_come_from_data_stack_only_if_those_are_equal():
    turn = "mask = Cast<to = 9>(row) kept = Compress(row, mask) more = SequenceInsert(so_far, kept)"
    model = editing("SequenceEmpty()", turn)
    np.testing.assert_array_equal(model.run(np.float32([[1, 0, 2], [0, 3, 4]]), np.array(2))["y"], [[1, 2], [3, 4]])
    assert {place.backend for place in model.placement} == {"cpu"}
    with pytest.raises(armlite.ArmliteError, match="cannot be stacked"):
        model.run(np.float32([[1, 5, 2], [0, 0, 4]]), np.array(2))
