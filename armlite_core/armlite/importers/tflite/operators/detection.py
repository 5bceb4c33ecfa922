"""Non-maximum suppression, and the post-processing of SSD detectors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from armlite import layers
from armlite.errors import ArmliteError, require
from armlite.importers.tflite.lowering import Call, lowers
from armlite.layers.checks import require_rank
from armlite.tensor import Tensor

_SETTINGS = ("max_detections", "max_classes_per_detection", "num_classes", "nms_score_threshold", "nms_iou_threshold")
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_DEFAULTS = {"use_regular_nms": 0.0, "detections_per_class": 100.0}


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(call: Call) -> Sequence[Tensor]:
    boxes, scores, soft = call[0], call[1], call.kind.endswith("5")
    require_rank(boxes.info, 2, "the boxes")
    require_rank(scores.info, 1, "the scores")
    iou, least, *sigma = (call.cast(call.scalar(index), np.float32).contents.item() for index in range(3, 5 + soft))
    (limit,) = call.sizes(2, 1)
    descriptor = layers.NonMaxSuppression(
        limit=limit, iou_threshold=iou, score_threshold=least, inclusive=True, sigma=sigma[0] if soft else 0
    )
    picked = call.graph.apply_all(
        descriptor, call.reshape(boxes, (1, *boxes.shape)), call.reshape(scores, (1, 1, *scores.shape))
    )
    indices, kept = (call.reshape(tensor, (limit,)) for tensor in picked)
    count = call.apply(
        layers.Reduce(op="sum", axes=(0,)), call.cast(call.binary("greater_equal", indices, 0), np.int32)
    )
    return [call.binary("maximum", indices, 0), *([kept] if soft else []), count]


@lowers("TFLite_Detection_PostProcess", custom=True)
def detection_post_process(call: Call) -> Sequence[Tensor]:
    options = _numbers(call.node.custom_options, (*_SETTINGS, *_SCALES, *_DEFAULTS))
    absent = [name for name in (*_SETTINGS, *_SCALES) if name not in options]
    require(not absent, f"its options lack {', '.join(absent)}")
    options = _DEFAULTS | options
    fields = {
        "classes": options["num_classes"],
        "detections": options["max_detections"],
        "classes_per_detection": options["max_classes_per_detection"],
        "per_class": options["detections_per_class"] if options["use_regular_nms"] else None,
        "score_threshold": options["nms_score_threshold"],
        "iou_threshold": options["nms_iou_threshold"],
        "scales": [options[name] for name in _SCALES],
    }
    return call.graph.apply_all(layers.DetectionPostProcess(**fields), call[0], call[1], call[2])  # type: ignore[arg-type]


def _numbers(data: bytes, names: Sequence[str]) -> dict[str, float]:
    """The named entries of a FlexBuffers map."""
    from flatbuffers import flexbuffers

    found = {}
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        for name in names:
            try:
                value = entries[name]
            except KeyError:
                continue
            found[name] = float(value.AsBool if value.IsBool else value.AsFloat)
    except Exception:  # the library checks nothing, so damage can raise any error
        raise ArmliteError("its options are damaged; download or export the model again") from None
    return found
