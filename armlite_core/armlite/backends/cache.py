"""A disk cache for compiled code. Whatever goes wrong with it costs a recompile and nothing more."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import threading
import warnings
from pathlib import Path

from armlite.errors import ArmliteWarning
from armlite.execution.memory import HOST
from armlite.tensor import Array

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32
_warned_of: set[Path] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("ARMLITE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    try:
        return platformdirs.user_cache_path("armlite")
    except RuntimeError:  # a user without a home, as in many containers: nothing can be written under this path
        return Path(os.devnull)


class DiskCache:
    """Bytes by key, in a folder of the user's own. The key must hold everything that the bytes depend on."""

    def __init__(self, name: str, max_bytes: int = MAX_BYTES) -> None:
        self.folder, self.max_bytes = cache_folder() / name, max_bytes
        self._written_since_trim = max_bytes

    def get(self, key: str) -> bytes | None:
        payload = self.get_array(key)
        return None if payload is None else payload.tobytes()

    def get_array(self, key: str) -> Array | None:
        """The bytes as a host buffer: aligned, and with slack."""
        path = self._path(key)
        try:
            if not (self._trusts(self.folder, self.folder.stat()) and self._trusts(path, status := path.lstat())):
                return None
            if not stat.S_ISREG(status.st_mode) or status.st_size < _DIGEST_BYTES:
                return None
            with open(path, "rb") as file:
                checksum, payload = file.read(_DIGEST_BYTES), HOST.empty(status.st_size - _DIGEST_BYTES)
                file.readinto(payload.data)
        except (OSError, MemoryError):
            return None
        if checksum != _checksum(path.name, payload.data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # trimming goes by last use
        return payload

    def can_put(self) -> bool:
        """Whether it is worth making bytes only to put them."""
        try:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            return self._trusts(self.folder, self.folder.stat()) and os.access(self.folder, os.W_OK)
        except OSError:
            return False

    def put(self, key: str, payload: bytes) -> None:
        if not self.can_put():
            return
        path = self._path(key)
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines([_checksum(path.name, payload), payload])
            os.replace(partial, path)
            self._written_since_trim += len(payload)
            if self._written_since_trim >= self.max_bytes // 16:
                self._trim()
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _trusts(self, path: Path, status: os.stat_result) -> bool:
        """Entries are executed, so nobody else may have been able to write them."""
        if not hasattr(os, "getuid"):
            return True
        if status.st_uid != os.getuid():
            problem = "belongs to another user"
        elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            problem = "can be written to by other users"
        else:
            return True
        if self.folder.parent not in _warned_of:
            _warned_of.add(self.folder.parent)
            remedy = "delete it, or set ARMLITE_CACHE_DIR to a folder of your own"
            warnings.warn(f"the cache is ignored, as {str(path)!r} {problem}; {remedy}", ArmliteWarning, stacklevel=1)
        return False

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()

    def _trim(self) -> None:
        self._written_since_trim = 0
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        room = self.max_bytes - self.max_bytes // 16
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _checksum(name: str, payload: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(payload)
    return digest.digest()
