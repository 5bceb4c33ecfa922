"""Rounding weights so that their errors cancel in a layer's sums, given how the terms of those vary together.

This is the method of GPTQ: the weights of a sum are rounded one by one, and those still to come make up for the error.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from armlite import layers
from armlite.graph import Layer
from armlite.tensor import Array, TensorInfo

_LONGEST_STRETCH = 768
"""A longer sum is treated as several, since the products take memory by the square of the length."""
_DEEPEST_FILTER = 1200
"""Errors average out by themselves in a longer one."""
_MOST_ROWS = 512
_DAMPING = 0.003
_COLUMNS_AT_ONCE = 32


class Moments:
    """The products of the terms of a layer's sums, added up over the samples."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self.input = layer, layer.inputs[0]
        self._products: list[Array] = []
        """`[groups, length, length]` for each stretch of the sum."""
        self._rows = 0
        self._random = np.random.default_rng(0)

    @staticmethod
    def suit(layer: Layer) -> bool:
        if isinstance(layer.descriptor, layers.Conv2d):
            return math.prod(layer.inputs[1].info.sizes[1:]) <= _DEEPEST_FILTER
        return isinstance(layer.descriptor, layers.DepthwiseConv2d | layers.FullyConnected)

    def __bool__(self) -> bool:
        return bool(self._products)

    def add(self, x: Array) -> None:
        terms = self._terms(x)
        if 0 < (largest := np.abs(terms).max(initial=0)) < np.inf:
            terms = terms / largest
            terms /= np.linalg.norm(terms)  # so that no sample outweighs the others
            products = [part.mT @ part for part in _stretches(terms)]
            self._products = list(map(np.add, products, self._products)) if self else products
            self._rows += terms.shape[1]

    @property
    def importance(self) -> Array:
        """How much an error in each weight of a sum counts."""
        squares = np.concatenate([products.diagonal(axis1=1, axis2=2).mean(axis=0) for products in self._products])
        return np.asarray(squares + np.median(squares) / 4)

    def rounded(self, weights: Array, scales: Array, low: Array | int, high: Array | int) -> Array:
        """`[outputs, depth]` in whole steps of `scales`, from `low` to `high`. Those three broadcast to the weights."""
        shape = len(self._products[0]), -1, weights.shape[1]
        grouped = [np.broadcast_to(each, weights.shape).reshape(shape) for each in (weights, scales, low, high)]
        parts = []
        for (order, feedback), *arrays in zip(self._feedback, *map(_stretches, grouped)):
            steps = _with_feedback(
                feedback, *(np.asarray(array.mT[:, order], np.float32, order="C") for array in arrays)
            )
            parts.append(steps[:, np.argsort(order)].mT)
        return np.concatenate(parts, axis=2).reshape(weights.shape)

    @cached_property
    def _feedback(self) -> list[tuple[Array, Array]]:
        """For each stretch an order, the largest terms first, and a matrix whose rows say how to pass each error on."""
        found = []
        for gathered in self._products:
            order = np.argsort(-gathered.diagonal(axis1=1, axis2=2).sum(axis=0))
            products, index = gathered[:, order[:, None], order].astype(np.float64), np.arange(len(order))
            squares = products[:, index, index]
            typical = np.median(squares, axis=1, keepdims=True) + squares.mean(axis=1, keepdims=True) / 100
            distrust = _DAMPING + len(order) / self._rows / 4  # of correlations that few rows have shown
            products[:, index, index] += (squares + typical / 4) * distrust + (typical == 0)
            factor = np.linalg.cholesky(np.linalg.inv(products)).mT
            found.append((order, np.asarray(factor / factor[:, index, index, None], np.float32, order="C")))
        return found

    def _terms(self, x: Array) -> Array:
        """What some of the sums multiply their weights by: `[groups, sums, depth]`."""
        op, weights = self._layer.descriptor, self._layer.inputs[1].info
        if not isinstance(op, layers.Conv2d | layers.DepthwiseConv2d):
            return x[self._some(x.shape[:-1])].reshape(1, -1, x.shape[-1])
        window = op.window([TensorInfo(x.shape), weights])
        places = self._some((len(x), *window.output))
        taps = np.stack([seen[places] for _, seen in window.taps(x, 0)], axis=1)
        groups = op.groups if isinstance(op, layers.Conv2d) else x.shape[-1]
        by_group = taps.reshape(*taps.shape[:2], groups, x.shape[-1] // groups).transpose(2, 0, 1, 3)
        return by_group.reshape(groups, len(taps), math.prod(by_group.shape[2:]))

    def _some(self, shape: tuple[int, ...]) -> tuple[Array, ...]:
        count = math.prod(shape)
        chosen = np.sort(self._random.choice(count, min(count, _MOST_ROWS), replace=False))
        return np.unravel_index(chosen, shape) if shape else ()


def _stretches(array: Array) -> list[Array]:
    return np.array_split(array, -(-array.shape[-1] // _LONGEST_STRETCH), axis=-1)


def _with_feedback(feedback: Array, weights: Array, scales: Array, low: Array, high: Array) -> Array:
    """The steps for `weights`, which are `[groups, length, outputs]` and are used up."""
    steps = np.empty_like(weights)
    for start in range(0, weights.shape[1], _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, weights.shape[1])
        for index in range(start, stop):  # each weight gives way to its error
            weight = weights[:, index]
            weight -= (feedback[:, None, start:index, index] @ weights[:, start:index])[:, 0]
            steps[:, index] = np.minimum(np.maximum(np.rint(weight / scales[:, index]), low[:, index]), high[:, index])
            weight -= steps[:, index] * scales[:, index]
        weights[:, stop:] -= feedback[:, start:stop, stop:].mT @ weights[:, start:stop]
    return steps
