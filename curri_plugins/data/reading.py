"""The steps that `load_preferences` and `online_dataset` share: normalising records, finding a reader, reporting."""

import functools
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from datasets import Dataset

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError, suggest, warn
from curri_plugins.base.scores import DecimalMarks
from curri_plugins.base.text import Row, Text, as_messages, squashed
from curri_plugins.data import literals, names, prompt_parts
from curri_plugins.data.examples import as_example
from curri_plugins.data.messages import TemplatedText, with_parsed_arguments
from curri_plugins.data.names import MISSING, lookup
from curri_plugins.data.options import RESPONSE_FIELDS, Columns, ReadingOptions
from curri_plugins.data.readers.scored import advice_on_lists
from curri_plugins.data.sources import Located, read_source
from curri_plugins.data.table import blank_row, build_dataset
from curri_plugins.plugins.protocols import Example, Pair, Ranking, ReadingContext
from curri_plugins.plugins.registry import BUILTIN_PACKAGE, catalogue
from curri_plugins.plugins.resolve import Plugin, resolve

# The start of the description of a dataset that we built. Any text after it says how the rows differ from the source's.
DESCRIPTION_PREFIX = "Read by curri-plugins."

# The largest fraction of rows that may have no prompt, in data without a prompt column. If the responses really repeat
# their prompt, only a few broken rows have none.
_MAX_SHARE_WITHOUT_PROMPT = 0.1

# A callback for everything that is dropped. It receives the reason and, if known, the location and the example.
OnDrop = Callable[[str, str | None, Example | None], None]


class Records:
    """A source's records, with keys in lower case and the user's `columns` applied.

    They can be iterated over only once: either directly, or through `parsed`.
    """

    def __init__(self, located: Located, columns: Columns | None = None) -> None:
        self._columns = {target: str(path) for target, path in (columns or {}).items() if path is not None}
        self._ignored = {squashed(name) for name, path in (columns or {}).items() if path is None}
        self.cells = literals.CellParser()
        self._decimal_marks = DecimalMarks()
        # The source's own spelling of each key.
        self.spellings: dict[str, str] = {}
        # The location of the current record in the source.
        self.place: str | None = None
        records = self._prepare(located)
        with self.locating_errors():
            first = next(records, None)
            if first is None:
                raise CurriError("The data has no rows.")
        self.first = first
        self._records = itertools.chain([first], records)

    def __iter__(self) -> Iterator[Row]:
        return self._records

    def parsed(self) -> Iterator[Row]:
        """Iterate over the records, parsing the messages and lists that their cells hold as text."""
        return map(self.cells.parsed, self._records)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Prefix the message of any error in the block with the location of the current record."""
        try:
            yield
        except CurriError as error:
            if self.place is None:
                raise
            raise CurriError(f"{self.place}: {error}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise CurriError(f"{self.place or 'The data'} does not have the first row's layout: {error!r}") from error

    def _prepare(self, located: Located) -> Iterator[dict[str, Any]]:
        place = ""
        for number, (place, raw) in enumerate(located):
            limits.check_size(raw, place)
            self.place = place
            if not isinstance(raw, Mapping):
                raise CurriError(f"a row must be an object with named fields, not {raw!r:.80}.")
            keys, score_keys = _normalise_keys(tuple(raw))
            self.spellings.update(zip(keys, raw, strict=True))
            # pandas writes NaN for a missing text.
            record: dict[str, Any] = {
                key: None if isinstance(value, float) and math.isnan(value) and key not in score_keys else value
                for key, value in zip(keys, raw.values(), strict=True)
            }
            if self._columns or self._ignored:
                record = self._renamed(record, is_first=number == 0)
                score_keys = _normalise_keys(tuple(record))[1]
            for key in score_keys:
                if isinstance(record[key], str):
                    self._decimal_marks.see(record[key])
            yield record
            self.place = None
        self.place = place.rpartition(",")[0] or None
        self._decimal_marks.finish()
        self.place = None

    def _renamed(self, record: dict[str, Any], is_first: bool) -> dict[str, Any]:
        """Apply the user's `columns` to a record. A path that the first record lacks raises an error."""
        found = {target: _find(record, path) for target, path in self._columns.items()}
        replaced = self._ignored | {*map(squashed, found)}
        if "rank" in found and "score" not in found:  # A score would take precedence over the rank.
            replaced |= {"score"}
        renamed = {key: value for key, value in record.items() if squashed(key) not in replaced}
        renamed |= {target: None if value is MISSING else value for target, value in found.items()}
        for target, path in self._columns.items():
            if found[target] is not MISSING:
                continue
            items = literals.parse(renamed.get("responses")) or renamed.get("responses")
            if (
                target in RESPONSE_FIELDS
                and isinstance(items, list)
                and items
                and lookup(items[0], path) is not MISSING
            ):
                renamed["responses"] = [{**item, target: names.at(item, path)} for item in items]
                del renamed[target]
            elif is_first:
                raise CurriError(f"columns= names {path!r}, which is not there. {suggest(path, record)}")
        return renamed


