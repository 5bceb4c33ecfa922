"""Tensors on the device, the copies to and from the host, and the arrays and queues that are shared with the user."""

from armlite_cl.memory.buffers import Allocation, Arena, Image, View, driver, upload
from armlite_cl.memory.copies import DeviceMemory

__all__ = ["Allocation", "Arena", "DeviceMemory", "Image", "View", "driver", "upload"]
