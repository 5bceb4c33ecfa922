"""The attention kernel: it walks over the batch, the heads and blocks of queries, and picks a way for each block."""

from __future__ import annotations

from armlite_cpu.attention.many_queries import ManyQueries, least_keys
from armlite_cpu.attention.one_query import OneQuery
from armlite_cpu.attention.problem import Form, Problem
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.targets.base import Target


class Attend(Kernel, frozen=True):
    """An item is a block of `form.width` queries of one head, counted over the whole batch. The arguments are:

    - the first and the end item; the numbers of queries, of keys, and of the tokens that key and value have room for;
    - how far a query sees before and after itself;
    - query, key, value and output; the scale, the soft cap and the fill, as three floats; `local_bytes` of memory;
    - for each mask, its address and its strides by batch, head and key; and the lengths, if there are any.
    """

    form: Form

    def local_bytes(self, keys: int) -> int:
        form = self.form
        widened = 0 if form.cached == form.block_dot.source else keys * form.padded_size
        return 4 * (form.width * (form.padded_size + keys + form.dot.lanes) + widened)

    def emit(self, b: Builder, target: Target) -> None:
        form, at, stop = self.form, b.variable(b.integer()), b.integer()
        problem = Problem(b, target, form)
        blocks = (problem.queries + (form.width - 1)) // form.width
        with b.forever() as done:
            index = at.value
            b.leave(done, index >= stop)
            head, start = index // blocks % form.query.heads, index % blocks * form.width
            end = (start + form.width).min(problem.queries)
            problem.enter(index // blocks // form.query.heads)
            low, high = problem.seen(start, end - 1)
            is_many = (end - start > form.width // 3) & (high - low >= least_keys(form))
            with b.when(is_many):
                ManyQueries(problem, head, start, end, low, high).emit()
                at.value = index + 1
            with b.when(~is_many):
                # Where a head has one block, the next items are the heads that share its keys.
                sharing = (form.group - head % form.group).min(stop - index).min(form.width)
                heads = blocks.equals(1).select(sharing, 1)
                next_head = (index + heads < stop).select((head + heads).min(form.query.heads - 1), head)
                with b.loop(start, end) as query:
                    OneQuery(problem, head, heads, query, next_head).emit()
                at.value = index + heads
