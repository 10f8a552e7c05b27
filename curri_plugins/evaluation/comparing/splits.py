"""One split by prompt, which holds for every arm however it reads the data."""

from dataclasses import dataclass
from typing import Annotated

from datasets import Dataset
from pydantic import Field

from curri_plugins.base.checks import check
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.evaluation.comparing.arms import Arm
from curri_plugins.evaluation.questions import PAIRING, HeldOut, as_question
from curri_plugins.training.recipes import builder, inputs
from curri_plugins.training.recipes.settings import GROUPS

_TEST_SIZE = 0.2
_MAX_PROMPTS = 2000
_MIN_PROMPTS = 2


@dataclass(frozen=True)
class Splits:
    validation: HeldOut
    test: HeldOut
    openings: frozenset[int]
    """Of the prompts that no arm trains on."""
    training_prompts: int

    def training_rows(self, arm: Arm) -> Dataset:
        rows = read(arm)
        rows = inputs.select(rows, (key not in self.openings for key in _keys(rows)))
        if not len(rows):
            raise CurriError(f"The arm {arm.name!r} has no rows left to train on. Loosen its filters.")
        return rows


def read(arm: Arm) -> Dataset:
    recipe = arm.recipe()
    dataset = builder.read_split(recipe, recipe.script.dataset_train_split)
    if not isinstance(dataset, Dataset) or IMAGE_COLUMNS & set(dataset.column_names):
        raise CurriError("A comparison needs text that can be split by prompt: no streaming, and no images.")
    return inputs.with_prompts(dataset)


def split(base: Arm) -> Splits:
    """The test prompts are the first that `curri train --test_size` holds out. As many again are for validation.

    No filter applies to them: an arm must not choose its own test.
    """
    settings = {
        name: value for name, value in base.settings.items() if name not in (*GROUPS, "listwise", "pairs", "filters")
    }
    is_online = bool(settings.get("judge"))
    dataset = read(Arm(base.name, settings | ({} if is_online else {"pairs": PAIRING})))
    args, share = base.recipe().args, settings.get("test_size") or _TEST_SIZE
    check("test_size", share, Annotated[float, Field(gt=0, le=0.4)])
    seed = args.seed if args.data_seed is None else args.data_seed
    order = inputs.shuffled(openings := inputs.openings(dataset), seed)
    size = min(max(_MIN_PROMPTS, round(share * len(order))), _MAX_PROMPTS)
    if len(order) <= 2 * size:
        raise CurriError(f"{len(order)} prompts are too few to split into training, validation and test. Add more.")
    parts = [
        inputs.select(dataset, map(set(order[start : start + size]).__contains__, openings)) for start in (0, size)
    ]
    test, validation = (_held_out(rows, not is_online) for rows in parts)
    return Splits(validation, test, frozenset(key for rows in parts for key in _keys(rows)), len(order) - 2 * size)


def _keys(rows: Dataset) -> list[int]:
    return [inputs.opening_key(inputs.opening(prompt)) for prompt in rows["prompt"]]


def content(rows: Dataset) -> str:
    return digest([digest(batch) for batch in rows.with_format(None).iter(4096)])


def _held_out(rows: Dataset, has_pairs: bool) -> HeldOut:
    """Conversations that begin alike count as one prompt, since they are not independent."""
    members: dict[int, list[int]] = {}
    for number, key in enumerate(_keys(rows)):
        members.setdefault(key, []).append(number)
    kept = list(members.values())
    owners = [owner for owner, numbers in enumerate(kept) for _ in numbers]
    questions = [as_question(rows[numbers[0]]) for numbers in kept]
    return HeldOut(questions, rows.select([number for numbers in kept for number in numbers]), owners, has_pairs)
