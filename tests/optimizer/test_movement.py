import numpy as np
import pytest

from armlite import ArmliteError, Quantization, TensorInfo, layers
from armlite.optimizer.passes import tidy
from tests.optimizer.support import TO_FIRST, TO_LAST, Sketch, labels


def test_reshapes_and_transposes_merge():
    n = Sketch((2, 3, 4))
    reshaped = n.reshape(n.reshape(n.x, (6, 4)), -1)
    transposed = n.transpose(n.transpose(n.x, (1, 0, 2)), (0, 2, 1))
    assert n.becomes(reshaped, transposed) == ["Reshape", "Transpose"]


def test_a_reshape_with_the_batch_baked_in_still_refuses_another():
    n = Sketch((None, 4))
    n.output(n.reshape(n.reshape(n.x, (1, 4), name="baked"), -1))
    with pytest.raises(ArmliteError, match="baked"):
        tidy(n).specialise({"x": TensorInfo((2, 4))})


@pytest.mark.parametrize(
    ("shape", "label"),
    [
        ((2, 5, 1, 1), "Reshape"),
        ((None, 1, 3, 4), "Reshape"),
        ((1, 5, 1, 2), "Transpose"),
        ((1, None, 1, 2), "Transpose"),
    ],
)
def test_a_transpose_of_unit_axes_is_a_reshape(shape, label):
    n = Sketch(shape)
    assert n.becomes(n.transpose(n.x, TO_LAST)) == [label]


@pytest.mark.parametrize(
    ("indices", "left"),
    [
        (2, ["Slice", "Reshape"]),
        (-1, ["Slice", "Reshape"]),
        ([1, 3, 5], ["Slice"]),
        ([4, 2, 0], ["Slice"]),
        ([[0, 1], [2, 3]], ["Slice", "Reshape"]),
        ([0, 1, 2, 3, 4, 5], []),
        ([0, 1, 3], ["Gather"]),
        ([2, 2], ["Gather"]),
        ([-1, 0, 1], ["Gather"]),
    ],
)
def test_evenly_spaced_indices_are_a_slice(indices, left):
    n = Sketch((2, 6, 3))
    assert n.becomes(n.gather(n.x, indices, axis=1)) == left


def test_a_bad_constant_index_is_still_an_error():
    n = Sketch((3,))
    n.output(n.gather(n.x, 3))
    with pytest.raises(ArmliteError, match="out of range"):
        tidy(n).evaluate(np.zeros(3, np.float32))


@pytest.mark.parametrize(("split", "axis", "cut"), [((5, 3, 2), 2, (1, 6, 2)), ((5, 3, 2), 1, (2, 4, 1))])
def test_one_index_of_split_channels_is_a_slice_of_them(split, axis, cut):
    n = Sketch((5, 6))
    (layer,) = n.tidied(n.gather(n.reshape(n.x, split), 1, axis)).layers
    assert layer.descriptor.slices[-1] == cut


def test_a_slice_across_rows_stays_behind_its_reshape():
    n = Sketch((4, 6))
    assert n.becomes(n.cut(n.reshape(n.x, (6, 4)), 1, 1, 2)) == ["Reshape", "Slice"]


def test_a_reduction_takes_over_the_reshape_of_its_axes():
    n = Sketch((2, 3, 4))
    kept, dropped = n.reshape(n.mean(n.x, 1), (2, 1, 4)), n.reshape(n.mean(n.x, 2, keep_dims=True), (2, 3))
    assert n.becomes(kept, dropped, n.reshape(n.mean(n.x, 0), (3, 1, 4))) == ["Reduce(mean)"] * 3 + ["Reshape"]


def test_bias_and_activation_fuse_through_a_reshape():
    n = Sketch((1, 1, 9, 3))
    y = n.reshape(n.conv2d(n.x, n.floats(4, 1, 3, 3)), (1, 7, 4))
    assert n.becomes(n.relu(n.add(y, n.floats(4)))) == ["Conv2d", "Reshape"]


def test_a_constant_along_other_channels_stays_behind_the_reshape():
    n = Sketch((1, 1, 9, 3))
    y = n.reshape(n.conv2d(n.x, n.floats(4, 1, 3, 3)), (1, 4, 7))
    assert n.becomes(n.add(y, n.floats(7))) == ["Conv2d", "Reshape", "Elementwise(add)"]


@pytest.mark.parametrize(("shape", "flags"), [((3, 4), {}), ((4, 3), {"transpose_b": True}), ((1, 3, 4), {})])
def test_a_constant_matrix_makes_a_fully_connected_layer_with_its_bias(shape, flags):
    n = Sketch((2, 5, 3))
    assert n.becomes(n.add(n.matmul(n.x, n.floats(*shape), **flags), n.floats(4))) == ["FullyConnected"]


def test_other_products_stay_matmuls():
    n = Sketch((2, 3, 3))
    batched, left = n.matmul(n.x, n.floats(2, 3, 4)), n.matmul(n.floats(4, 3), n.x)
    assert n.becomes(batched, left, n.matmul(n.x, n.floats(3, 4), transpose_a=True)) == ["MatMul"] * 3


def test_a_quantised_matmul_keeps_its_bytes_as_a_fully_connected_layer():
    n = Sketch((7, 9), "int8", Quantization(0.1, 5))
    y = n.apply(layers.MatMul(), n.x, n.bytes((9, 4)), output=Quantization(0.3, -7))
    assert n.becomes(y) == ["FullyConnected"]


def test_only_a_transpose_of_the_last_two_axes_folds_into_a_matmul():
    n = Sketch((3, 3, 3))
    swapped = n.transpose(n.x, (0, 2, 1))
    (layer,) = n.tidied(n.matmul(swapped, swapped, transpose_b=True)).layers
    assert (layer.descriptor.transpose_a, layer.descriptor.transpose_b) == (True, False)
    n = Sketch((3, 3, 3))
    assert n.becomes(n.matmul(n.transpose(n.x, (1, 0, 2)), n.x)) == ["Transpose", "MatMul"]


@pytest.mark.parametrize(("shape", "count"), [((2, 3, 4), 1), ((3, 2, 4), 3)])
def test_reshapes_around_a_fully_connected_layer_go_if_they_undo_each_other(shape, count):
    n = Sketch((2, 3, 5), "int8", Quantization(0.1, 5))
    y = n.fully_connected(n.reshape(n.x, (6, 5)), n.bytes((4, 5)), output=Quantization(0.3))
    assert len(n.becomes(n.reshape(y, shape))) == count


def test_a_flattened_transpose_goes_into_the_weights():
    n = Sketch((2, 3, 4, 5))
    rows = n.reshape(n.transpose(n.x, TO_FIRST), (2, 60))
    assert labels(n.tidied(n.fully_connected(rows, n.floats(7, 60)))) == ["Reshape", "FullyConnected"]


def test_a_transpose_that_mixes_the_rows_stays():
    n = Sketch((2, 3, 4))
    rows = n.reshape(n.transpose(n.x, (1, 0, 2)), (3, 8))
    assert "Transpose" in n.becomes(n.fully_connected(rows, n.floats(7, 8)))
