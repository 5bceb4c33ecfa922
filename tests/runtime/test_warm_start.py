"""What a process need not import once its kernels are in the cache."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
import numpy as np, armlite

model = armlite.optimize(armlite.load(sys.argv[1]), threads=1, fallback=False)
model.run({name: np.zeros([size or 1 for size in info.shape], info.dtype) for name, info in model.inputs.items()})
print(*sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM links the kernels")
@pytest.mark.parametrize("name", ["kws_dscnn_int8.tflite", "fastestdet_f32.onnx"])
def test_a_warm_start_does_not_import_llvm(name, models, tmp_path):
    def imported():
        command = [sys.executable, "-c", SCRIPT, str(models / name)]
        output = subprocess.check_output(command, text=True, env=os.environ | {"ARMLITE_CACHE_DIR": str(tmp_path)})
        return {"llvmlite"} & set(output.split())

    assert imported() == {"llvmlite"}
    assert not imported()
