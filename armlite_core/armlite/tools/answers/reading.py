"""Telling which kind of answer a run gave."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from armlite.errors import ArmliteError
from armlite.tensor import Array, Shape
from armlite.tools import yolo
from armlite.tools.answers import scores
from armlite.tools.answers.detections import Detection, find_detections
from armlite.tools.answers.names import Names
from armlite.tools.answers.segments import Segment, find_segments
from armlite.tools.ports import Described, Fit, Infos, Ports

_TOP = 5


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    shape: Shape
    statistics: dict[str, float]
    top: list[scores.Score]
    """The best classes, if it is a row of scores."""


@dataclass(frozen=True)
class Answer:
    outputs: list[Output]
    detections: list[Detection] | None = None
    """`None` unless the outputs are a detector's."""
    segments: list[Segment] | None = None
    """`None` unless the output is a segmenter's."""
    mask: Array | None = None
    """A segmenter's class numbers, on a grid that covers the picture and none of the bars around it."""


class AnswerReader:
    """Reads the outputs of a network or a compiled model. Those whose meaning is unclear get only their statistics.

    `labels` is a label file, in place of the model's own names. `top` is the most classes to give, 5 by default, and if
    it is given the most objects. `threshold` is the least score of an object, or of a pixel in a mask of one class.
    """

    def __init__(
        self,
        model: Described,
        labels: str | os.PathLike[str] | None = None,
        *,
        top: int | None = None,
        threshold: float | None = None,
    ) -> None:
        self._ports = Ports.of(model)
        self._names = Names(self._ports, labels)
        self._top, self._threshold = top, threshold

    def read(self, results: Mapping[str, Array], fit: Fit | None = None, inner: Infos | None = None) -> Answer:
        """From what `run` returned. Objects and regions are found only given the `fit` of the picture.

        `inner` describes any tensors from inside the model that are among the results.
        """
        infos = (inner or {}) | self._ports.outputs
        real = {name: scores.real_values(a, infos[name]) if name in infos else a for name, a in results.items()}
        values = {name: real[name] for name in self._ports.outputs if name in real}
        detections = segments = mask = None
        if fit:
            with np.errstate(invalid="ignore", over="ignore"):
                given = values, self._ports, self._names, fit, self._threshold
                if (detections := find_detections(*given)) is None:
                    segments, mask = find_segments(*given) or (None, None)
        is_understood = detections is not None or segments is not None
        has_no_ranking = is_understood or (fit and yolo.task(self._ports) == "detect")
        rows = {} if has_no_ranking else {name: a for name, a in values.items() if not _runs_along_boxes(a, values)}
        rows |= {name: array for name, array in real.items() if name not in values}
        labels = self._labels(rows, is_understood)
        top = _TOP if self._top is None else self._top
        outputs = []
        for name, array in results.items():
            best = scores.top_scores(real[name], top, labels[name]) if name in labels else []
            outputs.append(Output(name, array.dtype.name, array.shape, scores.statistics(real[name]), best))
        return Answer(outputs, detections and detections[: self._top], segments, mask)

    def _labels(self, arrays: Mapping[str, Array], are_used: bool) -> dict[str, list[str] | None]:
        """For each array that is a row of scores, the names of its classes."""
        labels: dict[str, list[str] | None] = {}
        problems = []
        for name, array in arrays.items():
            if classes := scores.class_count(array):
                try:
                    labels[name] = self._names.of(name, classes)
                except ArmliteError as problem:
                    labels[name] = None
                    problems.append(problem)  # they may be meant for another output
        if self._names.path and not are_used and not any(labels.values()):
            unfit = "no output is a row of class scores, a list of objects or a mask that these labels fit"
            raise problems[0] if problems else ArmliteError(f"{unfit}; leave out --labels")
        return labels


def _runs_along_boxes(row: Array, values: Mapping[str, Array]) -> bool:
    """Whether it has a number for each of another output's boxes, and so is no ranking of classes."""
    return any(a.ndim in (2, 3) and a.shape[-1] >= 4 and a.shape[-2] == row.size > 1 for a in values.values())
