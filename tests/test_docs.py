import inspect
import re
from pathlib import Path

import curri_plugins
from curri_plugins import testing
from curri_plugins.plugins.registry import OURS, catalogue
from curri_plugins.plugins.resolve import load_factory

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_every_public_name_plugin_and_option_is_documented():
    entries = [entry for entry in catalogue().entries if entry.package == OURS]
    public = [getattr(curri_plugins, name) for name in curri_plugins.__all__]
    callables = [*map(load_factory, entries), *(p for p in public if p.__class__ is type and "Callback" in p.__name__)]
    callables += [curri_plugins.load_preferences, curri_plugins.online_dataset, curri_plugins.score_prompts]
    names = {*curri_plugins.__all__, *testing.__all__, *(entry.name for entry in entries)}
    names |= {option for function in callables for option in inspect.signature(function).parameters}
    assert names - set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES))) == set()


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert len(links) > 10
    assert [link for link in links if not link.exists()] == []
