"""Parses the command line. A command's module, and so torch, is imported only when it runs."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Any

from curri_plugins.errors import CurriError, CurriWarning


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="curri", description="A curriculum, reference updates and Mix-P for TRL's DPO."
    )
    parser.add_argument("--version", action="version", version=metadata.version("curri-plugins"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    plugins = command("plugins", "List the installed plugins.", "curri plugins --json")
    plugins.add_argument("--json", action="store_true", help="print JSON")

    demo = command("demo", "Teach distilgpt2 to write kind reviews, with all three callbacks.", "curri demo --quick")
    demo.add_argument("--quick", action="store_true", help="a shorter run, to see that all works")
    demo.add_argument("--output-dir", default="runs/demo", help="where the run's files go (default: %(default)s)")
    demo.add_argument("--seed", type=int, default=42, help="(default: %(default)s)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(argv)
    with warnings.catch_warnings():
        stock = warnings.showwarning

        def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if issubclass(category, CurriWarning):
                print(f"curri: warning: {message}", file=sys.stderr)
            else:
                stock(message, category, *args, **kwargs)

        warnings.showwarning = show
        try:
            return import_module(f"curri_plugins.cli.{options.command}").run(options) or 0
        except CurriError as error:
            print(f"curri: error: {' '.join(str(error).split())}", file=sys.stderr)
            return 2
