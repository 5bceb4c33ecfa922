"""Choosing among boxes. ONNX lists the picks, where the layers give tables that are padded."""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.exporter.scope import Call, Results, writes
from armlite.exporter.values import (
    NoForm,
    Value,
    cast,
    constant,
    count_to,
    in_floats,
    joined,
    node,
    nodes,
    padded,
    size_along,
    sliced,
    transposed,
    unsqueezed,
)


def _just_below(number: float) -> float:
    return float(np.nextafter(np.float32(number), np.float32(-np.inf)))


def _picks(boxes: Value, scores: Value, limit: int, overlap: Value | float, least: float) -> Value:
    """The int64 indices `[batch, classes, limit]` of the boxes that are kept, padded with -1."""
    boxes, scores = cast(boxes, np.float32), cast(scores, np.float32)
    found = node("NonMaxSuppression", boxes, scores, [limit], overlap, least)
    sizes = node("Shape", scores, end=2)
    contest, box = sliced(found, 1, 0, 2), node("Gather", found, 2, axis=1)
    # The picks come contest by contest, so one's place in its contest is its number less that of the first.
    zeros = node("Expand", constant(0, np.int64), sizes)
    counts = node("ScatterND", zeros, contest, box * 0 + 1, reduction="add")
    starts = node("Reshape", node("CumSum", node("Reshape", counts, [-1]), 0, exclusive=1), sizes, allowzero=1)
    places = count_to(size_along(found, 0)) - node("GatherND", starts, contest)
    table = node("Expand", constant(-1, np.int64), joined([sizes, [limit]], 0))
    return node("ScatterND", table, joined([contest, unsqueezed(places, 1)], 1), box)


def _at(values: Value, picks: Value, padding: float = 0) -> Value:
    """The values along the last axis at the picks. A pick of -1 reads the padding."""
    return node("GatherElements", padded(values, 3, {2: (0, 1)}, padding), picks, axis=-1)


@writes(layers.NonMaxSuppression)
def suppression(call: Call, op: layers.NonMaxSuppression, *inputs: Value) -> Results:
    if op.sigma:
        raise NoForm("ONNX has no soft suppression")

    def spelled(boxes: Value, scores: Value, given: Value | None = None) -> Results:
        threshold = cast(given, np.float32) if given else constant(op.iou_threshold, np.float32)
        if op.inclusive:
            threshold = threshold * _just_below(1)
        picks = _picks(boxes, scores, op.limit, node("Clip", threshold, 0, 1), op.score_threshold)
        # ONNX takes no threshold below 0, at which the first pick removes every other box.
        stays = node("Greater" if op.inclusive else "GreaterOrEqual", threshold, 0)
        picks = node("Where", node("Or", stays, np.arange(op.limit) == 0), picks, -1)
        return cast(picks, np.int32), _at(scores, picks)

    return call.kept(inputs, spelled)


@writes(layers.DetectionPostProcess)
def detections(call: Call, op: layers.DetectionPostProcess, *inputs: Value) -> Results:
    def spelled(*stored: Value) -> Results:
        encodings, scores, anchors = (cast(each, np.float32) for each in map(in_floats, stored, call.inputs))
        offsets, sides = sliced(encodings, 2, 0, 4) / np.array(op.scales, np.float32), sliced(anchors, 1, 2)
        centres = sliced(offsets, 2, 0, 2) * sides + sliced(anchors, 1, 0, 2)
        halves = node("Exp", sliced(offsets, 2, 2)) * 0.5 * sides
        boxes = joined([centres - halves, centres + halves], 2)
        choose = _within_classes if op.per_class else _across_classes
        picks, classes, kept, count = choose(op, boxes, sliced(scores, 2, -op.classes))
        chosen = node("GatherND", padded(boxes, 3, {1: (0, 1)}), unsqueezed(picks, 2), batch_dims=1)
        is_found = node("GreaterOrEqual", picks, 0)
        tables = [node("Where", is_found, cast(each, np.float32), 0) for each in (classes, kept)]
        return chosen, *tables, node("ReduceSum", cast(count, np.float32), [1], keepdims=0)

    return call.kept(inputs, spelled)


def _rows(x: Value, length: int, padding: float = 0) -> Value:
    """All but the batch on one axis, which is padded to a length."""
    rows = node("Flatten", x, axis=1)
    return node("Pad", rows, joined([[0, 0, 0], length - node("Shape", rows, start=1)], 0), padding)


def _across_classes(op: layers.DetectionPostProcess, boxes: Value, scores: Value) -> list[Value]:
    """For each place its anchor or -1, its class and its score; and flags that add up to the number of detections."""
    best = transposed(node("ReduceMax", scores, [2]), (0, 2, 1))
    picks = _picks(boxes, best, op.detections, op.iou_threshold, _just_below(op.score_threshold))
    picks, each = transposed(picks, (0, 2, 1)), op.classes_per_detection
    rows, count = node("GatherND", scores, picks, batch_dims=1), min(each, op.classes)
    kept, classes = nodes("TopK", [rows, [count]], [np.float32, np.int64])
    anchors = node("Where", np.arange(each) < count, picks, -1)
    tables = [anchors, *(padded(table, 3, {2: (0, each - count)}) for table in (classes, kept))]
    return [node("Flatten", table, axis=1) for table in (*tables, node("GreaterOrEqual", picks, 0))]


def _within_classes(op: layers.DetectionPostProcess, boxes: Value, scores: Value) -> list[Value]:
    limit, by_class = min(op.per_class or 0, op.detections), transposed(scores, (0, 2, 1))
    picks = _picks(boxes, by_class, limit, op.iou_threshold, _just_below(op.score_threshold))
    count, places = min(op.detections, op.classes * limit), op.detections * op.classes_per_detection
    candidates = node("Flatten", _at(by_class, picks, -np.inf), axis=1)
    kept, order = nodes("TopK", [candidates, [count]], [np.float32, np.int64])
    anchors = node("GatherElements", node("Flatten", picks, axis=1), order, axis=1)
    flags = node("GreaterOrEqual", anchors, 0)
    return [_rows(anchors, places, -1), _rows(order / limit, places), _rows(kept, places), flags]
