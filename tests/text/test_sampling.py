import numpy as np
import pytest

from armlite.text.sampling import Sampler

SHARES = np.array([0.1, 0.4, 0.0, 0.2, 0.3])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "wanted"),
    [
        (0, None, 1, [0, 1, 0, 0, 0]),
        (1e-60, None, 1, [0, 1, 0, 0, 0]),
        (1, None, 1, SHARES),
        (1, 99, 1, SHARES),
        (0.5, 0, 1, SHARES**2),
        (1e60, None, 1, SHARES > 0),
        (1, 3, 1, [0, 4, 0, 2, 3]),
        (1, None, 0.65, [0, 4, 0, 0, 3]),
        (1, None, 0.75, [0, 4, 0, 2, 3]),
        (1, None, 1e-20, [0, 1, 0, 0, 0]),
        (1, 3, 0.75, [0, 4, 0, 0, 3]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should(temperature, top_k, top_p, wanted):
    with np.errstate(divide="ignore"):
        logits = np.log(SHARES).astype(np.float32) + 300
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    found = np.bincount([sampler(logits) for _ in range(1500)], minlength=5) / 1500
    np.testing.assert_allclose(found, np.divide(wanted, np.sum(wanted)), rtol=0.15)


def test_ties_do_not_widen_the_choice():
    for sampler in Sampler(1, 2, 1, 0), Sampler(1, None, 0.25, 0):
        assert {sampler(np.zeros(8, np.float32)) for _ in range(50)} == {0, 1}


def test_draws_reach_across_a_large_vocabulary():
    logits, places = np.full(1000, -np.inf, np.float32), [0, 255, 256, 999]
    logits[places] = np.log([1, 2, 3, 4])
    sampler = Sampler(1, None, 1, seed=0)
    counts = np.bincount([sampler(logits) for _ in range(2000)], minlength=1000)
    np.testing.assert_allclose(counts[places], [200, 400, 600, 800], rtol=0.15)
    assert counts[places].sum() == 2000
