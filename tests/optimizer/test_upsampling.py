"""Convolving before upsampling."""

import pytest

from armlite import layers
from tests.optimizer.support import Sketch


def upsampled(sketch, op="linear", sizes=(None, 8, 12, None)):
    return sketch.apply(layers.Resize(op=op, sizes=sizes), sketch.x)


def convolved(sketch, x, kernel=1, **options):
    return sketch.conv2d(x, sketch.floats(5, kernel, kernel, x.shape[3]), sketch.floats(5), **options)


@pytest.mark.parametrize("op", ["nearest", "linear", "cubic"])
def test_the_convolution_moves_first_and_its_clamp_stays_last(op):
    sketch = Sketch((2, 4, 3, 16))
    result = convolved(sketch, upsampled(sketch, op), clamp=(0, 6))
    assert sketch.becomes(result) == ["Conv2d", f"Resize({op})", "Unary(clamp)"]


@pytest.mark.parametrize(("size", "between"), [(4, ["Resize(linear)"]), (1, [])])
def test_an_upsampled_part_of_a_concatenation_is_convolved_apart(size, between):
    sketch = Sketch((2, size, size, 16))
    before, after = sketch.input("before", (2, 8, 12, 3)), sketch.input("after", (2, 8, 12, 2))
    result = convolved(sketch, sketch.concat([before, upsampled(sketch), after], -1), clamp=(0, 6))
    assert sketch.becomes(result) == ["Conv2d", *between, "Concat", "Conv2d", "Elementwise(add)"]


@pytest.mark.parametrize("options", [{"kernel": 3}, {"strides": 2}, {"padding": ((1, 0), (0, 0))}])
def test_a_convolution_that_looks_at_other_pixels_stays(options):
    sketch = Sketch((1, 4, 3, 16))
    assert sketch.becomes(convolved(sketch, upsampled(sketch), **options)) == ["Resize(linear)", "Conv2d"]


@pytest.mark.parametrize("sizes", [(None, 2, 2, None), (None, 8, 12, 20)], ids=["smaller", "channels"])
def test_other_resizes_stay(sizes):
    sketch = Sketch((1, 4, 3, 16))
    assert sketch.becomes(convolved(sketch, upsampled(sketch, sizes=sizes))) == ["Resize(linear)", "Conv2d"]
