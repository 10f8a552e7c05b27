import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import trl

import curri_plugins
from curri_plugins import Registry, testing, theory
from curri_plugins.cli.main import build_parser
from curri_plugins.judges.client import Server
from curri_plugins.plugins import hookspecs, traits
from curri_plugins.plugins.registry import BUILTIN_PACKAGE, catalogue
from curri_plugins.plugins.resolve import load_factory
from tests import tiny

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]
TEXT = "\n".join(page.read_text() for page in PAGES)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def names_in_code(text):
    """The words in a page's code blocks and code spans. A word in a sentence documents no option."""
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.DOTALL))))


def test_every_public_name_is_documented():
    names = {*curri_plugins.__all__, *testing.__all__, *theory.__all__}
    names |= {name for owner in (Registry, hookspecs) for name in vars(owner) if name.startswith(("add_", "curri_"))}
    assert names - set().union(*(names_in_code(page.read_text()) for page in MANUAL)) == set()


def test_the_reference_has_every_public_name_and_trait():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    listed = set(re.findall(r"^::: .*\.(\w+)$", pages, re.MULTILINE))
    of_each_kind = {kind.__name__ for kind in traits.Traits.__mro__[1:] if kind.__module__ == traits.__name__}
    assert {*curri_plugins.__all__, *of_each_kind} - listed == {"hookimpl"}


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_every_option_is_documented_on_a_page_that_names_its_owner():
    owners = [(entry.name, load_factory(entry)) for entry in catalogue().entries if entry.package == BUILTIN_PACKAGE]
    public = [name for name in curri_plugins.__all__ if name.endswith("Callback") or name.islower()]
    owners += [(name, getattr(curri_plugins, name)) for name in public if name not in ("hookimpl", "attach")]
    owners += [("run_bandit", theory.run_bandit), ("base_url", Server)]
    pages = [names_in_code(page.read_text()) for page in MANUAL]
    missing = {}
    for name, owner in owners:
        parameters = inspect.signature(owner).parameters.values()
        options = {each.name for each in parameters if each.default is not each.empty}
        if undocumented := {name, *options}.difference(*(page for page in pages if name in page)):
            missing[name] = undocumented
    assert missing == {}


def test_every_command_and_flag_is_documented():
    manual = (ROOT / "docs" / "commands.md").read_text()
    (commands,) = (action.choices for action in build_parser()._actions if action.choices)
    names = {f"`curri {name}`" for name in commands}
    names |= {f"--{action.dest}" for parser in commands.values() for action in parser._actions if action.option_strings}
    assert [name for name in names if not re.search(rf"{name}(?!\w)", manual)] == []


def test_every_command_in_the_manual_parses():
    lines = re.findall(r"^curri (?:.*\\\n)*.*", TEXT, re.MULTILINE)
    parsed = [
        build_parser().parse_known_args(shlex.split(line.replace("\\\n", ""), comments=True)[1:]) for line in lines
    ]
    assert len(parsed) > 10
    assert [others for options, others in parsed if others and options.command != "train"] == []


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.matrix
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    """In order, with no name but those that it defines. The model is tiny, and takes one step."""

    def shorten(name, **changes):
        kind = getattr(trl, name)
        monkeypatch.setattr(trl, name, lambda folder, **own: tiny.config(folder, kind, **own | changes))

    monkeypatch.chdir(tmp_path)
    shorten("DPOConfig", max_steps=1, max_length=140)
    shorten("GRPOConfig", max_steps=1, per_device_train_batch_size=8)
    for folder in (MODEL, "out", "merged"):
        tiny.model().save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    Path("ranked.csv").write_text(
        "prompt,response,score\n" + "".join(f"t{n % 2}, {'abc'[n % 3]},{n}\n" for n in range(6))
    )
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
    for test in (value for name, value in names.items() if name.startswith("test_")):
        test()
    assert "trainer" not in names or names["trainer"].state.global_step == 1


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    links = [
        (page.parent / path if path else page, heading)
        for page in PAGES
        for path, heading in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text())
    ]
    assert len(links) > 10
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, heading) for path, heading in links if heading and heading not in headings(path)] == []
