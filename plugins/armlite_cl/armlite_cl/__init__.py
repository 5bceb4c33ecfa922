from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl


def command_queue(device: str | int | None = None) -> cl.CommandQueue:
    """The one queue for arrays and kernels of your own, in the context that models on that device use."""
    from armlite_cl.device import open_device
    from armlite_cl.memory.queues import shared_queue
    from armlite_cl.startup import start_drivers

    start_drivers()
    return shared_queue(open_device(device))
