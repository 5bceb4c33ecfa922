"""What the tests have done on an Arm core. Run as a script, it serves pickled calls of these functions."""

import ctypes
import pickle
import sys
import traceback

import armlite
from armlite.backends import MappedImage
from armlite.testing import assert_matches_reference, check_backend


def device(options):
    from armlite_neon.plugin import NeonBackend, NeonOptions

    return NeonBackend(NeonOptions(**options), 1).device


def conform(backend, **settings):
    report = check_backend(backend, **settings)
    return report.ok, str(report)


def match(network, inputs=None, **settings):
    assert_matches_reference(network, "neon", inputs, **settings)


def infer(source, inputs, **settings):
    """The outputs, and the backends that had a part in them."""
    model = armlite.optimize(armlite.load(source) if isinstance(source, str) else source, **settings)
    return list(model.run(*inputs).values()), {record.backend for record in model.placement}


def call_mapped(image, name, x):
    mapped = MappedImage(image)
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(mapped.addresses[name])(x)


def serve(requests, replies):
    from armlite_cpu.native import llvm

    def send(*message):
        pickle.dump(message, replies)
        replies.flush()

    def compile_outside(kernels, target, keep):
        send("compile", (kernels, target))
        for symbol, code in pickle.load(requests).items():
            keep(symbol, code)

    compile_inside = llvm.compile_each
    while requests.peek(1):
        name, arguments, settings, own_compiler = pickle.load(requests)
        llvm.compile_each = compile_inside if own_compiler else compile_outside
        try:
            send("return", globals()[name](*arguments, **settings))
        except armlite.ArmliteError as error:
            send("raise", armlite.ArmliteError(str(error)))
        except Exception:
            send("raise", AssertionError(traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
