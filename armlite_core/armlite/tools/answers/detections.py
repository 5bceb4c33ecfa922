"""The outputs of detectors: TFLite's four, and the usual ones of YOLO."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from armlite.importers import metadata
from armlite.layers import NonMaxSuppression
from armlite.tensor import Array
from armlite.tools import yolo
from armlite.tools.answers.names import Names
from armlite.tools.labels import is_background
from armlite.tools.ports import Fit, Ports, Size

_TFLITE_THRESHOLD, _YOLO_THRESHOLD = 0.5, 0.25
"""The least scores that the makers of each family show."""
_OVERLAP, _MOST = 0.45, 300
_FRACTION = 4
"""Boxes whose numbers all stay below this are in fractions of the input, and not in pixels."""
_COCO = 80


@dataclass(frozen=True)
class Detection:
    index: int
    score: float
    label: str | None
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in the picture's own pixels."""


@dataclass(frozen=True)
class _Candidates:
    boxes: Array
    """Left, top, right and bottom, in the input's pixels."""
    classes: Array
    scores: Array
    names: list[str] | None
    threshold: float
    overlap: bool = False
    """Whether several may stand for one object."""


def find_detections(
    values: Mapping[str, Array], ports: Ports, names: Names, fit: Fit, threshold: float | None
) -> list[Detection] | None:
    """The objects in the first picture of the batch, best first; or `None` if these are not a detector's outputs."""
    found = None
    if len(values) == 4:
        found = _from_tflite(values, ports, names, fit.input)
    elif len(values) == 1 and yolo.task(ports) in (None, "detect"):
        ((name, table),) = values.items()
        found = _from_yolo(name, table, ports, names, fit.input)
    if found is None:
        return None
    least = found.threshold if threshold is None else threshold
    kept = np.flatnonzero((found.scores >= least) & (found.scores > 0))
    kept = _apart(found, kept) if found.overlap else kept
    kept = kept[np.argsort(-found.scores[kept], kind="stable")]
    rows = zip(found.classes[kept].astype(int).tolist(), found.scores[kept].tolist(), fit.to_picture(found.boxes[kept]))
    return [
        Detection(index, score, names.pick(found.names, index), tuple(box.tolist()))
        for index, score, box in rows
        if box[0] < box[2] and box[1] < box[3]
    ][:_MOST]


def _apart(found: _Candidates, kept: Array) -> Array:
    """Of the boxes of one class that overlap, the best."""
    suppression = NonMaxSuppression(limit=_MOST, iou_threshold=_OVERLAP)
    picked = []
    for kind in np.unique(found.classes[kept]):
        rows = kept[found.classes[kept] == kind]
        picked += [rows[index] for index, _ in suppression.picks(found.boxes[rows], found.scores[rows])]
    return np.array(picked, np.intp)


def _from_tflite(values: Mapping[str, Array], ports: Ports, names: Names, size: Size) -> _Candidates | None:
    """Boxes as fractions, with y before x; classes; scores; and their count. Each converter has an order of its own."""
    by_rank = {rank: [name for name, array in values.items() if array.ndim == rank] for rank in (1, 2, 3)}
    if [len(found) for found in by_rank.values()] != [1, 2, 1]:
        return None
    (count,), pair, (boxes,) = by_rank.values()
    shape = values[pair[0]].shape
    if (values[boxes].shape, values[pair[1]].shape, values[count].shape) != ((*shape, 4), shape, shape[:1]):
        return None
    if not shape[0] or not _are_classes(values[count]):
        return None
    rows = {name: values[name][0, : int(values[count][0])] for name in (boxes, *pair)}
    pair = pair if next(iter(values)) == boxes else pair[::-1]  # TensorFlow 2 puts the scores first
    pair.sort(key=lambda name: "score" in f"{name} {metadata.role(ports.metadata, name)}".lower())
    for classes, scores in (pair, pair[::-1]):
        if _are_classes(rows[classes]) and _are_scores(rows[scores]) and (abs(rows[boxes]) < _FRACTION).all():
            known = ports.classes(classes)
            labels = names.of(classes, known)
            # TFLite's operator leaves the background out, while TensorFlow's own outputs count from 1.
            if labels and names.path and not known and is_background(labels[0]) and classes != "detection_classes":
                labels = labels[1:]
            corners = rows[boxes][:, [1, 0, 3, 2]] * (size * 2)
            return _Candidates(corners, rows[classes], rows[scores], labels, _TFLITE_THRESHOLD)
    return None


def _from_yolo(name: str, table: Array, ports: Ports, names: Names, size: Size) -> _Candidates | None:
    if table.dtype.kind != "f" or table.ndim not in (2, 3) or (table.ndim == 3 and not len(table)):
        return None
    cells = yolo.cell_counts(size)
    anchors = {count * yolo.ANCHORS_IN_A_CELL for count in cells}
    if table.ndim == 2:  # YOLOv7 with its suppression: picture, corners, class, score
        fits = table.shape[1] == 7 and ports.outputs[name].shape[0] is None and _are_classes(table[:, 0])
        return _finished(name, table[table[:, 0] == 0][:, [1, 2, 3, 4, 6, 5]], names, size) if fits else None
    table = table[0]
    if table.shape[1] == 6 and len(table) not in cells | anchors and (found := _finished(name, table, names, size)):
        return found
    for rows, is_planar in ((table.T, True), (table, False)):
        count, width = rows.shape
        # The scores follow the box, or from YOLOv3 to v7 the box and a score for any object at all.
        starts = [start for start in (4, 5) if width > start and len(names.own(name) or ()) == width - start]
        if count in anchors or (count in cells and is_planar):
            starts.append(5 if count in anchors else 4)
        starts += [start for start in (4, 5) if width > start and names.fit(name, width - start)]
        if count in cells and width - _COCO in (4, 5):
            starts.append(width - _COCO)
        if starts and width > starts[0] and (found := _raw(name, rows, starts[0], names, size)):
            return found
    return None


def _finished(name: str, rows: Array, names: Names, size: Size) -> _Candidates | None:
    """Corners, score and class, as from YOLOv10 on and from exports with suppression."""
    boxes, scores, classes = rows[:, :4], rows[:, 4], rows[:, 5]
    in_order = (boxes[:, 2:] >= boxes[:, :2])[scores >= _YOLO_THRESHOLD].all()
    if not (_are_scores(scores) and _are_classes(classes) and in_order):
        return None
    return _Candidates(_in_pixels(boxes, size), classes, scores, names.of(name, None), _YOLO_THRESHOLD)


def _raw(name: str, rows: Array, start: int, names: Names, size: Size) -> _Candidates | None:
    """Centre, size and a score for each class. A negative size shows a head that is not decoded, as YOLOX's."""
    if not (_are_scores(rows[:, 4:]) and (rows[:, 2:4] >= 0).all()):
        return None
    boxes, table = _in_pixels(rows[:, :4], size), rows[:, start:]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    scores = table.max(axis=1) * (rows[:, 4] if start == 5 else 1)
    labels = names.of(name, table.shape[1])
    return _Candidates(corners, table.argmax(axis=1), scores, labels, _YOLO_THRESHOLD, overlap=True)


def _in_pixels(boxes: Array, size: Size) -> Array:
    return boxes * (size * 2) if (abs(boxes) < _FRACTION).all() else boxes


def _are_scores(values: Array) -> bool:
    return not values.size or bool(values.min() >= 0 and values.max() <= 1.01)  # quantising may overshoot by a step


def _are_classes(values: Array) -> bool:
    return bool(((values >= 0) & (values < 2**31) & (values == np.rint(values))).all())
