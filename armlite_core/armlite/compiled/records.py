"""Graphs' edges and native programs as the plain values of a document, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from armlite.execution.edges import Edges, State
from armlite.native.program import OpenOutput, Program, Region
from armlite.tensor import Tensor

Record = Mapping[str, Any]


def edges_record(graph: Edges, inner: Iterable[Tensor] = ()) -> tuple[Record, dict[Tensor, int]]:
    """With the number of each tensor, these others among them."""
    numbers = {tensor: number for number, tensor in enumerate(dict.fromkeys((*graph.sources, *graph.results, *inner)))}
    return {
        "tensors": [[t.name, t.info, t.value, t.axis_names, t.finds, t.spare, t.dropped] for t in numbers],
        "inputs": {name: numbers[tensor] for name, tensor in graph.inputs.items()},
        "outputs": {name: numbers[tensor] for name, tensor in graph.outputs.items()},
        "states": [
            [numbers[state.tensor], state.initial, numbers[state.update], state.patch] for state in graph.states
        ],
        "guards": graph.guards.sizes,
        "cuts_caches": graph.cuts_caches,
    }, numbers


def edges_from(record: Record) -> tuple[Edges, Sequence[Tensor]]:
    tensors = [
        Tensor(name, info, value, axis_names=tuple(axes), finds=tuple(map(tuple, finds)), spare=spare, dropped=dropped)
        for name, info, value, axes, finds, spare, dropped in record["tensors"]
    ]
    graph = Edges()
    graph.inputs = {name: tensors[number] for name, number in record["inputs"].items()}
    graph.outputs = {name: tensors[number] for name, number in record["outputs"].items()}
    graph.states = [State(tensors[old], initial, tensors[new], patch) for old, initial, new, patch in record["states"]]
    graph.cuts_caches = record["cuts_caches"]
    for size in record["guards"]:
        graph.guards.add(size)
    return graph, tensors


def program_record(program: Program, names: Mapping[str, str]) -> Record:
    """`names` has the file's own name for each function."""
    externals = [names[each] if isinstance(each, str) else each for each in program.externals]
    worker = program.worker and names[program.worker]
    return program._replace(externals=externals, entry=names[program.entry], worker=worker)._asdict()


def program_from(record: Record) -> Program:
    program = Program(**record)
    outputs = {port: OpenOutput._make(each) for port, each in program.open_outputs.items()}
    return program._replace(open_outputs=outputs, regions=list(map(Region._make, program.regions)))
