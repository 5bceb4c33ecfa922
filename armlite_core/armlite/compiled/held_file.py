"""A compiled file in memory: shared between processes, and safe from whoever writes over the file.

Writing over a mapped file would change the weights, or end the process with a bus error. So the file is mapped only
under a lease. Linux then makes a writer wait, and tells a thread here, which swaps the mapping for a private copy at
the same address. A file that cannot be leased is copied from the start, unless nothing can write to its file system.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import signal
import stat
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Self

import numpy as np

from armlite.compiled import container
from armlite.errors import require
from armlite.native.mapping import map_over, swap_in
from armlite.native.signals import HeldSignals

_SETOWN_EX, _OWNER_THREAD = 15, 0
_LOCAL = (
    b"ext2 ext3 ext4 f2fs btrfs xfs zfs bcachefs vfat exfat ntfs3 ubifs jffs2 squashfs erofs tmpfs ramfs rootfs overlay"
).split()
"""File systems that no other machine writes to."""
_NOTICE = signal.SIGURG
"""Unlike SIGIO, it does no harm if it reaches a thread that does not expect it."""


class HeldFile(mmap.mmap):
    """The checked bytes of a compiled file. They last for as long as any array is a view of them."""

    header: container.Header
    descriptor: int | None
    """For as long as the memory is the file's own."""
    holds_code: bool
    """Whether code runs straight from the file. That cannot be swapped for a copy."""
    on_loss: Callable[[], None]
    """Called if the bytes cannot be kept. It must see to it that nothing uses them any more."""
    _stamp: tuple[int, ...]
    _closer: weakref.finalize[[int], HeldFile]

    @classmethod
    def open(cls, title: str) -> Self:
        with HeldSignals():  # Ctrl-C must wait until the descriptor has an owner
            self = cls._owning(title)
        descriptor, header = self.descriptor, self.header
        assert descriptor is not None
        with _WATCH.lock:
            is_local, is_read_only = _file_system(descriptor)
            if is_local and (is_read_only or _WATCH.lease(self)):
                map_over(self._address, len(self), descriptor)
                checksum = container.checksum_of_file(descriptor)
            else:
                checksum = self._copy()
        container.require_readable(header, checksum, title)
        return self

    @classmethod
    def _owning(cls, title: str) -> Self:
        descriptor = os.open(title, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
        try:
            status = os.fstat(descriptor)
            require(stat.S_ISREG(status.st_mode), f"{title!r} is not a file; name one that armlite.compile has written")
            header = container.checked_header(os.pread(descriptor, container.LAYOUT.size, 0), status.st_size, title)
            self = cls(-1, status.st_size, mmap.MAP_PRIVATE, mmap.PROT_READ)
            self.header, self.holds_code, self.on_loss, self._stamp = header, False, lambda: None, _stamp(descriptor)
            self._own(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return self

    def give_way(self) -> None:
        """Let a writer have the file."""
        if self.holds_code:
            self.on_loss()
        with contextlib.suppress(OSError):
            self._copy()
        if self.descriptor is not None:
            self.on_loss()
            self._let_go()

    def check_lease(self) -> None:
        assert self.descriptor is not None
        with contextlib.suppress(OSError):
            if _stamp(self.descriptor)[:2] == self._stamp[:2]:
                is_wanted = fcntl.fcntl(self.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK
                return self.give_way() if is_wanted else None
        # The program has closed the descriptor, as daemons do. The lease lasts for as long as the mapping.
        self._closer.detach()
        self.descriptor = None
        _WATCH.release(self)
        with contextlib.suppress(OSError):
            if swap_in(self._address, len(self), self._fill_from_memory) and not self.holds_code:
                return None
        return self.on_loss()

    def _fill_from_memory(self, copy: memoryview) -> bool:
        copy[:] = memoryview(self)
        return True

    def reopen(self) -> None:
        """For a forked child, which must neither rely on its parent's lease nor keep that alive."""
        with contextlib.suppress(OSError):
            own = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY)
            self._closer()
            self._own(own)
            if _WATCH.lease(self) and _stamp(own) == self._stamp:
                return map_over(self._address, len(self), own)
        return self.give_way()

    @property
    def _address(self) -> int:
        return np.frombuffer(self, np.uint8).ctypes.data

    def _own(self, descriptor: int) -> None:
        self.descriptor, self._closer = descriptor, weakref.finalize(self, os.close, descriptor)
        self._closer.atexit = False

    def _copy(self) -> int:
        """Gives the checksum of the copy. Only a sound one takes the place of what is there."""
        checksum = 0

        def fill(copy: memoryview) -> bool:
            nonlocal checksum
            assert self.descriptor is not None
            done = 0
            while done < len(copy) and (count := os.preadv(self.descriptor, [copy[done:]], done)):
                done += count
            return (checksum := container.checksum_of_memory(copy)) == self.header.checksum

        if swap_in(self._address, len(self), fill):
            self._let_go()
        return checksum

    def _let_go(self) -> None:
        _WATCH.release(self)
        self.descriptor = None
        self._closer()


class _Watch:
    """The leased files, and the thread that waits for news of them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._files: weakref.WeakValueDictionary[int, HeldFile] = weakref.WeakValueDictionary()
        self._thread: int | None = None
        os.register_at_fork(before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child)

    def lease(self, file: HeldFile) -> bool:
        assert file.descriptor is not None
        try:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="armlite files", daemon=True)
                thread.start()
                self._thread = thread.native_id
            fcntl.fcntl(file.descriptor, fcntl.F_SETSIG, _NOTICE)
            fcntl.fcntl(file.descriptor, _SETOWN_EX, struct.pack("ii", _OWNER_THREAD, self._thread))
            self._files[id(file)] = file
            fcntl.fcntl(file.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except (OSError, RuntimeError):  # another user's file, one that is open for writing, or no thread to be had
            self._files.pop(id(file), None)
            return False
        return True

    def release(self, file: HeldFile) -> None:
        if self._files.pop(id(file), None) is not None and file.descriptor is not None:
            with contextlib.suppress(OSError):  # the writer has waited too long, and Linux has ended the lease
                fcntl.fcntl(file.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [_NOTICE])
        while True:
            self._give_way()
            signal.sigwait([_NOTICE])

    def _give_way(self) -> None:
        with self.lock:
            for file in list(self._files.values()):
                file.check_lease()

    def _before_fork(self) -> None:
        self.lock.acquire()

    def _in_parent(self) -> None:
        self.lock.release()

    def _in_child(self) -> None:
        files = list(self._files.values())
        self.lock, self._thread = threading.RLock(), None
        self._files.clear()
        with self.lock:
            for file in files:
                file.reopen()


def _stamp(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _file_system(descriptor: int) -> tuple[bool, bool]:
    """Whether it is local, and whether it is itself read-only. A read-only mount may be written through another."""
    with (
        contextlib.suppress(OSError, StopIteration),
        open(f"/proc/self/fdinfo/{descriptor}", "rb") as facts,
        open("/proc/self/mountinfo", "rb") as mounts,
    ):
        mount = next(line.split()[1] for line in facts if line.startswith(b"mnt_id:"))
        kind, *_, options = next(line for line in mounts if line.startswith(mount + b" ")).split(b" - ")[1].split()
        return kind in _LOCAL, options.split(b",")[0] == b"ro" and kind != b"overlay"
    return False, False


_WATCH = _Watch()
