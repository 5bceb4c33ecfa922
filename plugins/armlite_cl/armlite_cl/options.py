"""What `options={"cl": {...}}` may hold."""

from __future__ import annotations

from typing import Literal

from armlite.backends import Options


class ClOptions(Options):
    device: str | int | None = None
    """Part of a device's name, or its number in `armlite backends`. Left out: ARMLITE_CL_DEVICE, else the best GPU."""
    precision: Literal["fp32", "fp16"] = "fp32"
    """"fp16" keeps float weights and intermediate tensors in half the bytes. Sums stay float32."""
    kernels: Literal["auto", "direct", "tiled"] = "auto"
    """The family of convolution kernels: "direct" suits phone-class GPUs, and "tiled" large ones."""
    tune: bool = False
    """Time the variants of each kernel on the device and keep the fastest."""
