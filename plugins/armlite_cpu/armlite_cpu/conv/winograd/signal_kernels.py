"""The kernels that take tiles of a float signal to Winograd's products, and back.

They have the arguments, the layout and the status of those for pictures. A tile's pixels are a dilation apart.
"""

from __future__ import annotations

from collections.abc import Sequence

from armlite.layers import Window
from armlite_cpu.conv.winograd.kernels import WinogradInput, WinogradOutput
from armlite_cpu.conv.winograd.scheme import Scheme
from armlite_cpu.fusion.formula import FormulaCode, Place
from armlite_cpu.ir.builder import Builder
from armlite_cpu.ir.values import Pointer, Value
from armlite_cpu.targets.base import Target


def _locate(b: Builder, scheme: Scheme, window: Window, tile: Value) -> list[Value]:
    """The signal that a tile is in, and its first output."""
    signal, within = b.unravel(tile, scheme.tiles(window)[1:])
    stretch, phase = b.unravel(within, window.dilations[1:])
    return [signal, stretch * (scheme.size * window.dilations[1]) + phase]


class SignalInput(WinogradInput, frozen=True):
    def emit(self, b: Builder, target: Target) -> None:
        scheme, window, channels = self.scheme, self.window, self.channels
        first, end, last = b.integer(), b.integer(), b.integer()
        source, padding, output = b.pointer(self.source), b.pointer(self.source), b.pointer(self.type)
        lanes = target.vector_bytes // self.type.itemsize
        length, dilation = window.input[1], window.dilations[1]
        with b.loop(first, end) as tile, b.loop(0, scheme.pieces) as piece:
            signal, x = _locate(b, scheme, window, tile.min(last))
            left = x + piece * (scheme.taps * dilation) - window.pads[1][0]
            start = source + (signal * length + left) * self.source_pitch
            steps = range(0, scheme.span * dilation, dilation)
            pixels = [(start + step * self.source_pitch).where((left + step).within(length), padding) for step in steps]
            results = output + ((tile - first) * (scheme.span * self.pitch) + piece * channels)
            with b.loop(0, channels, lanes) as channel:
                own = results + channel
                values = [(pixel + channel).load(lanes).to(self.type) for pixel in pixels]
                for position, value in enumerate(scheme.spread(values)):
                    (own + position * self.pitch).store(value)


class SignalOutput(WinogradOutput, frozen=True):
    def _sums(self, products: Pointer, lanes: int) -> list[list[Value]]:
        return [self.scheme.collect([(products + x * self.pitch).load(lanes) for x in range(self.scheme.span)])]

    def _position(self, b: Builder, tile: Value) -> list[Value]:
        return _locate(b, self.scheme, self.window, tile)

    def _store(
        self, b: Builder, code: FormulaCode, tile: Sequence[Value], channel: Value, count: int, sums: list[list[Value]]
    ) -> None:
        (signal, x), length, dilation = tile, self.window.output[1], self.window.dilations[1]
        origin, left_over = [signal * length + x, channel], length - x
        for index, total in enumerate(sums[0]):
            with b.when(left_over > index * dilation):
                code.store(origin, [Place((index * dilation, 0), count, total)])
