"""`online_dataset`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from datasets import Dataset

from curri_plugins.data.fields import as_text, difficulty_of, first_of, normal
from curri_plugins.data.preferences import matching_reader
from curri_plugins.data.readers.scored import PROMPT, prompt_of
from curri_plugins.data.records import Records
from curri_plugins.data.sources import Located, read_source
from curri_plugins.data.table import build_dataset
from curri_plugins.errors import CurriError, warn
from curri_plugins.plugins.protocols import ReadingContext, Row
from curri_plugins.seeds import digest

_ONLY_PROMPTS = ("turns.0", "text")
_REPLACED = ("prompt", "chosen", "rejected", "score_chosen", "score_rejected")


def online_dataset(
    prompts: Any, *, split: str | None = None, columns: Mapping[str, str] | None = None, chat: bool = False
) -> Dataset:
    """Make prompts into a data set that `DPOTrainer` accepts, for `OnlineSamplingCallback` to fill with pairs.

    Args:
        prompts: A list, a file or a `Dataset`. Each is a string, a list of messages, or a row with a `prompt`, whose
            other columns are kept for the judge. A `.txt` file has one a line. Of preference data, the distinct
            prompts are taken.
        split: Of a source that has several. By default `"train"`.
        columns: Our names to yours: `{"prompt": "question.text"}`.
        chat: Make plain text into chat messages, so that the model's chat template is applied.
    """
    dropped: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    records = Records(_as_rows(read_source(prompts, split, columns), spellings), columns)

    def rows() -> Iterator[Row]:
        is_chat = None
        for row in _prompt_rows(records, dropped):
            if not row["prompt"]:
                dropped["empty prompts"] += 1
                continue
            if chat and isinstance(row["prompt"], str):
                row = {**row, "prompt": [{"role": "user", "content": row["prompt"]}]}
            if is_chat not in (None, isinstance(row["prompt"], list)):
                raise CurriError("plain text and chat messages are mixed. Make every prompt one or the other.")
            is_chat = isinstance(row["prompt"], list)
            blank = [{"role": "assistant", "content": ""}] if is_chat else ""
            others = {spellings.get(name, name): value for name, value in row.items() if name not in _REPLACED}
            yield {"prompt": row["prompt"], "chosen": blank, "rejected": blank, **others, **difficulty_of(row)}

    with records.locating_errors():
        dataset = build_dataset(rows())
    if dataset is None:
        raise CurriError("There are no prompts, or all are empty.")
    if dropped:
        warn(f"Read {len(dataset):,} prompts. Left out: {'; '.join(f'{n:,} {why}' for why, n in dropped.items())}.")
    return dataset


def _as_rows(located: Located, spellings: dict[str, str]) -> Located:
    """Also notes how the user spells each column, since the judge gets them as keywords."""
    for place, item in located:
        if isinstance(item, Mapping):
            spellings.update({normal(name): name for name in item})
        yield place, item if isinstance(item, Mapping) else {"prompt": item}


def _prompt_rows(records: Records, dropped: Counter[str]) -> Iterator[Row]:
    first = records.first
    if (reader := matching_reader(first)) is None:
        if not first.keys() & {*PROMPT, "turns", "text"}:
            raise CurriError(
                f"there is no 'prompt' among the columns {list(first)}. Name the one that is, with columns=."
            )
        for record in records:
            prompt = prompt_of(record) or first_of(record, _ONLY_PROMPTS)
            yield {**record, "prompt": prompt and as_text(prompt, "prompt")}
        return
    seen = set()
    for item in reader.instance(records, ReadingContext(lambda reason: dropped.update([reason]))):
        if (key := digest(item.prompt)) in seen:
            dropped["repeated prompts"] += 1
        else:
            seen.add(key)
            yield {**item.record, "prompt": item.prompt}


def holds_preferences(source: Any, split: str | None = None, columns: Mapping[str, str] | None = None) -> bool:
    """Whether `source` is for `load_preferences`, rather than only prompts."""
    return matching_reader(Records(_as_rows(read_source(source, split, columns), {}), columns).first) is not None
