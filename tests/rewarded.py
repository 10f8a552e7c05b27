"""Tiny runs of GRPO and RLOO, and a reward whose prompts are too easy, too hard or open."""

import trl
from datasets import Dataset
from transformers import PrinterCallback

from curri_plugins.base import ranks
from tests import tiny


class Judge:
    """It goes by the column `number`, and notes each call: its step, rows and rewards."""

    __name__ = "judge"

    def __init__(self):
        self.calls = []

    @staticmethod
    def topic(row):
        return ("easy", "hard", "open")[row % 3]

    def __call__(self, completion_ids, number, trainer_state, **_):
        fixed = {"easy": 1.0, "hard": 0.0}
        rewards = [
            fixed.get(self.topic(row), (sum(ids) % 4 + 4 * (place % 2)) / 8)
            for place, (row, ids) in enumerate(zip(number, completion_ids, strict=True))
        ]
        self.calls.append((trainer_state.global_step, list(number), rewards))
        return rewards

    @property
    def groups(self):
        """Each row with its rewards. It fails unless a row comes four times running."""
        fours = [(rows[n : n + 4], found[n : n + 4]) for _, rows, found in self.calls for n in range(0, len(rows), 4)]
        assert all(rows == rows[:1] * 4 for rows, _ in fours)
        return [(rows[0], rewards) for rows, rewards in fours]


class Heard:
    """A selector that takes every fifth row."""

    def __init__(self):
        self.chosen, self.results = [], []
        self.report = self.results.extend

    def __call__(self, context):
        rows = context.traversal.rows.tolist()
        self.chosen += [rows[5 * (len(self.chosen) + place) % len(rows)] for place in range(context.size)]
        return self.chosen[-context.size :]


def prompts(count):
    numbers = range(count)
    return Dataset.from_dict({"prompt": tiny.prompts(count), "number": numbers, "topic": [*map(Judge.topic, numbers)]})


def build(folder, judge, *callbacks, kind="GRPO", rows=12, policy=None, peft=None, given=None, trainer=None, **args):
    """Two epochs, with two prompts of four responses in a batch."""
    if policy is None:  # TRL loads the reference by the policy's name.
        policy = f"{folder}-start"
        ranks.on_main(lambda: tiny.model().save_pretrained(policy))
    settings = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 4}
    settings |= {"num_train_epochs": 2, "learning_rate": 1e-3}
    made = (trainer or getattr(trl, f"{kind}Trainer"))(
        policy,
        reward_funcs=judge,
        args=tiny.config(folder, getattr(trl, f"{kind}Config"), **settings | args),
        peft_config=peft,
        callbacks=list(callbacks),
        **{"processing_class": tiny.tokenizer(), "train_dataset": prompts(rows)} | (given or {}),
    )
    made.remove_callback(PrinterCallback)
    return made
