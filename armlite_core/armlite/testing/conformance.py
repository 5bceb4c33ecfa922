"""The two ways into the kit: generated cases, or a network of your own."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from armlite.backends import discovery
from armlite.backends.contract import Backend, Unavailable
from armlite.descriptor import Descriptor
from armlite.errors import require
from armlite.execution.lease import Lease
from armlite.graph import Graph, Layer
from armlite.optimizer.passes import tidy
from armlite.optimizer.simplify.redundancy import remove_dead_layers
from armlite.runtime.inputs import checked_inputs
from armlite.tensor import Array
from armlite.testing.agreement import FLOAT_TOLERANCE
from armlite.testing.cases import CASE_TYPES, Case, generator, make_case
from armlite.testing.draw import Draw
from armlite.testing.opening import Opening, open_axes
from armlite.testing.report import Failure, Report, Tally
from armlite.testing.trial import Nonconformance, Trial, describe

CASES = 12
_DRAWS_PER_CASE = 10
_DRAWS_IF_UNLISTED = 3

Inputs = Iterable[tuple[str, Mapping[str, Array]]]
Form = tuple[Graph, Inputs]
"""A case as a backend gets it, at fixed sizes or at open ones, with labelled inputs."""


def check_backend(
    backend: str | type[Backend],
    options: Mapping[str, Any] | None = None,
    threads: int = 1,
    types: Iterable[str | type[Descriptor]] | None = None,
    cases: int | Iterable[int] = CASES,
    seed: int = 0,
    *,
    large: bool | None = None,
    open_sizes: bool | None = None,
    guarded: bool = False,
    tolerance: float = FLOAT_TOLERANCE,
    non_finite: bool = True,
    progress: Callable[[str, int], object] | None = None,
) -> Report:
    """Run generated networks on a backend, and compare whatever it takes with `ref`.

    - `options` are the backend's own, and `types` some of `CASE_TYPES`.
    - `cases` is how many to run of each type, not counting refusals, or the indices of particular ones. Types with
      many variants get a multiple: 12 cases cover each operator of `Unary` twice.
    - `large` adds cases with one long axis each. It is on unless `cases` is below its default.
    - `open_sizes`: a backend that opts in also gets each case with its axes open, compiled once and run at many sizes.
      `False` leaves that out, and `True` leaves out the rest.
    - `guarded` puts every host buffer against guard pages, in a forked process.
    - `tolerance` is the relative error allowed in floats; `non_finite=False` leaves NaN and infinity out of inputs.
    - `progress` is called with the type and the index before each case.
    """
    chosen = CASE_TYPES if types is None else [types] if isinstance(types, str | type) else types
    generators = {name: generator(name) for name in (t if isinstance(t, str) else t.__name__ for t in chosen)}
    cases = cases if isinstance(cases, int) else list(cases)
    require(cases > 0 if isinstance(cases, int) else cases, "cases must be at least 1")
    settings: dict[str, Any] = {"options": options, "threads": threads, "seed": seed, "guarded": guarded}
    settings |= {"tolerance": tolerance, "non_finite": non_finite, "open_sizes": open_sizes}
    usual = {"options": None, "threads": 1, "guarded": False, "tolerance": FLOAT_TOLERANCE, "non_finite": True}
    usual["open_sizes"] = None
    stated = ", ".join(f"{key}={value!r}" for key, value in settings.items() if (key, value) not in usual.items())
    subject = repr(backend) if isinstance(backend, str) else backend.__name__

    with _started(backend, options, threads) as (started, other):
        trial = Trial(started, guarded, tolerance, other)
        report = Report(trial.backend.name)
        for name, (_, kind, breadth) in generators.items():
            tally = report.types[name] = Tally()
            for index in _series(started, kind, cases, breadth, large, tally) if isinstance(cases, int) else cases:
                if progress:
                    progress(name, index)
                case = make_case(name, index, seed)
                # A lone layer must arrive as it is. Groups also come as the optimizer leaves them.
                prepare = tidy if kind is None and index % 2 else remove_dead_layers
                inputs = _input_sets(case, non_finite)
                opening = Opening(case.network, case.inputs, prepare, f"{seed}/{name}/{index}", case.kept_axes)
                forms: list[Form] = [] if open_sizes else [(prepare(case.network), inputs)]
                if started.open_sizes and open_sizes is not False:
                    forms += _open_form(trial, opening, inputs)
                if failure := _try(trial, forms, tally):
                    problem, graph = failure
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
    open_sizes: bool | None = None,
    guarded: bool = False,
    tolerance: float = FLOAT_TOLERANCE,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless the backend takes the tidied network and gives the reference's answer.

    `inputs` are arrays by name, and are random if left out. With `fallback` it need take only some of the layers.
    If the backend opts in, the network is also compiled once with the axes open that it leaves open, and run at many
    sizes. `open_sizes=False` leaves that out. `True` leaves out the rest, and makes a refusal there count.
    """
    infos = {name: tensor.info for name, tensor in network.inputs.items()}
    if inputs is None:
        draw = Draw(str(seed), 0)
        shapes = {name: [1 if size is None else size for size in info.shape] for name, info in infos.items()}
        inputs = {name: draw.fill(info.with_shape(shapes[name])) for name, info in infos.items()}
    arrays = dict(zip(infos, checked_inputs([inputs], infos)))
    given = [("these inputs", arrays)]
    with _started(backend, options, threads) as (started, other):
        trial, opening = Trial(started, guarded, tolerance, other), Opening(network, arrays, tidy, str(seed))
        if started.open_sizes and open_sizes is not False and (opened := opening.opened(open_axes(network))):
            graph, refusals = opened, trial.hold(opened, itertools.chain(given, opening.inputs(opened)))
        elif open_sizes:
            raise Nonconformance(f"backend {started.name!r} meets no open size in this network")
        if not open_sizes:
            known = {name: info.with_shape(arrays[name].shape) for name, info in infos.items()}
            refusals = trial.hold(graph := tidy(network.specialise(known)), given)
    if not graph.layers:
        raise Nonconformance("the optimizer leaves no layer of this network, so nothing was checked")
    if refusals and (not fallback or len(refusals) == len(graph.layers)):
        reasons = "; ".join(f"{layer.name!r} ({reason})" for layer, reason in list(refusals.items())[:10])
        raise Nonconformance(f"backend {started.name!r} refuses {reasons}")


