import numpy as np
import pytest
from PIL import Image

from armlite import ArmliteError, Quantization, TensorInfo
from armlite.tools.images import read_image

RGB = TensorInfo((1, 2, 2, 3), "uint8")


@pytest.fixture
def saved(tmp_path):
    def save(picture, name="picture.png", **options):
        picture.save(tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("info", "options", "pixel"),
    [
        (RGB, {}, [255, 128, 0]),
        (RGB, {"bgr": True}, [0, 128, 255]),
        (RGB.replace(dtype="int8"), {}, [127, 0, -128]),
        (RGB.replace(dtype="int32"), {}, [255, 128, 0]),
        (RGB.replace(dtype="float32"), {}, [1, 1 / 255, -1]),
        (RGB.replace(dtype="float32"), {"std": 255}, [1, 128 / 255, 0]),
        (RGB.replace(dtype="float32"), {"mean": [1, 2, 3]}, [254, 126, -3]),
        (RGB.replace(dtype="float32"), {"mean": 0.5, "std": [0.5, 0.5, 0.25]}, [1, 1 / 255, -2]),
        (RGB.replace(dtype="int8", quantization=Quantization(0.01, -50)), {"std": 255}, [50, 0, -50]),
        (RGB.replace(dtype="int16", quantization=Quantization(0.001)), {}, [1000, 4, -1000]),
        (RGB, {"mean": 100}, [155, 28, 0]),
    ],
)
def test_pixels_are_converted_for_the_input(saved, info, options, pixel):
    array = read_image(saved(Image.new("RGB", (7, 5), (255, 128, 0))), info, **options)
    assert (array.dtype, array.shape) == (info.dtype, info.shape)
    np.testing.assert_allclose(array[0, 0, 0], pixel, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, 5, 6), (1, 3, 5, 6)),
        ((None, 3, None, None), (1, 3, 8, 9)),
        ((2, None, None, 1), (2, 8, 9, 1)),
        ((1, 28, 28), (1, 28, 28)),
        ((5, 6, 3), (5, 6, 3)),
        ((5, 6), (5, 6)),
    ],
)
def test_layouts(saved, shape, expected):
    assert read_image(saved(Image.new("RGB", (9, 8))), TensorInfo(shape)).shape == expected


def test_channels_first_keeps_rows_and_columns_apart(saved):
    pixels = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)
    array = read_image(saved(Image.fromarray(pixels)), TensorInfo((1, 3, 5, 6), "uint8"))
    np.testing.assert_array_equal(array[0], pixels.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("picture", "name", "pixel"),
    [
        (Image.new("L", (3, 3), 90), "grey.png", [90] * 3),
        (Image.new("1", (3, 3), 1), "bits.png", [255] * 3),
        (Image.new("I;16", (3, 3), 257 * 90), "deep.png", [90] * 3),
        (Image.new("RGBA", (3, 3), (9, 8, 7, 255)), "opaque.png", [9, 8, 7]),
        (Image.new("RGBA", (3, 3), (9, 8, 7, 0)), "clear.png", [255] * 3),
        (Image.new("LA", (3, 3), (0, 0)), "clear.png", [255] * 3),
        (Image.new("RGB", (3, 3), (0, 51, 102)).convert("P"), "palette.gif", [0, 51, 102]),
        (Image.new("CMYK", (3, 3), (255, 0, 0, 0)), "print.tiff", [0, 255, 255]),
    ],
)
def test_kinds_of_picture(saved, picture, name, pixel):
    assert read_image(saved(picture, name), RGB)[0, 0, 0].tolist() == pixel


def test_a_photo_is_turned_upright(saved):
    upright = Image.fromarray(np.uint8([[1, 2, 3], [4, 5, 6]]))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    path = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert read_image(path, TensorInfo((2, 3), "uint8")).tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("info", "options", "message"),
    [
        (TensorInfo((1, 128), "int64"), {}, "does not fit"),
        (TensorInfo((1, 8, 8, 16)), {}, "does not fit"),
        (RGB, {"mean": [1, 2]}, "mean has 2 values"),
        (RGB, {"std": 0}, "above 0"),
        (RGB, {"mean": float("nan")}, "finite"),
    ],
)
def test_what_does_not_fit_is_refused(saved, info, options, message):
    with pytest.raises(ArmliteError, match=message):
        read_image(saved(Image.new("RGB", (3, 3))), info, **options)
