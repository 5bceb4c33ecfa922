"""A decoder that carries its cache, held to ONNX Runtime."""

import numpy as np

import armlite
from support.onnx.decoders import CARRY, blank, step
from support.onnx.models import load, session


class Chat:
    """A model that carries its cache, beside ONNX Runtime, which is given it."""

    def __init__(self, written, batch=1, backends=("cpu",), **settings):
        self.model = armlite.optimize(load(written), list(backends), carry=CARRY, **settings)
        self.judge, self.past, self.batch = session(written), blank(written, batch=batch), batch
        self.length = 0

    @property
    def address(self):
        return self.model._carry.arrays()[0].ctypes.data

    def say(self, *counts, seeds=None, **keywords):
        for tokens in counts:
            feed = step(tokens, self.length + tokens, self.batch)
            results = self.model.run(feed | (seeds or {}), **keywords)
            y, *presents = self.judge.run(None, feed | self.past)
            np.testing.assert_allclose(results["y"], y, atol=2e-5)
            self.past, self.length = dict(zip(self.past, presents)), self.length + tokens
        return results

    def rewind(self, length):
        self.model.rewind(length)
        self.length = length
        self.past = {name: cache[:, :, :length].copy() for name, cache in self.past.items()}
