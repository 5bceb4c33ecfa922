import os

import pytest

import armlite
from armlite_cl.plugin import ClBackend

# PoCL would otherwise compile every kernel a second time at its first launch.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


@pytest.fixture(autouse=True, scope="session")
def device(missing):
    """The tests run on the default device: a GPU if there is one, else PoCL."""
    from armlite_cl.device import open_device

    try:
        ClBackend.devices()
    except armlite.ArmliteError as reason:
        missing(str(reason))
    return open_device(None)
