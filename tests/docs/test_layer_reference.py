"""docs/layers.md and `help` say what the descriptors say."""

import pydoc

from armlite import layers
from scripts import layer_reference


def test_the_page_is_current():
    written = layer_reference.PAGE.read_text(encoding="utf-8")
    assert written == layer_reference.page(), "run: python -m scripts.layer_reference"


def test_an_entry_has_inherited_fields_their_values_and_helpers():
    entry = layer_reference.entry("Conv2d")
    assert all(text in entry for text in ("`strides`", '"same_lower"', "`window(inputs)`", "Inputs: 2 to 3"))


def test_help_is_short_and_has_inherited_fields():
    text = pydoc.render_doc(layers.Conv2d, renderer=pydoc.plaintext)
    assert all(word in text for word in ("strides:", '"same_lower"', "window(self"))
    assert "model_dump" not in text
    assert len(text.splitlines()) < 100


def test_help_works_for_a_layer_type_without_source():
    kind = type("Typed", (layers.Descriptor,), {"__annotations__": {"amount": float}, "__module__": "nowhere"})
    assert "amount: float" in pydoc.render_doc(kind, renderer=pydoc.plaintext)
