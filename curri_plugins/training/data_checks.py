"""Before the first step: refusing rows that cannot work, or from which nothing would be learnt."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import PROMPT_COLUMNS, Row, foreign_role
from curri_plugins.data.messages import with_parsed_arguments
from curri_plugins.sampling import stored
from curri_plugins.sampling.groups import SIDES
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.training import evaluation
from curri_plugins.training.config import RunConfig
from curri_plugins.training.reference import finding
from curri_plugins.training.setup import Setup

_ROWS_PER_READ = 256
_FAULTS = {
    "dropped_by_template": (
        "the chat template drops text from a response, so the model is not trained on it",
        "Use a template that keeps it, or take it out of the data",
    ),
    "foreign_turn": (
        "a response holds a turn that is not the model's, and the model would learn to write that",
        "Move those turns into the prompt",
    ),
}


def check_data(config: RunConfig, setup: Setup) -> None:
    dataset = setup.given_dataset
    if config.moves_reference and setup.trainer_samples and setup.has_images:
        raise CurriError("ReferenceUpdateCallback cannot sample for prompts with images, and so measures no KL.")
    has_prompts = setup.has_images or setup.trainer_samples or "prompt_ids" in dataset.column_names
    if not setup.is_dpo and (config.labelled_by or (config.moves_reference and not has_prompts)):
        raise CurriError(
            f"{config.labelled_by or 'ReferenceUpdateCallback'} needs a DPOTrainer on text, whose rows have "
            f"prompt_ids, chosen_ids and rejected_ids. These have {dataset.column_names}."
        )
    if (replaces_pairs := config.sampling or config.groups) or config.moves_reference:
        what = str(config.labelled_by) if replaces_pairs else "a moving reference"
        finding.check_nothing_precomputed(what, setup.args, dataset.column_names)
    if not setup.is_dpo:
        return
    is_prompts_only = evaluation.is_prompts_only(dataset)
    if config.online and not is_prompts_only:
        ranks.notify("Online sampling uses the dataset's prompts; its stored responses are not trained on.")
    if not config.online and is_prompts_only:
        raise CurriError("The dataset holds prompts and no pairs. Add OnlineSamplingCallback to sample them.")
    if config.sampling and not config.online and getattr(setup.args, "truncation_mode", "keep_start") != "keep_start":
        raise CurriError("Stored responses need truncation_mode='keep_start'.")
    # TRL's filter leaves its dropped rows in the table beneath the dataset, and says nothing.
    if dropped := dataset.data.num_rows - len(dataset):
        ranks.warn(f"TRL dropped {dropped:,} rows whose prompt fills max_length={setup.args.max_length}.")
    if not config.online and setup.state.global_step == 0:
        _check_chats(config, setup)
        _check_responses_differ(config, setup)
        _check_scores_differ(config, setup)


def _check_chats(config: RunConfig, setup: Setup) -> None:
    """A fault in most rows defeats the run."""
    if not (setup.is_chat and set(SIDES) <= set(setup.given_dataset.column_names)):
        return
    found: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for number, row in enumerate(_rows(setup, *PROMPT_COLUMNS, *SIDES, "responses")):
        responses = [each for each in _responses(config, row) if isinstance(each, list)]
        if text := next(
            filter(None, (setup.chat_tokenizer.template.dropped_text(row, each) for each in responses)), None
        ):
            found["dropped_by_template"].append((number, f"{text[:60]!r}"))
        if role := next(filter(None, map(foreign_role, responses)), None):
            found["foreign_turn"].append((number, f"a turn with the role {role!r}"))
        if number < _ROWS_PER_READ and any(map(_has_arguments_as_text, (row["prompt"], *responses))):
            found["arguments"].append((number, ""))
    if some := found.pop("arguments", None):
        ranks.warn(
            f"In row {some[0][0]} (from 0), a tool call's arguments are text, where most chat templates take an "
            "object. load_preferences parses them."
        )
    for name, some in found.items():
        (fault, remedy), total = _FAULTS[name], len(setup.given_dataset)
        message = (
            f"In {len(some):,} of the {total:,} rows, {fault}: first {some[0][1]}, in row {some[0][0]} (from 0). "
            f"{remedy}; or drop those rows with the filter {name}."
        )
        if 2 * len(some) > total:
            raise CurriError(message)
        ranks.warn(message)


def _check_responses_differ(config: RunConfig, setup: Setup) -> None:
    limit, keeps_end = setup.args.max_length, getattr(setup.args, "truncation_mode", None) == "keep_end"
    if "sft" in getattr(setup.args, "loss_type", ()):
        return

    def differ(prompt: list[int], responses: list[list[int]]) -> bool:
        return len({tuple([*prompt, *ids][: None if keeps_end else limit]) for ids in responses}) > 1

    for row in _rows(setup, *PROMPT_COLUMNS, "responses", "prompt_ids", *(f"{side}_ids" for side in SIDES)):
        prompt, responses = row["prompt_ids"], [row[f"{side}_ids"] for side in SIDES]
        if differ(prompt, responses):
            return
        is_listed = (config.groups or config.sampling) and row.get("responses")
        if is_listed and differ(*setup.chat_tokenizer.encode_responses(row, row["responses"])):
            return
    raise CurriError(
        f"In every row, the responses are identical within max_length={limit}, so there is nothing to learn. Raise "
        "max_length; curri audit --tokenizer says how far."
    )


def _check_scores_differ(config: RunConfig, setup: Setup) -> None:
    columns = setup.given_dataset.column_names
    if (config.groups or config.sampling) and stored.is_listed(setup.given_dataset):
        scores = (row["scores"] for row in _rows(setup, "scores"))
    elif config.reward_scale is not None and set(SCORE_COLUMNS) <= set(columns):
        scores = ([*row.values()] for row in _rows(setup, *SCORE_COLUMNS))
    else:
        return
    if all(some and None not in some and len(set(some)) == 1 for some in scores):
        raise CurriError(
            "In every row, the responses are tied by their scores, so there is nothing to learn. Correct the scores; "
            "or, to train pairs as they are labelled, remove them."
        )


def _rows(setup: Setup, *columns: str) -> Iterator[Row]:
    dataset = setup.given_dataset.with_format(None)
    for batch in dataset.select_columns([name for name in columns if name in dataset.column_names]).iter(
        _ROWS_PER_READ
    ):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _responses(config: RunConfig, row: Row) -> list[Any]:
    return row["responses"] if (config.groups or config.sampling) and row.get("responses") else [*map(row.get, SIDES)]


def _has_arguments_as_text(messages: Any) -> bool:
    return with_parsed_arguments(messages) is not messages
