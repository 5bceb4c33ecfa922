"""Starting the drivers for a user whose home folder cannot be written to, as is usual on a board."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

from armlite_cl.device import device_names

_POCL_CACHE = "POCL_CACHE_DIR"


@functools.cache
def start_drivers() -> None:
    """PoCL builds in its cache folder, and lists no device if it cannot make that. So it is lent a temporary one."""
    home = os.environ.get("HOME")
    caches = os.environ.get("XDG_CACHE_HOME") or (os.path.join(home, ".cache") if home else os.devnull)
    if _POCL_CACHE in os.environ or _can_make(Path(caches, "pocl", "kcache").absolute()):
        return
    with contextlib.suppress(OSError):
        folder = os.environ[_POCL_CACHE] = tempfile.mkdtemp(prefix="armlite-cl-")
        atexit.register(_remove, folder, os.getpid())
        try:
            device_names()
        finally:
            os.environ.pop(_POCL_CACHE, None)


def _can_make(folder: Path) -> bool:
    try:
        os.rmdir(tempfile.mkdtemp(dir=next(filter(os.path.exists, (folder, *folder.parents)))))
    except OSError:
        return False
    return True


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)
