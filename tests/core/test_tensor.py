import pickle

import numpy as np
import pytest

from armlite import ArmliteError, Quantization, Tensor, TensorInfo
from armlite.constants import derive
from armlite.errors import NotYetKnown


@pytest.mark.parametrize("dtype", [bool, "int8", np.uint16, np.longlong, ">i4", "float16", float, np.complex64])
def test_every_number_type_has_one_spelling(dtype):
    info = TensorInfo((2, 3), dtype)
    assert info == TensorInfo([2, 3], np.dtype(dtype).name)
    assert hash(info) == hash(TensorInfo([2, 3], np.dtype(dtype).name))
    assert np.zeros(info.shape, info.dtype).nbytes == info.nbytes
    assert info.dtype.isnative


def test_ranks_from_0_to_8():
    assert (TensorInfo(()).rank, TensorInfo(()).size) == (0, 1)
    assert TensorInfo((2,) * 8).size == 256
    assert TensorInfo(np.array([2, 0])).nbytes == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (((1,) * 9,), "at most 8"),
        (((-1, 2),), "shape"),
        (((1.5,),), "shape"),
        ((3,), "shape"),
        (((1,), "text"), "NumPy type"),
        (((1,), str), "number types"),
        (((1,), None), "number types"),
        (((1,), "float32", Quantization(1)), "only integer"),
        (((1,), "uint8", Quantization(1, -1)), "zero point"),
        (((2, 3), "int8", Quantization([1, 2], 0, 1)), "do not fit"),
        (((2, 3), "int8", Quantization([1, 2], 0, 2)), "do not fit"),
    ],
)
def test_a_bad_tensor_info_names_its_cause(arguments, cause):
    with pytest.raises(ArmliteError, match=cause):
        TensorInfo(*arguments)


def test_unknown_sizes():
    info = TensorInfo((None, 3))
    assert not info.is_static
    assert [info.admits(shape) for shape in ((5, 3), (None, None), (5, 4), (3,))] == [True, True, False, False]
    assert info.with_shape((5, 3)).size == 15
    with pytest.raises(NotYetKnown, match="shapes="):
        _ = info.size


def test_an_unknown_rank_admits_anything():
    info = TensorInfo((), "int8", ranked=False)
    assert info.admits(()) and info.admits((1, 2))
    assert info.with_shape((None,)).ranked
    assert str(info) == "int8[...]"


def test_infos_are_frozen_printable_and_picklable():
    info = TensorInfo((None, 3), "uint8", Quantization(0.5, 128))
    assert str(info) == "uint8[?, 3] (scale 0.5, zero point 128)"
    assert pickle.loads(pickle.dumps(info)) == info
    with pytest.raises(AttributeError, match="cannot assign"):
        info.shape = (1,)


def test_scales_compare_as_the_float32_that_files_hold():
    assert Quantization(0.1) == Quantization(np.float32(0.1), [0], axis=3)
    assert Quantization(1e-35).scale[0] > 0


def test_one_zero_point_serves_every_channel():
    quantization = Quantization([0.5, 0.25], 3, axis=1)
    assert (quantization.zero_point, str(quantization)) == ((3, 3), "2 scales along axis 1")


@pytest.mark.parametrize(
    "arguments",
    [
        (0,),
        (-1,),
        (np.nan,),
        (np.inf,),
        (1e-60,),
        ([],),
        ("a",),
        (1, 0.5),
        ([1, 2],),
        ([1, 2], [0, 0, 0], 0),
        ([1, 2], 0, -1),
    ],
)
def test_a_bad_quantisation_is_refused(arguments):
    with pytest.raises(ArmliteError, match="invalid Quantization"):
        Quantization(*arguments)


def test_tensors_compare_by_identity_and_only_constants_have_contents():
    a, b = (Tensor("x", TensorInfo((1,))) for _ in range(2))
    assert a != b
    with pytest.raises(NotYetKnown, match="'x' is not a constant"):
        _ = a.contents


def test_derived_weights_are_shared_while_they_are_in_use():
    weights, calls = np.ones(1 << 14, np.float32), []

    def doubled(source, recipe="double"):
        return derive(recipe, [source], lambda: calls.append(1) or source * 2)

    first = doubled(weights)
    assert doubled(weights[:]) is first
    assert not first.flags.writeable
    assert doubled(weights.copy()) is not first
    assert doubled(weights, "another") is not first
    del first
    doubled(weights)
    assert len(calls) == 4
