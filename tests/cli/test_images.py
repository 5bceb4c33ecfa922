import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from armlite import ArmliteError, Quantization, TensorInfo
from armlite.tools.images import PictureReader, read_image
from armlite.tools.images.scaling import normalisation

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
        (RGB.replace(dtype="float32"), {"mean": 0, "std": 1}, [255, 128, 0]),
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


RAMP = np.array([[0, 51], [102, 255]])
GREY = TensorInfo((2, 2), "uint8")


def deep_png(path, values, significant=None):
    """Of 16 bits, which Pillow cannot write in colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    channels = np.atleast_3d(values).shape[2]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 2, 16, {1: 0, 2: 4, 3: 2}[channels], 0, 0, 0))
    header += chunk(b"sBIT", bytes([significant] * channels)) if significant else b""
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", data) + chunk(b"IEND", b""))
    return path


@pytest.mark.parametrize(
    "spread",
    [lambda grey: grey, lambda grey: np.dstack([grey] * 3), lambda grey: np.dstack([grey, np.full_like(grey, 65535)])],
    ids=["grey", "colour", "grey and alpha"],
)
def test_a_png_of_16_bits(tmp_path, spread):
    def read(values, significant=None, **options):
        return read_image(deep_png(tmp_path / "deep.png", spread(values), significant), GREY, **options).tolist()

    twelve = RAMP * 4095 // 255
    assert read(RAMP * 257) == read(twelve, 12) == read(twelve << 4, 12) == read(twelve, white=4095) == RAMP.tolist()
    assert read(RAMP // 17 * 257) == read(RAMP // 17 * 256, 12) == (RAMP // 17).tolist()  # these are just dark
    with pytest.raises(ArmliteError, match=r"from 0 to 4095, .* --white 4095 .* 12 bits"):
        read(twelve)


@pytest.mark.parametrize(
    ("values", "tags", "options"),
    [
        (np.float32(RAMP / 255), {}, {}),
        (np.float32(RAMP), {}, {}),
        (np.float32(RAMP / 255 * 7.5), {}, {"white": 7.5}),
        (np.float32(RAMP / 255 * 8 - 3), {340: -3.0, 341: 5.0}, {}),
        (np.uint16(RAMP * 1023 // 255), {281: 1023}, {}),
    ],
)
def test_a_deep_tiff(saved, values, tags, options):
    assert (
        read_image(saved(Image.fromarray(values), "deep.tif", tiffinfo=tags), GREY, **options).tolist() == RAMP.tolist()
    )


def test_a_deep_pgm_is_scaled_by_its_header_unless_that_says_nothing(tmp_path):
    path, data = tmp_path / "deep.pgm", (RAMP * 4095 // 255).astype(">u2").tobytes()
    path.write_bytes(b"P5 2 2 4095\n" + data)
    assert read_image(path, GREY).tolist() == RAMP.tolist()
    for content in (b"P5 2 2 65535\n" + data, b"P6 2 2 65535\n" + data * 3):
        path.write_bytes(content)
        with pytest.raises(ArmliteError, match="12 bits"):
            read_image(path, GREY)


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.float32(RAMP / 34), "from 0 to 7.5"), (np.int32(RAMP * 1000), "--white"), (np.float32([[np.nan]]), "NaN")],
)
def test_a_deep_tiff_that_does_not_say_enough(saved, values, message):
    with pytest.raises(ArmliteError, match=message):
        read_image(saved(Image.fromarray(values), "deep.tif"), GREY)


@pytest.mark.parametrize(
    "info",
    [
        TensorInfo((1, 49, 10, 1)),
        TensorInfo((1, 80, 3000)),
        TensorInfo((1, 49, 40, 1), "int8", Quantization(0.1, -128)),
    ],
)
def test_a_photo_is_no_spectrogram_unless_the_user_says_so(saved, info):
    path = saved(Image.new("RGB", (35, 64)))
    with pytest.raises(ArmliteError, match="may be for sound"):
        read_image(path, info)
    assert read_image(path, info, 0, 255).shape == info.shape


def test_letterboxing_keeps_the_proportions(saved):
    array = read_image(saved(Image.new("L", (8, 16), 7)), TensorInfo((4, 6), "uint8"), letterbox=True)
    assert array.tolist() == [[114, 114, 7, 7, 114, 114]] * 4


@pytest.mark.parametrize(
    ("quantization", "mean", "std", "expected"),
    [
        (Quantization(1 / 128, 128), "127.5", "127.5", 200),
        (Quantization(1 / 255), "0", "1", 200),
        (None, "127.5", "127.5", 200),
        (Quantization(0.02, 128), "100", "100", 178),
    ],
)
def test_an_8_bit_input_is_scaled_only_if_its_quantisation_does_not_do_that(quantization, mean, std, expected):
    inputs = {"x": RGB.replace(quantization=quantization)}
    model = SimpleNamespace(inputs=inputs, outputs={}, metadata={"@mean:x": mean, "@std:x": std})
    assert PictureReader(model).read(Image.new("L", (2, 2), 200)).array[0, 0, 0, 0] == expected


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
        (RGB, {"mean": 0.5, "std": 1}, "ambiguous.* give mean 127.5 and std 255"),
        (RGB, {"mean": [0.485, 0.456, 0.406]}, "ambiguous"),
        (RGB, {"std": 0}, "above 0"),
        (RGB, {"mean": float("nan")}, "finite"),
    ],
)
def test_what_does_not_fit_is_refused(saved, info, options, message):
    with pytest.raises(ArmliteError, match=message):
        read_image(saved(Image.new("RGB", (3, 3))), info, **options)


def test_no_small_change_of_mean_or_std_makes_the_scale_jump():
    def unit(mean, std):
        try:
            return round(normalisation(RGB, mean, std)[1][0] / std)
        except ArmliteError:
            return np.nan

    units = np.array([[unit(mean / 20, std / 20) for std in range(1, 50)] for mean in range(-50, 50)])
    assert {1, 255} <= set(units.ravel())
    assert not any((abs(np.diff(units, axis=axis)) > 0).any() for axis in (0, 1))
