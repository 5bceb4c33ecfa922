"""Looking over all that a subgraph will run before any of it is built: its size, its depth and what is unsupported."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from msgspec import Struct

from armlite._limits import limits
from armlite.errors import ArmliteError
from armlite.importers.tflite import operators
from armlite.importers.tflite.file import ModelFile, StoredOperator, Subgraph
from armlite.importers.tflite.flatbuffer import damaged
from armlite.importers.tflite.lowering import Call, PluginLowering, Rule
from armlite.tensor import Tensor

# The operators that `builder` handles itself, with their tables of options.
STRUCTURAL = {
    "IF": "If",
    "WHILE": "While",
    "STABLEHLO_CASE": "StablehloCase",
    "STABLEHLO_COMPOSITE": "StableHLOComposite",
    "CALL_ONCE": "CallOnce",
    "VAR_HANDLE": "VarHandle",
    "READ_VARIABLE": None,
    "ASSIGN_VARIABLE": None,
}
_CALLERS = ("IF", "WHILE", "CALL_ONCE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE")
_COMBINATIONS = {"ADD": "add", "MUL": "mul", "MULTIPLY": "mul", "MAXIMUM": "maximum", "MINIMUM": "minimum"}
_COMBINATIONS |= {"AND": "and", "LOGICAL_AND": "and", "OR": "or", "LOGICAL_OR": "or"}


class _PluginRule(Struct, frozen=True):
    lower: PluginLowering

    def __call__(self, call: Call) -> list[Tensor]:
        # A plugin knows only numbers and `None`.
        call.inputs = [call.reshape(x, [*map(int, x.info.sizes)]) if x and x.info.is_open else x for x in call.inputs]
        return list(self.lower(call.graph, call.inputs, call.node.custom_options, call.declared_outputs()))


def bodies(operator: StoredOperator) -> list[int]:
    """The subgraphs that the operator runs."""
    if operator.is_custom or operator.kind not in _CALLERS:
        return []
    return [int(index) for field in operator.options(STRUCTURAL[operator.kind]).values() for index in np.ravel(field)]


def combination(region: Subgraph) -> str:
    """How the region of a scatter or a reduction combines two values: an `Elementwise` op, or "set"."""
    if not region.operators and (len(region.inputs) < 2 or region.outputs != region.inputs[:1]):
        return "set"
    if len(region.operators) == 1:
        (only,) = region.operators
        plain = not only.is_custom and not only.option_values.get("fused_activation_function")
        direct = sorted(only.inputs) == sorted(region.inputs) and only.outputs == region.outputs
        if plain and direct and (op := _COMBINATIONS.get(only.kind.removeprefix("STABLEHLO_"))):
            return op
    raise ArmliteError(
        f"subgraph {region.index} must be one sum, product, maximum, minimum, 'and' or 'or' of its two inputs; "
        "export the model without this operator"
    )


class Survey:
    def __init__(self, file: ModelFile, root: int) -> None:
        self._file = file
        self._unsupported: set[tuple[str, bool]] = set()
        self._extents: dict[int, tuple[int, int, bool]] = {}
        count, depth, self.assigns = self._measure(root, ())
        """Whether a run, as opposed to the initialisation, writes to any resource variable."""
        limits.check("layers", count, "the model")
        limits.check("subgraph_depth", depth, "the nesting of subgraphs")
        if self._unsupported:
            raise ArmliteError(_describe(self._unsupported))

    def rule(self, operator: StoredOperator) -> Rule | None:
        if not operator.is_custom:
            return operators.BUILTIN_RULES.get(operator.kind)
        return operators.CUSTOM_RULES.get(operator.kind) or self._plugin_rules.get(operator.kind)

    @cached_property
    def _plugin_rules(self) -> dict[str, Rule]:
        from armlite.backends.discovery import custom_operators  # loads every plugin, so only when one is needed

        return {name: Rule(_PluginRule(lower)) for name, lower in custom_operators("tflite").items()}

    def _measure(self, index: int, callers: tuple[int, ...]) -> tuple[int, int, bool]:
        """The operators in a subgraph with each body written out, the depth of the bodies, and whether it assigns."""
        if index in callers:
            raise damaged(f"subgraph {index} runs itself")
        limits.check("subgraph_depth", len(callers), "the nesting of subgraphs")
        if index not in self._extents:
            count, depth, assigns = 0, 0, False
            for operator in self._file.subgraph(index).operators:
                if (operator.is_custom or operator.kind not in STRUCTURAL) and not self.rule(operator):
                    self._unsupported.add((operator.kind, operator.is_custom))
                count = count + 1
                assigns = assigns or operator.kind == "ASSIGN_VARIABLE"
                for body in bodies(operator):
                    inner_count, inner_depth, inner_assigns = self._measure(body, (*callers, index))
                    count, depth = count + inner_count, max(depth, inner_depth + 1)
                    assigns |= inner_assigns and operator.kind != "CALL_ONCE"
            self._extents[index] = count, depth, assigns
        return self._extents[index]


def _describe(unsupported: Iterable[tuple[str, bool]]) -> str:
    custom = [kind for kind, is_custom in unsupported if is_custom]
    if "edgetpu-custom-op" in custom:
        return "the model is compiled for an Edge TPU; use the .tflite file that was given to edgetpu_compiler"
    names = ", ".join(f"{kind[:80]} (custom)" if is_custom else kind for kind, is_custom in sorted(unsupported))
    remedies = []
    if any(kind.startswith("Flex") for kind in custom):
        remedies.append("Flex operators need TensorFlow itself, so convert the model with TFLITE_BUILTINS alone")
    if not all(kind.startswith("Flex") for kind in custom):
        remedies.append("a plugin can add a custom operator")
    return f"the model uses unsupported operators: {names}; {'; '.join(remedies) or 'export it without them'}"
