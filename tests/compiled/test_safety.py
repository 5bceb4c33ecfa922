"""Files that are damaged, foreign or written over, and machines that allow little."""

import fcntl
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import armlite
from armlite import ArmliteError
from armlite.compiled import container, held_file
from armlite.native import host
from support import nets
from support.onnx.models import reals

X = reals(1, 16, 16, 16)


@pytest.fixture
def path(write):
    return write(nets.convolutions())


@pytest.fixture(scope="module")
def wanted():
    return armlite.optimize(nets.convolutions(), threads=1).run(X)["y"]


def is_mapped(path):
    with open("/proc/self/maps") as maps:
        return str(path) in maps.read()


def test_any_damaged_byte_is_noticed(path):
    sound = path.read_bytes()
    for place in [*range(70), *range(70, len(sound), len(sound) // 150), len(sound) - 1]:
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << place % 8]) + sound[place + 1 :])
        with pytest.raises(ArmliteError, match="damaged"):
            armlite.load_compiled(path)


def test_a_file_of_another_length_is_refused(path):
    sound = path.read_bytes()
    for data in (
        *(sound[:length] for length in (0, 5, 12, 63, 64, 5000, -1)),
        sound + b"\0",
        sound.replace(b"\r\n", b"\n"),
    ):
        path.write_bytes(data)
        with pytest.raises(ArmliteError, match="damaged"):
            armlite.load_compiled(path)


