"""`online_dataset`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from datasets import Dataset

from curri_plugins.data.fields import as_text, first_of, normal
from curri_plugins.data.preferences import find_reader
from curri_plugins.data.readers.scored import PROMPT
from curri_plugins.data.records import Records
from curri_plugins.data.sources import Located, read_source
from curri_plugins.data.table import build_dataset
from curri_plugins.errors import CurriError, warn
from curri_plugins.plugins.protocols import ReadingContext, Row
from curri_plugins.seeds import digest

_PROMPT_PATHS = (*PROMPT, "turns.0")
_REPLACED = ("prompt", "chosen", "rejected", "score_chosen", "score_rejected")


def online_dataset(prompts: Any, *, split: str | None = None) -> Dataset:
    """Make prompts into a data set that `DPOTrainer` accepts, for `OnlineSamplingCallback` to fill with pairs.

    Args:
        prompts: A list, a file or a `Dataset`. Each is a string, a list of messages, or a row with a `prompt`, whose
            other columns are kept for the judge. A `.txt` file has one a line. Of preference data, the distinct
            prompts are taken.
        split: Of a source that has several. By default `"train"`.
    """
    dropped: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    records = Records(_as_rows(read_source(prompts, split), spellings), None)

    def rows() -> Iterator[Row]:
        is_chat = None
        for row in _prompt_rows(records, dropped):
            if not row["prompt"]:
                dropped["empty prompts"] += 1
                continue
            if is_chat not in (None, isinstance(row["prompt"], list)):
                raise CurriError("plain text and chat messages are mixed. Make every prompt one or the other.")
            is_chat = isinstance(row["prompt"], list)
            blank = [{"role": "assistant", "content": ""}] if is_chat else ""
            others = {spellings.get(name, name): value for name, value in row.items() if name not in _REPLACED}
            yield {"prompt": row["prompt"], "chosen": blank, "rejected": blank, **others}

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
    has_prompt = any(path.split(".")[0] in first for path in _PROMPT_PATHS)
    if has_prompt and "chosen" not in first and not isinstance(first.get("prompt"), Mapping):
        for record in records:
            prompt = first_of(record, _PROMPT_PATHS)
            yield {**record, "prompt": prompt and as_text(prompt, "prompt")}
        return
    try:
        reader = find_reader(first)
    except CurriError:
        raise CurriError(
            f"there is no 'prompt' among the columns {list(first)}. Rename the one that holds it."
        ) from None
    seen = set()
    for item in reader.instance(records, ReadingContext(lambda reason: dropped.update([reason]))):
        if (key := digest(item.prompt)) in seen:
            dropped["repeated prompts"] += 1
        else:
            seen.add(key)
            yield {**item.record, "prompt": item.prompt}
