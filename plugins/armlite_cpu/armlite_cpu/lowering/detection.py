"""Non-maximum suppression and SSD post-processing: ordinary layers lay out the boxes, and one kernel picks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Graph, Layer
from armlite_cpu.ir.types import Type
from armlite_cpu.kernels.suppression import Contest, PickDetections, SuppressBoxes
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.program import Address, Chunk, Operation, constant

_TYPES = (np.float32, np.int8, np.uint8, np.int16)
_SWAP = layers.Transpose(permutation=(0, 2, 1))


def _check(layer: Layer) -> str | None:
    descriptor = layer.descriptor
    if any(tensor.dtype not in _TYPES or not tensor.info.size for tensor in layer.inputs):
        return "an input is empty, or of a type that has no kernel"
    if isinstance(descriptor, layers.NonMaxSuppression):
        return None
    assert isinstance(descriptor, layers.DetectionPostProcess)
    several = descriptor.classes_per_detection > 1 and not descriptor.per_class
    return "no kernel for several classes in one detection" if several else None


def _prepare(lowering: Lowering, layer: Layer, build: Callable[..., tuple[Tensor, Tensor]]) -> list[Address]:
    """Boxes `[batch, 4, count]` and scores `[batch, rows, count]`, from `build(graph, *inputs)`."""
    graph = Graph(folding="all")
    inputs = [graph.input(str(n), t.info) if t.value is None else t for n, t in enumerate(layer.inputs)]
    for name, tensor in zip(("boxes", "scores"), build(graph, *inputs)):
        graph.output(tensor, name)
    return lowering.inline(layer, graph, [lowering.address(t) for t in layer.inputs if t.value is None])


def _thresholds(
    score: float, overlap: float, decay: float = 0, *, score_counts: bool = False, overlap_counts: bool = False
) -> Address:
    """Each is to be exceeded, so one that itself counts becomes the float just below."""
    with np.errstate(over="ignore"):
        values = np.array([score, overlap, decay], np.float32)
        lowered = np.nextafter(values, np.float32(-np.inf))
    return constant(np.where([score_counts, overlap_counts, False], lowered, values))


def _cycles(contest: Contest, picks: int) -> float:
    return (2 * contest.rows + 10 * min(picks, contest.rows * contest.count)) * contest.pitch / contest.lanes


def _halves(graph: Graph, planes: Tensor) -> tuple[Tensor, ...]:
    return graph.apply_all(layers.Split(axis=-2, parts=2), planes)


@LAYERS.register(layers.NonMaxSuppression, dtypes=("float32", "int32"), check=_check)
def lower_suppression(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.NonMaxSuppression)

    def ordered(graph: Graph, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        corners = _halves(graph, graph.apply(_SWAP, boxes))
        ends = layers.Elementwise(op="minimum"), layers.Elementwise(op="maximum")
        return graph.apply(layers.Concat(axis=1), *(graph.apply(end, *corners) for end in ends)), scores

    batch, classes, count = layer.inputs[1].info.sizes
    contest = Contest(count, 1, lowering.target.lanes, soft=descriptor.sigma > 0)
    limit = descriptor.limit
    decay = -0.5 / descriptor.sigma if contest.soft else 0
    thresholds = _thresholds(
        descriptor.score_threshold, descriptor.iou_threshold, decay, overlap_counts=descriptor.inclusive
    )
    inputs = _prepare(lowering, layer, ordered)
    outputs = [*map(lowering.address, layer.outputs)]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        (work,) = chunk.local(contest.work_bytes)
        chunk.call(SuppressBoxes(contest), start, stop, classes, limit, *inputs, thresholds, work, *outputs)

    lowering.add(Operation((layer,), "suppression", batch * classes, batch * classes * _cycles(contest, limit), emit))


@LAYERS.register(layers.DetectionPostProcess, check=_check)
def lower_detection(lowering: Lowering, layer: Layer) -> None:
    descriptor, stored = layer.descriptor, layer.inputs[1]
    assert isinstance(descriptor, layers.DetectionPostProcess)

    def decoded(graph: Graph, encodings: Tensor, scores: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        scores = _columns(graph, scores, -descriptor.classes, None)
        scores = graph.apply(_SWAP if descriptor.per_class else layers.Reduce(op="max", axes=(2,)), scores)
        return _boxes(graph, descriptor, encodings, anchors), _real(graph, scores)

    batch, count, columns = stored.info.sizes
    contest = Contest(count, descriptor.classes if descriptor.per_class else 1, lowering.target.lanes)
    kernel = PickDetections(contest, Type.of(stored.dtype), columns, descriptor.classes)
    limits = descriptor.detections, descriptor.per_class or descriptor.detections, layer.outputs[1].info.sizes[1]
    thresholds = _thresholds(descriptor.score_threshold, descriptor.iou_threshold, score_counts=True)
    inputs = _prepare(lowering, layer, decoded)
    others = [*map(lowering.address, (stored, *layer.outputs))]

    def emit(chunk: Chunk, start: int, stop: int) -> None:
        chunk.call(kernel, start, stop, *limits, *inputs, thresholds, *chunk.local(contest.work_bytes), *others)

    lowering.add(Operation((layer,), "detections", batch, batch * _cycles(contest, descriptor.detections), emit))


def _columns(graph: Graph, x: Tensor, start: int, stop: int | None) -> Tensor:
    return graph.apply(layers.Slice(slices=((None, None, 1), (None, None, 1), (start, stop, 1))), x)


def _real(graph: Graph, x: Tensor) -> Tensor:
    return graph.apply(layers.Dequantize(), x) if x.info.quantization else x


def _boxes(graph: Graph, descriptor: layers.DetectionPostProcess, encodings: Tensor, anchors: Tensor) -> Tensor:
    add, sub, mul, div = (layers.Elementwise(op=op) for op in ("add", "sub", "mul", "div"))
    planes = _real(graph, graph.apply(_SWAP, _columns(graph, encodings, 0, 4)))
    shifts, growths = _halves(
        graph, graph.apply(div, planes, graph.constant(np.array(descriptor.scales, "f4")[:, None]))
    )
    places, sizes = _halves(graph, graph.apply(layers.Transpose(permutation=(1, 0)), _real(graph, anchors)))
    centres = graph.apply(add, graph.apply(mul, shifts, sizes), places)
    half_sizes = graph.apply(mul, sizes, graph.constant(np.float32(0.5)))
    reaches = graph.apply(mul, graph.apply(layers.Unary(op="exp"), growths), half_sizes)
    return graph.apply(layers.Concat(axis=1), graph.apply(sub, centres, reaches), graph.apply(add, centres, reaches))
