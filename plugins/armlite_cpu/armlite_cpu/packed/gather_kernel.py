"""Looking rows up in a packed matrix."""

from __future__ import annotations

from armlite_cpu.ir.builder import Builder, Index
from armlite_cpu.ir.kernel import Kernel, in_pieces
from armlite_cpu.ir.types import F32, U8, Type
from armlite_cpu.movement.gather_kernels import checked_position
from armlite_cpu.packed.layout import Layout
from armlite_cpu.targets.base import Target


class GatherPacked(Kernel, frozen=True):
    """Its arguments are the first and the end index, the matrix, the indices and the output."""

    layout: Layout
    index: Type

    def emit(self, b: Builder, target: Target) -> None:
        layout, first, end = self.layout, b.integer(), b.integer()
        matrix, indices, output = b.pointer(U8), b.pointer(self.index), b.pointer(F32)
        with b.loop(first, end) as item:
            position = checked_position(b, indices + item, [b.index(layout.columns)])
            panel, column = matrix + position // layout.width * layout.panel_bytes, position % layout.width

            def block(start: Index, count: int) -> None:
                record = panel + start // layout.block * layout.record_bytes
                scale, zero = layout.scales(target, record, column, 1), layout.zeros(record, column, 1)

                def word(at: Index, length: int) -> None:
                    own = layout.words(record) + at // layout.word_codes * layout.width + column
                    words = own.broadcast(layout.word_codes)
                    codes = layout.field(words, b.constant(words.type, range(layout.word_codes)))
                    (output + item * layout.depth + start + at).store((codes - zero) * scale, length)

                in_pieces(b, count, layout.word_codes, word)

            in_pieces(b, layout.depth, layout.block, block)
