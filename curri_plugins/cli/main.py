"""Parses the command line and runs a command. A command's module, and with it torch, is imported only when it runs.

Each command is a function `<name>_command(options)`. It returns its result both as JSON and as text, or None if there
is nothing to print.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Any, NoReturn

from curri_plugins.base.errors import CurriError, CurriWarning, write_line
from curri_plugins.cli import flags

# The model that the examples in the help use.
_EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A progress bar appears only once its task has taken this many seconds, so that quick tasks print nothing.
_PROGRESS_BAR_DELAY = 3

# The commands that have no work to share, so that only the main process of a distributed launch runs them.
_MAIN_PROCESS_ONLY = ("report", "export", "bandit", "plugins")

# The module of each command that is not in a module of its own name.
_MODULES = {
    "audit": "data",
    "score": "data",
    "compare": "evaluate",
    "report": "results",
    "export": "results",
}

# The messages of a failed write. safetensors, tokenizers, torch and datasets each wrap it in an error of their own.
_FAILED_WRITE = re.compile(
    "No space left|File too large|quota exceeded|Error while serializing: I/?[Oo]|PytorchStreamWriter failed|"
    r"unexpected pos \d+ vs|iostream error|(Permission denied|Read-only file system|a directory) \(os error"
)

# The summary and the examples of each command. Its flags are added by the function of the same name in `flags`.
COMMANDS = {
    "audit": (
        "Find problems in preference data or in questions with answers, and write a cleaned copy.",
        [
            "curri audit ranked.csv --output clean.jsonl",
            "curri audit questions.csv --eval_data test.csv",
            f"curri audit train.jsonl --eval_data test.jsonl --tokenizer {_EXAMPLE_MODEL} --max_length 512",
        ],
    ),
    "plan": (
        "Show the curriculum's grid and schedule for a dataset, without training.",
        [
            "curri plan ranked.csv",
            f"curri plan ranked.csv --model {_EXAMPLE_MODEL} --grid 2 3",
            "curri plan ranked.csv --output data/ordered.jsonl --layout llama_factory",
        ],
    ),
    "score": (
        "Add the curriculum's two difficulty columns to a dataset. An interrupted run resumes.",
        [
            f"curri score ranked.csv --model {_EXAMPLE_MODEL} --output scored.jsonl",
            f"accelerate launch -m curri_plugins score ranked.csv --model {_EXAMPLE_MODEL}",
        ],
    ),
    "train": (
        "Train with TRL's DPO trainer and the recommended methods, on preference data or on questions with answers.",
        [
            f"curri train --model_name_or_path {_EXAMPLE_MODEL} --dataset_name ranked.csv --output_dir out",
            f"curri train --model_name_or_path {_EXAMPLE_MODEL} --dataset_name questions.csv --output_dir out",
            "curri train --config dpo.yaml --curriculum --reference_policy kl_adaptive",
            "curri train --config dpo.yaml --judge my/reward-model --sampler mix_p",
        ],
    ),
    "compare": (
        "Compare a configuration with plain TRL, after the same sweep for both. An interrupted run resumes.",
        ["curri compare --config run.yaml", "curri compare --config run.yaml --arms stock config other.yaml --seeds 8"],
    ),
    "evaluate": (
        "Evaluate a model against a baseline, and give a verdict. An interrupted run resumes.",
        [
            "curri evaluate out --judge my/reward-model",
            "curri evaluate out --dataset_name test.jsonl --gate",
            "curri evaluate out mt_bench.jsonl --judge '{name: llm_score, base_url: \"http://localhost:8000/v1\"}'",
        ],
    ),
    "report": (
        "Print a run's verdict, and write an HTML report on one run or several.",
        ["curri report out", "curri report out baseline"],
    ),
    "export": (
        "Write a model that loads with transformers alone, and its model card.",
        ["curri export out merged", "curri export out/checkpoint-200 merged --dtype bfloat16"],
    ),
    "bandit": (
        "Simulate DPO with each sampler on a bandit, and plot its convergence against the theoretical bounds.",
        ["curri bandit --arms 20 --contexts 5", "curri bandit --rewards 0,0.5,1 --beta 3 --steps 5 --json"],
    ),
    "plugins": ("List the installed plugins.", ["curri plugins --json"]),
    "demo": ("Train distilgpt2 to write positive reviews.", ["curri demo --quick", "curri demo --all_methods"]),
}


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="curri", description="Check your data, train a model on it with TRL, and see whether it improved."
    )
    parser.add_argument("--version", action="version", version=metadata.version("curri-plugins"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, examples) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog="examples:" + "".join(f"\n  {example}" for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument(
            "--json", action="store_true", help="print the result as JSON to stdout, and everything else to stderr"
        )
        getattr(flags, name)(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `curri`, and return its exit status.

    The status is 0 for success, 1 if the verdict fails `--gate`, 2 for an error and 130 for an interrupt.
    """
    os.environ.setdefault("TQDM_DELAY", str(_PROGRESS_BAR_DELAY))  # tqdm reads this when it is first imported.
    with warnings.catch_warnings():
        show_other_warning = warnings.showwarning

        def show_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if issubclass(category, CurriWarning):
                write_line(f"curri: warning: {message}", sys.stderr)
            else:
                show_other_warning(message, category, *args, **kwargs)

        warnings.showwarning = show_warning
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        except Exception as error:
            message = _explain(error)
            if message is None:
                raise
            print(f"curri: error: {' '.join(message.split())}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("curri: interrupted", file=sys.stderr)
            return 130


class _Parser(argparse.ArgumentParser):
    """Raises a `CurriError` for a usage error, instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise CurriError(f"{message.removesuffix('.')}. See {self.prog} --help.")


def _explain(error: BaseException) -> str | None:
    """Return the message for an error that the user can fix, or None for a bug, which keeps its traceback."""
    if isinstance(error, CurriError):
        return str(error)
    cause: BaseException | None = error
    while cause is not None:
        if _FAILED_WRITE.search(str(cause)):
            return f"A file could not be written: {cause}. Free some space, or write to another folder."
        cause = cause.__cause__
    return str(error) if isinstance(error, OSError) else None


def _run(argv: list[str]) -> int:
    """Run a command, and return its exit status: 1 if the verdict fails `--gate`."""
    # Join `--rewards -1,0` into one argument, since argparse would read a negative value as a flag.
    joined = re.sub(r"--rewards\0(?=-[\d.])", "--rewards=", "\0".join(argv)).split("\0") if argv else []
    parser = build_parser()
    options, others = parser.parse_known_args(joined)
    if others and options.command != "train":
        flag = others[0].partition("=")[0]  # Do not print the value, which may be an API key.
        raise CurriError(f"curri {options.command} does not take {flag!r}. See curri {options.command} --help.")
    options.argv, options.others = argv, others
    sys.path.append("")  # A judge given as module:function may be in the working directory.
    if options.command in _MAIN_PROCESS_ONLY and not _is_main_process():
        return 0
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        module = import_module(f"curri_plugins.cli.{_MODULES.get(options.command, options.command)}")
        result = getattr(module, f"{options.command}_command")(options)
    if result is None or not _is_main_process():
        return 0
    record, text = result
    print(json.dumps(record, indent=1) if options.json else text)
    return 1 if "gate" in options and not record["verdict"]["passed"] else 0


def _is_main_process() -> bool:
    """Return whether this is the main process, or the only one.

    RANK counts only together with LOCAL_RANK: a cluster may set RANK for a whole node, but only a launcher sets
    LOCAL_RANK.
    """
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
