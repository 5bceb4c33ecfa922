"""How close to the reference an answer has to be."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite.backends.leeway import own_steps
from armlite.backends.workload import Subgraph
from armlite.tensor import Array, Tensor

FLOAT_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2


def allowed_steps(subgraph: Subgraph, within_one_step: bool = False) -> dict[Tensor, int]:
    """By how much each integer tensor may differ.

    Nothing, as a rule. A quantised tensor may be a step off if it is wider than 8 bits, and so may whatever is
    computed from a float that the subgraph itself has rounded. So may what a backend that is `within_one_step`
    requantises.
    """
    steps: dict[Tensor, int] = {}
    for layer in subgraph.layers:
        inherited = max((steps.get(tensor, 0) for tensor in layer.inputs), default=0)
        for tensor in layer.outputs:
            rounded = tensor.dtype.kind in "fc" or (tensor.info.quantization and tensor.dtype.itemsize > 1)
            steps[tensor] = 1 if rounded or own_steps(layer, tensor, within_one_step) else inherited
    return steps


def disagreement(
    actual: Array, expected: Array, inputs: Sequence[Array], steps: int, tolerance: float, leeway: float = 0.0
) -> str | None:
    """How `actual` differs by more than is allowed, if it does. `leeway` is a further error for any value."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind == "b":
        actual, expected, steps = actual.view(np.uint8), expected.view(np.uint8), 0
    if expected.dtype.kind in "iu":
        reach = max(steps, leeway)
        wrong = np.abs(actual.astype(np.int64) - expected.astype(np.int64)) > reach if reach else actual != expected
    else:
        tolerance = max(tolerance, _HALF_TOLERANCE) if expected.dtype == np.float16 else tolerance
        # A sum that cancels keeps the error of its terms, so a small result is judged by the size of typical ones.
        typical = max(_typical(expected), min(max(map(_typical, inputs), default=0.0), 1.0))
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(actual, expected, tolerance, tolerance * typical + leeway, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(int(index) for index in np.argwhere(wrong)[0])
    return (
        f"differs from the reference in {np.count_nonzero(wrong)} of {wrong.size} values; "
        f"at {list(first)} it is {actual[first]!s} in place of {expected[first]!s}"
    )


def _typical(array: Array) -> float:
    if array.dtype.kind not in "fc":
        return 0.0
    sizes = np.abs(array[np.isfinite(array)]).astype(np.float64)
    sizes = sizes[(sizes > 0) & (sizes < 1e6)]
    return float(np.median(sizes)) if sizes.size else 0.0
