"""`curri plugins`: lists the installed plugins."""

import argparse
from typing import Any

from curri_plugins.plugins.registry import BUILTIN_PACKAGE, KINDS, catalogue


def plugins_command(options: argparse.Namespace) -> tuple[Any, str]:
    installed = catalogue()
    by_kind = {kind: [entry for entry in installed.entries if entry.kind == kind] for kind in KINDS}
    listed = {kind: [{"name": e.name, "package": e.package} for e in entries] for kind, entries in by_kind.items()}
    lines = []
    for kind, entries in by_kind.items():
        lines.append(kind)
        for entry in entries:
            package = "" if entry.package == BUILTIN_PACKAGE else f"  ({entry.package} {entry.package_version})"
            lines.append(f"  {entry.name}{package}")
    return {"plugins": listed, "broken": installed.broken}, "\n".join(lines)
