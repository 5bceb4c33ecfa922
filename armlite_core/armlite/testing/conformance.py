"""The two ways into the kit: generated cases, or a network of your own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from armlite.backends import discovery
from armlite.backends.contract import Backend, Unavailable
from armlite.descriptor import Descriptor
from armlite.errors import require
from armlite.graph import Graph, Layer
from armlite.optimizer.passes import tidy
from armlite.optimizer.redundancy import remove_dead_layers
from armlite.runtime.inputs import checked_inputs
from armlite.tensor import Array
from armlite.testing.agreement import FLOAT_TOLERANCE
from armlite.testing.cases import CASE_TYPES, Case, generator, make_case
from armlite.testing.draw import Draw
from armlite.testing.report import Failure, Report, Tally
from armlite.testing.trial import Nonconformance, Trial, describe

_DRAWS_PER_CASE = 10
_DRAWS_IF_UNLISTED = 3


def check_backend(
    backend: str | type[Backend],
    options: Mapping[str, Any] | None = None,
    threads: int = 1,
    types: Iterable[str | type[Descriptor]] | None = None,
    cases: int | Iterable[int] = 12,
    seed: int = 0,
    *,
    guarded: bool = False,
    tolerance: float = FLOAT_TOLERANCE,
    non_finite: bool = True,
    progress: Callable[[str, int], object] | None = None,
) -> Report:
    """Run generated networks on a backend, and compare whatever it takes with `ref`.

    - `options` are the backend's own, and `types` some of `CASE_TYPES`.
    - `cases` is how many to run of each type, not counting refusals, or the indices of particular ones. Types with
      many variants get a multiple: 12 cases cover each operator of `Unary` twice.
    - `guarded` puts every host buffer against guard pages, in a forked process.
    - `tolerance` is the relative error allowed in floats; `non_finite=False` leaves NaN and infinity out of inputs.
    - `progress` is called with the type and the index before each case.
    """
    trial = Trial(_create(backend, options, threads), guarded, tolerance)
    chosen = CASE_TYPES if types is None else [types] if isinstance(types, str | type) else types
    generators = {name: generator(name) for name in (t if isinstance(t, str) else t.__name__ for t in chosen)}
    cases = cases if isinstance(cases, int) else list(cases)
    require(cases > 0 if isinstance(cases, int) else cases, "cases must be at least 1")
    settings: dict[str, Any] = {"options": options, "threads": threads, "seed": seed, "guarded": guarded}
    settings |= {"tolerance": tolerance, "non_finite": non_finite}
    usual = {"options": None, "threads": 1, "guarded": False, "tolerance": FLOAT_TOLERANCE, "non_finite": True}
    stated = ", ".join(f"{key}={value!r}" for key, value in settings.items() if (key, value) not in usual.items())
    subject = repr(backend) if isinstance(backend, str) else backend.__name__

    report = Report(trial.backend.name)
    for name, (_, kind, breadth) in generators.items():
        tally = report.types[name] = Tally()
        indices = _indices(trial.backend, kind, cases * breadth, tally) if isinstance(cases, int) else cases
        for index in indices:
            if progress:
                progress(name, index)
            case = make_case(name, index, seed)
            # A lone layer must arrive as it is. Groups also come as the optimizer leaves them.
            graph = tidy(case.network) if kind is None and index % 2 else remove_dead_layers(case.network)
            if problem := _try(trial, graph, _input_sets(case, non_finite), tally):
                call = f"armlite.testing.check_backend({subject}, types=[{name!r}], cases=[{index}], {stated})"
                report.failures.append(Failure(name, index, problem, tuple(map(_outline, graph.layers)), call))
    return report


def assert_matches_reference(
    network: Graph,
    backend: str | type[Backend],
    inputs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    threads: int = 1,
    fallback: bool = False,
    guarded: bool = False,
    tolerance: float = FLOAT_TOLERANCE,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless the backend takes the tidied network and gives the reference's answer.

    `inputs` are arrays by name, and are random if left out. With `fallback` it need take only some of the layers.
    """
    infos = {name: tensor.info for name, tensor in network.inputs.items()}
    if inputs is None:
        draw = Draw(str(seed), 0)
        shapes = {name: [1 if size is None else size for size in info.shape] for name, info in infos.items()}
        inputs = {name: draw.fill(info.with_shape(shapes[name])) for name, info in infos.items()}
    arrays = dict(zip(infos, checked_inputs([inputs], infos)))
    graph = tidy(network.specialise({name: info.with_shape(arrays[name].shape) for name, info in infos.items()}))
    trial = Trial(_create(backend, options, threads), guarded, tolerance)
    refusals = trial.hold(graph, {"these inputs": arrays})
    if not graph.layers:
        raise Nonconformance("the optimizer leaves no layer of this network, so nothing was checked")
    if refusals and (not fallback or len(refusals) == len(graph.layers)):
        reasons = "; ".join(f"{layer.name!r} ({reason})" for layer, reason in list(refusals.items())[:10])
        raise Nonconformance(f"backend {trial.backend.name!r} refuses {reasons}")


def _create(backend: str | type[Backend], options: Mapping[str, Any] | None, threads: int) -> Backend:
    require(threads > 0, "threads must be at least 1")
    try:
        return discovery.create(backend, options or {}, threads)
    except Unavailable as reason:
        raise Unavailable(f"backend {getattr(backend, 'name', backend)!r} cannot be checked: {reason}") from None


def _indices(backend: Backend, kind: type[Descriptor] | None, wanted: int, tally: Tally) -> Iterable[int]:
    """Cases are drawn until enough have run. A type that the registry does not list is only sampled."""
    listed = backend.layers.types if hasattr(backend, "layers") else {}
    most = wanted * _DRAWS_PER_CASE
    patience = wanted if kind is None else most if kind in listed or not listed else _DRAWS_IF_UNLISTED
    for index in range(most):
        run = tally.passed + tally.failed
        if run >= wanted or (not run and index >= patience):
            return
        yield index


def _try(trial: Trial, graph: Graph, inputs: Mapping[str, Mapping[str, Array]], tally: Tally) -> str | None:
    try:
        refusals = trial.hold(graph, inputs)
    except Exception as error:  # whatever a backend raises is a finding
        tally.failed += 1
        return describe(error)
    if len(refusals) < len(graph.layers):
        tally.passed += 1
    else:
        tally.refused += 1
    tally.reasons.update(refusals.values())
    return None


def _input_sets(case: Case, non_finite: bool) -> dict[str, dict[str, Array]]:
    edges = case.edge_inputs
    if not non_finite:
        edges = {name: np.where(np.isfinite(array), array, case.inputs[name]) for name, array in edges.items()}
    return {"ordinary inputs": case.inputs, "edge inputs": edges}


def _outline(layer: Layer) -> str:
    inputs = ", ".join(f"{'constant' if t.value is not None else t.name} {t.info}" for t in layer.inputs)
    return f"{layer.name} = {layer.descriptor!r} of {inputs} -> {', '.join(map(str, layer.output_infos))}"
