import subprocess
import sys
import textwrap
import uuid

import pytest

import curri_plugins
from curri_plugins import CurriError, CurriWarning
from curri_plugins.plugins.registry import catalogue
from curri_plugins.plugins.resolve import resolve

HOOK = """
import curri_plugins

@curri_plugins.hookimpl
def {hook}(registry):
    registry.add_ordering({name!r}, {factory})
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name="mine", hook="curri_register", factory="lambda: sorted", source=None):
        module = f"plugin_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(source or HOOK.format(hook=hook, name=name, factory=factory))
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[curri_plugins]\n{module} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        catalogue.cache_clear()

    yield install
    catalogue.cache_clear()


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"source": "import no_such_module"}, "no_such_module"),
        ({"source": "def curri_register(registry): pass"}, "hookimpl"),
        ({"hook": "curri_registr"}, "curri_registr"),
        ({"factory": "'not a path'"}, "module:attribute"),
    ],
)
def test_a_broken_plugin_is_a_warning_until_it_is_asked_for(install, broken, cause):
    install(name="lost", **broken)
    install(name="sound")
    with pytest.warns(CurriWarning, match=cause):
        assert resolve("ordering", "sound").instance is sorted
    with pytest.raises(CurriError, match=cause):
        resolve("ordering", "lost")


def test_a_named_factory_is_imported_only_when_asked_for(install):
    install(factory="'no_such_module:build'")
    assert "mine" in catalogue().names("ordering")
    with pytest.raises(CurriError, match="cannot be imported from no_such_module:build"):
        resolve("ordering", "mine")


def test_a_name_registered_twice_is_reported(install):
    for name in ("mine", "mine", "sum_pd"):
        install(name=name)
    with pytest.warns(CurriWarning, match="both register"):
        assert resolve("ordering", "sum_pd").instance is not sorted
    with pytest.raises(CurriError, match="Uninstall one"):
        resolve("ordering", "mine")


def test_importing_and_listing_need_no_torch():
    program = """
        import sys, curri_plugins, curri_plugins.testing
        from curri_plugins.cli.main import main
        main(["plugins"])
        assert not {"torch", "transformers", "datasets"} & sys.modules.keys()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "perplexity_spread" in done.stdout


def test_every_public_name_exists():
    assert all(getattr(curri_plugins, name) is not None for name in curri_plugins.__all__)
