"""Each kernel's share of one core's peak arithmetic on the cpu backend, largest loss first.

    python benchmarks/peak.py MODEL... [--target avx2] [--top 10]

The peak is measured: it is the target's own inner loop, on operands that stay in the first-level cache. A layer counts
the multiply-accumulates of its definition, so Winograd's convolution and a folded product can pass 100%.
"""

import argparse
import ctypes
import timeit
from functools import partial
from pathlib import Path

import models
import numpy as np
from turns import take_turns

import armlite
from armlite_cpu.backend import CpuBackend, CpuOptions
from armlite_cpu.gemm.product_kernel import multiply_tile
from armlite_cpu.ir.kernel import Kernel
from armlite_cpu.native import jit
from armlite_cpu.scheduling.addresses import padded
from armlite_cpu.targets.dots import Dot

STEPS, REPEATS, VECTORS = 128, 500, 2


class InnerLoop(Kernel, frozen=True):
    dot: Dot

    def emit(self, b, target):
        dot = self.dot
        inputs, weights, sums = b.pointer(dot.source), b.pointer(dot.weight), b.pointer(dot.sums)
        rows = [inputs + row * STEPS * dot.group for row in range(dot.max_rows(VECTORS))]
        places = [[sums + (y * VECTORS + x) * dot.lanes for x in range(VECTORS)] for y in range(len(rows))]
        with b.loop(0, REPEATS):
            tile = multiply_tile(b, dot, [[p.load(dot.lanes) for p in row] for row in places], rows, weights, STEPS)
            for row, totals in zip(places, tile):
                for place, total in zip(row, totals):
                    place.store(total)


def peak(target, dot):
    """Multiply-accumulates a second."""
    kernels = jit.Names(target)
    kernels.add(InnerLoop(dot))
    (function,) = jit.load(kernels, target).values()
    buffers = [padded((1 << 15,), np.uint8) for _ in range(3)]
    record = (ctypes.c_int64 * 3)(*(buffer.ctypes.data for buffer in buffers))
    call = ctypes.CFUNCTYPE(ctypes.c_int)(function.address)
    seconds = min(timeit.repeat(lambda: call(record), number=1, repeat=500))
    return REPEATS * STEPS * dot.group * dot.max_rows(VECTORS) * VECTORS * dot.lanes / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--top", type=int, default=10, help="kernels to list for each model (10)")
    arguments = parser.parse_args()
    target = CpuBackend(CpuOptions(target=arguments.target), 1).target
    for path in arguments.models:
        network = armlite.load(path, models.shapes(path))
        model = armlite.optimize(network, ["cpu"], threads=1, options={"cpu": {"target": arguments.target}})
        quantised = any(tensor.info.quantization for layer in network.layers for tensor in layer.inputs)
        dot = target.byte_dot(2, True) if quantised else target.float_dot()
        peaks, profiles = take_turns([partial(peak, target, dot), partial(model.profile, runs=5)], rounds=8)
        best = max(peaks)
        events = [min(same, key=lambda event: event.fastest) for same in zip(*(each.events for each in profiles))]
        rate = sum(event.macs for event in events) / sum(event.fastest for event in events)
        print(f"{path.name}: {rate / 1e9:.1f} GMAC/s, {rate / best:.0%} of {target.name}'s peak of {best / 1e9:.1f}")
        for event in sorted(events, key=lambda event: event.macs / best - event.fastest)[: arguments.top]:
            lost, share = event.fastest - event.macs / best, event.macs / best / (event.fastest or 1)
            print(f"  {lost * 1e6:8.1f} µs lost {share:5.0%}  {event.type:40.40} {event.shape!s:20} {event.kernel:.60}")


if __name__ == "__main__":
    main()
