"""What `options={"cl": {...}}` may hold."""

from __future__ import annotations

from typing import Any, Literal

from armlite.backends import PlainOptions


class ClOptions(PlainOptions):
    device: str | int | None = None
    """Part of a device's name, or its number in `armlite backends`. Left out: ARMLITE_CL_DEVICE, else the best GPU."""
    precision: Literal["fp32", "fp16"] = "fp32"
    """"fp16" keeps float weights and intermediate tensors in half the bytes, and multiplies in half where it can."""
    kernels: Literal["auto", "direct", "tiled"] = "auto"
    """The family of convolution kernels: "direct" suits phone-class GPUs, and "tiled" large ones."""
    tune: bool = False
    """Time the variants of each kernel on the device and keep the fastest."""
    queue: Any = None
    """A `pyopencl.CommandQueue` for all of the model's work. Its device and context take the place of `device`."""
    command_buffers: bool | None = None
    """Replay recorded kernels, if the device can. Left out: on a GPU, unless the tuner finds it slower."""
    relay: bool = True
    """Run each stretch of small kernels in one launch, if the device can. Without it the first build is shorter."""