@contextlib.contextmanager
def _started(
    backend: str | type[Backend], options: Mapping[str, Any] | None, threads: int
) -> Iterator[tuple[Backend, Callable[[], Backend]]]:
    """An instance, and a function that gives a second. That is started only if it is needed."""
    require(threads > 0, "threads must be at least 1")
    try:
        started = discovery.create(backend, options or {}, threads)
    except Unavailable as reason:
        raise Unavailable(f"backend {getattr(backend, 'name', backend)!r} cannot be checked: {reason}") from None
    with contextlib.closing(Lease()) as lease:
        yield lease.add(started), functools.cache(lambda: lease.add(discovery.create(backend, options or {}, threads)))


def _series(
    backend: Backend, kind: type[Descriptor] | None, cases: int, breadth: int, large: bool | None, tally: Tally
) -> Iterable[int]:
    """The indices of the ordinary cases, and then of the large ones."""
    yield from _indices(backend, kind, cases * breadth, tally)
    if cases >= CASES if large is None else large:
        # Networks cost the most, and their layers have had large cases of their own.
        wanted = cases * min(breadth, 2) if kind else -(-cases // 2)
        yield from (~index for index in _indices(backend, kind, wanted, tally))


def _indices(backend: Backend, kind: type[Descriptor] | None, wanted: int, tally: Tally) -> Iterable[int]:
    """Cases are drawn until enough have run. A type that the registry does not list is only sampled."""
    listed = backend.layers.types if hasattr(backend, "layers") else {}
    most = wanted * _DRAWS_PER_CASE
    patience = wanted if kind is None else most if kind in listed or not listed else _DRAWS_IF_UNLISTED
    before = tally.passed + tally.failed
    for index in range(most):
        run = tally.passed + tally.failed - before
        if run >= wanted or (not run and index >= patience):
            return
        yield index


def _open_form(trial: Trial, opening: Opening, inputs: Inputs) -> list[Form]:
    graph = opening.widest(trial.open_layers_taken)
    return [(graph, itertools.chain(inputs, opening.inputs(graph)))] if graph else []


def _try(trial: Trial, forms: Iterable[Form], tally: Tally) -> tuple[str, Graph] | None:
    is_taken = False
    for graph, inputs in forms:
        try:
            refusals = trial.hold(graph, inputs)
        except Exception as error:  # whatever a backend raises is a finding
            tally.failed += 1
            return describe(error), graph
        is_taken |= len(refusals) < len(graph.layers)
        tally.open += any(layer.is_open and layer not in refusals for layer in graph.layers)
        tally.reasons.update(refusals.values())
    tally.passed += is_taken
    tally.refused += not is_taken
    return None


def _input_sets(case: Case, non_finite: bool) -> Inputs:
    edges = case.edge_inputs
    if not non_finite:
        edges = {name: np.where(np.isfinite(array), array, case.inputs[name]) for name, array in edges.items()}
    return [("ordinary inputs", case.inputs), ("edge inputs", edges)]


def _outline(layer: Layer) -> str:
    inputs = ", ".join(f"{'constant' if t.value is not None else t.name} {t.info}" for t in layer.inputs)
    return f"{layer.name} = {layer.descriptor!r} of {inputs} -> {', '.join(map(str, layer.output_infos))}"
