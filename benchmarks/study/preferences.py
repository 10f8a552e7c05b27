"""Task 3: people's rankings. The measure is how often the implicit reward orders a held-out pair as they did."""

import random
from statistics import fmean
from typing import Any

from benchmarks.study import pretrained, vocabulary
from benchmarks.study.problem import Metrics, Problem
from benchmarks.study.settings import Preferences
from curri_plugins import CurriError, evaluate, load_preferences

_TREE = "message_tree_id"


def split_rankings(settings: Preferences) -> dict[str, list[dict[str, Any]]]:
    """By conversation tree, or in other data by prompt. The same for every seed."""
    try:
        rows = load_preferences(settings.data, pairs="list", keep=[_TREE]).to_list()
    except CurriError:  # It has no trees. Any other fault is raised again.
        rows = load_preferences(settings.data, pairs="list").to_list()
    groups = [str(row.get(_TREE, row["prompt"])) for row in rows]
    names = sorted(set(groups))
    random.Random(0).shuffle(names)
    tested, validated = (round(share * len(names)) for share in (settings.test_share, settings.validation_share))
    parts = {"test": names[:tested], "validation": names[tested:][:validated], "train": names[tested + validated :]}
    split_of = {name: split for split, some in parts.items() for name in some}
    return {
        split: [row for row, group in zip(rows, groups, strict=True) if split_of[group] == split] for split in parts
    }


def build(settings: Preferences, seed: int) -> Problem:
    start, tokenizer = pretrained.load(settings.model, settings.dtype)
    originals = {}

    def shortened(row: dict[str, Any]) -> dict[str, Any]:
        prompt = pretrained.as_prompt(row["prompt"], tokenizer, settings.prompt_tokens)
        originals[prompt] = row["prompt"]
        space = "" if tokenizer.chat_template else " "
        texts = [text if isinstance(text, str) else space + text[0]["content"] for text in row["responses"]]
        texts = [pretrained.cut(text, tokenizer, slice(settings.response_tokens)) for text in texts]
        return {"prompt": prompt, "responses": texts, "scores": row["scores"]}

    rankings = {split: [*map(shortened, rows)] for split, rows in split_rankings(settings).items()}
    if settings.trim_vocabulary:
        texts = [row["prompt"] + text for rows in rankings.values() for row in rows for text in row["responses"]]
        start, tokenizer = vocabulary.trim(start, tokenizer, texts)
    # For the end token, and for text that takes more tokens once it is cut.
    max_length = settings.prompt_tokens + settings.response_tokens + 8
    scorer = {"samples": settings.complexity_samples, "max_new_tokens": settings.complexity_tokens}

    def measure(model: Any, split: str, in_full: bool) -> Metrics:
        pairs = load_preferences(rankings[split], pairs="all")
        judge = pretrained.Classifier(settings.judge, settings, originals) if in_full and settings.judge else None
        cells = {"prompt_scorer": {"name": "perplexity_spread"} | scorer} if in_full else {"grid": (1, 1)}
        lengths = {"max_length": max_length, "max_new_tokens": settings.response_tokens}
        found = evaluate(model, start, pairs, judge, tokenizer=tokenizer, **cells, **lengths)
        accuracy = found["preference_accuracy"]
        metrics = {"accuracy": accuracy["rate"], "objective": accuracy["rate"]}
        if in_full:
            lengths = [[len(tokenizer.tokenize(pair[side])) for side in ("chosen", "rejected")] for pair in pairs]
            metrics["longer_wins"] = fmean((ours > theirs) + (ours == theirs) / 2 for ours, theirs in lengths)
            metrics |= {"pairs": accuracy["count"], "interval": accuracy["interval"]}
            metrics["by_cell"] = {cell: [each["rate"], each["count"]] for cell, each in accuracy["by_cell"].items()}
        if judge:
            metrics |= {"win_rate": found["win_rate"]["rate"], "kl": found["kl"]["per_sequence"]}
        return metrics

    return Problem(
        start=start,
        tokenizer=tokenizer,
        steps=settings.epochs * len(load_preferences(rankings["train"])) // settings.batch_size,
        max_length=max_length,
        rankings=lambda: rankings["train"],
        measure=measure,
        complexity_tokens=settings.complexity_tokens,
    )
