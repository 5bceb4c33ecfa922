"""Writes docs/operators.md from the importers' and the backends' registries.

Run `python -m scripts.operator_table` in the repository's root, with all the plugins installed. No backend is
started, so the page is the same on every machine.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import armlite
from armlite.backends import Layer, LayerRegistry, decompose
from armlite.importers.onnx import supported_operators
from armlite.importers.tflite import operators, schema, survey
from armlite.optimizer.passes import tidy
from armlite.testing import CASE_TYPES, make_case
from armlite_cl.kernels import LAYERS as CL_LAYERS
from armlite_cpu.lowering.registry import LAYERS as CPU_LAYERS
from support.tflite import cases_computing, cases_moving, cases_other, cases_stablehlo
from support.tflite.formats import Maker
from support.tflite.writer import Graph, write

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
BACKENDS = {"cpu, neon": CPU_LAYERS, "cl": CL_LAYERS}
CASES = cases_computing.CASES | cases_moving.CASES | cases_other.CASES | cases_stablehlo.CASES
FORMATS = {
    "float32": "f32",
    "float16": "f16",
    "qint8": "q8",
    "quint8": "qu8",
    "qint16": "q16",
    "int32": "i32",
    "int64": "i64",
    "bool": "bool",
    "complex64": "c64",
}

TEMPLATE = """\
# Operators

What armlite imports, and which backend runs it. A layer that a backend does not take runs on the next one in the list,
or on `ref`; `armlite explain MODEL` says where each went and why. `python -m scripts.operator_table` writes this page.

## TFLite and Circle

Each row comes from importing a small model of that one operator in each format, and asking each backend's registry
about its layers. `q8`, `qu8` and `q16` are quantised int8, uint8 and int16; "all" is the same as `ref`. Unusual options
can still be refused, as can any layer whose rank depends on data. [formats.md](formats.md) has the details.

{builtins}

{structural}

{left_out}

## ONNX

These become the same layers as above. [onnx.md](onnx.md) has the details.

{onnx}

## Layers

The types that each backend registers for a layer's first input and output; "yes" is no stated limit. Its own check may
still refuse a layer. "parts" means that it runs the layer as simpler ones, where it takes those; float16 layers run
that way too, in float32. `ref` runs every layer in every type.

{layers}
"""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def paragraph(start: str, names: Iterable[str]) -> str:
    return textwrap.fill(f"{start}{', '.join(sorted(names))}.", 120)


def imported(kind: str) -> dict[str, list[Layer]]:
    """The layers of the operator's first case, in each format that the importer takes."""
    found = {}
    for format, short in FORMATS.items():
        graph = Graph.around(next(CASES[kind](kind, Maker(format, kind))))
        try:
            network = armlite.load(write(graph, circle=kind in schema.CIRCLE_BUILTINS.values()))
            found[short] = tidy(network).layers
        except armlite.ArmliteError:
            continue
    return found


def takes(registry: LayerRegistry, layer: Layer) -> bool:
    return decompose(layer, registry.refusal) is not None


def operator_row(kind: str, registries: Sequence[LayerRegistry]) -> list[str]:
    found = imported(kind)
    cells = [" ".join(found)]
    for registry in registries:
        taken = [format for format, layers in found.items() if all(takes(registry, layer) for layer in layers)]
        cells.append("all" if len(taken) == len(found) else " ".join(taken) or "–")
    note = " (Circle)" if kind in schema.CIRCLE_BUILTINS.values() else " (custom)" * (kind in operators.CUSTOM_RULES)
    return [kind + note, *cells]


def layer_row(name: str, registries: Sequence[LayerRegistry]) -> list[str]:
    return [name, *(layer_cell(name, registry) for registry in registries)]


def layer_cell(name: str, registry: LayerRegistry) -> str:
    if (kind := armlite.layers.TYPES[name]) in registry.types:
        return "yes" if (types := registry.types[kind]) is None else " ".join(sorted(map(str, types)))
    cases = (make_case(name, index) for index in range(4) if name in CASE_TYPES)
    samples = (layer for case in cases for layer in case.network.layers if layer.type == name)
    return "parts" if any(takes(registry, layer) and not layer.is_foldable for layer in samples) else "–"


def page() -> str:
    registries = list(BACKENDS.values())
    kinds = [*sorted(operators.BUILTIN_RULES), *sorted(operators.CUSTOM_RULES)]
    known = {*kinds, *survey.STRUCTURAL, "CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    builtins = {*schema.BUILTINS.values(), *schema.CIRCLE_BUILTINS.values()}
    return TEMPLATE.format(
        builtins=table(["Operator", "ref", *BACKENDS], (operator_row(kind, registries) for kind in kinds)),
        structural=paragraph(
            "These are written out, or become `If` and `While` layers or the model's state: ", survey.STRUCTURAL
        ),
        left_out=paragraph(
            "Not imported: the rest of the StableHLO family, which LiteRT does not run either, and ",
            (kind for kind in builtins - known if "STABLEHLO" not in kind),
        ),
        onnx=paragraph("", supported_operators()),
        layers=table(["Layer", *BACKENDS], (layer_row(name, registries) for name in armlite.layers.TYPES)),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
