"""The compiled files that are kept from each version of the format, and what they must answer.

`python -m support.compiled` writes those of the current version. Never write one again once it has been released.
"""

from pathlib import Path

import numpy as np

import armlite
from armlite import ArmliteError

FOLDER = Path(__file__).resolve().parents[1] / "tests/compiled/files"
CPUS = {"x86_64": ["x86-64", "x86-64-v3"], "aarch64": ["cortex-a53", "cortex-a76"]}
WEIGHTS = (np.arange(16 * 32).reshape(16, 32) * 37 % 255 - 127).astype(np.int8)
TABLE = np.float32([0.5, 1.5, 2.5])


def network():
    """It has some of everything that the format holds."""
    net, layers = armlite.Network(), armlite.layers
    net.metadata = {"author": "armlite", "words": "größe\n大小"}
    rows = net.input("rows", (None, 32), "int8", armlite.Quantization(0.5, 3))
    weights = net.constant(WEIGHTS, armlite.Quantization(2.0**-6))
    net.output(net.fully_connected(rows, weights, output=armlite.Quantization(4, -2)), "product")
    picks = net.input("picks", (None,), "int32")
    picked = net.apply(layers.Gather(), net.constant(TABLE), picks, name="lookup")
    net.output(net.apply(layers.NonZero(), picks), "places")
    net.output(net.concat([net.input("history", (None,)), picked], 0), "longer")
    net.output(net.mul(net.outputs["longer"], 2), "doubled")
    net.output(net.apply(layers.Unary(op="sin"), picked), "sines")
    count = net.state("count", np.float32([10]))
    net.update(count, net.add(count, 1))
    net.output(count, "runs")
    return net


def write(folder, version):
    for machine, cpus in CPUS.items():
        extras = {"carry": {"longer": "history"}, "attachments": {"note": b"kept"}}
        armlite.compile(network(), folder / f"{version}-{machine}.armlite", cpu=cpus, **extras)


def check(path, threads):
    """It needs NumPy alone, so that it can run on an emulated board."""
    model = armlite.load_compiled(path, threads)
    assert model.metadata == {"author": "armlite", "words": "größe\n大小"}
    assert model.attachments["note"].tobytes() == b"kept"
    assert model.inputs["rows"] == armlite.TensorInfo((None, 32), "int8", armlite.Quantization(0.5, 3))
    assert list(model.outputs) == ["product", "places", "doubled", "sines", "runs"]
    history = []
    for turn, (count, picks) in enumerate([(1, [2, 0, 1]), (3000, [0]), (0, []), (7, [1, 1])]):
        rows = (np.arange(count * 32).reshape(count, 32) * 11 % 256 - 128).astype(np.int8)
        results = model.run(rows, np.int32(picks))
        sums = (rows.astype(int) - 3) @ WEIGHTS.T.astype(int)
        history += TABLE[picks].tolist()
        assert np.array_equal(results["product"], np.clip(np.rint(sums / 512) - 2, -128, 127))
        assert results["places"].ravel().tolist() == np.flatnonzero(picks).tolist()
        assert results["doubled"].tolist() == [2 * each for each in history]
        assert np.allclose(results["sines"], np.sin(TABLE[picks]))
        assert results["runs"].tolist() == [10 + turn]
    problem = ""
    try:
        model.run(rows, np.int32([3]))
    except ArmliteError as error:
        problem = str(error)
    assert "'lookup'" in problem
    model.reset_state()
    assert model.run(rows, np.int32([1]))["doubled"].tolist() == [3]
    return model.cpu


if __name__ == "__main__":
    from armlite.compiled.container import VERSION

    write(FOLDER, VERSION)