class Reading:
    """One pass over a source, which counts what is dropped and builds the dataset.

    With `of_prompts`, an item that is not a mapping is taken as a prompt.
    """

    def __init__(
        self, source: Any, options: ReadingOptions, keep: Iterable[str] = (), of_prompts: bool = False
    ) -> None:
        self.options = options
        columns = dict(options.columns or {})
        self._taken = {squashed(path) for target, path in columns.items() if path and target != "context"}
        located = read_source(source, options.split, columns, options.encoding, options.quoting)
        located = itertools.islice(located, options.first_rows)
        self.records = Records(_as_rows(located) if of_prompts else located, columns)
        self._name: str | None
        if isinstance(source, str | os.PathLike):
            self._name = os.fspath(source)
        else:
            self._name = getattr(getattr(source, "info", None), "dataset_name", None)
        self.dropped: Counter[str] = Counter()
        self.on_drop: OnDrop | None = None
        self._left_out = prompt_parts.UnusedPromptColumns(keep)
        # The formats of the rows so far: True for conversational, and False for plain text.
        self._formats: set[bool] = set()
        # Whether any record had a column that turns a plain prompt into a conversation.
        self._has_parts = False
        # Whether any prompt already had a chat template.
        self._has_templated = False

    def matches(self, reader: Plugin) -> bool:
        with self.records.locating_errors():
            first = self.records.first
            return reader.instance.matches(self.records.cells.parsed(first) if self._parses(reader) else first)

    def find_reader(self) -> Plugin | None:
        """Return the first reader that recognises the source, or None.

        Other packages' readers are tried first, because their layouts are more specific than the built-in ones.
        """
        for entry in sorted(catalogue().entries, key=lambda entry: entry.package == BUILTIN_PACKAGE):
            if entry.kind != "reader":
                continue
            try:
                plugin = resolve("reader", entry.name)
            except CurriError as error:
                warn(f"The reader {entry.name!r} was not tried: {error}")
                continue
            if self.matches(plugin):
                return plugin
        return None

    def choose_reader(self, prefers_lists: bool = False) -> Plugin:
        """Return the reader for the source, or raise an error that explains how to map its columns."""
        first = self.records.first
        has_list = names.column(first, names.RESPONSES) and names.column(first, names.SCORES)
        # Our own rows and distilabel's have a pair beside the list, which `find_reader` would choose.
        if prefers_lists and has_list:
            list_reader = resolve("reader", "scored_responses")
            if self.matches(list_reader):
                return list_reader
        if plugin := self.find_reader():
            return plugin
        unknown = f"No reader recognises a dataset with the columns {list(first)!s:.500}."
        if advice := advice_on_lists(first):
            raise CurriError(f"{unknown} {advice}")
        raise CurriError(
            f"{unknown} Map your columns to the standard names, as in columns={{'prompt': ..., 'chosen': ..., "
            "'rejected': ...} or columns={'prompt': ..., 'response_a': ..., 'response_b': ..., 'winner': ...} or "
            "columns={'prompt': ..., 'response': ..., 'score': ...}, with 'responses' too if a row has a list of "
            "them. Questions with answers are for curri train, curri audit and online_dataset, with "
            "columns={'prompt': ..., 'answer': ...}."
        )

    def rows(self, reader: Plugin | None = None) -> Iterator[Row]:
        """Yield the records in the form that `reader` takes."""
        records = self.records.parsed() if self._parses(reader) else self.records
        for record in records:
            self._has_parts = self._has_parts or any(prompt_parts.used_parts(record))
            yield self._completed(record)

    def items(self, reader: Plugin, records: Iterable[Row] | None = None) -> Iterator[Pair | Ranking]:
        """Yield the pairs and rankings that `reader` finds in `records`, which default to `rows`."""
        self.check_has_no_count_from()
        context = ReadingContext(self.drop, lambda: self.records.place or "")
        count = 0
        without_prompt = 0
        for item in reader.instance(self.rows(reader) if records is None else records, context):
            if not isinstance(item, Pair | Ranking):
                raise CurriError(f"the {reader} must yield a Pair or a Ranking, not {item!r:.80}.")
            count += 1
            without_prompt += not item.prompt
            yield item
        self._check_has_prompts(count, without_prompt)

    def examples(self, reader: Plugin, records: Iterable[Row] | None = None) -> Iterator[Example]:
        for number, item in enumerate(self.items(reader, records)):
            record = {**item.record, **self._template_columns(item.record)}
            yield as_example(item, number, self.records.place or f"example {number + 1}", record, self.options.chat)

    def drop(self, reason: str, example: Example | None = None) -> None:
        self.dropped[reason] += 1
        if self.on_drop:
            self.on_drop(reason, example.places[0] if example and example.places else self.records.place, example)

    def prompt_columns(self, prompt: Text, record: Row, *responses: Text, others: Row | None = None) -> dict[str, Any]:
        """Return the columns that determine the prompt's tokens, and count those that it leaves out.

        `others` holds more columns to count if the prompt leaves them out, whatever their names are.
        """
        columns = self._template_columns(record)
        self._left_out.see(record, prompt, *responses, tools=columns.get("tools"), others=others)
        return {"prompt": prompt} | columns

    def build(self, rows: Iterable[Row]) -> Dataset | None:
        """Build the dataset, or return None if there are no rows.

        If a system prompt or a history makes some rows conversational, all rows become conversational.
        """
        with self.records.locating_errors():
            dataset = build_dataset(
                map(self._in_one_format, rows), lambda: _as_chat if len(self._formats) > 1 else None
            )
        if dataset is None:
            return None
        if self.options.chat_template_kwargs and True not in self._formats:
            raise CurriError("chat_template_kwargs has no effect on plain text. Pass chat=True, or remove it.")
        self._left_out.warn(
            "Map it with columns= to 'system', 'history', 'context', 'tools' or, beside an 'instruction', 'input'. To "
            "leave it out without this warning, map its own name to None."
        )
        for name, count in (+self.records.cells.unparsed).items():
            warn(
                f"{count:,} cells of the column {name!r} look like chat messages, but its first cell does not, so "
                "they are read as plain text. Use one format in the whole column."
            )
        dataset.info.description = DESCRIPTION_PREFIX
        dataset.info.dataset_name = self._name
        return dataset

    def streamed(self, rows: Iterable[Row], columns: Iterable[str]) -> Iterator[Row]:
        """Yield the rows lazily, each with at least `columns`.

        Mixed formats raise an error, because rows that were already yielded cannot be made conversational.
        """
        blank = blank_row(columns)
        with self.records.locating_errors():
            for row in map(self._in_one_format, rows):
                if len(self._formats) > 1:
                    raise CurriError("only some rows of the stream are chats. Pass chat=True to make them all so.")
                yield blank | dict(row)

    def check_has_no_count_from(self) -> None:
        """Raise an error if `count_from` was given, for a source that holds no multiple-choice questions."""
        if self.options.count_from is not None:
            raise CurriError("count_from has no effect, since the data has no multiple-choice questions. Remove it.")

    def report(self) -> str:
        """Return the number of dropped items for each reason, as text."""
        return "; ".join(f"{count:,} {reason}" for reason, count in self.dropped.most_common())

    def _check_has_prompts(self, count: int, without_prompt: int) -> None:
        """Raise an error if there is no prompt column and the responses do not repeat a prompt.

        Without a prompt column, the prompt is the common prefix of a row's responses. If many rows have no such prefix,
        the others have one only by chance, such as "The".
        """
        first = self.records.first
        if not without_prompt or names.column(first, names.ANY_PROMPT):
            return
        if without_prompt == count or without_prompt > max(1, _MAX_SHARE_WITHOUT_PROMPT * count):
            raise CurriError(
                f"There is no prompt in {without_prompt:,} of the {count:,} rows: none of the columns "
                f"{list(first)!s:.500} is a prompt column, and the responses do not repeat a prompt. Add a column "
                "'prompt', or name yours with columns={'prompt': ...}."
            )

    def _template_columns(self, record: Row) -> dict[str, Any]:
        tools = prompt_parts.tools_of(record)
        own = names.cell(record, ("chat_template_kwargs",))
        if own is not None and not isinstance(own, Mapping):
            raise CurriError(f"chat_template_kwargs must be an object, not {own!r:.80}.")
        given = self.options.chat_template_kwargs
        optional = {"tools": tools, "chat_template_kwargs": {**given, **(own or {})} if given else own}
        return {name: value for name, value in optional.items() if value is not None}

    def _parses(self, reader: Plugin | None) -> bool:
        return reader is None or reader.traits.parses_cells

    def _completed(self, record: Row) -> Row:
        """Move a record's context into its prompt, and parse its tool calls as chat templates expect."""
        return with_parsed_arguments(prompt_parts.with_context(record, self._taken))

    def _in_one_format(self, row: Row) -> Row:
        """Return a row whose texts all have one format, and check that the rows do not mix formats."""
        is_templated = isinstance(row["prompt"], TemplatedText)
        has_messages = any(isinstance(row[name], list) for name in ("prompt", "chosen", "rejected"))
        is_chat = has_messages or (self.options.chat and not is_templated)
        self._formats.add(is_chat)
        self._has_templated |= is_templated
        if len(self._formats) > 1 and self._has_templated:
            raise CurriError("only some prompts already have a chat template. Remove it from them, or add it to all.")
        if len(self._formats) > 1 and not self._has_parts:
            raise CurriError("plain text and chat messages are mixed. Make every row one or the other.")
        return _as_chat(row) if is_chat else row


