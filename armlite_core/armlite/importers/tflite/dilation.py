"""Recognising the dilated convolutions that TensorFlow spells as SPACE_TO_BATCH_ND, a convolution and the reverse."""

from __future__ import annotations

import dataclasses
from collections import Counter

from armlite.importers.tflite.file import StoredOperator, Subgraph


def fold_dilations(subgraph: Subgraph) -> list[StoredOperator]:
    """The subgraph's operators, with each such triple replaced by one convolution with explicit padding."""
    operators = subgraph.operators
    if not any(operator.kind == "BATCH_TO_SPACE_ND" for operator in operators):
        return operators
    uses = Counter([*(index for operator in operators for index in operator.inputs), *subgraph.outputs])
    makers = {index: place for place, op in enumerate(operators) for index in op.outputs if uses[index] == 1}
    kept = dict(enumerate(operators))
    for place, last in enumerate(operators):
        middle = makers.get(last.inputs[0]) if _is(last, "BATCH_TO_SPACE_ND") else None
        if middle is None or middle not in kept or not _is(operators[middle], "CONV_2D", "DEPTHWISE_CONV_2D"):
            continue
        first = makers.get(operators[middle].inputs[0])
        if first is None or first not in kept or not _is(operators[first], "SPACE_TO_BATCH_ND"):
            continue
        if dilated := _dilated(subgraph, operators[first], operators[middle], last):
            kept[place] = dilated
            del kept[first], kept[middle]
    return list(kept.values())


def _is(operator: StoredOperator, *kinds: str) -> bool:
    return operator.kind in kinds and not operator.is_custom and (len(operator.inputs), len(operator.outputs)) == (3, 1)


def _dilated(
    subgraph: Subgraph, first: StoredOperator, convolution: StoredOperator, last: StoredOperator
) -> StoredOperator | None:
    def integers(index: int, count: int) -> list[int] | None:
        value = subgraph.tensor(index).contents
        return value.ravel().tolist() if value is not None and (value.size, value.dtype.kind) == (count, "i") else None

    block, pads, crops = integers(first.inputs[1], 2), integers(first.inputs[2], 4), integers(last.inputs[2], 4)
    if not (block and pads and crops) or block != integers(last.inputs[1], 2):
        return None
    options = convolution.option_values
    plain = ("padding", "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")  # padding 1 is VALID
    if any(options.get(name) != 1 for name in plain) or not all(0 <= crop <= pad for crop, pad in zip(crops, pads)):
        return None
    for operator in (first, last):
        source, result = (subgraph.tensor(indices[0]).info for indices in (operator.inputs, operator.outputs))
        if source.quantization != result.quantization:
            return None
    top, bottom, left, right = (pad - crop for pad, crop in zip(pads, crops))
    changes = {"dilation_h_factor": block[0], "dilation_w_factor": block[1], "pads": ((top, bottom), (left, right))}
    inputs = [first.inputs[0], *convolution.inputs[1:]]
    return dataclasses.replace(convolution, inputs=inputs, outputs=last.outputs, option_values=options | changes)
