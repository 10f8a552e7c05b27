"""One reading of a source, and the checks that need no model."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from curri_plugins.base.text import PROMPT_COLUMNS, Row
from curri_plugins.data import examples, names
from curri_plugins.data.auditing.findings import Finding
from curri_plugins.data.options import ReadingOptions
from curri_plugins.data.prompt_index import question_key
from curri_plugins.data.prompts import located_prompts
from curri_plugins.data.reading import Reading
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Example
from curri_plugins.plugins.resolve import Plugin, Spec, resolve

_RESPONSE_COLUMNS = (*names.CHOSEN, *names.REJECTED, *names.RESPONSE)


class Checks:
    """Each filter sees all the examples, so a row may be in several findings."""

    def __init__(self, source: Any, options: ReadingOptions, reader: Spec | None, pairs: str) -> None:
        self._reading = Reading(source, options)
        self._reading.on_drop = self._note_drop
        self.reader = self._reading.choose_reader(pairs == "list") if reader is None else resolve("reader", reader)
        self.findings = {name: Finding() for name in ("empty", "tie", "unusable", "repeated_response")}
        self.rows = self.prompts = 0
        self.examples: Sequence[Example] = ()

    @contextmanager
    def read(self) -> Iterator[None]:
        """`examples` are at hand within this."""
        found = self._reading.examples(self.reader, self._records())
        with ExitStack() as stack:
            with self._reading.records.locating_errors():
                self.examples = stack.enter_context(examples.stored(map(_slim, found)))
            yield

    def run(self, filters: Sequence[Plugin], *watchers: Any) -> None:
        """Each of the `watchers` is shown every example too."""
        for plugin in filters:
            self.findings.setdefault(plugin.name, Finding())
            plugin.traits.start()
            if scan := plugin.traits.scan:
                scan(self.examples)
        prompts = array("Q")
        for example in tqdm(self.examples, desc="Checking", delay=3, leave=False):
            prompts.append(example.prompt_key)
            if not example.prompt or len(example.responses) < 2:
                self.findings["unusable"].add(example, note="one response" if example.prompt else "no prompt")
            for plugin in filters:
                if reasons := calls.reasons_to_drop(plugin, example):
                    self._add(plugin, example, reasons)
            for watcher in watchers:
                watcher.see(example)
        self.prompts = len(np.unique(prompts))

    def find_leaks(self, eval_data: Any, options: ReadingOptions) -> Finding:
        held_out = [(question_key(prompt), prompt, places) for prompt, places in located_prompts(eval_data, options)]
        wanted, seen = {key for key, _, _ in held_out}, dict[int, str]()
        for example in self.examples:
            if example.prompt and example.places and (key := question_key(example.prompt)) in wanted:
                seen.setdefault(key, example.places[0])
        finding = Finding()
        for key, prompt, places in held_out:
            if key in seen:
                finding.add_rows(places, prompt, f"also at {seen[key]}")
        return finding

    def _add(self, plugin: Plugin, example: Example, reasons: Mapping[int, str]) -> None:
        name, is_part_of_a_row = plugin.name, len(reasons) < len(example.places) and len({*example.places}) == 1
        name = (is_part_of_a_row and plugin.traits.finding_within_a_row) or name
        self.findings[name].add(example, reasons)

    def _records(self) -> Iterator[Row]:
        """A sheet cannot tell an empty response from a missing one. Readers would drop it before it is checked."""
        for record in tqdm(self._reading.rows(self.reader), desc="Reading", unit=" rows", delay=3, leave=False):
            self.rows += 1
            if None in record.values():
                blanks = [key for key in names.columns(record, _RESPONSE_COLUMNS) if record[key] is None]
                record = {**record, **dict.fromkeys(blanks, "")}
            yield record

    def _note_drop(self, reason: str, place: str | None, example: Example | None) -> None:
        name = "tie" if reason == "ties" else "empty" if "both responses" in reason else "unusable"
        self.findings[name].add_rows([place or f"{reason}, number {self._reading.dropped[reason]}"], note=reason)


def _slim(example: Example) -> Example:
    return example._replace(record={name: value for name in PROMPT_COLUMNS[1:] if (value := example.record.get(name))})
