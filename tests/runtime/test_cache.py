"""Whatever happens to the disk cache costs a recompile at most."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import armlite
from armlite.backends import DiskCache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return DiskCache("code")


def python(code, *arguments):
    start = "import os, sys\nfrom armlite.backends import DiskCache\ncache = DiskCache('code')\n"
    return subprocess.Popen([sys.executable, "-c", start + code, *map(str, arguments)])


def test_entries_are_kept_by_key_and_private(cache):
    before = os.umask(0)
    try:
        cache.put("a", b"one")
        cache.put("b\udc80", b"")
    finally:
        os.umask(before)
    assert [DiskCache("code").get(key) for key in ("a", "b\udc80", "c")] == [b"one", b"", None]
    for path in (cache.folder.parent, cache.folder, *cache.folder.iterdir()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!", lambda b: b + b"\0"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, damage):
    cache.put("a", b"machine code")
    (path,) = cache.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("a") is None
    cache.put("a", b"again")
    assert cache.get("a") == b"again"


def test_an_entry_under_another_key_is_a_miss(cache):
    cache.put("a", b"one")
    (first,) = cache.folder.iterdir()
    cache.put("b", b"two")
    (second,) = set(cache.folder.iterdir()) - {first}
    first.replace(second)
    assert cache.get("b") is None


@pytest.mark.parametrize("exposed", ["folder", "entry", "owner"])
def test_what_others_could_have_written_is_not_trusted(cache, monkeypatch, exposed):
    cache.put("a", b"one")
    if exposed == "owner":
        other = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other)
    else:
        (cache.folder if exposed == "folder" else next(cache.folder.iterdir())).chmod(0o777)
    cause = "belongs to another user" if exposed == "owner" else "can be written to by other users"
    with pytest.warns(armlite.ArmliteWarning, match=f"cache is ignored.*code.*{cause}; delete it") as heard:
        assert [cache.get("a"), DiskCache("code").get("a")] == [None, None]
        cache.put("b", b"two")
        DiskCache("more code").put("a", b"one")
    assert len(heard) == 1


def test_kernels_are_compiled_again_after_a_change_to_what_they_take_from_core(cache, tmp_path):
    shutil.copytree(Path(armlite.__file__).parent, tmp_path / "armlite")
    code = """
import armlite
network = armlite.Network()
network.output(network.softmax(network.input("x", (1, 8))))
armlite.optimize(network, "cpu", 1)
"""

    def entries():
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
        return len(list((cache.folder.parent / "cpu").iterdir()))

    first = entries()
    assert entries() == first > 0
    with open(tmp_path / "armlite/layers/numerics.py", "a") as source:
        source.write("NEW_CONSTANT = 1\n")
    assert entries() == 2 * first


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_disk_that_refuses_writes_still_serves_reads(cache, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    cache.put("a", b"one")
    with monkeypatch.context() as patch:
        for name in ("open", "utime", "mkdir", "unlink", "replace"):
            patch.setattr(os, name, refuse)
        cache.put("b", b"two")
        assert (cache.get("a"), cache.get("b")) == (b"one", None)


def test_a_file_in_place_of_the_folder_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("ARMLITE_CACHE_DIR", str(tmp_path / "file"))
    DiskCache("code").put("a", b"one")
    assert DiskCache("code").get("a") is None
    assert (tmp_path / "file").read_text() == "mine"


def test_a_user_without_a_home_has_no_cache(monkeypatch):
    def homeless(_):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("ARMLITE_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_path", homeless)
    DiskCache("code").put("a", b"one")
    assert DiskCache("code").get("a") is None


def test_a_disk_that_fills_up_keeps_the_old_entry_and_no_stump(cache):
    cache.put("a", b"old")
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
    assert python(limit + "cache.put('a', bytes(100_000))").wait() == 0
    assert cache.get("a") == b"old"
    assert len(list(cache.folder.iterdir())) == 1


def test_a_killed_writer_keeps_the_old_entry(cache):
    cache.put("a", b"old")
    assert python("os.replace = lambda *_: os.kill(os.getpid(), 9)\ncache.put('a', b'new')").wait() == -9
    assert cache.get("a") == b"old"
    cache.put("a", b"newer")
    assert cache.get("a") == b"newer"


def test_eight_processes_never_read_a_torn_entry(cache):
    code = """
for _ in range(7):
    if not os.fork():
        break
mine = bytes([os.getpid() % 256]) * 50_000
for turn in range(40):
    cache.put(str(turn % 3), mine)
    found = cache.get(str(turn % 3))
    assert len(found) == 50_000 and found.count(found[0]) == 50_000
try:
    while True:
        assert os.wait()[1] == 0
except ChildProcessError:
    pass
"""
    assert python(code).wait() == 0
    assert len(list(cache.folder.iterdir())) == 3


def test_the_size_is_bounded_and_what_is_used_stays(cache):
    small = DiskCache("code", max_bytes=20_000)
    small.put("favourite", bytes(1000))
    for index in range(100):
        for path in small.folder.iterdir():  # a file system's clock is too coarse to order these
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert small.get("favourite")
        small.put(str(index), bytes(1000))
        assert sum(path.stat().st_size for path in small.folder.iterdir()) <= 20_000
    assert small.get("99") and not small.get("0")
