"""Files that are compiled here, and run on an emulated board that has only NumPy and core."""

import subprocess

import numpy as np
import pytest

import armlite
from armlite.compiled.container import VERSION
from support import compiled, emulator

BOARDS = {"cortex-a53": "raspberry-pi-3", "cortex-a76": "cortex-a76", "max,sme=off": "neoverse-v1"}

ON_THE_BOARD = """
import importlib.util, sys
import numpy as np
import armlite
from support import compiled

assert not any(map(importlib.util.find_spec, ("llvmlite", "pydantic", "pluggy", "armlite_cpu")))
folder, *kept = sys.argv[1:]
model = armlite.load_compiled(f"{folder}/all.armlite", threads=2)
np.savez(f"{folder}/answers.npz", *model.run(np.load(f"{folder}/x.npy")).values())
print(model.cpu, *{compiled.check(path, 2) for path in kept})
try:
    armlite.load_compiled(f"{folder}/newest.armlite").run(np.zeros((1, 49, 10, 1), np.int8))
except armlite.ArmliteError as error:
    print(error)
"""


@pytest.mark.parametrize("core", BOARDS)
def test_a_file_from_this_machine_gives_the_same_bytes_on_the_board(aarch64, models, tmp_path, core):
    network = armlite.load(models / "kws_dscnn_int8.tflite", {"input_1": (6, 49, 10, 1)})
    network.output(next(layer for layer in network.layers if layer.type == "Pool2d").inputs[0], "features")
    armlite.compile(network, tmp_path / "all.armlite", cpu=list(BOARDS.values()))
    armlite.compile(armlite.load(models / "kws_dscnn_int8.tflite"), tmp_path / "newest.armlite", cpu="neoverse-v1")
    here = armlite.optimize(network, "cpu")
    np.save(tmp_path / "x.npy", x := here.sample_inputs()["input_1"])
    for package in aarch64.site.glob("numpy*"):
        (tmp_path / package.name).symlink_to(package)
    python = aarch64.command(core, path=[emulator.REPOSITORY / "armlite_core", emulator.REPOSITORY, tmp_path])
    kept = [compiled.FOLDER / f"{version}-aarch64.armlite" for version in range(1, VERSION + 1)]
    done = subprocess.run([*python, "-c", ON_THE_BOARD, tmp_path, *kept], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[:2] == [BOARDS[core], "cortex-a53" if core == "cortex-a53" else "cortex-a76"]
    assert ("this CPU lacks" in done.stdout) == (BOARDS[core] != "neoverse-v1")
    for there, wanted in zip(np.load(tmp_path / "answers.npz").values(), here.run(x).values(), strict=True):
        np.testing.assert_array_equal(there, wanted, strict=True)