def test_a_newer_format_asks_for_an_upgrade(write, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(container, "VERSION", container.VERSION + 1)
        path = write(nets.doubler((2, 3)))
    with pytest.raises(ArmliteError, match="upgrade armlite"):
        armlite.load_compiled(path)


def test_another_architecture_and_a_missing_feature_are_named(write, monkeypatch):
    own, other = ("x86-64-v3", "cortex-a76")[:: 1 if host.machine() == "x86_64" else -1]
    with pytest.raises(ArmliteError, match=f"compiled for {other} .* and this is a 64-bit Python"):
        armlite.load_compiled(write(nets.doubler((2, 3)), cpu=other))
    monkeypatch.setattr(host, "features", lambda _: frozenset())
    with pytest.raises(ArmliteError, match=r"this CPU lacks (avx2|dotprod)"):
        armlite.load_compiled(write(nets.doubler((2, 3)), cpu=own))


def test_what_is_no_compiled_file_is_explained(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    sources = {tmp_path: "not a file", tmp_path / "pipe": "not a file", tmp_path / "absent": "No such file"}
    sources |= {
        __file__: "not a compiled file",
        "hf://owner/repository/x.armlite": "never fetched",
        b"": "takes the path",
    }
    for source, cause in sources.items():
        with pytest.raises(ArmliteError, match=cause):
            armlite.load_compiled(source)


def test_load_never_runs_one(path):
    for source in (path.read_bytes(), path, path.with_suffix(".tflite")):
        path.with_suffix(".tflite").write_bytes(path.read_bytes())
        with pytest.raises(ArmliteError, match="holds machine code"):
            armlite.load(source)


@pytest.mark.parametrize(
    "change", ["printf x > $0", "head -c 9999 /dev/zero 1<> $0", "rm $0", "echo > $0.new; mv $0.new $0"]
)
def test_changing_the_file_harms_no_run(path, wanted, change):
    model, answers, done = armlite.load_compiled(path, 1), [], threading.Event()
    assert is_mapped(path)

    def keep_running():
        while not done.is_set():
            answers.append(np.array_equal(model.run(X)["y"], wanted))

    (runner := threading.Thread(target=keep_running)).start()
    try:
        subprocess.run(["sh", "-c", change, path], check=True, timeout=30)
    finally:
        done.set()
        runner.join()
    assert all(answers) and np.array_equal(model.run(X)["y"], wanted)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("parent_closes", [False, True])
def test_nor_one_in_a_forked_child(path, wanted, parent_closes):
    model, (hear, say), (hear_back, say_back) = armlite.load_compiled(path, 1), os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            os.write(say_back, b".")
            os.read(hear, 1)
            os._exit(int(not np.array_equal(model.run(X)["y"], wanted)))
        finally:
            os._exit(2)
    os.read(hear_back, 1)
    if parent_closes:
        model.close()
    start = time.monotonic()
    path.write_bytes(b"gone")
    os.write(say, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert time.monotonic() - start < 40, "a lease that nobody watched held the writer up until Linux ended it"
    for end in (hear, say, hear_back, say_back):
        os.close(end)


def test_a_file_that_cannot_be_leased_is_copied(path, wanted):
    with open(path, "r+b") as writer:
        model = armlite.load_compiled(path, 1)
        assert not is_mapped(path)
        writer.truncate(0)
    assert np.array_equal(model.run(X)["y"], wanted)


def test_a_file_that_changed_before_it_was_copied_is_not_run(path):
    model = armlite.load_compiled(path, 1)
    (file,) = (
        each for each in held_file._WATCH._files.values() if os.fstat(each.descriptor).st_ino == path.stat().st_ino
    )
    with held_file._WATCH.lock:
        fcntl.fcntl(file.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # as Linux does to a process that is stopped
        path.write_bytes(b"gone")
    held_file._WATCH._give_way()
    with pytest.raises(ArmliteError, match="written over"):
        model.run(X)


BARE = """
    import sys
    import numpy
    before = set(sys.modules)
    import armlite
    {prepare}
    model = armlite.load_compiled(sys.argv[1], 2)
    print(model.run(numpy.ones((1, 16, 16, 16), "float32"))["y"].sum())
    foreign = {{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names
    assert foreign <= {{"armlite", "numpy"}}, foreign
    {finish}
"""
DENIED = "import ctypes; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) and sys.exit(77)"  # PR_SET_MDWE
NO_FILES = "import os, tempfile; del os.memfd_create; tempfile.tempdir = '/proc'"
DAEMON = "import os; os.closerange(3, 99); open(sys.argv[1], 'w').close(); model.run(model.sample_inputs())"
OVERWRITE = "open(sys.argv[1], 'w').close(); assert 'closed' in repr(model)"


@pytest.mark.parametrize(
    ("prepare", "finish"),
    [("", ""), ("", DAEMON), (DENIED, ""), (f"{DENIED}; {NO_FILES}", OVERWRITE)],
    ids=["plain", "daemon", "mdwe", "no files"],
)
def test_it_needs_only_numpy_no_home_and_no_executable_memory(path, prepare, finish):
    script = textwrap.dedent(BARE).format(prepare=prepare, finish=finish)
    environment = os.environ | {"HOME": "/proc/none", "ARMLITE_CACHE_DIR": "/proc/none"}
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, env=environment)
    if done.returncode == 77:
        pytest.skip("this kernel is too old to deny it")
    assert done.returncode == 0, done.stderr
    wanted = armlite.optimize(nets.convolutions(), "ref").run(np.ones_like(X))["y"].sum()
    assert float(done.stdout) == pytest.approx(wanted, rel=1e-4)


def test_only_a_plan_that_is_needed_must_fit_the_memory_limit(write, monkeypatch):
    network = armlite.Network()
    network.output(network.tanh(network.input("x", (None, None))), "y")
    path, large = write(network, shapes=[{"x": (2, 3)}, {"x": (1000, 1000)}]), np.zeros((1000, 1000), "f4")
    monkeypatch.setattr(armlite.limits, "memory_bytes", 1 << 20)
    model = armlite.load_compiled(path)
    assert model.run(large[:2, :3])["y"].shape == (2, 3) and model.run(large[:5, :5])["y"].shape == (5, 5)
    with pytest.raises(ArmliteError, match=r"limits\.memory_bytes"):
        model.run(large)
    monkeypatch.undo()
    assert model.run(large)["y"].shape == large.shape


def test_ctrl_c_while_a_file_is_opened_leaves_no_descriptor(path, monkeypatch):
    def interrupted(*arguments, real=os.open):
        descriptor = real(*arguments)
        signal.raise_signal(signal.SIGINT)
        return descriptor

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "open", interrupted)
        held_file.HeldFile.open(str(path))
    signal.signal(signal.SIGINT, before)
    gc.collect()
    assert str(path) not in {os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")}
