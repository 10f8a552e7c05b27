"""What our pages share: one HTML file with no script, which loads nothing, and in which users' text stays text."""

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

Drawings = dict[str, Callable[..., bool]]
"""By title, functions that draw on the axes that they are given."""

BLUE, ORANGE, GREY = "#1f6fb2", "#d9622b", "#5b6470"
_MAX_CHARACTERS = 600  # Of a prompt or a response.
_STYLE: Any = {
    "text.parse_math": False,  # A run's name is text, dollar signs and all.
    "svg.fonttype": "path",
    "svg.hashsalt": "curri",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def write(package: str, template: str, path: Path, **values: Any) -> Path:
    """`template` is in the `templates` of `package`, and may extend those beside this module."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each) for each in (package, "curri_plugins.base")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["excerpt"] = _excerpt
    page = environment.get_template(template).render(**values)
    with files.replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return path


def draw(drawings: Mapping[str, Callable[..., bool]]) -> dict[str, str]:
    return {title: image for title, drawing in drawings.items() if (image := _as_image(drawing))}


def _as_image(draw: Callable[[Axes], bool]) -> str | None:
    """An SVG as a data URL."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.2, 3.4), layout="constrained")
        if not draw(axes := figure.subplots()):
            return None
        if labels := axes.get_legend_handles_labels()[1]:
            figure.legend(loc="outside lower center", ncols=3 if max(map(len, labels)) < 18 else 2)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _excerpt(text: Any, keep: str = "start") -> str:
    if isinstance(text, list):
        text = "\n".join((f"{m.get('role')}: " if len(text) > 1 else "") + str(m.get("content") or "") for m in text)
    text = str(text or "")
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]} …" if keep == "start" else f"… {text[-_MAX_CHARACTERS:]}"
