"""Our flags, by command. They are spelt as TRL's are, with underscores, and take hyphens too. This needs no torch."""

import argparse
from typing import Any

from curri_plugins.errors import CurriError
from curri_plugins.recipe.yaml_text import load_yaml


def structured(text: str) -> Any:
    """A name or a whole number as it is; or a dict or a list, in YAML or JSON."""
    if text.lstrip().startswith(("{", "[")):
        try:
            return load_yaml(text, "The value")
        except CurriError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    return int(text) if text.isdecimal() else text


def _scale(text: str) -> Any:
    return text if text == "auto" else float(text)


class Flags:
    """One group of a command's flags. One without a default is left out of the options unless it is given."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self._group = parser.add_argument_group(title)

    def add(self, name: str, summary: str, kind: Any = structured, *aliases: str, **more: Any) -> None:
        shown = f" (default: {more['default']})" if more.get("default") not in (None, False) else ""
        form = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": more.pop("metavar", "X")}
        settings: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS} | form | more
        self._group.add_argument(f"--{name}", *aliases, help=summary + shown, **settings)
        if "_" in name:
            hidden: dict[str, Any] = settings | {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            self._group.add_argument(f"--{name.replace('_', '-')}", **hidden)


def _groups(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "groups, which are the default")
    flags.add("groups", "train on all of a prompt's judged responses at once", bool)
    flags.add("no_groups", "train on pairs, as TRL does; --pairs does that too", bool)
    flags.add("group_loss", "all_pairs (default), regression, infonca or lipo")
    flags.add(
        "group_size",
        "the most responses of a group in one step (default: all stored ones, or 8 online)",
        int,
        metavar="N",
    )
    flags.add("no_replay", "with --judge, forget the responses of earlier rounds", bool)
    flags.add("replay_size", "how many of those to keep for each prompt (default: 32)", int, metavar="N")
    flags.add("max_group_tokens", "split a batch with more (default: 2 * batch size * max_length)", int, metavar="N")


def _data(parser: argparse.ArgumentParser, keep: bool = True) -> Flags:
    flags = Flags(parser, "data")
    flags.add("columns", "our names to yours: '{prompt: question.text, score: grade}'")
    flags.add("chat", "make plain text into chat messages", bool)
    flags.add("chat_template_kwargs", "for every row's chat template: '{enable_thinking: false}'")
    flags.add("encoding", "of a text file (default: utf-8)", str)
    flags.add("quoting", "of a table: csv if quotes enclose cells, or none if they are text (default: auto)", str)
    flags.add("pairs", "from ranked responses: auto, top, best_worst, adjacent, all, balanced or list")
    flags.add("reader", "a reader plugin (default: by the columns)")
    if keep:
        flags.add("keep", "other columns to carry over", str, nargs="+", metavar="COLUMN")
        flags.add(
            "filters", "what to drop: duplicate, contradiction, empty, rip and others", nargs="+", metavar="FILTER"
        )
    return flags


def _scorers(parser: argparse.ArgumentParser) -> Flags:
    flags = Flags(parser, "curriculum; a plugin is a name, or '{name: ..., option: ...}'")
    flags.add("prompt_scorer", "how hard a prompt is (default: perplexity_spread)")
    flags.add("pair_scorer", "how clear a preference is (default: auto)")
    flags.add("cache_dir", "(default: $CURRI_CACHE, or in the Hugging Face cache)", str, metavar="DIR")
    return flags


def _curriculum(parser: argparse.ArgumentParser) -> Flags:
    flags = _scorers(parser)
    flags.add("grid", "bins of prompt complexity and of distinguishability (default: 3 3)", int, nargs=2, metavar="N")
    flags.add("selector", "chooses each step's rows (default: auto, which is grid)")
    flags.add("ordering", "the path through the grid (default: sum_pd)")
    flags.add("pacing", "proportional (default) or equal")
    flags.add("smoothing", "share of a stage in which the previous cell fades out (default: 0.1)", float)
    flags.add("ties", "spread (default) or last")
    flags.add("drop_hardest", "the share of the rows, by the pair scorer, not to train on (default: 0)", float)
    return flags


def _model(flags: Flags) -> None:
    flags.add("model_name_or_path", "the model that training starts from", str, "--model", metavar="MODEL")


def audit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a file, a folder or a hub name")
    flags = Flags(parser, "more checks")
    flags.add("eval_data", "preferences or prompts, to look for leaks", str, metavar="DATA")
    flags.add("eval_split", "of the evaluation data (default: train)", str)
    flags.add("tokenizer", "to count what --max_length cuts", str, metavar="MODEL")
    flags.add("max_length", "the trainer's (default: 1024)", int, metavar="N")
    flags.add(
        "model_name_or_path", "also finds likely wrong labels, by training briefly", str, "--model", metavar="MODEL"
    )
    flags.add("pair_scorer", "for that (default: held_out_margin)")
    flags.add("seed", "for that (default: 42)", int, metavar="N")
    flags.add("cache_dir", "for that (default: $CURRI_CACHE, or in the Hugging Face cache)", str, metavar="DIR")
    flags = Flags(parser, "results")
    flags.add(
        "output", "a .jsonl or .parquet file for the cleaned pairs, by default balanced ones", str, metavar="FILE"
    )
    flags.add("page", "(default: DATA's name with .audit.html, here or beside --output)", str, metavar="FILE")
    _data(parser).add("split", "(default: train)", str)


def score(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a file, a folder or a hub name")
    flags = Flags(parser, "scoring")
    _model(flags)
    flags.add("output", "a .jsonl or .parquet file (default: DATA's name with .scored.jsonl)", str, metavar="FILE")
    flags.add("seed", "as in training", int, default=42, metavar="N")
    _data(parser).add("split", "(default: train)", str)
    _scorers(parser)


def plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", help="a file, a folder or a hub name (default: the config's dataset_name)")
    flags = Flags(parser, "the run, as in TRL")
    flags.add("config", "the YAML file that curri train will get", str, metavar="FILE")
    flags.add("recipe", "likewise", str, metavar="NAME")
    _model(flags)
    flags.add("per_device_train_batch_size", "(default: 8)", int, metavar="N")
    flags.add("gradient_accumulation_steps", "(default: 1)", int, metavar="N")
    flags.add("num_processes", "(default: 1)", int, metavar="N")
    flags.add("num_train_epochs", "(default: 1)", float, metavar="N")
    flags.add("max_steps", "in place of epochs", int, metavar="N")
    flags.add("max_length", "rows whose prompt fills it are dropped (default: 1024)", int, metavar="N")
    flags.add("seed", "(default: 42)", int, metavar="N")
    flags.add("data_seed", "of the held-out prompts and the rows' order (default: the seed)", int, metavar="N")
    data = _data(parser)
    data.add("split", "(default: train)", str)
    data.add("test_size", "the share of prompts to hold out (default: as in curri train)", float)
    _curriculum(parser)
    _groups(parser)
    Flags(parser, "labels").add("labels", "of groups: soft or hard")
    flags = Flags(parser, "for another trainer")
    flags.add("output", "a .jsonl or .parquet file for the cleaned pairs, in the planned order", str, metavar="FILE")
    flags.add("layout", "trl (default), llama_factory, ms_swift or openrlhf", str)


def train(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "the run; every other flag of `trl dpo` works too")
    flags.add("config", "a YAML file with any of TRL's flags and ours", str, metavar="FILE")
    flags.add(
        "recipe",
        "recommended (default), stored, online, curriculum or samplers; other settings override it",
        str,
        metavar="NAME",
    )
    flags.add("no_packing", "take the stock forward pass", bool)
    flags.add("reference_policy", "kl_adaptive, per_stage, interval or fixed (default)")
    _data(parser).add("test_size", "the share of prompts to hold out (default: 0.05 of 100 or more, up to 500)", float)
    flags = _curriculum(parser)
    flags.add("curriculum", "train from easy to hard; any of its flags turns it on too", bool)
    flags.add("no_curriculum", "shuffle the rows, whatever the recipe or the config says", bool)
    _groups(parser)
    flags = Flags(parser, "health checks")
    flags.add("no_health", "do not watch the run", bool)
    flags.add("health_every", "steps between checks (default: what costs under 5%% of the run)", int, metavar="N")
    flags.add("health_stop", "save and stop at the first warning", bool)
    flags.add("health_generator", "local or vllm (default: vllm if the run samples with it)")
    flags.add("max_kl", "nats per token from the starting model, past which it warns and the reference stays", float)
    flags = Flags(parser, "online sampling, which --judge turns on")
    flags.add("judge", "a reward model, a judge plugin, module:function, or a list of them")
    flags.add("sampler", "(default: mix_p)")
    flags.add("generator", "(default: local)")
    flags.add("max_new_tokens", "(default: 128)", int, metavar="N")
    flags.add("temperature", "(default: 0.7)", float)
    flags.add("top_k", "(default: none)", int, metavar="N")
    flags.add("top_p", "(default: none)", float)
    flags.add("missing_eos_penalty", "off the reward of a response that was cut off", float)
    flags = Flags(parser, "stored scores, and labels")
    flags.add("picker", "draw each pass's pairs from stored responses: mix_p, mix_r, uniform or best_worst")
    flags.add("listwise", "LiPO's loss on each prompt's whole list", bool)
    flags.add("labels", "soft, sampled or hard (default: soft, but hard with no scores or on stored pairs)")
    flags.add("label_column", "holds the probability that chosen is better", str)
    flags.add(
        "reward_scale", "from a gap in reward to log-odds (default: auto, 1 / the spread of a prompt's scores)", _scale
    )
    flags.add("resample_every", "epoch (default), step, or a number of epochs")


def compare(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "the comparison")
    flags.add("config", "the YAML file that curri train would get", str, metavar="FILE", required=True)
    flags.add("arms", "presets, YAML files, or '{name: {setting: value}}' (default: stock config)", nargs="+")
    flags.add("trials", "settings tried for each arm, the first being its own (default: 6)", int, metavar="N")
    flags.add("seeds", "runs of each arm's best settings; 0 only tunes (default: 5)", int, metavar="N")
    flags.add("search", "ranges: '{learning_rate: [1e-5, 1e-3], beta: [0.05, 1], length: [0.5, 1, 2]}'")
    flags.add("devices", "one run at a time on each: 0 1, or cpu cpu (default: all GPUs)", nargs="+")
    flags.add("output_dir", "(default: _compare in the config's output_dir)", str, metavar="DIR")
    flags.add("dry_run", "only estimate the cost", bool)
    flags = Flags(parser, "judging, in place of the labels")
    flags.add("judge", "of held-out answers (default: the config's, if it has one)")
    flags.add("max_new_tokens", "of such an answer (default: the config's, or 128)", int, metavar="N")
    flags.add("metric", "or your own f(model, tokenizer, prompts), as module:function", str, metavar="NAME")


def export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run's output_dir, or one of its checkpoints")
    parser.add_argument("output", help="a new or empty folder")
    choices = ("float32", "bfloat16", "float16")
    Flags(parser, "export").add(
        "dtype",
        f"{', '.join(choices)} (default: as it was trained, unless that would round the update away)",
        str,
        choices=choices,
    )


def evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run's output_dir, one of its checkpoints, or any model")
    parser.add_argument("data", nargs="?", help="prompts or preferences (default: those that the run held out)")
    flags = Flags(parser, "evaluation")
    flags.add("judge", "a reward model, a judge plugin, module:function, or a list of them")
    flags.add("baseline", "(default: the model that the run started from)", str, metavar="MODEL")
    flags.add("reference", "the model that both began from (default: what their folders say)", str, metavar="MODEL")
    flags.add("limit", "use only so many prompts", int, metavar="N")
    flags.add("max_new_tokens", "(default: 256)", int, metavar="N")
    flags.add("max_length", "of a prompt with its answer (default: 2048)", int, metavar="N")
    flags.add("temperature", "(default: 0.1)", float)
    flags.add("generator", "local (default) or vllm")
    flags.add(
        "dtype", "of the models (default: their own; if those differ, on a GPU the baseline's, else float32)", str
    )
    flags.add("seed", "(default: 42)", int, metavar="N")
    flags.add("output", "a JSON file (default: in the run's _curri/evaluations)", str, metavar="FILE")
    flags = Flags(parser, "safety")
    flags.add("safety_classifier", "a sequence classifier, for the share of safe answers", metavar="MODEL")
    flags.add("safe_label", "its class for safe text")
    flags.add("unsafe_label", "or its class for unsafe text")
    flags.add("safety_labels", "texts labelled safe or unsafe, for the models to classify", str, metavar="FILE")
    _data(parser, keep=False).add("split", "(default: train)", str)
    _scorers(parser).add(
        "grid", "for the figures by cell; 1 1 for none (default: the run's)", int, nargs=2, metavar="N"
    )


def report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="a trainer's output_dir; several are compared")
    Flags(parser, "report").add("output", "(default: the first run's _curri/report.html)", str, metavar="FILE")


def bandit(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "the bandit")
    flags.add("rewards", "as in 0,0.5,1; a semicolon starts another context (default: drawn from 0 to 1)", str)
    flags.add("arms", "of a random bandit (default: 20)", int, metavar="N")
    flags.add("contexts", "of a random bandit (default: 1)", int, metavar="N")
    flags.add(
        "samplers", "also uniform_part, mix_r_guided and mix_p_guided", str, default="unif,mix_r,mix_p,mix_p_star"
    )
    flags.add("beta", "DPO's", float, default=3.0)
    flags.add("steps", "how many", int, default=10, metavar="N")
    flags.add("learning_rate", "(default: 1 / (beta^2 * arms))", float)
    flags.add("noise", "the scale of the gradient's noise", float, default=0.0)
    flags.add("seed", "of the rewards and the noise (default: 0)", int, default=0, metavar="N")
    flags.add("output", "the plot (default: bandit.png, or none with --json)", str, metavar="FILE")


def demo(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "demo")
    flags.add("quick", "a shorter run, to see that all works", bool, default=False)
    flags.add("all_methods", "Mix-P, the curriculum and reference updates, not best_worst", bool, default=False)
    flags.add("output_dir", "where the run's files go", str, default="runs/demo", metavar="DIR")
    flags.add("seed", "of the run", int, default=42, metavar="N")


def plugins(parser: argparse.ArgumentParser) -> None:
    """It has none."""
