"""Evaluation on groups, on prompts alone, and with a reference that moves."""

import dataclasses
import math
from collections.abc import Callable
from statistics import fmean, pstdev
from typing import Any

from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import plain_text
from curri_plugins.judges.resolve import JudgeLog
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import resolve
from curri_plugins.sampling.groups import JudgedGroups, summarise
from curri_plugins.sampling.online import OnlineConfig
from curri_plugins.sampling.rounds import Round
from curri_plugins.sampling.scale import RewardScale
from curri_plugins.training import compat
from curri_plugins.training.batches.loader import Feed
from curri_plugins.training.batches.stored import group_rows, served_as_groups
from curri_plugins.training.config import GroupConfig, RunConfig
from curri_plugins.training.setup import build_models


def is_prompts_only(dataset: Any) -> bool:
    """Whether it came from `online_dataset`, whose responses are blank."""
    if not isinstance(dataset, Dataset):
        return False
    rows = dataset.with_format(None)[:256]
    if "chosen" in rows and "rejected" in rows:
        eos_only = rows["chosen"] == rows["rejected"] and all(text == rows["chosen"][0] for text in rows["chosen"])
        return eos_only and (not plain_text(rows["chosen"][0]) or len(rows["chosen_ids"][0]) <= 1)
    return "chosen_ids" in rows and rows["chosen_ids"] == rows.get("rejected_ids")


def open_loader(
    trainer: Any, stock: Callable[..., Any], asked: Any, config: RunConfig, scale: RewardScale
) -> tuple[Any, dict[str, float]]:
    """The loader for `get_eval_dataloader(asked)`; and the judge's metrics, if its responses were sampled just now."""
    is_named = isinstance(asked, str)
    dataset = trainer.eval_dataset[asked] if is_named else trainer.eval_dataset if asked is None else asked
    groups = _evaluated_groups(trainer, config)
    if config.online and is_prompts_only(dataset):
        feed = Feed(loader := stock(asked), groups)
        return loader, _sample_held_out(trainer, feed, dataset, config.online, groups, scale)
    if groups is None or dataset is None:
        return stock(asked), {}
    grouped = group_rows(trainer, dataset, config)
    with served_as_groups(trainer, "eval_dataset", dataset, grouped, config, asked if is_named else None):
        loader = stock(asked if is_named else None)
    if grouped.head is None:
        feed = Feed(loader, groups)
        feed.serve(feed.examples(grouped.groups, trainer.args.seed, "evaluation"))
    return loader, {}


def check_can_evaluate(trainer: Any, config: RunConfig) -> None:
    """Now, not at the first evaluation."""
    if trainer.eval_dataset is not None and _evaluated_groups(trainer, config):
        for dataset in (
            trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        ):
            if not (config.online and is_prompts_only(dataset)):
                group_rows(trainer, dataset, config)


def _evaluated_groups(trainer: Any, config: RunConfig) -> GroupConfig | None:
    if config.groups is None or config.groups.is_listwise:
        return None
    if trainer.compute_metrics is not None:
        raise CurriError(
            "compute_metrics expects the logits of pairs, but GroupCallback evaluates groups. Remove it; "
            "trainer.predict still gives the logits of the stored pairs."
        )
    return config.groups


def _sample_held_out(
    trainer: Any,
    feed: Feed,
    dataset: Dataset,
    settings: OnlineConfig,
    groups: GroupConfig | None,
    scale: RewardScale,
) -> dict[str, float]:
    """Make `feed` serve fresh on-policy responses to the prompts in `dataset`, and return the metrics."""
    model, args = compat.unwrap(trainer.model), trainer.args
    models = build_models(
        model, None, ChatTokenizer(trainer.processing_class, model).follow(dataset), args, trainer.optimizer
    )
    prompts = list(settings.find_prompts(dataset, models, args.max_length))
    sampler = resolve("pair_sampler", "on_policy", candidates=settings.sampler.traits.candidates if groups else 2)
    settings = dataclasses.replace(settings, sampler=sampler, generator=resolve("generator", "local"))
    # Round 0 every time: the same random numbers make one evaluation comparable with the next.
    round = Round(models, args.seed, 0, args.beta, scale, JudgeLog(trainer.state), keeps_groups=groups is not None)
    rollout = settings.open(round, prompts)
    judge_state = calls.export_state(settings.judge)
    judged = settings.pair_up(round, prompts, [group for chunk in rollout(prompts) for group in chunk])
    if judge_state is not None:  # Training must go as it would have without evaluation.
        settings.judge.instance.load_state_dict(judge_state)
    if not (scored := [group for group in judged if group.is_scored]):
        raise CurriError(f"The {settings.judge} scored no evaluation pair: it returned only None or NaN.")
    if unscored := len(judged) - len(scored):
        ranks.warn(f"{unscored:,} unscored evaluation pairs were left out; others fill their places.")
    filled = JudgedGroups([scored[index % len(scored)] for index in range(len(dataset))])
    feed.serve(feed.examples(filled, args.seed, "evaluation"))
    by_prompt = [fmean(group.rewards) for group in scored]
    return round.judge_log.take_metrics() | {
        "curri/reward": summarise(judged)["reward"],
        "curri/reward_standard_error": pstdev(by_prompt) / math.sqrt(max(len(by_prompt) - 1, 1)),
    }
