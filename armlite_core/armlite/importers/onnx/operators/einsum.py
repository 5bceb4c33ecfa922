"""Einsum, as a chain of matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from armlite import layers
from armlite.errors import require
from armlite.importers.onnx.builder import Builder, unknown
from armlite.importers.onnx.registry import operator
from armlite.layers.checks import broadcast
from armlite.sizes import Dim, agree
from armlite.tensor import Tensor

Term = tuple[Tensor, str]
"""A tensor, and a label for each of its axes."""

_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"
_BATCH_LABELS = "01234567"


@operator("Einsum")
def einsum(b: Builder, *operands: Tensor, equation: str) -> Tensor:
    labels, wanted = _parse(equation.replace(" ", ""), [tensor.info.rank for tensor in operands])
    b.expect(unknown(len(wanted)))
    dtype = operands[0].dtype
    if dtype.kind != "f":  # MatMul would widen narrow integers
        operands = tuple(b.cast(tensor, "int64") for tensor in operands)
    terms = [_diagonal(b, term) for term in zip(operands, labels)]
    sizes: dict[str, int] = {}
    for tensor, names in terms:
        for name, size in zip(names, tensor.info.sizes):
            sizes[name] = broadcast((sizes.get(name, 1),), (size,))[0] or 0
    result, *rest = [(b.broadcast(tensor, [sizes[name] for name in names]), names) for tensor, names in terms]
    while rest:
        other = rest.pop(0)
        result = _contract(b, result, other, wanted + "".join(names for _, names in rest), sizes)
    return b.cast(_ordered(b, result, wanted), dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with digits for the axes that "..." stands for."""
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    sound = len(equation) < 1000 and all(re.fullmatch(_TERM, term) for term in (*terms, right))
    require(sound and len(terms) == len(ranks), f"{equation!r:.80} is not an equation for {len(ranks)} operands")
    spans = [max(rank - len(term) + 3, 0) if "..." in term else 0 for term, rank in zip(terms, ranks)]
    batch = _BATCH_LABELS[: max(spans)]
    labels = [term.replace("...", batch[len(batch) - span :]) for term, span in zip(terms, spans)]
    require(list(map(len, labels)) == list(ranks), f"{equation!r} does not suit operands of the ranks {ranks}")
    counts = Counter("".join(labels))
    lone = "".join(sorted(name for name, count in counts.items() if count == 1 and name not in batch))
    wanted = right.replace("...", batch) if arrow else batch + lone
    require(len(set(wanted)) == len(wanted) and set(wanted) <= set(counts), f"{equation!r} has an impossible result")
    return labels, wanted


def _diagonal(b: Builder, term: Term) -> Term:
    """The term with each label once."""
    tensor, names = term
    for name in dict.fromkeys(names):
        while names.count(name) > 1:
            pair = names.index(name), names.rindex(name)
            others = [axis for axis in range(len(names)) if axis not in pair]
            tensor = b.transpose(tensor, (*others, *pair))
            *leading, rows, columns = tensor.info.sizes
            require(agree(rows, columns), f"the axes labelled {name!r} differ in size")
            tensor = b.reshape(tensor, (*leading, rows * rows))
            if isinstance(rows, Dim):  # the step of a slice cannot be open
                tensor = b.gather(tensor, b.steps(rows, rows + 1, 0, 0, 1), -1)
            else:
                tensor = b.slice(tensor, -1, None, None, rows + 1)
            names = "".join(names[axis] for axis in others) + name
    return tensor, names


def _ordered(b: Builder, term: Term, wanted: str) -> Tensor:
    """The term summed over its other labels, with the wanted ones in order."""
    tensor, names = term
    if summed := [axis for axis, name in enumerate(names) if name not in wanted]:
        tensor = b.reduce("sum", tensor, summed, keep=False)
    return b.transpose(tensor, map([name for name in names if name in wanted].index, wanted))


def _contract(b: Builder, one: Term, other: Term, needed: str, sizes: dict[str, int]) -> Term:
    """The product of two terms, summed over each label that is not needed later."""
    batch = "".join(name for name in one[1] if name in other[1] and name in needed)
    inner = "".join(name for name in one[1] if name in other[1] and name not in needed)
    rows = "".join(name for name in one[1] if name not in other[1] and name in needed)
    columns = "".join(name for name in other[1] if name not in one[1] and name in needed)

    def matrices(term: Term, *groups: str) -> Tensor:
        shape = [*(sizes[name] for name in batch), *(math.prod(sizes[name] for name in group) for group in groups)]
        return b.reshape(_ordered(b, term, batch + "".join(groups)), shape)

    product = b.apply(layers.MatMul(), matrices(one, rows, inner), matrices(other, inner, columns))
    names = batch + rows + columns
    return b.reshape(product, [sizes[name] for name in names]), names
