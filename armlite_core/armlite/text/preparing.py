"""From a folder's decoder to the graph that generates text, and to a model or a compiled file of that."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import armlite
from armlite.compiled.container import SUFFIX
from armlite.compiled.names import names_compiled_file
from armlite.errors import require
from armlite.graph import Graph
from armlite.layers import Elementwise, Gather, If, ShapeOf
from armlite.runtime.settings import Choice
from armlite.text import settings
from armlite.text.decoder import PIECE, SHORT_TEXT
from armlite.text.documents import TOKENIZER, tokenizer_of
from armlite.text.folder import Folder
from armlite.text.last_token import for_last_token
from armlite.text.ports import IDS, LOGITS, Ports
from armlite.text.settings import Settings
from armlite.text.tokenizer import Tokenizer, require_packages

Options = Mapping[str, Mapping[str, Any]]

_TYPICAL_LENGTH = 64


class Prepared(NamedTuple):
    """A decoder for a batch of one, which gives only its cache and the last token's logits."""

    graph: Graph
    ports: Ports
    settings: Settings

    @classmethod
    def read(cls, folder: Folder) -> Prepared:
        own = Settings.read(folder)
        network = armlite.load(folder.model(own.file))
        inputs = {name: tensor.info for name, tensor in network.inputs.items()}
        ports = Ports.of(inputs, network.outputs, {}, folder.title, own.head_size)
        graph = network.with_layers(network.layers)
        graph.outputs = {name: graph.outputs[name] for name in (LOGITS, *ports.carry)}
        graph = for_last_token(graph.specialise(ports.fed | ports.cache), LOGITS)
        graph.metadata = dict(network.metadata)
        for length in _short_lengths(network):
            graph.metadata[SHORT_TEXT] = str(length)
        return cls(graph, ports, own)

    def optimize(
        self, backends: Choice | Sequence[Choice] | None, threads: int | None, options: Options | None
    ) -> armlite.Model:
        ports = self.ports
        model = armlite.optimize(self.graph, backends, threads, options=options, carry=ports.carry)
        # Sizes that all differ and are above 1, so that nothing is taken for granted about them.
        count = max(2, min(_TYPICAL_LENGTH, (self.settings.context or PIECE * 3) // 3))
        feed = ports.feed([0] * min(count, ports.fed[IDS].shape[-1] or count), count + 1)
        model._compile_open({name: array.shape for name, array in feed.items()} | ports.cache_shapes(count + 1))
        return model


def _short_lengths(graph: Graph) -> Iterator[int]:
    """The lengths of the mask above which it takes another branch, as Phi does to choose its rotary tables."""
    for layer in graph.layers:
        test = graph.producer(layer.inputs[0]) if isinstance(layer.descriptor, If) else None
        if test and test.descriptor == Elementwise(op="greater") and (limit := test.inputs[1].value) is not None:
            picking = graph.producer(test.inputs[0])
            shape = graph.producer(picking.inputs[0]) if picking and isinstance(picking.descriptor, Gather) else None
            if (
                shape
                and isinstance(shape.descriptor, ShapeOf)
                and shape.inputs[0] is graph.inputs.get("attention_mask")
            ):
                yield from limit.ravel().tolist()


def compile(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    backends: Choice | Sequence[Choice] | None = None,
    threads: int | None = None,
    options: Options | None = None,
    cpu: str | Sequence[str] | None = None,
    *,
    pins: Mapping[str, str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> None:
    """Write a language model, its tokenizer and its settings into one file that `Generator` takes.

    `source` is as for `Generator`, and the rest as for `armlite.compile`.
    """
    require(not names_compiled_file(source), f"{source!s} is compiled already; name the original model's folder")
    require(names_compiled_file(path), f"the file's name must end in {SUFFIX}, or Generator will not take it")
    require_packages("onnx", "tokenizers")
    folder = Folder(source)
    graph, ports, _ = Prepared.read(folder)
    Tokenizer(tokenizer_of(folder))  # a fault shows here, and not first on the board
    documents = {name: folder.document(name) for name in (TOKENIZER, *settings.FILES)}
    attachments = {name: document.text().encode() for name, document in documents.items() if document}
    armlite.compile(
        graph,
        path,
        backends,
        threads,
        options,
        cpu,
        pins=pins,
        carry=ports.carry,
        attachments=attachments,
        progress=progress,
    )
