"""Runs that sample and have held-out prompts, with a right-or-wrong reward that notes what it sees."""

import json
from collections import defaultdict
from pathlib import Path

from datasets import Dataset

from curri_plugins import GroupCallback, OnlineSamplingCallback, online_dataset
from tests import rewarded, tiny

TRAINED = range(12)
# Their 23 greedy responses do not fill whole groups.
HELD_OUT = range(24, 47)


class Correct:
    """A response is right if its first token is even. It notes the responses to held-out prompts, by step."""

    __name__ = "correct"

    def __init__(self):
        self.seen = defaultdict(list)

    def __call__(self, completion_ids, number, trainer_state, **_):
        for row, ids in zip(number, completion_ids, strict=True):
            if row not in TRAINED:
                self.seen[trainer_state.global_step].append((row, list(ids)))
        return [is_right(ids) for ids in completion_ids]

    def responses(self, step):
        """Each held-out prompt's responses: the sampled ones, then the greedy one."""
        by_row = defaultdict(list)
        for row, ids in self.seen[step]:
            by_row[row].append(ids)
        return by_row


def is_right(ids):
    return float(ids[0] % 2 == 0)


def rows(numbers, suffix=""):
    prompts = tiny.prompts(48)
    return Dataset.from_list([{"prompt": prompts[number] + suffix, "number": number} for number in numbers])


def grpo(folder, judge, *callbacks, held_out=None, given=None, **args):
    """Four steps, each of four prompts with four responses."""
    given = {"train_dataset": rows(TRAINED), "eval_dataset": held_out or rows(HELD_OUT)} | (given or {})
    settings = {"per_device_train_batch_size": 16, "max_completion_length": 2, "max_steps": 4, "learning_rate": 1e-2}
    return rewarded.build(
        folder, judge, *callbacks, given=given, **settings | {"beta": 0.0, "policy": tiny.model()} | args
    )


def dpo(folder, judge, *callbacks, held_out=None, given=None, **args):
    """The same run with online DPO."""
    options = {"sampler": "on_policy", "candidates": 4, "resample_every": "step", "max_new_tokens": 2}
    callbacks = OnlineSamplingCallback(judge=judge, temperature=1.0, **options), GroupCallback(replay=False), *callbacks
    given = {"eval_dataset": online_dataset(held_out or rows(HELD_OUT))} | (given or {})
    settings = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 32, "max_steps": 4}
    return tiny.trainer(folder, *callbacks, data=online_dataset(rows(TRAINED)), given=given, **settings | args)


def result(folder):
    return json.loads(Path(folder, "_curri", "held_out_reward.json").read_text())
