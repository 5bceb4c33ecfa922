"""Choosing how to do attention: in one launch, or for many queries on a small GPU as two products around a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from armlite import Tensor, TensorInfo, layers
from armlite.backends import Layer
from armlite.sizes import at_least, symbols_in
from armlite_cl.kernels import indexing
from armlite_cl.kernels.attention import direct, on_tensor_cores, staged
from armlite_cl.kernels.attention.heads import LEAST, Crew, Heads, kept
from armlite_cl.kernels.code import Code, Kernel, Variants, ceil_div, only_when
from armlite_cl.kernels.job import Job, write
from armlite_cl.kernels.products.families import product_variants
from armlite_cl.kernels.products.matmul import MatrixProduct
from armlite_cl.kernels.products.tile import VECTOR_BYTES
from armlite_cl.kernels.products.units import find_unit
from armlite_cl.kernels.rows.reduction import Rows
from armlite_cl.kernels.rows.team import SUM, Team, extreme, in_teams
from armlite_cl.kernels.sizes import beyond_few, usual
from armlite_cl.kernels.support import MAX_ELEMENTS, register

_FEATURES = (
    "heads first", "grouped heads", "soft cap", "boolean mask", "several masks", "reach", "guard", "lengths", "room",
)  # fmt: skip
_MOST_REGISTERS = 224
_LARGEST_HEAD = 256

Compute = Callable[[Code, Heads, Crew], None]


def _refusal(layer: Layer) -> str | None:
    op = layer.descriptor
    assert isinstance(op, layers.Attention)
    (batch, _, queries, size), (*_, keys, _), (*_, value_size) = cast(
        "list[Sequence[int]]", op.by_head(layer.input_infos)
    )
    keys = keys if op.keys is None else op.keys
    if not at_least(keys, 1):
        return "it has no keys"
    if symbols_in((size, value_size)):
        return "the size of its heads is open"
    if op.lengths(layer.inputs) is not None and max(size, value_size) > _LARGEST_HEAD:
        return f"heads with lengths must have at most {_LARGEST_HEAD} values"
    return None if at_least(MAX_ELEMENTS, batch * op.heads * queries * keys) else "its scores are too many to index"


@register(layers.Attention, dtypes=["float32"], check=_refusal, features=_FEATURES)
def attention(job: Job) -> list[Variants]:
    heads = Heads(job)
    crews = direct.WITH_SHUFFLES * bool(job.target.matrix_unit) + direct.FOR_FEW_QUERIES
    many, for_few = beyond_few(heads.queries), _direct(heads, crews)
    if many == 1 or not for_few:
        return _for_many(job, heads)
    return only_when(1 - many, [for_few]) + (only_when(many, _for_many(job, heads)) if many else [])


def _for_many(job: Job, heads: Heads) -> list[Variants]:
    target, variants = job.target, dict[str, Callable[[], Kernel]]()
    if target.family == "tiled" or (target.family == "auto" and target.large):
        if unit := find_unit(target, heads.query.tensor.dtype, heads.key.tensor.dtype):
            compute = partial(on_tensor_cores.compute, unit=unit)
            for crew in sorted(on_tensor_cores.CREWS, key=partial(_cycles_on_tensor_cores, heads)):
                if on_tensor_cores.registers(heads, crew) <= _MOST_REGISTERS:
                    variants |= _offer(heads, "tensor cores", crew, crew.finishing_vectors(heads), compute)
        if max(heads.size, heads.value_size) <= _LARGEST_HEAD:
            for crew in sorted(staged.CREWS, key=partial(_staged_cycles, heads)):
                variants |= _offer(heads, "staged", crew, staged.Stage(heads, crew).size, staged.compute)
    if heads.lengths is not None:  # a product of stored scores would read the values past them
        return [variants or _direct(heads, direct.FOR_MANY_QUERIES)]
    return [variants] if variants else _with_stored_scores(job, heads)


def _direct(heads: Heads, crews: Sequence[Crew]) -> Variants:
    fitting = crews if max(heads.size, heads.value_size) <= _LARGEST_HEAD else ()
    offers = [_offer(heads, "direct", crew, crew.finishing_vectors(heads), direct.compute) for crew in fitting]
    return {name: write for offer in offers for name, write in offer.items()}


def _offer(heads: Heads, family: str, crew: Crew, local_vectors: int, compute: Compute) -> Variants:
    """The variant, if the device allows it."""
    target, name = heads.job.target, f"{family} {crew}"

    def write() -> Kernel:
        compute(code := heads.job.code(), heads, crew)
        kernel = code.kernel(f"attention, {name}", crew.groups(heads), crew.group_size)
        macs = crew.queries * usual(heads.keys) * (heads.size + heads.value_size)
        # Lengths of zero, or a cache that has yet to grow, would favour whichever shares out the least work.
        return replace(kernel, is_tunable=heads.lengths is None and heads.op.keys is None, macs=macs)

    is_allowed = crew.group_size <= target.group_size and local_vectors * VECTOR_BYTES < target.local_bytes
    return {name: write} if is_allowed else {}


def _cycles_on_tensor_cores(heads: Heads, crew: Crew) -> float:
    """An estimate for the busiest compute unit, with constants fitted to timings on Hopper."""
    groups = ceil_div(crew.usual_groups(heads), heads.job.target.compute_units)
    resident = max(65536 // (crew.group_size * (on_tensor_cores.registers(heads, crew) + 32)), 1)
    turns = ceil_div(usual(heads.keys), on_tensor_cores.KEYS * crew.slices)
    work = groups * crew.group_size / 32 * (turns * (60 + 25 * crew.rows) + 40 * crew.rows)
    return math.hypot(work, ceil_div(groups, resident) * (turns * (500 + 150 * crew.rows) + 1500 + 100 * crew.slices))


def _staged_cycles(heads: Heads, crew: Crew) -> float:
    stage, groups = staged.Stage(heads, crew), ceil_div(crew.usual_groups(heads), heads.job.target.compute_units)
    quads = stage.quads + crew.across * crew.vectors(heads)
    each_turn = quads * (20 * crew.rows + 32) + 100 * crew.rows + 12 * stage.count * quads / crew.group_size
    return (groups * crew.group_size / 128 + 0.7) * ceil_div(usual(heads.keys), stage.count) * each_turn


def _with_stored_scores(job: Job, heads: Heads) -> list[Variants]:
    scores, shares = (Tensor(name, TensorInfo(heads.scores)) for name in ("scores", "shares"))
    rows = Rows(heads.scores, [-1])

    def store_scores(code: Code, index: str, sums: Sequence[str]) -> None:
        head, query, key = indexing.coordinates(index, (heads.count, heads.queries, heads.keys))
        write(scores, code, index, heads.masked(code, head, query, key, sums, overhangs=False))

    def softmax(team: Team) -> None:
        def score(position: str) -> str:
            return team.code.read(scores).load(rows.index(team.row, position))

        peak = team.fold("float", LEAST, extreme("max", is_float=True), score)
        total = team.fold("float", "0", SUM, lambda position: f"exp({score(position)} - {peak})")
        share = team.code.let("float", f"1.0f / {total}")
        with team.each() as position:
            weight = f"({kept(heads.op, total)} ? exp({score(position)} - {peak}) * {share} : 0.0f)"
            write(shares, team.code, rows.index(team.row, position), [weight])

    return [
        product_variants(job, MatrixProduct(heads.query, heads.key.transposed(), heads.by_head(scores), store_scores)),
        *in_teams(job, "softmax", rows.count, rows.length, rows.along_memory, softmax),
        product_variants(job, MatrixProduct(heads.by_head(shares), heads.value, heads.result, job.store)),
    ]
