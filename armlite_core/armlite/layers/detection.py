"""Choosing among overlapping boxes. A box is `(y1, x1, y2, x2)`; among equal scores the first wins."""

from __future__ import annotations

import math
from typing import Annotated

import numpy as np

from armlite._limits import STEP_OPERATIONS
from armlite.descriptor import Arrays, Descriptor, Infos
from armlite.errors import require
from armlite.frozen.fields import Length, Within
from armlite.layers import numerics
from armlite.layers.checks import common_size, require_rank, require_real
from armlite.layers.window import Positive
from armlite.tensor import Array, TensorInfo

Finite = Annotated[float, Within(allow_inf_nan=False)]


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union with each of the others, in the boxes' type. It is 0 where either has no area."""
    area, areas = ((b[..., 2] - b[..., 0]) * (b[..., 3] - b[..., 1]) for b in (box, others))
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    shared = sides[:, 0] * sides[:, 1]
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)


class NonMaxSuppression(Descriptor):
    """From boxes `[batch, boxes, 4]` and scores `[batch, classes, boxes]`, picks up to `limit` boxes for each class.

    It gives their int32 indices `[batch, classes, limit]`, best first and padded with -1, and their scores, padded
    with 0. A score must exceed `score_threshold`. Each pick removes the boxes that overlap it by more than
    `iou_threshold`, and with a `sigma` multiplies the other scores by `exp(-iou**2 / (2 * sigma))`. The two corners
    of a box may be any opposite ones. A third input, a float scalar, takes the place of `iou_threshold`.
    """

    arity = (2, 3)

    limit: Length
    iou_threshold: float
    score_threshold: float = -math.inf
    inclusive: bool = False
    """Remove a box whose overlap equals the threshold, too."""
    sigma: Annotated[float, Within(ge=0)] = 0.0

    def infer(self, inputs: Infos) -> Infos:
        boxes, scores, *threshold = inputs
        require(all(info.dtype.kind == "f" and not info.rank for info in threshold), "the threshold must be one float")
        for info in (boxes, scores):
            require_rank(info, 3, "boxes and scores")
            require(info.dtype.kind == "f", f"boxes and scores must be float, not {info.dtype}")
        common_size(boxes.shape[2], 4, "the size of a box and 4")
        common_size(boxes.shape[1], scores.shape[2], "the numbers of boxes and of scores")
        shape = (common_size(boxes.shape[0], scores.shape[0], "the batch sizes"), scores.shape[1], self.limit)
        return [TensorInfo(shape, np.int32), scores.with_shape(shape)]

    def features(self, inputs: Infos) -> set[str]:
        return {"threshold input"} if inputs[2:] else set()

    def operations(self, inputs: Infos, outputs: Infos) -> int:
        """Each class is a contest of its own. The picks depend on the data, and their worst case is far from usual."""
        return math.prod(inputs[1].sizes[:2]) * 8 * STEP_OPERATIONS

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        if arrays[2:]:
            return self.replace(iou_threshold=float(arrays[2])).evaluate(arrays[:2], inputs[:2], outputs)
        boxes, scores = map(numerics.to_real, arrays, inputs)
        corners = boxes[..., :2], boxes[..., 2:]
        boxes = np.concatenate([np.minimum(*corners), np.maximum(*corners)], axis=-1)
        indices = np.full(outputs[0].sizes, -1, np.int32)
        kept = np.zeros(outputs[1].sizes, outputs[1].dtype)
        for batch, kind in np.ndindex(scores.shape[:2]):
            for rank, pick in enumerate(self.picks(boxes[batch], scores[batch, kind])):
                indices[batch, kind, rank], kept[batch, kind, rank] = pick
        return [indices, kept]

    def picks(self, boxes: Array, scores: Array) -> list[tuple[int, float]]:
        """The index and score of each box that is kept, for one class."""
        left = np.flatnonzero(scores > self.score_threshold)
        scores, picks = scores[left], list[tuple[int, float]]()
        while len(left) and len(picks) < self.limit:
            best = scores.argmax()
            picks.append((int(left[best]), float(scores[best])))
            iou = overlaps(boxes[left[best]], boxes[left])
            if self.sigma:
                scores = scores * np.exp(-0.5 / self.sigma * iou * iou)
            removed = iou >= self.iou_threshold if self.inclusive else iou > self.iou_threshold
            stays = ~removed & (scores > self.score_threshold)
            stays[best] = False
            left, scores = left[stays], scores[stays]
        return picks


