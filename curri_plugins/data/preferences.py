"""`load_preferences`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from datasets import Dataset

from curri_plugins.data.fields import MISSING, as_score, difficulty_of, lookup
from curri_plugins.data.pairing import LIST, PAIRINGS, pair_up
from curri_plugins.data.records import Records
from curri_plugins.data.sources import read_source
from curri_plugins.data.table import build_dataset
from curri_plugins.errors import CurriError, check_choice, suggest, warn
from curri_plugins.plugins.protocols import Pair, Ranking, ReadingContext, Row, Text
from curri_plugins.plugins.registry import OURS, catalogue
from curri_plugins.plugins.resolve import Plugin, Spec, resolve

# These shape the prompt's tokens or its place in a report, so they are never left behind.
_ALWAYS_KEPT = ("tools", "chat_template_kwargs", "category")


class NoUsablePair(CurriError):
    pass


def load_preferences(
    source: Any,
    pairs: str = "top",
    columns: Mapping[str, str] | None = None,
    *,
    split: str | None = None,
    keep: Sequence[str] = (),
    reader: Spec | None = None,
    chat: bool = False,
) -> Dataset:
    """Read preference data as `prompt`, `chosen`, `rejected` and, where known, `score_chosen` and `score_rejected`.

    Ties and unusable rows are dropped, and a `CurriWarning` counts them by reason.

    Args:
        source: A file, a folder, a hub name or a `Dataset`.
        pairs: How to pair a prompt's ranked responses: `"top"` (the best with each other one), `"best_worst"`,
            `"adjacent"` or `"all"`. `"list"` is `"best_worst"` with the whole list in `responses` and `scores`.
        columns: Our names to yours, for a layout that is not recognised: `{"prompt": "question.text"}`.
        split: Of a source that has several. By default `"train"`.
        keep: Other columns to carry over.
        reader: A reader plugin. By default, the one that recognises the first row.
        chat: Make plain text into chat messages, so that the model's chat template is applied.
    """
    check_choice("pairs", pairs, PAIRINGS)
    records = Records(read_source(source, split, columns), columns)
    if reader is None and pairs == "list" and {"responses", "scores"} <= records.first.keys():
        reader = "scored_responses"  # Our own rows have a pair too.
    plugin = find_reader(records.first) if reader is None else resolve("reader", reader)
    dropped: Counter[str] = Counter()
    items = plugin.instance(records, ReadingContext(lambda reason: dropped.update([reason])))
    rows = _Rows([keep] if isinstance(keep, str) else keep, dropped, chat)
    with records.locating_errors():
        dataset = build_dataset(rows.of(_pairs(items, pairs, plugin, dropped)))
    report = "; ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    if dataset is None:
        raise NoUsablePair(f"The data holds no usable pair, read as {plugin.name!r}. Left out: {report or 'nothing'}.")
    if absent := [name for name in rows.keep if name not in dataset.column_names]:
        raise CurriError(f"keep= names {absent[0]!r}, which no row has. {suggest(absent[0], records.first)}")
    if dropped:
        warn(f"Read {len(dataset):,} pairs. Left out: {report}.")
    if 0 < rows.scored < len(dataset):
        warn(f"{len(dataset) - rows.scored:,} of the {len(dataset):,} pairs have no scores, which score_gap needs.")
    if rows.contrary:
        warn(f"In {rows.contrary:,} pairs the rejected response has the higher score. They are kept as labelled.")
    return dataset


def matching_reader(record: Row) -> Plugin | None:
    """Other packages' readers are asked first: they know a narrower layout than ours, if they know it at all."""
    for entry in sorted(catalogue().entries, key=lambda entry: entry.package == OURS):
        if entry.kind != "reader":
            continue
        try:
            plugin = resolve("reader", entry.name)
        except CurriError as error:
            warn(f"The reader {entry.name!r} was not tried: {error}")
            continue
        if plugin.instance.matches(record):
            return plugin
    return None


def find_reader(record: Row) -> Plugin:
    if plugin := matching_reader(record):
        return plugin
    raise CurriError(
        f"No reader knows a layout with the columns {list(record)}. Say which is which, as in "
        "columns={'prompt': ..., 'chosen': ..., 'rejected': ...} or "
        "columns={'prompt': ..., 'response': ..., 'score': ...}, with 'responses' too if a row has a list of them."
    )


def _pairs(items: Iterable[Pair | Ranking], pairing: str, reader: Plugin, dropped: Counter[str]) -> Iterator[Pair]:
    for item in items:
        if isinstance(item, Pair):
            if pairing == "list":
                raise CurriError(
                    f"pairs='list' needs ranked responses, but the {reader} finds pairs. Leave pairs= out."
                )
            yield item
        elif not isinstance(item, Ranking):
            raise CurriError(f"the {reader} must yield a Pair or a Ranking, not {item!r:.80}.")
        elif len(item.responses) < 2:
            dropped["prompts with fewer than two scored responses"] += 1
        else:
            yield from pair_up(item, pairing)


class _Rows:
    def __init__(self, keep: Sequence[str], dropped: Counter[str], chat: bool) -> None:
        self.keep, self._dropped, self._chat = keep, dropped, chat
        self.scored = self.contrary = 0

    def of(self, pairs: Iterable[Pair]) -> Iterator[Row]:
        is_chat = None
        for pair in pairs:
            scores = as_score(pair.score_chosen, "score_chosen"), as_score(pair.score_rejected, "score_rejected")
            if reason := _why_unusable(pair, *scores):
                self._dropped[reason] += 1
                continue
            row: dict[str, Any] = {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
            has_messages = self._chat or any(isinstance(text, list) for text in row.values())
            if is_chat not in (None, has_messages):
                raise CurriError("plain text and chat messages are mixed. Make every row one or the other.")
            if is_chat := has_messages:
                row = {column: _as_chat(text, column) for column, text in row.items()}
            if scores[0] is not None and scores[1] is not None:
                row["score_chosen"], row["score_rejected"] = scores
                self.scored += 1
                self.contrary += scores[0] < scores[1]
            if listed := pair.record.get(LIST):
                row["responses"] = [_as_chat(text, "chosen") if is_chat else text for text, _ in listed]
                row["scores"] = [float(score) for _, score in listed]
            kept = {name: lookup(pair.record, name) for name in self.keep}
            kept |= {name: pair.record[name] for name in _ALWAYS_KEPT if pair.record.get(name) is not None}
            kept |= difficulty_of(pair.record)
            yield row | {name: value for name, value in kept.items() if value is not MISSING and name not in row}


def _why_unusable(pair: Pair, score_chosen: float | None, score_rejected: float | None) -> str | None:
    if not pair.prompt:
        return "pairs without a prompt"
    if score_chosen is not None and score_chosen == score_rejected:
        return "ties"
    return "pairs of identical responses" if pair.chosen == pair.rejected else None


def _as_chat(text: Text, column: str) -> Text:
    return [{"role": "user" if column == "prompt" else "assistant", "content": text}] if isinstance(text, str) else text
