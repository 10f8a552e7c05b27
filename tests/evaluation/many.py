"""Enough distinct prompts for a verdict, in the tiny model's vocabulary."""

import itertools

from datasets import Dataset

from tests import tiny


def prompts(count):
    return [" ".join(words) for words in itertools.product(tiny.TAGS, tiny.LETTERS)][:count]


def pairs(count):
    """Every prompt prefers the same response, so a few steps learn the task."""
    return Dataset.from_dict({"prompt": prompts(count), "chosen": [" a c "] * count, "rejected": [" b c "] * count})
