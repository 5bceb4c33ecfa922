"""The conformance kit: it asks a backend what it supports, and holds every claim against `ref`."""

from armlite.testing.cases import CASE_TYPES, Case, make_case
from armlite.testing.conformance import assert_matches_reference, check_backend
from armlite.testing.decompositions import check_decompositions
from armlite.testing.report import Failure, Report, Tally

__all__ = [
    "CASE_TYPES",
    "Case",
    "Failure",
    "Report",
    "Tally",
    "assert_matches_reference",
    "check_backend",
    "check_decompositions",
    "make_case",
]
