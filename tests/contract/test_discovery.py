"""Plugins are found by their entry points, loaded when needed, and cannot take each other down."""

import sys

import pytest

from armlite import ArmliteError, ArmliteWarning, available_backends, optimize
from armlite.backends import Options, Unavailable, discovery, hookimpl, register_plugin, unregister_plugin
from support.toys import chain, homes, toy

PLUGIN = """
from armlite.backends import hookimpl
from support.toys import toy

@hookimpl
def armlite_backends(register):
    register(toy({name!r}, **{attributes!r}))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution with one entry point, in a world that has no other plugins."""
    modules, installed = [], discovery.entry_points

    def ours(group):
        return [entry for entry in installed(group=group) if entry.module in modules]

    def install(name, source=None, **attributes):
        module = f"plugin_{name}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source or PLUGIN.format(name=name, attributes=attributes))
        (metadata := tmp_path / f"{module}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[armlite.backends]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        discovery._installed.cache_clear()

    monkeypatch.setattr(discovery, "entry_points", ours)
    monkeypatch.setattr(discovery, "_classes", {"ref": discovery.backend_class("ref")})
    monkeypatch.setattr(discovery, "_load_failures", {})
    discovery._installed.cache_clear()
    yield install
    for module in (sys.modules.pop(name, None) for name in modules):
        if id(module) in discovery._provided:
            unregister_plugin(module)
    discovery._installed.cache_clear()


def home(backends=None, **settings):
    return homes(optimize(chain("a"), backends, **settings))["a"]


def statuses():
    return {status.name: status for status in available_backends()}


def test_only_the_plugins_that_are_named_are_imported(install):
    install("wanted")
    install("other")
    assert home(["wanted"]) == "wanted"
    assert "plugin_wanted" in sys.modules and "plugin_other" not in sys.modules


def test_the_default_is_the_ranked_backends_best_first(install):
    install("accelerator")
    assert home() == "ref"
    install("a_slow", rank=1)
    install("b_fast", rank=20)
    install("c_middling", rank=5)
    assert home() == "b_fast"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_driver_that_is_absent", "ModuleNotFoundError.*a_driver_that_is_absent"),
        ("def broken(:", "SyntaxError"),
        ("import sys; sys.exit('no licence')", "no licence"),
        (PLUGIN.replace("register(toy({name!r}, **{attributes!r}))", "1 / 0"), "ZeroDivisionError"),
        (PLUGIN.format(name="broken", attributes={}).replace("(register)", "(register, surplus)"), "surplus"),
        (PLUGIN.format(name="ref", attributes={}), "already a backend named 'ref'"),
        (PLUGIN.replace("toy({name!r}, **{attributes!r})", "toy('broken')(None, 1)"), "class"),
        ("nothing = True", "registers no backend"),
    ],
)
def test_a_broken_plugin_is_skipped_with_its_reason(install, source, reason):
    install("broken", source)
    install("sound", rank=1)
    with pytest.warns(ArmliteWarning, match=f"(?s)'broken' is skipped.*{reason}") as warned:
        assert home(["broken", "sound"]) == "sound"
    assert warned[0].filename == __file__
    assert home() == "sound"
    assert statuses()["sound"].available
    with pytest.raises(ArmliteError, match=f"(?s)no backend is left.*{reason}"):
        home(["broken"])


def test_a_broken_plugin_that_leaves_only_ref_is_not_passed_over_in_silence(install):
    install("broken", "import a_driver_that_is_absent")
    with pytest.warns(ArmliteWarning, match="'broken' is skipped.*a_driver_that_is_absent"):
        assert home() == "ref"


def test_a_typo_is_answered_with_the_nearest_name(install):
    install("vulkan")
    with pytest.warns(ArmliteWarning, match="'vulcan' is skipped.*did you mean 'vulkan'"):
        assert home(["vulcan", "ref"]) == "ref"
    with pytest.raises(ArmliteError, match="the list is empty"):
        home([])


@pytest.mark.parametrize(("contract", "remedy"), [(2, "upgrade armlite"), (None, "must state"), (0, "must state")])
def test_the_contract_version_is_checked(install, contract, remedy):
    install("other", contract=contract, rank=1)
    assert not statuses()["other"].available and remedy in statuses()["other"].reason
    with pytest.warns(ArmliteWarning, match=remedy):
        assert home() == "ref"


@pytest.mark.parametrize("error", [Unavailable("no device is plugged in"), OSError("no device is plugged in")])
def test_a_backend_that_cannot_start_is_skipped(error):
    def start(self, options, threads):
        raise error

    with pytest.warns(ArmliteWarning, match="no device is plugged in"):
        assert home([toy("absent", __init__=start), toy("present")]) == "present"


def test_a_plugin_can_be_registered_without_installing_it(install):
    class Plugin:
        @hookimpl
        def armlite_backends(self, register):
            register(toy("local", device="a toy", devices=classmethod(lambda cls: ["a toy", "another"])))

    register_plugin(plugin := Plugin())
    register_plugin(plugin)
    assert home(["local"]) == "local"
    assert (statuses()["local"].device, statuses()["local"].devices) == ("a toy", ("a toy", "another"))
    unregister_plugin(plugin)
    assert "local" not in statuses()
    with pytest.raises(ArmliteError, match="not registered"):
        unregister_plugin(plugin)


class ToyOptions(Options):
    level: int = 1


def test_options_and_threads_reach_the_backend():
    seen = []

    def refusal(self, layer):
        seen.append((self.options.level, self.threads))

    backend = toy("toy", options_model=ToyOptions, refusal=refusal)
    home([backend], threads=3)
    home([backend], threads=1, options={"toy": {"level": "7"}})
    assert seen == [(1, 3), (7, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"toy": {"level": "high"}}, r"bad options for backend 'toy': level.*it takes: level"),
        ({"toy": {"levle": 1}}, r"levle.*it takes: level"),
        ({"reff": {}}, "unknown backend 'reff'.*did you mean 'ref'"),
        ({"level": 2}, "options go by backend"),
    ],
)
def test_bad_options_are_an_error(install, options, message):
    with pytest.raises(ArmliteError, match=message):
        home([toy("toy", options_model=ToyOptions)], options=options)
