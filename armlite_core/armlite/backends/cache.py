"""A disk cache for compiled code. Whatever goes wrong with it costs a recompile and nothing more."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import threading
from pathlib import Path

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32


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
        path = self._path(key)
        try:
            if not _is_private(self.folder.stat()) or not _is_private(path.lstat()) or not path.is_file():
                return None
            stored = path.read_bytes()
        except OSError:
            return None
        payload = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _checksum(path.name, payload):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # trimming goes by last use
        return payload

    def put(self, key: str, payload: bytes) -> None:
        path = self._path(key)
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
        try:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            if not _is_private(self.folder.stat()):
                return
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(_checksum(path.name, payload) + payload)
            os.replace(partial, path)
            self._written_since_trim += len(payload)
            if self._written_since_trim >= self.max_bytes // 16:
                self._trim()
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()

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


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries are executed, so nobody else may have been able to write them."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
