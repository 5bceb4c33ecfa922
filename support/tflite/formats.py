"""Seeded random tensors in each number format."""

import zlib

import numpy as np

from support.tflite.writer import const, given, result

QUANTISED = {"qint8": "int8", "quint8": "uint8", "qint16": "int16"}
FLOATS = ("float32", "float16", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
FORMATS = (*FLOATS, *QUANTISED, *INTEGERS, "bool", "complex64")
_USUAL = {"LOGICAL": "bool", "REDUCE_A": "bool", "BITWISE": "int32", "RIGHT": "int32", "BROADCAST_ARGS": "int32"}
_USUAL |= {"REAL": "complex64", "IMAG": "complex64", "COMPLEX": "complex64", "DEQUANTIZE": "qint8"}
_USUAL |= {"STABLEHLO_AND": "int32", "STABLEHLO_SHIFT": "int32", "STABLEHLO_RNG": "int32"}


def usual_format(kind):
    """One that the operator takes."""
    return next((format for start, format in _USUAL.items() if kind.startswith(start)), "float32")


class Maker:
    """Makes tensors of one format. A quantised one covers the range that it is asked for."""

    def __init__(self, format, seed):
        self.format, self.dtype = format, QUANTISED.get(format, format)
        self.is_quantised = format in QUANTISED
        self.rng = np.random.default_rng(zlib.crc32(f"{format} {seed}".encode()))

    def quantization(self, low, high):
        if not self.is_quantised:
            return None, 0
        if self.dtype == "int16":
            return float(np.float32(max(-low, high) / 32767)), 0
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32((high - low) / 255))
        return scale, round(-low / scale) + np.iinfo(self.dtype).min

    def values(self, shape, low, high):
        real = self.rng.uniform(low, high, shape)
        scale, zero_point = self.quantization(low, high)
        if self.dtype == "bool":
            return np.asarray(real > (low + high) / 2)
        if self.dtype == "complex64":
            return np.asarray(real + 1j * self.rng.uniform(low, high, shape), self.dtype)
        if self.dtype in FLOATS:
            return np.asarray(real, self.dtype)
        bounds = np.iinfo(self.dtype)
        steps = np.rint(real / scale) + zero_point if scale else np.ceil(real if bounds.min else np.abs(real))
        return np.asarray(np.clip(steps, bounds.min, bounds.max)).astype(self.dtype)

    def x(self, *shape, low=-3.0, high=4.0):
        return given(self.values(shape, low, high), *self.quantization(low, high))

    def c(self, *shape, low=-3.0, high=4.0):
        return const(self.values(shape, low, high), *self.quantization(low, high))

    def y(self, low=-3.0, high=4.0):
        """With the default range, it is quantised as the default `x` is."""
        return result(self.dtype, *self.quantization(low, high))

    def fixed(self, span, low):
        """An output for which TFLite prescribes a range of a power of two."""
        if not self.is_quantised:
            return result(self.dtype)
        if self.dtype == "int16":
            return result("int16", max(-low, low + span) / 32768)
        return result(self.dtype, span / 256, min(round(-low / span * 256), 255) + np.iinfo(self.dtype).min)

    def indices(self, high, *shape, dtype="int32", low=0):
        return given(np.asarray(self.rng.integers(low, high, shape), dtype))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def symmetric(self, *shape, axis=None, span=0.6, dtype="int8"):
        """Signed integer weights, with a scale for each index of `axis`."""
        most = np.iinfo(dtype).max
        scales = self.rng.uniform(0.5, 1, 1 if axis is None else shape[axis]) * span / most
        return const(self.rng.integers(-most, most + 1, shape).astype(dtype), scales.astype("f4"), axis=axis or 0)

    def weights(self, x, *shape, axis=0, per_channel=True):
        """Weights and a bias that suit the input."""
        if not self.is_quantised:
            return self.c(*shape, low=-0.6, high=0.5), self.c(shape[axis])
        if self.dtype == "uint8":
            weights = self.c(*shape, low=-0.6, high=0.5)
        else:
            weights = self.symmetric(*shape, axis=axis if per_channel else None)
        scales = np.float32(x.scale) * np.float32(weights.scale)
        bias = np.rint(self.rng.uniform(-2, 2, shape[axis]) / scales)
        return weights, const(bias.astype("int64" if self.dtype == "int16" else "int32"), scales)


def cases():
    """A table of functions by operator, and the decorator that fills it."""
    table = {}

    def case(*kinds):
        def register(function):
            table.update(dict.fromkeys(kinds, function))
            return function

        return register

    return table, case
