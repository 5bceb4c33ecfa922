"""Cases for layers that index, scatter, sort or select."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.tensor import Tensor, TensorInfo
from armlite.testing.cases.catalogue import generates
from armlite.testing.cases.movement import indices
from armlite.testing.draw import ANY, COMMON, MANY, NUMBERS, ROWS, Draw

_PLAIN = ("float32", "float32", "int32", "int64")


def _element_indices(draw: Draw, x: Tensor, axis: int) -> Tensor:
    shape = list(x.info.sizes)
    shape[axis] = draw.pick(1, 3, 9)
    return indices(draw, shape, x.info.sizes[axis])


@generates(layers.GatherElements)
def _gather_elements(draw: Draw) -> None:
    x = draw.tensor(draw.pick(*ANY), 1, 4)
    axis = draw.axis(x.info.rank)
    draw.add(layers.GatherElements(axis=axis), x, _element_indices(draw, x, axis))


@generates(layers.ScatterElements)
def _scatter_elements(draw: Draw) -> None:
    op = draw.pick("set", "set", "add", "mul", "max", "min")
    x = draw.tensor(draw.pick(*(ANY if op == "set" else _PLAIN)), 1, 4)
    axis = draw.axis(x.info.rank)
    where = _element_indices(draw, x, axis)
    draw.add(layers.ScatterElements(op=op, axis=axis), x, where, draw.operand(x.info.with_shape(where.shape)))


@generates(layers.ScatterNd)
def _scatter_nd(draw: Draw) -> None:
    op = draw.pick("set", "set", "add", "mul", "max", "min")
    x = draw.tensor(draw.pick(*(ANY if op == "set" else _PLAIN)), 1, 4)
    depth = draw.random.randint(1, x.info.rank)
    places = draw.shape(0, 2, 12)
    where = indices(draw, (*places, depth), np.array(x.info.sizes[:depth]))
    draw.add(layers.ScatterNd(op=op), x, where, draw.operand(x.info.with_shape((*places, *x.shape[depth:]))))


@generates(layers.OneHot)
def _one_hot(draw: Draw) -> None:
    where = draw.tensor(draw.pick("int32", "int64"), 0, 3)
    value = draw.info((), draw.pick(*ANY))
    descriptor = layers.OneHot(depth=draw.pick(1, 5, 33), axis=draw.axis(where.info.rank + 1))
    draw.add(descriptor, where, draw.operand(value), draw.operand(value))


@generates(layers.NonZero)
def _non_zero(draw: Draw) -> None:
    draw.add(layers.NonZero(), draw.tensor(draw.pick("bool", *_PLAIN)))


@generates(layers.Range)
def _range(draw: Draw) -> None:
    info = TensorInfo((), draw.pick(*_PLAIN))
    step = draw.pick(1, 3, -2)
    limit = draw.input(info, np.array((MANY if draw.large else 11) * step, info.dtype), np.array(-step, info.dtype))
    start, delta = (draw.constant(info, np.array(number, info.dtype)) for number in (draw.pick(0, 2), step))
    draw.add(layers.Range(), start, limit, delta)


@generates(layers.TopK)
def _top_k(draw: Draw) -> None:
    x = draw.tensor(draw.pick(*NUMBERS), 1)
    axis = draw.axis(x.info.rank)
    k = min(draw.pick(1, 2, 5, 100), x.info.sizes[axis])
    draw.add(layers.TopK(k=k, axis=axis, largest=not draw.one_in(3), dtype=draw.pick("int32", "int64")), x)


@generates(layers.Unique)
def _unique(draw: Draw) -> None:
    x = draw.tensor(draw.pick(*_PLAIN, "qint8"), 1, 2)
    draw.add(layers.Unique(axis=draw.axis(x.info.rank), sort=draw.one_in(2), dtype=draw.pick("int32", "int64")), x)


@generates(layers.Cumulative)
def _cumulative(draw: Draw) -> None:
    op = draw.pick("sum", "sum", "prod")
    x = draw.input(TensorInfo(draw.shape(1, 4, 24 if op == "prod" else 2000), draw.pick(*_PLAIN)))
    axis = draw.axis(x.info.rank)
    draw.add(layers.Cumulative(op=op, axis=axis, exclusive=draw.one_in(2), reverse=draw.one_in(2)), x)


@generates(layers.NonMaxSuppression)
def _non_max_suppression(draw: Draw) -> None:
    batch, count = draw.batch(), MANY if draw.large else draw.pick(1, 7, 40)
    boxes = draw.input(TensorInfo((batch, count, 4)))
    scores = draw.input(TensorInfo((batch, draw.pick(1, 3), count)))
    descriptor = layers.NonMaxSuppression(
        limit=draw.pick(1, 5, 20),
        iou_threshold=draw.pick(0.2, 0.5),
        score_threshold=draw.pick(0.0, -np.inf),
        inclusive=draw.one_in(2),
        sigma=draw.pick(0, 0, 0.5),
    )
    draw.add(descriptor, boxes, scores)


@generates(layers.DetectionPostProcess)
def _detection_post_process(draw: Draw) -> None:
    form = draw.pick(*COMMON)
    batch = draw.batch()
    count, classes = draw.enlarged((draw.pick(1, 7, 40), draw.pick(2, 3, 9)), (MANY, ROWS))
    encodings = draw.input(draw.info((batch, count, draw.pick(4, 4, 6)), form))
    scores = draw.input(draw.info((batch, count, classes + draw.pick(0, 1)), form))
    anchors = draw.constant(TensorInfo((count, 4)), draw.rng.uniform(0.2, 0.8, (count, 4)).astype(np.float32))
    descriptor = layers.DetectionPostProcess(
        classes=classes,
        detections=draw.pick(1, 4, 10),
        classes_per_detection=draw.pick(1, 1, 2),
        per_class=draw.pick(None, None, 3),
        score_threshold=draw.pick(0.0, 0.5),
        iou_threshold=draw.pick(0.3, 0.6),
        scales=(10, 10, 5, 5),
    )
    draw.add(descriptor, encodings, scores, anchors)


@generates(layers.RoiAlign)
def _roi_align(draw: Draw) -> None:
    batch = draw.pick(1, 2)
    count, channels = draw.enlarged((draw.pick(1, 4), draw.pick(1, 5, 8, 17)), (70, MANY))
    x = draw.input(TensorInfo((batch, draw.pick(1, 6, 11), draw.pick(2, 9), channels)))
    corners = np.sort(draw.rng.uniform(-2, 12, (count, 2, 2)), axis=1).reshape(count, 4).astype(np.float32)
    boxes = draw.input(TensorInfo((count, 4)), corners, corners * 0)
    descriptor = layers.RoiAlign(
        op=draw.pick("average", "max"),
        size=draw.pick((1, 1), (2, 3), (7, 7)),
        samples=draw.pick(0, 1, 2),
        scale=draw.pick(1, 0.5),
        half_pixel=draw.one_in(2),
    )
    draw.add(descriptor, x, boxes, indices(draw, (count,), batch))
