"""Non-maximum suppression."""

from __future__ import annotations

import math

import numpy as np

from armlite import layers
from armlite.importers.onnx.builder import Builder, number, one_size
from armlite.importers.onnx.registry import Flag, operator
from armlite.layers.checks import require_rank
from armlite.sizes import greatest, least
from armlite.tensor import Tensor


@operator("NonMaxSuppression", gives=("int64",))
def non_max_suppression(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: Flag = 0,
) -> Tensor:
    require_rank(boxes.info, 3, "the boxes")
    b.expect((None, 3))
    if center_point_box:
        centres, sides = b.split(boxes, 2, -1)
        reach = b.mul(sides, 0.5)
        boxes = b.concat([b.sub(centres, reach), b.add(centres, reach)], -1)
    if score_threshold and score_threshold.value is None:
        scores = b.select(b.binary("greater", scores, b.reshape(score_threshold, ())), scores, -math.inf)
        score_threshold = None
    given = []
    if iou_threshold and iou_threshold.value is None:
        given, iou_threshold = [b.reshape(iou_threshold, ())], None
    layer = layers.NonMaxSuppression(
        limit=least(greatest(one_size(most), 0), boxes.info.sizes[1]) if most else 0,
        iou_threshold=number(iou_threshold) if iou_threshold else 0,
        score_threshold=number(score_threshold) if score_threshold else -math.inf,
    )
    picks, _ = b.graph.apply_all(layer, boxes, scores, *given)
    places = b.apply(layers.NonZero(), b.binary("greater_equal", picks, 0))
    chosen = b.cast(b.apply(layers.GatherNd(), picks, places), np.int64)
    return b.concat([b.slice(places, 1, 0, 2), b.unsqueeze(chosen, 1)], 1)
