"""The defaults of `curri train` for questions with answers: a built-in judge, and the model's chat template."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row, is_chat, plain_text
from curri_plugins.judges.answers.choosing import as_answer_judge, checks_answers
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.judges.answers.references import reference_texts
from curri_plugins.recipes import builder, inputs
from curri_plugins.recipes.config import Recipe
from curri_plugins.recipes.settings import with_options

# The number of characters of the question that the judged example shows.
_EXCERPT_LENGTH = 80


def read_training_split(recipe: Recipe, resumed: Path | None) -> tuple[Recipe, Any]:
    """Read the training data. If it holds questions with answers, first choose the settings that the user left open.

    Returns:
        The recipe with those settings, and the dataset.
    """
    completed = _with_chat(recipe, resumed)
    try:
        dataset = builder.read_split(completed, recipe.script.dataset_train_split)
    except inputs.QuestionsWithoutJudge as error:
        completed = _with_chat(replace(recipe, options=with_options(recipe.options, judge=error.judge)), resumed)
        dataset = builder.read_split(completed, recipe.script.dataset_train_split)
    if "--no_chat" in recipe.options.argv and is_chat(next(iter(dataset))):
        raise CurriError("--no_chat has no effect, since the data is chat messages already. Remove it.")
    _print_choices(recipe, completed, dataset)
    return completed, dataset


def uses_chat_by_default(recipe: Recipe) -> bool:
    """Return whether plain-text prompts get the model's chat template, although the user has not asked for it."""
    options = recipe.options
    return "chat" not in options and checks_answers(getattr(options, "judge", None)) and builder.can_chat(recipe)


def _with_chat(recipe: Recipe, resumed: Path | None) -> Recipe:
    """Return the recipe with the default for `chat`. A resumed run keeps the format that it had."""
    if not uses_chat_by_default(recipe):
        return recipe
    folder = identity.run_folder(resumed) if resumed else None
    chat = files.read_json(folder / "plan.json")["settings"]["chat"] if folder else True
    return replace(recipe, options=with_options(recipe.options, chat=chat))


def _print_choices(given: Recipe, completed: Recipe, dataset: Dataset) -> None:
    if judge := as_answer_judge(getattr(completed.options, "judge", None)):
        row = dataset[0]
        how = "with" if "judge" in given.options else "chosen from"
        ranks.notify(f"Judge: {judge.name}, {how} the answers in {judge.column_in(row)!r}. {_example(judge, row)}")
    if "chat" not in given.options and getattr(completed.options, "chat", False) and is_chat(dataset[0]):
        ranks.notify("The prompts get the model's chat template. To leave plain text as it is, pass --no_chat.")


def _example(judge: AnswerJudge, row: Row) -> str:
    """Describe how the judge rewards a response that gives the row's answer."""
    prompt = row["prompt"]
    question = plain_text(prompt if isinstance(prompt, str) else prompt[-1:])
    excerpt = question if len(question) <= _EXCERPT_LENGTH else f"{question[:_EXCERPT_LENGTH]}…"
    answer = reference_texts(judge.answer_in(row))[0]
    response = f"The answer is ${answer}$." if judge.name == "math" else f"The answer is {answer}."
    return f"For {excerpt!r}, the response {response!r} gets the reward {judge.reward(prompt, response, row):g}."