class DetectionPostProcess(Descriptor):
    """Turns an SSD's box encodings and class scores into its best detections.

    The inputs are encodings `[batch, anchors, 4 or more]`, scores `[batch, anchors, classes]`, perhaps with one for
    the background in front, and anchors `[anchors, 4]` as `(y, x, height, width)`; each is float or quantised. The
    float32 outputs are boxes, classes and scores for `detections * classes_per_detection` places, padded with 0, and
    the number of detections.
    """

    arity = (3, 3)

    classes: Positive
    detections: Positive
    classes_per_detection: Positive = 1
    per_class: Positive | None = None
    """Suppress within each class, keeping this many of each. Left out, every anchor competes with its best class."""
    score_threshold: Finite
    """The least score that counts."""
    iou_threshold: Annotated[float, Within(gt=0, le=1)]
    scales: tuple[Finite, Finite, Finite, Finite]
    """What the four encoded numbers are divided by."""

    def infer(self, inputs: Infos) -> Infos:
        encodings, scores, anchors = inputs
        for info, rank in zip(inputs, (3, 3, 2)):
            require_rank(info, rank, "this input")
            require_real(info, "each input")
        for info in (encodings, scores):
            common_size(info.shape[1], anchors.shape[0], "the numbers of anchors")
        common_size(anchors.shape[1], 4, "the size of an anchor and 4")
        numbers, kinds = encodings.shape[2], scores.shape[2]
        require(numbers is None or numbers >= 4, "a box needs four numbers")
        require(kinds is None or int(kinds) - self.classes in (0, 1), f"{scores} lacks {self.classes} classes")
        batch = common_size(encodings.shape[0], scores.shape[0], "the batch sizes")
        places = (batch, self.detections * self.classes_per_detection)
        return [TensorInfo(shape) for shape in ((*places, 4), places, places, (batch,))]

    def evaluate(self, arrays: Arrays, inputs: Infos, outputs: Infos) -> Arrays:
        encodings, scores, anchors = (numerics.to_real(a, info).astype(np.float32) for a, info in zip(arrays, inputs))
        boxes, classes, kept, counts = results = [np.zeros(info.sizes, np.float32) for info in outputs]
        for batch, table in enumerate(scores[..., -self.classes :]):
            decoded = self._decode(encodings[batch], anchors)
            found = self._within_classes(decoded, table) if self.per_class else self._across_classes(decoded, table)
            counts[batch] = len(found)
            for rank, (anchor, kinds) in enumerate(found):
                start = rank * (1 if self.per_class else self.classes_per_detection)
                places = batch, slice(start, start + len(kinds))
                boxes[places] = decoded[anchor]
                classes[places] = kinds
                kept[places] = table[anchor, kinds]
        return results

    def _decode(self, encodings: Array, anchors: Array) -> Array:
        offsets = encodings[:, :4].astype(np.float64) / np.array(self.scales, np.float32)
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
        halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(np.float32)
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def _suppression(self, limit: int) -> NonMaxSuppression:
        just_below = float(np.nextafter(np.float32(self.score_threshold), np.float32(-np.inf)))
        return NonMaxSuppression(limit=limit, iou_threshold=self.iou_threshold, score_threshold=just_below)

    def _across_classes(self, boxes: Array, scores: Array) -> list[tuple[int, Array]]:
        picks = self._suppression(self.detections).picks(boxes, scores.max(axis=1))
        return [(at, np.argsort(-scores[at], kind="stable")[: self.classes_per_detection]) for at, _ in picks]

    def _within_classes(self, boxes: Array, scores: Array) -> list[tuple[int, Array]]:
        suppression = self._suppression(min(self.per_class or 0, self.detections))
        picks = [(at, kind, s) for kind in range(self.classes) for at, s in suppression.picks(boxes, scores[:, kind])]
        return [(at, np.array([kind])) for at, kind, _ in sorted(picks, key=lambda pick: -pick[2])[: self.detections]]
