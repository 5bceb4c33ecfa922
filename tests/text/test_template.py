"""Chat templates, as transformers renders them, and as a stranger may write them."""

import sys

import pytest

from armlite import ArmliteError
from armlite.text import template

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def test_what_templates_expect():
    text = """{{ bos_token }}
    {% for m in messages %}
        {% generation %}{{ m.content | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}
{{ strftime_now('%%') }}{{ add_generation_prompt and tools is none }}"""
    assert template.render(text, MESSAGES, {"bos_token": "<s>"}) == '<s>\n"<é>"%True'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ raise_exception('Roles must\x1b alternate') }}", r"Roles must\\x1b alternate"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        ("{{ 'a' * 10**7 }}", "10,000,000 characters"),
        pytest.param(
            "{{ messages[0].role.ljust(10**9) | length }}",
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds memory"),
        ),
    ],
)
def test_a_template_that_fails(text, message):
    with pytest.raises(ArmliteError, match=message):
        template.render(text, MESSAGES, {})


def test_an_endless_template_is_stopped(monkeypatch):
    monkeypatch.setattr(template, "SECONDS", 0.4)
    with pytest.raises(ArmliteError, match="was stopped"):
        template.render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", MESSAGES, {})


@pytest.mark.parametrize("messages", ["Hi", [], ["Hi"], [{"role": "user"}], [{"role": "user", "content": b"Hi"}]])
def test_bad_messages(messages):
    with pytest.raises(ArmliteError, match="messages m"):
        template.render("", messages, {})