def _find(record: dict[str, Any], path: str) -> Any:
    """Look up a dotted path, which may lead into a cell that holds an object as text."""
    head, _, rest = path.partition(".")
    value = lookup(record, path)
    return lookup(literals.parse(lookup(record, head)), rest) if value is MISSING and rest else value


@functools.lru_cache(4096)
def _normalise_keys(raw_keys: tuple[Any, ...]) -> tuple[list[str], list[str]]:
    """Return the keys in lower case, and those that name a score. Keys that differ only in case keep their case."""
    counts = Counter(map(names.normal, raw_keys))
    keys = [names.normal(key) if counts[names.normal(key)] == 1 else str(key) for key in raw_keys]
    pattern = r"(?<![a-z])(score|rating|reward|rank|helpfulness|distinguishability|complexity)|(score|rating)$"
    return keys, [key for key in keys if re.search(pattern, key)]


def _as_rows(located: Located) -> Located:
    return ((place, item if isinstance(item, Mapping) else {"prompt": item}) for place, item in located)


def _as_chat(row: Row) -> Row:
    texts: dict[str, Any] = {side: as_messages(row[side], "assistant") for side in ("chosen", "rejected")}
    if "scores" in row and row.get("responses") and row["responses"][0] == row["chosen"]:
        texts["responses"] = [as_messages(text, "assistant") for text in row["responses"]]
    return {**row, "prompt": as_messages(row["prompt"], "user"), **texts}
