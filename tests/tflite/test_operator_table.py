"""docs/operators.md against the registries."""

from armlite.backends import discovery
from scripts import operator_table


def test_the_page_is_current():
    written = operator_table.PAGE.read_text(encoding="utf-8")
    assert written == operator_table.page(), "run: python -m scripts.operator_table"


def test_cpu_and_neon_can_share_a_column():
    assert discovery.backend_class("neon").layers is discovery.backend_class("cpu").layers
