"""How to tell a model of the YOLO family, whose files seldom say how they want their pictures."""

from __future__ import annotations

import re

from armlite.tools.ports import Layout, Ports, Size

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_USUAL_SIDE = 640
ANCHORS_IN_A_CELL = 3
"""Up to YOLOv7. The later ones have one."""


def cell_counts(size: Size) -> set[int]:
    """How many cells the usual sets of grids have, on an input of this size."""
    return {sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in strides) for strides in _STRIDES}


def task(ports: Ports) -> str | None:
    """What a YOLO model does, such as "detect" or "classify", by its exporter's notes or else by its shapes."""
    if "names" in ports.metadata and {"task", "stride"} & ports.metadata.keys():
        return ports.metadata.get("task", "detect")
    if len(ports.inputs) != 1 or len(ports.outputs) != 1:
        return None
    (source,), (result,) = ports.likely.inputs.values(), ports.likely.outputs.values()
    layout = Layout.fitting(source)
    if not layout or layout.channels != 3 or source.rank != 4:
        return None
    if result.shape == (None, 7) or (result.rank == 3 and result.shape[2] == 6 and result.shape[1] != 1):
        return "detect"
    if result.rank != 3 or not layout.width or not layout.height or min(n or 0 for n in result.shape[1:]) < 5:
        return None
    cells = cell_counts((layout.width, layout.height))
    return "detect" if (cells | {count * ANCHORS_IN_A_CELL for count in cells}) & set(result.shape[1:]) else None


def trained_size(ports: Ports) -> Size:
    """The size to run at, where the input leaves it open."""
    sides = [int(side) for side in re.findall(r"\b[1-9]\d{1,3}\b", ports.metadata.get("imgsz", ""))] or [_USUAL_SIDE]
    return sides[-1], sides[0]
