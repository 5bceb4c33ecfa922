"""ONNX's own operator tests: none may be wrong, and what is not right must be refused as unsupported."""

import collections

import pytest

from support.onnx import node_cases


@pytest.mark.parametrize(
    ("variant", "backend"),
    [
        (node_cases.as_given, "ref"),
        (node_cases.with_unknown_sizes, "ref"),
        (node_cases.with_unknown_ranks, "ref"),
        (node_cases.with_constants, "cpu"),
    ],
)
def test_node_cases(variant, backend):
    verdicts = collections.defaultdict(list)
    for case in node_cases.cases():
        verdict, reason = node_cases.outcome(case, variant, [backend])
        verdicts[verdict].append(f"{case.name}: {reason}")
    assert verdicts["wrong"] == []
    assert len(verdicts["right"]) >= 1300
