"""`curri plugins`."""

import argparse
from typing import Any

from curri_plugins.plugins.registry import KINDS, OURS, catalogue


def run(options: argparse.Namespace) -> tuple[Any, str]:
    found = catalogue()
    by_kind = {kind: [entry for entry in found.entries if entry.kind == kind] for kind in KINDS}
    listed = {kind: [{"name": e.name, "package": e.package} for e in entries] for kind, entries in by_kind.items()}
    lines = []
    for kind, entries in by_kind.items():
        lines.append(kind)
        lines += [
            f"  {e.name}" + ("" if e.package == OURS else f"  ({e.package} {e.package_version})") for e in entries
        ]
    return {"plugins": listed, "broken": found.broken}, "\n".join(lines)
