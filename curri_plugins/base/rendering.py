"""Renders HTML pages. A page is a single file that has no scripts, loads nothing, and escapes users' text."""

import base64
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from curri_plugins.base import files

# Charts by title. Each function draws on the given axes, and returns whether it had anything to draw.
Drawings = dict[str, Callable[..., bool]]

BLUE = "#1f6fb2"
ORANGE = "#d9622b"
GREY = "#5b6470"
# The number of characters of a prompt or a response that a page shows.
_MAX_CHARACTERS = 600
_STYLE: Any = {
    "text.parse_math": False,  # A run's name may contain dollar signs.
    "svg.fonttype": "path",
    "svg.hashsalt": "curri",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def write(package: str, template: str, path: Path, **values: Any) -> Path:
    """Render a template to `path`, and return `path`.

    `template` is in the `templates` folder of `package`, and may extend the templates beside this module.
    """
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each) for each in (package, "curri_plugins.base")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["excerpt"] = _excerpt
    page = environment.get_template(template).render(**values)
    with files.replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return path


def draw(drawings: Mapping[str, Callable[..., bool]]) -> dict[str, str]:
    """Return each chart as an SVG data URL, by title. Charts with nothing to draw are omitted."""
    return {title: image for title, drawing in drawings.items() if (image := _as_image(drawing))}


def _as_image(draw: Callable[[Axes], bool]) -> str | None:
    """Return a chart as an SVG data URL, or None if it has nothing to draw."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.2, 3.4), layout="constrained")
        axes = figure.subplots()
        if not draw(axes):
            return None
        if labels := axes.get_legend_handles_labels()[1]:
            figure.legend(loc="outside lower center", ncols=3 if max(map(len, labels)) < 18 else 2)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _excerpt(text: Any, keep: str = "start") -> str:
    """Shorten a string or a list of messages, keeping its start or its end."""
    if isinstance(text, list):
        text = "\n".join((f"{m.get('role')}: " if len(text) > 1 else "") + str(m.get("content") or "") for m in text)
    text = str(text or "")
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]} …" if keep == "start" else f"… {text[-_MAX_CHARACTERS:]}"
