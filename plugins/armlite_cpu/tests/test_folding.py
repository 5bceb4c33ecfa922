"""Folded products are held to float64, and to plain ones wherever those are exact or not finite."""

import numpy as np
import pytest

import armlite
from armlite.native import cpus
from armlite.testing import assert_matches_reference
from armlite_cpu.backend import CpuBackend, CpuOptions
from plugins.armlite_cpu.tests.support import NATIVE, Net, WideStandIn, backend_for, kernels

DEPTH, COLUMNS = 149, 135
BASE = NATIVE[0] if NATIVE[0].registers == 32 else WideStandIn
FOLDING = backend_for(type("Folding", (BASE,), {"folds": True}))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def layer(weights, rows=23, bias=None):
    net = armlite.Network()
    net.output(net.fully_connected(net.input("x", (rows, DEPTH)), weights, bias), "y")
    return net


def product(x, weights, bias=None, folds=True):
    net = layer(weights, len(x), bias)
    assert ["folded" in name for name in kernels(net, FOLDING)] == [folds]
    return armlite.optimize(net, [FOLDING], 1).run(x)["y"]


def assert_rounded(got, x, weights):
    """To a few units in the last place of the terms' own size."""
    x, weights = x.astype(np.float64), weights.astype(np.float64).T
    np.testing.assert_array_less(np.abs(got - x @ weights), 2e-6 * np.sqrt(x**2 @ weights**2))


def test_rows_inputs_and_columns_may_each_have_a_size_of_their_own():
    by_row, by_input, by_column = (np.exp2(6 * normal(count, seed=count)) for count in (23, DEPTH, COLUMNS))
    x = np.maximum(normal(23, DEPTH, seed=1), 0) * by_row[:, None] / by_input
    weights = normal(COLUMNS, DEPTH) * by_column[:, None] * by_input
    assert_rounded(product(x, weights), x, weights)


def test_no_row_changes_another_and_each_odd_one_gets_the_plain_answer():
    x, weights = normal(23, DEPTH, seed=1), normal(COLUMNS, DEPTH) / 16
    odd = x.copy()
    odd[0, 0], odd[3, -1], odd[22, 60], odd[6, :2] = np.inf, np.nan, -np.inf, np.inf
    odd[8] *= 1e37
    odd[9] *= 1e-30
    odd[10] *= 1e11
    got, same = product(odd, weights), (odd == x).all(axis=1)
    np.testing.assert_array_equal(got[same], product(x, weights)[same])
    assert_rounded(got[8:11], odd[8:11], weights)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got[[0, 3, 6, 22]], (odd[[0, 3, 6, 22], None] * weights).sum(axis=2))


def test_a_row_a_column_or_an_input_of_zeros_adds_exactly_nothing():
    x, weights, bias = normal(23, DEPTH, seed=1), normal(COLUMNS, DEPTH), normal(COLUMNS, seed=2)
    x[4], weights[7], weights[:, 11] = 0, 0, 0
    got = product(x, weights, bias)
    np.testing.assert_array_equal(got[4], bias)
    np.testing.assert_array_equal(got[:, 7], bias[7])
    x[5:, 11] = 3e38
    np.testing.assert_array_equal(product(x, weights, bias), got)


def test_a_lone_large_input_is_multiplied_exactly_and_its_zero_weights_hide_it():
    weights = normal(COLUMNS, DEPTH)
    np.testing.assert_array_equal(product(np.eye(DEPTH, dtype=np.float32), weights), weights.T)
    x = normal(23, DEPTH, seed=1)
    x[:, 5], weights[::9, 5] = 1e7, 0
    assert_rounded(product(x, weights), x, weights)


@pytest.mark.parametrize("places", [[3, 52], [0, 1, 2, 70, 148]], ids=str)
def test_zero_weights_hide_several_huge_inputs(places):
    x, weights = normal(23, DEPTH, seed=1), normal(COLUMNS, DEPTH)
    x[:, places], weights[::9, places] = -1e9, 0
    assert_rounded(product(x, weights), x, weights)


@pytest.mark.parametrize("kind", ["banded", "bordered", "whole numbers"])
def test_weights_that_count_on_their_zeros_or_on_exact_sums_are_not_folded(kind):
    x, weights = normal(23, DEPTH, seed=1), normal(COLUMNS, DEPTH)
    x[:, 0] *= 1e9
    if kind == "banded":
        weights = np.triu(np.tril(weights, 20))
    elif kind == "bordered":
        weights[1:, 0] = 0
    else:
        weights = np.sign(weights)
    assert_rounded(product(x, weights, folds=False), x, weights)


def test_one_plan_serves_any_number_of_rows_on_two_threads():
    weights = normal(COLUMNS, DEPTH)
    model = armlite.optimize(layer(weights, None), [FOLDING], 2)
    for rows in (23, 700, 1, 3):
        x = normal(rows, DEPTH, seed=rows)
        x[-1] *= 1e30
        np.testing.assert_allclose(
            model.run(x)["y"] / np.abs(x).max(axis=1)[:, None],
            x / np.abs(x).max(axis=1)[:, None] @ weights.T,
            atol=2e-5,
        )


def test_windows_bands_and_residual_sums_agree_with_the_reference():
    net = Net()
    x = net.conv(net.picture(2, 61, 67, 9), 80, 5, strides=2)
    net.output(net.sum(x, net.conv(net.relu(net.conv(x, 112)), 80)))
    assert " ".join(kernels(net, FOLDING)).count("folded") == 3
    assert_matches_reference(net, FOLDING, threads=2)


@pytest.mark.parametrize(
    ("name", "option", "folds"),
    [("znver4", True, True), ("znver4", False, False), ("znver3", True, False), ("icelake-server", True, False)],
)
def test_only_cores_with_free_adders_and_32_registers_fold(name, option, folds):
    assert CpuBackend(CpuOptions(folding=option), 1, cpus.named(name)).target.folds == folds
