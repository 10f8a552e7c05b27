"""Tasks from Reasoning Gym (arXiv 2505.24760), on which nothing in this package was tuned.

A tiny model reads each question without its instruction, one character at a time.
"""

import functools
import itertools
import random
import string
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.study import puzzles
from curri_plugins.base import files

# The number of questions on which the initial model is trained.
_SUPERVISED_QUESTIONS = 20_000


@dataclass(frozen=True)
class Puzzle:
    """A dataset of Reasoning Gym.

    Attributes:
        name: Its name there.
        field: The field of its metadata that holds the question without the instruction.
        characters: The characters of its questions and answers.
        options: Its configuration.
    """

    name: str
    field: str
    characters: str
    options: Mapping[str, Any]

    def draw(self, count: int, rng: random.Random) -> list[files.Record]:
        """Return prompts for the tiny model, with their answers."""
        items = questions(self.name, count, rng.randrange(2**31), **self.options)
        prompts = (item["metadata"][self.field].lower() for item in items)
        return [{"prompt": f"{p}>", "answer": item["answer"].lower()} for p, item in zip(prompts, items, strict=True)]

    def prepare(self, folder: Path) -> None:
        rng = random.Random(0)
        watched = self.draw(200, rng)
        taught = self.draw(_SUPERVISED_QUESTIONS, rng)
        batches = (rng.sample(taught, 32) for _ in itertools.count())
        puzzles.prepare_tiny_model(folder, f".>{self.characters}", batches, watched)


@functools.cache
def questions(name: str, count: int, seed: int, **options: Any) -> list[files.Record]:
    import reasoning_gym  # Only these tasks need it.

    return list(reasoning_gym.create_dataset(name, size=count, seed=seed, **options))


SPELL_BACKWARD = Puzzle("spell_backward", "word", string.ascii_lowercase, {})
COUNT_BITS = Puzzle("count_bits", "binary", string.digits, {"max_n": 2**20})
