"""Non-maximum suppression and SSD post-processing: ordinary layers decode the boxes, and one kernel picks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from armlite import Tensor, layers
from armlite.backends import Graph, Layer
from armlite_cpu.ir.types import Type
from armlite_cpu.lowering.context import Lowering
from armlite_cpu.lowering.registry import LAYERS
from armlite_cpu.lowering.rounds import add_in_rounds
from armlite_cpu.rows.contest import Contest
from armlite_cpu.rows.pick_list import add_list, listers_of
from armlite_cpu.rows.suppression_kernel import PickDetections, SuppressBoxes
from armlite_cpu.scheduling.addresses import Address, constant
from armlite_cpu.scheduling.chunks import Chunk
from armlite_cpu.scheduling.operations import filled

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


def _add_contests(
    lowering: Lowering,
    layer: Layer,
    name: str,
    kernel: SuppressBoxes | PickDetections,
    count: int,
    inputs: Sequence[Address],
    others: Sequence[Address],
) -> None:
    contest = kernel.contest
    arguments = *inputs, lowering.temporary(count * contest.state_bytes), *others

    def emit(chunk: Chunk, round: Address, start: int, stop: int) -> None:
        chunk.call(kernel, round, start, stop, *arguments)

    turn_cycles = contest.turn_cycles(contest.most_picks)
    add_in_rounds(lowering, layer, name, emit, count=count, turns=contest.turns, turn_cycles=turn_cycles)


def _halves(graph: Graph, planes: Tensor) -> tuple[Tensor, ...]:
    return graph.apply_all(layers.Split(axis=-2, parts=2), planes)


@LAYERS.register(layers.NonMaxSuppression, dtypes=("float32", "int32"), check=_check, open_sizes=True, takes_empty=True)
def lower_suppression(lowering: Lowering, layer: Layer) -> None:
    descriptor = layer.descriptor
    assert isinstance(descriptor, layers.NonMaxSuppression)
    (batch, classes, count), limit = layer.inputs[1].info.sizes, descriptor.limit
    contest = Contest(count, 1, limit, limit, lowering.target.lanes, soft=descriptor.sigma > 0)
    decay = -0.5 / descriptor.sigma if contest.soft else 0
    thresholds = _thresholds(
        descriptor.score_threshold, descriptor.iou_threshold, decay, overlap_counts=descriptor.inclusive
    )
    (picks, scores), items = layer.outputs, batch * classes * filled(limit)
    listers, gives_scores = listers_of(lowering, picks), bool(lowering.readers[scores]) or scores in lowering.results
    kernel = SuppressBoxes(contest, classes, gives_scores, counted=listers is not None)
    counts = [lowering.temporary(8 * items + 8)] if listers else []
    outputs = [lowering.address(picks), lowering.address(scores if gives_scores else picks), *counts]
    inputs = [*map(lowering.exact_address, layer.inputs), thresholds]
    _add_contests(lowering, layer, "suppression", kernel, items, inputs, outputs)
    if listers:
        add_list(lowering, listers, items, *counts)


@LAYERS.register(layers.DetectionPostProcess, check=_check, open_sizes=True, takes_empty=True)
def lower_detection(lowering: Lowering, layer: Layer) -> None:
    descriptor, stored = layer.descriptor, layer.inputs[1]
    assert isinstance(descriptor, layers.DetectionPostProcess)

    def decoded(graph: Graph, encodings: Tensor, scores: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        scores = _columns(graph, scores, -descriptor.classes, None)
        scores = graph.apply(_SWAP if descriptor.per_class else layers.Reduce(op="max", axes=(2,)), scores)
        return _boxes(graph, descriptor, encodings, anchors), _real(graph, scores)

    batch, count, columns = stored.info.sizes
    rows, limit = descriptor.classes if descriptor.per_class else 1, descriptor.detections
    contest = Contest(count, rows, limit, descriptor.per_class or limit, lowering.target.lanes)
    kernel = PickDetections(contest, Type.of(stored.dtype), columns, descriptor.classes, layer.outputs[1].info.sizes[1])
    thresholds = _thresholds(descriptor.score_threshold, descriptor.iou_threshold, score_counts=True)
    inputs = [*_prepare(lowering, layer, decoded), thresholds]
    _add_contests(
        lowering, layer, "detections", kernel, batch, inputs, [*map(lowering.address, (stored, *layer.outputs))]
    )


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
