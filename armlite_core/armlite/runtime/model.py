"""`optimize`, and the `Model` that it returns."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from armlite.backends import discovery
from armlite.backends.contract import Backend
from armlite.errors import require
from armlite.graph import Graph
from armlite.network import Network
from armlite.optimizer.assignment import Placement
from armlite.optimizer.passes import tidy
from armlite.runtime.cores import usable_cores
from armlite.runtime.executor import Executor
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.plan import Plan
from armlite.tensor import Array


def optimize(
    network: Network,
    backends: Sequence[str | type[Backend]] | None = None,
    threads: int | None = None,
    fallback: bool = True,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Model:
    """Tidy a network, give each layer to the first of `backends` that takes it, and compile."""
    require(isinstance(network, Graph), "optimize takes a Network; get one from armlite.load(path)")
    require(network.outputs, "the network has no outputs; mark one with network.output(tensor)")
    threads = usable_cores() if threads is None else threads
    chosen = discovery.select(backends, options or {}, threads)
    if fallback and all(backend.name != "ref" for backend in chosen):
        chosen.append(discovery.create("ref", {}, threads))
    return Model(network, chosen)


class Model:
    """A network that is ready to run."""

    def __init__(self, network: Network, backends: Sequence[Backend]) -> None:
        self.inputs = {name: tensor.info for name, tensor in network.inputs.items()}
        self.outputs = {name: tensor.info for name, tensor in network.outputs.items()}
        self._executor = Executor(tidy(network), backends)
        self._lock = threading.Lock() if network.states else None
        if all(info.is_static for info in self.inputs.values()):
            self._plan()

    def run(self, *inputs: Any) -> dict[str, Array]:
        arrays = checked_inputs(inputs, self.inputs)
        plan = self._executor.plan(tuple(array.shape for array in arrays))
        if self._lock is None:
            return self._executor.run(plan, arrays)
        with self._lock:
            return self._executor.run(plan, arrays)

    @property
    def placement(self) -> list[Placement]:
        return list(self._plan().placement.values())

    def reset_state(self) -> None:
        self._executor.state.reset()

    def _plan(self) -> Plan:
        inputs = self._executor.graph.inputs.values()
        shapes = tuple(t.stored_shape or tuple(1 if n is None else n for n in t.shape) for t in inputs)
        return self._executor.latest or self._executor.plan(shapes)
