"""`curri plugins`."""

import argparse
import json

from curri_plugins.plugins.registry import KINDS, OURS, catalogue


def run(options: argparse.Namespace) -> None:
    found = catalogue()
    by_kind = {kind: [entry for entry in found.entries if entry.kind == kind] for kind in KINDS}
    if options.json:
        listed = {kind: [{"name": e.name, "package": e.package} for e in entries] for kind, entries in by_kind.items()}
        print(json.dumps({"plugins": listed, "broken": found.broken}, indent=1))
        return
    for kind, entries in by_kind.items():
        print(kind)
        for entry in entries:
            print(f"  {entry.name}" + ("" if entry.package == OURS else f"  ({entry.package} {entry.package_version})"))
