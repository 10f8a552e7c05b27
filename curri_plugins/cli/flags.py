"""Declares the flags of each command, in a function with the command's name. This module does not import torch.

Flags are spelt with underscores, as TRL's are, and also accept hyphens.
"""

import argparse
import os
import typing
from collections.abc import Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any

from curri_plugins.base.checks import Scale, flags_of
from curri_plugins.base.errors import CurriError
from curri_plugins.recipes.settings import CURRICULUM, DATA, GROUPS, SECTIONS, TRAINING, load_yaml


def structured(text: str) -> Any:
    """Parse a flag's value: a dict or a list in YAML or JSON, a number, or otherwise a plain string."""
    if text.lstrip().startswith(("{", "[")):
        try:
            return load_yaml(text, "The value")
        except CurriError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    with suppress(ValueError):
        return int(text) if text.isdecimal() else float(text)
    return text


class Flags:
    """One group of a command's flags. A flag without a default appears in the options only if it is given."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self._group = parser.add_argument_group(title)

    def derive(self, *names: str) -> None:
        """Add flags of `curri train`, with the type, help and default of the settings fields that declare them."""
        for name in names:
            field = TRAINING[name]
            kind = _parser_of(field.type)
            default = field.default
            options: dict[str, Any] = {}
            if isinstance(default, tuple):
                options["nargs"] = len(default) or "+"
                default = " ".join(map(str, default))
            default_note = "" if kind is bool or default in (None, "") else f" (default: {default})"
            negation = "do not " if field.default is True else ""
            self.add(name, negation + field.metadata["help"] + default_note, kind, **options)

    def add(self, name: str, summary: str, kind: Any = structured, *aliases: str, **options: Any) -> None:
        """Add a flag and, if its name has underscores, a hidden alias with hyphens."""
        default_note = f" (default: {options['default']})" if options.get("default") not in (None, False) else ""
        form = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": options.pop("metavar", "X")}
        settings: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS} | form | options
        self._group.add_argument(f"--{name}", *aliases, help=summary + default_note, **settings)
        if "_" in name:
            hidden: dict[str, Any] = settings | {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            self._group.add_argument(f"--{name.replace('_', '-')}", **hidden)


def audit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a file, a folder, or the name of a dataset on the Hub")
    flags = Flags(parser, "more checks")
    flags.add(
        "eval_data", "evaluation data, to check for prompts that are also in the training data", str, metavar="DATA"
    )
    flags.add("eval_split", "the split of the evaluation data (default: train)", str)
    flags.add("judge", "the built-in judge that must parse the answers to questions (default: that of curri train)")
    flags.add("tokenizer", "a tokenizer, to count the rows that --max_length truncates", str, metavar="MODEL")
    flags.add("max_length", "the trainer's max_length (default: 1024)", int, metavar="N")
    flags.add(
        "model_name_or_path",
        "a model, which is trained briefly to find likely wrong labels",
        str,
        "--model",
        metavar="MODEL",
    )
    flags.add("pair_scorer", "the scorer that finds wrong labels (default: held_out_margin)")
    flags.add("seed", "the scorer's random seed (default: 42)", int, metavar="N")
    flags.add("cache_dir", "the score cache (default: $CURRI_CACHE, or in the Hugging Face cache)", str, metavar="DIR")
    flags = Flags(parser, "results")
    flags.add("output", "a .jsonl or .parquet file for the cleaned questions or (balanced) pairs", str, metavar="FILE")
    flags.add("page", "the HTML report (default: DATA's name with .audit.html)", str, metavar="FILE")
    _add_data_flags(parser)


def score(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a file, a folder, or the name of a dataset on the Hub")
    flags = Flags(parser, "scoring")
    _add_model_flag(flags)
    flags.add("output", "a .jsonl or .parquet file (default: DATA's name with .scored.jsonl)", str, metavar="FILE")
    flags.add("seed", "the random seed of the training run", int, default=42, metavar="N")
    _add_data_flags(parser)
    _add_scorer_flags(parser)


def plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="?", help="a file, a folder, or a dataset on the Hub (default: the config's dataset_name)"
    )
    flags = Flags(parser, "the run, as in TRL")
    flags.add("config", "the YAML file that curri train will get", str, metavar="FILE")
    flags.add("recipe", "the recipe that curri train will get", str, metavar="NAME")
    _add_model_flag(flags)
    flags.add("per_device_train_batch_size", "the batch size on each device (default: 8)", int, metavar="N")
    flags.add("gradient_accumulation_steps", "(default: 1)", int, metavar="N")
    flags.add("num_processes", "(default: 1)", int, metavar="N")
    flags.add("num_train_epochs", "(default: 1, or up to 8 for a small file under a KL target)", float, metavar="N")
    flags.add("max_steps", "the number of steps, instead of --num_train_epochs", int, metavar="N")
    flags.add("max_length", "rows whose prompt fills it are dropped (default: 1024)", int, metavar="N")
    flags.add("seed", "the random seed (default: 42)", int, metavar="N")
    flags.add("data_seed", "the seed of the split and of the order of the rows (default: --seed)", int, metavar="N")
    _add_data_flags(parser).derive("test_size")
    Flags(parser, "curriculum").derive(*CURRICULUM)
    Flags(parser, "groups, which are the default").derive(*GROUPS, "no_groups", "labels")
    flags = Flags(parser, "for another trainer")
    flags.add("output", "a .jsonl or .parquet file for the cleaned pairs, in the planned order", str, metavar="FILE")
    flags.add("layout", "trl (default), llama_factory, ms_swift or openrlhf", str)


def train(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "the run; every other flag of `trl dpo` works too")
    flags.add("config", "a YAML file with any of TRL's flags and ours", str, metavar="FILE")
    flags.add(
        "recipe",
        "recommended (default), curriculum or samplers; other settings override it",
        str,
        metavar="NAME",
    )
    remaining = dict(TRAINING)  # A flag that several callbacks share is added only once.
    for title, sections in SECTIONS.items():
        names = [name for section in sections for name in flags_of(section) if remaining.pop(name, None)]
        flags = Flags(parser, title)
        flags.derive(*names)
        if "chat" in names:
            summary = "keep plain-text questions as they are; with a built-in answer judge, --chat is the default"
            flags.add("no_chat", summary, bool, dest="chat", action="store_false")


def compare(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "the comparison")
    flags.add("config", "the YAML file that curri train would get", str, metavar="FILE", required=True)
    flags.add(
        "arms",
        "the configurations to compare: presets, YAML files, or '{name: {setting: value}}' (default: stock config)",
        nargs="+",
    )
    flags.add("trials", "the number of trials in each arm's sweep (default: 6)", int, metavar="N")
    flags.add("seeds", "the number of final runs of each arm; 0 runs only the sweep (default: 5)", int, metavar="N")
    flags.add("search", "ranges: '{learning_rate: [1e-5, 1e-3], beta: [0.05, 1], length: [0.5, 1, 2]}'")
    flags.add("devices", "the devices for parallel runs, such as 0 1 or cpu cpu (default: all GPUs)", nargs="+")
    flags.add(
        "output_dir", "where to write the results (default: _compare in the config's output_dir)", str, metavar="DIR"
    )
    flags.add("dry_run", "only estimate the cost", bool)
    flags = Flags(parser, "measuring with a judge or a metric, instead of the labels")
    flags.add("judge", "the judge of held-out answers (default: the config's, if it has one)")
    flags.add("max_new_tokens", "the length limit of a judged answer (default: the config's, or 128)", int, metavar="N")
    flags.add("metric", "your own f(model, tokenizer, prompts), as module:function", str, metavar="NAME")


def export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run's output_dir, or one of its checkpoints")
    parser.add_argument("output", help="a new or empty folder")
    choices = ("float32", "bfloat16", "float16")
    flags = Flags(parser, "export")
    flags.add("strength", "interpolate the weights: 0 is the initial model and 1 the trained one", float, default=1.0)
    flags.add(
        "dtype",
        f"{', '.join(choices)} (default: as it was trained, unless that would round the update away)",
        str,
        choices=choices,
    )


def evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run's output_dir, one of its checkpoints, or any model")
    parser.add_argument("data", nargs="?", help="prompts or preferences (default: those that the run held out)")
    flags = Flags(parser, "evaluation")
    flags.add("judge", "a reward model, a plugin, module:function, or a list (default: the run's answer judge)")
    flags.add("baseline", "the model to compare with (default: the run's initial model)", str, metavar="MODEL")
    flags.add("reference", "the initial model of both (default: read from their folders)", str, metavar="MODEL")
    flags.add(
        "strengths",
        "also evaluate weights interpolated between the initial (0) and trained (1) model",
        float,
        nargs="+",
    )
    flags.add("limit", "the maximum number of prompts", int, metavar="N")
    flags.add(
        "max_new_tokens",
        "the length limit of an answer (default: 256, or the run's if that is higher)",
        int,
        metavar="N",
    )
    flags.add("max_length", "the length limit of a prompt with its answer (default: 2048)", int, metavar="N")
    flags.add("temperature", "the sampling temperature (default: 0.1)", float)
    flags.add("generator", "local (default) or vllm")
    flags.add(
        "dtype",
        "the dtype of both models (default: their own; if they differ, the baseline's on a GPU and float32 on a CPU)",
        str,
    )
    flags.add("seed", "the random seed (default: 42)", int, metavar="N")
    flags.add("output", "a JSON file (default: in the run's _curri/evaluations)", str, metavar="FILE")
    flags.add("gate", "exit with status 1 unless the verdict is better, with no caveat", bool)
    flags = Flags(parser, "safety")
    flags.add("safety_classifier", "a sequence classifier, for the share of safe answers", metavar="MODEL")
    flags.add("safe_label", "the classifier's class for safe text")
    flags.add("unsafe_label", "the classifier's class for unsafe text, instead of --safe_label")
    flags.add("safety_labels", "texts labelled safe or unsafe, for the models to classify", str, metavar="FILE")
    flags = _add_data_flags(parser, "--dataset_test_split", "--dataset-test-split")
    flags.add("dataset_name", "the data, named as in curri train", str, metavar="DATA")
    flags.add("dataset_config", "the configuration of a dataset that has several", str, metavar="NAME")
    flags.add("dataset_streaming", "download only the split that is evaluated", bool)
    _add_scorer_flags(parser).add(
        "grid",
        "break the results down by difficulty, in this many bins; 1 1 for none (default: the run's grid)",
        int,
        nargs=2,
        metavar="N",
    )


def report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="a trainer's output_dir; several are compared")
    flags = Flags(parser, "report")
    flags.add("output", "the HTML file to write (default: the first run's _curri/report.html)", str, metavar="FILE")
    flags.add("gate", "exit with status 1 unless the first run's verdict is better, with no caveat", bool)


def bandit(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "the bandit")
    flags.add(
        "rewards", "the arms' rewards, such as 0,0.5,1; a semicolon starts another context (default: random)", str
    )
    flags.add("arms", "the number of arms of a random bandit (default: 20)", int, metavar="N")
    flags.add("contexts", "the number of contexts of a random bandit (default: 1)", int, metavar="N")
    flags.add(
        "samplers",
        "comma-separated; there are also uniform_part, mix_r_guided and mix_p_guided",
        str,
        default="unif,mix_r,mix_p,mix_p_star",
    )
    flags.add("beta", "DPO's beta", float, default=3.0)
    flags.add("steps", "the number of gradient steps", int, default=10, metavar="N")
    flags.add("learning_rate", "the step size (default: 1 / (beta^2 * arms))", float)
    flags.add("noise", "the scale of the gradient's noise", float, default=0.0)
    flags.add("seed", "the seed of the rewards and the noise (default: 0)", int, default=0, metavar="N")
    flags.add("output", "the plot (default: bandit.png, or none with --json)", str, metavar="FILE")


def demo(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "demo")
    flags.add("quick", "a shorter run, to check the installation", bool, default=False)
    flags.add("all_methods", "use Mix-P, the grid curriculum and reference updates", bool, default=False)
    flags.add("output_dir", "where the run's files go", str, default="runs/demo", metavar="DIR")
    flags.add("seed", "the random seed", int, default=42, metavar="N")


def plugins(parser: argparse.ArgumentParser) -> None:
    """Add nothing: `curri plugins` has no flags of its own."""


def _add_data_flags(parser: argparse.ArgumentParser, *split_aliases: str) -> Flags:
    flags = Flags(parser, "data")
    flags.derive(*DATA)
    flags.add("split", "the dataset's split (default: train)", str, *split_aliases)
    return flags


def _add_scorer_flags(parser: argparse.ArgumentParser) -> Flags:
    flags = Flags(parser, "scorers")
    flags.derive("prompt_scorer", "pair_scorer", "cache_dir")
    return flags


def _parser_of(kind: Any) -> Any:
    """Return the function that parses a flag with this type annotation, or one item if the type is a sequence.

    Bounds are checked later.
    """
    origin = typing.get_origin(kind)
    parts = [each for each in typing.get_args(kind) if each is not NoneType]
    if origin in (Annotated, Sequence) or (origin in (typing.Union, UnionType) and len(parts) == 1):
        return _parser_of(parts[0])
    if kind == Scale:
        return lambda text: text if text == "auto" else float(text)
    if kind in (bool, int, float, str):
        return kind
    return str if os.PathLike[str] in parts else structured


def _add_model_flag(flags: Flags) -> None:
    flags.add("model_name_or_path", "the model that training starts from", str, "--model", metavar="MODEL")
