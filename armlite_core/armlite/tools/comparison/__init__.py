"""Finding where a backend, or the optimizer, parts from the reference."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armlite.errors import require
from armlite.execution.lease import Lease
from armlite.graph import Graph
from armlite.optimizer.passes import tidy
from armlite.planning.samples import likely_graph, sample_inputs
from armlite.runtime.inputs import checked_inputs
from armlite.runtime.settings import Choice, Settings
from armlite.tools.comparison.backend import Suspect
from armlite.tools.comparison.optimizer import check_optimizer, optimised
from armlite.tools.comparison.reference import Progress, Reference
from armlite.tools.comparison.report import Check, Comparison

__all__ = ["TOLERANCE", "Check", "Comparison", "compare"]

TOLERANCE = 1e-4


def compare(
    network: Graph,
    backends: Choice | Sequence[Choice] | None = None,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    threads: int | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    tolerance: float = TOLERANCE,
    progress: Progress = lambda work, _: work,
) -> Comparison:
    """Hold the optimizer and each backend against `ref`, on these inputs or random ones. `tolerance` is for floats."""
    require(tolerance >= 0, f"tolerance must be 0 or more, not {tolerance}")
    with contextlib.closing(Lease()) as lease:
        started, _ = Settings.checked(backends, threads, True, options, None).start_backends(lease)
        suspects = [backend for backend in started if backend.name != "ref"]
        require(suspects, "there is no backend to compare with ref; install or name one")
        if inputs is None:
            arrays = sample_inputs(likely_graph(tidy(network)))
        else:
            given = [inputs] if isinstance(inputs, Mapping | np.ndarray) else inputs
            arrays = checked_inputs(given, {name: tensor.info for name, tensor in network.inputs.items()})
        reference = Reference(optimised(network, arrays), arrays, tolerance, progress)
        optimizer = check_optimizer(network, arrays, reference, progress)
        checks, outputs = [], []
        for backend in suspects:
            parts, whole = Suspect(backend, reference, progress).examine()
            checks += parts
            outputs += whole
    return Comparison(tuple(backend.name for backend in suspects), tuple(checks), tuple(outputs), optimizer)
