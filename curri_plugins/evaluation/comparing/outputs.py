"""The files that a comparison leaves for its user."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from curri_plugins.base import files, redaction
from curri_plugins.base.errors import warn
from curri_plugins.evaluation.comparing.identity import name_of
from curri_plugins.evaluation.comparing.runs import Runner
from curri_plugins.evaluation.comparing.search import changes
from curri_plugins.evaluation.report.comparison_page import write_comparison_page


def write_outputs(result: dict[str, Any], runner: Runner, folder: Path) -> None:
    (folder / "winner.yaml").unlink(missing_ok=True)
    for name, found in result["arms"].items():
        if found["parameters"]:
            arm = runner.arms[name]
            tuned = _as_yaml_values(redaction.without_secrets(arm.settings)) | changes(found["parameters"], arm)
            for stem in (name, "winner") if name == result["winner"] else (name,):
                files.write_bytes(folder / f"{stem}.yaml", yaml.safe_dump(tuned, sort_keys=False).encode())
            found["config"] = str(folder / f"{name}.yaml")
    result["config"] = result["winner"] and str(folder / "winner.yaml")
    result["page"] = str(write_comparison_page(result, folder / "comparison.html"))
    files.write_json(folder / "comparison.json", result)


def _as_yaml_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    def spell(value: Any) -> str:
        if not (hasattr(value, "__qualname__") or isinstance(value, os.PathLike)):
            warn(f"A tuned config cannot hold an instance of {type(value).__name__}, so it only names the class.")
        return name_of(value)

    return json.loads(json.dumps(settings, default=spell))
