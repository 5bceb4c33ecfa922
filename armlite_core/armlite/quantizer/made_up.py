"""Samples for a model of text that was given none.

Which of a transformer's channels are large hardly depends on the text, so random tokens show it well enough.
"""

from __future__ import annotations

import numpy as np

from armlite import layers
from armlite.graph import Graph
from armlite.quantizer.forms import weights_of
from armlite.quantizer.regions import origin
from armlite.quantizer.samples import Feed
from armlite.tensor import Array, Tensor

_SAMPLES, _TOKENS = 16, 128
_COMMON_TOKENS = 100


def made_up_text(graph: Graph) -> list[Feed]:
    """None unless the model looks an input up in a table of embeddings. They may yet prove not to suit it."""
    vocabularies = {
        origin(graph, layer.inputs[1]): layer.inputs[0].info.sizes[0]
        for layer in graph.layers
        if isinstance(layer.descriptor, layers.Gather) and weights_of(layer)
    }
    tables = {x: vocabularies[x] for x in graph.inputs.values() if x in vocabularies}
    if not tables or not all(x.info.ranked for x in graph.inputs.values()):
        return []
    ids, random = max(tables, key=tables.__getitem__), np.random.default_rng(0)
    # Tokenizers number the common tokens first.
    shares = 1 / (np.arange(tables[ids]) + _COMMON_TOKENS)
    feed = {name: _plain(name, x) for name, x in graph.inputs.items()}
    name = next(name for name, x in graph.inputs.items() if x is ids)
    drawn = random.choice(len(shares), (_SAMPLES, *feed[name].shape), p=shares / shares.sum())
    return [feed | {name: np.asarray(tokens, ids.dtype)} for tokens in drawn]


def _plain(name: str, x: Tensor) -> Array:
    """For one text with no padding, and nothing in the cache."""
    length = 0 if x.info.rank > 3 else _TOKENS
    shape = [size or (1 if axis == 0 and x.info.rank > 1 else length) for axis, size in enumerate(x.shape)]
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=x.dtype), shape)
    return np.full(shape, "mask" in name, x.dtype)
