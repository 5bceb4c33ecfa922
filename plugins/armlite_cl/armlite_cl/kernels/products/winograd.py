"""Winograd's convolution, which does a 3x3 kernel with a quarter of the multiplications.

One launch transforms each 6x6 tile of the input, one multiplies each of its 36 places by weights of its own, and one
transforms the products into 4x4 outputs. That moves more bytes, so it pays only for wide layers on a large GPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.polynomial import polynomial

from armlite import Tensor, TensorInfo, layers
from armlite.backends import Array
from armlite.sizes import hint
from armlite_cl.kernels import indexing
from armlite_cl.kernels.code import Code, Variants, ceil_div, real
from armlite_cl.kernels.job import Job, write
from armlite_cl.kernels.products import weighted
from armlite_cl.kernels.products.families import product_variants
from armlite_cl.kernels.products.matmul import Matrices, MatrixProduct
from armlite_cl.kernels.sizes import may_exceed
from armlite_cl.kernels.support import MAX_ELEMENTS
from armlite_cl.kernels.window import tap_place

_SIZE, _SPAN = 4, 6
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
"""Where the polynomials are evaluated, besides infinity. These round less than whole numbers do."""
_LEAST_CHANNELS = 64
_LEAST_TILES = 32
_LEAST_MACS_PER_UNIT = 2_000_000


def _matrices() -> tuple[Array, Array, Array]:
    """Those that transform inputs, weights and products, along one axis."""
    others = [polynomial.polyfromroots(np.delete(_POINTS, index)) for index in range(len(_POINTS))]
    inputs = np.vstack([np.pad(others, [(0, 0), (0, 1)]), polynomial.polyfromroots(_POINTS)])
    scales = np.array([polynomial.polyval(point, other) for point, other in zip(_POINTS, others)])
    weights = np.vstack([polynomial.polyvander(_POINTS, 2) / scales[:, None], [0, 0, 1]])
    return inputs, weights, np.vstack([polynomial.polyvander(_POINTS, _SIZE - 1), [0, 0, 0, 1]]).T


_INPUTS, _WEIGHTS, _PRODUCTS = _matrices()


def pays(job: Job, window: layers.Window, groups: int) -> bool:
    target, weights = job.target, job.layer.inputs[1]
    if not target.large or target.half_storage or weights.value is None or weights.dtype.kind != "f":
        return False
    if groups > 1 or tuple(window.kernel) != (3, 3) or {*window.strides, *window.dilations} != {1}:
        return False
    channels, tiles = (weights.info.sizes[0], weights.info.sizes[3]), max(hint(math.prod(_grid(job))), 1)
    fits = _SPAN**2 * max(tiles * max(channels), math.prod(channels)) <= min(
        MAX_ELEMENTS, target.allocation_bytes // 16
    )
    filled = hint(job.layer.outputs[0].info.size) / (tiles * _SIZE**2 * channels[0])
    is_large = hint(job.layer.macs) >= _LEAST_MACS_PER_UNIT * target.compute_units and tiles >= _LEAST_TILES
    return fits and is_large and filled > 0.5 and min(channels) >= _LEAST_CHANNELS


def launches(job: Job, window: layers.Window) -> list[Variants]:
    x, weights = job.layer.inputs[:2]
    filters, *_, depth = weights.info.sizes
    grid, (_, height, width, _) = _grid(job), job.layer.outputs[0].info.sizes
    tiles, places = math.prod(grid), _SPAN**2
    seen, products = (Tensor("tiles", TensorInfo((places, tiles, size))) for size in (depth, filters))

    def locate(code: Code, item: str, channels: int) -> list[str]:
        picture, y, x, channel = indexing.coordinates(item, (*grid, channels))
        return [code.let("uint", place) for place in (picture, f"{y} * {_SIZE}", f"{x} * {_SIZE}", channel)]

    def pixel(code: Code, picture: str, place: Sequence[str], tap: Sequence[str], channel: str) -> str:
        start, inside = tap_place(window, picture, place, tap, depth, overhang=True)
        return code.let("float", f"{inside} ? {code.read(x).load(f'{start} + {channel}')} : 0.0f")

    def take_apart(code: Code, item: str) -> None:
        picture, *corner, channel = locate(code, item, depth)
        tile = [pixel(code, picture, corner, list(map(str, tap)), channel) for tap in np.ndindex(_SPAN, _SPAN)]
        for place, value in enumerate(_transform(code, _INPUTS, tile)):
            write(seen, code, f"{place * tiles * depth} + {item}", [value])

    def put_together(code: Code, item: str) -> None:
        picture, top, left, channel = locate(code, item, filters)
        tile = [code.let("float", code.read(products).load(f"{n * tiles * filters} + {item}")) for n in range(places)]
        found = _transform(code, _PRODUCTS, tile)
        # The transforms spread an infinity or a NaN over their whole tile, so such a tile is summed as it is defined.
        with code.block(f"if (!isfinite({' + '.join(found)}))"), code.loop("at", _SIZE**2, unroll=1) as at:
            place, total = (f"({top} + {at} / {_SIZE})", f"({left} + {at} % {_SIZE})"), code.let("float", "0", "total")
            with code.loop("term", 9 * depth, unroll=1) as term:
                *tap, inner = indexing.coordinates(term, (3, 3, depth))
                weight = code.read(weights).load(f"{channel} * {9 * depth} + {term}")
                code.line(weighted.multiply_add("float", total, pixel(code, picture, place, tap, inner), weight))
            for number, value in enumerate(found):
                code.line(f"{value} = {at} == {number} ? {total} : {value};")
        for (row, column), value in zip(np.ndindex(_SIZE, _SIZE), found):
            edges = ((top, row, height), (left, column, width))
            tests = [
                f"{start} + {step} < {size}"
                for start, step, size in edges
                if may_exceed(step + 1, size % _SIZE or _SIZE)
            ]
            with code.block(f"if ({' && '.join(tests)})" if tests else ""):
                index = (
                    f"(({picture} * {height} + {top} + {row}) * {width} + {left} + {column}) * {filters} + {channel}"
                )
                weighted.finish(job, code, index, channel, [value])

    factors = Matrices(weights, (places, depth, filters), (0, 0, 0))
    product = MatrixProduct(
        Matrices.of(seen, (places,)), factors, Matrices.of(products, (places,)), partial(write, products)
    )
    product.weights = weighted.Weights([weights], "winograd", _transformed)
    return [
        job.each("Winograd's input", tiles * depth, take_apart),
        product_variants(job, product),
        job.each("Winograd's output", tiles * filters, put_together),
    ]


def _grid(job: Job) -> tuple[int, int, int]:
    batch, height, width, _ = job.layer.outputs[0].info.sizes
    return batch, ceil_div(height, _SIZE), ceil_div(width, _SIZE)


def _transform(code: Code, matrix: Array, tile: Sequence[str]) -> list[str]:
    """`matrix @ tile @ matrix.T`, row by row. Each pass multiplies and transposes."""

    def combine(factors: Array, values: Sequence[str]) -> str:
        first, *others = [(real(factor), value) for factor, value in zip(factors, values) if abs(factor) > 1e-9]
        total = "{} * {}".format(*first)
        for factor, value in others:
            total = f"mad({factor}, {value}, {total})"
        return code.let("float", total)

    for _ in range(2):
        tile = [
            combine(factors, tile[start : start + _SPAN]) for factors in matrix for start in range(0, len(tile), _SPAN)
        ]
    return list(tile)


def _transformed(weights: Array) -> Array:
    filters, *_, depth = weights.shape
    with np.errstate(invalid="ignore"):
        by_place = np.kron(_WEIGHTS, _WEIGHTS) @ weights.reshape(filters, 9, depth)
    return np.asarray(by_place.astype(np.float32).swapaxes(0, 1)[:, :, None])
