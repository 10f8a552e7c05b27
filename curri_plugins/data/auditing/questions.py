"""Audits a file of questions with answers, and writes a cleaned copy of it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from curri_plugins.base import files
from curri_plugins.base.arrays import take
from curri_plugins.base.text import Row, Text
from curri_plugins.data.auditing.findings import SERIOUS, WORTH_A_LOOK, Advice, Finding, locate
from curri_plugins.data.prompt_index import question_key
from curri_plugins.data.prompts import PromptRows
from curri_plugins.data.table import write_dataset
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.judges.answers.references import (
    ANSWER_COLUMNS,
    CHOICE_COLUMNS,
    LETTER_COLUMN,
    find_column,
    reference_texts,
    value_at,
)

# The advice for each finding, in the order in which findings are reported.
ADVICE = {
    "leaked": Advice(
        SERIOUS,
        "evaluation question that is also trained on",
        "Results on them measure memorisation, and will look better than the model is.",
        "Drop those questions from the training data, as --output does.",
    ),
    "conflicting_answers": Advice(
        SERIOUS,
        "question with two different answers",
        "At least one of the answers is wrong, and the two pull the model in opposite directions.",
        "Correct the answers, or drop all of the question's rows, as --output does.",
    ),
    "unparsable_answer": Advice(
        SERIOUS,
        "answer that the judge cannot parse",
        "No response can be checked against it.",
        "Correct the answer, or pass another --judge. curri train and --output leave these rows out.",
    ),
    "missing_answer": Advice(
        SERIOUS,
        "question without an answer",
        "No response can be checked.",
        "Fill in the answer. curri train and --output leave these rows out.",
    ),
    "duplicate": Advice(
        SERIOUS,
        "copy of an earlier question",
        "Each copy is trained on again, so the model overfits to these questions.",
        "Drop the copies, as --output does.",
    ),
    "missing_question": Advice(
        WORTH_A_LOOK,
        "row without a question",
        "There is nothing to respond to.",
        "Fill in the question. curri train and --output leave these rows out.",
    ),
}
# The findings whose rows the judge cannot check.
UNCHECKABLE = ("missing_answer", "unparsable_answer")


class QuestionChecks:
    """Checks every row of a file of questions.

    Args:
        rows: The questions.
        judge: The judge that will check the responses.

    Attributes:
        findings: The findings by name.
        faults: The name of the first finding of each row that has one, by the row's number.
        column: The column that the judge reads.
    """

    def __init__(self, rows: PromptRows, judge: AnswerJudge) -> None:
        self._rows = rows
        self._judge = judge
        self.findings = {name: Finding() for name in ADVICE if name != "leaked"}
        self.faults: dict[int, str] = {}
        self.column = judge.column_in(rows.dataset[0])
        # The numbers of each question's rows.
        self._copies: defaultdict[int, list[int]] = defaultdict(list)
        references = []
        for number, row in enumerate(tqdm(rows.dataset, desc="Checking the answers", delay=3, leave=False)):
            self._copies[question_key(row["prompt"])].append(number)
            references.append(judge.references(row))
            if not references[-1]:
                self._add_uncheckable(number, row)
        for numbers in self._copies.values():
            if len(checkable := [number for number in numbers if references[number]]) > 1:
                self._add_copies(checkable, [references[number] for number in checkable])
        self.findings["missing_question"].add_rows(rows.empty_places)

    @property
    def questions(self) -> int:
        """The number of distinct questions."""
        return len(self._copies)

    def find_leaks(self, held_out: Iterable[tuple[Text, Sequence[str]]]) -> None:
        """Count the evaluation rows whose question is in the file. `held_out` has their prompts and locations."""
        finding = self.findings["leaked"] = Finding()
        for prompt, places in held_out:
            if numbers := self._copies.get(question_key(prompt)):
                finding.add_rows(places, prompt, f"also at {self._rows.places[numbers[0]]}")
                self.faults.update({number: "leaked" for number in numbers if number not in self.faults})

    def without(self, names: Iterable[str]) -> Dataset:
        """Return the dataset without the rows that have one of these findings."""
        dataset = self._rows.dataset
        dropped = set(names)
        kept = [number for number in range(len(dataset)) if self.faults.get(number) not in dropped]
        return dataset if len(kept) == len(dataset) else take(dataset, kept)

    def write_cleaned(self, output: Path, dropped_path: Path) -> dict[str, Any]:
        """Write the rows that have no finding, and a log of the others. Return a summary of both."""
        rows = self._rows
        dropped = [{"reason": "missing_question", **locate(place)} for place in rows.empty_places]
        dropped += [
            {"reason": name, **locate(rows.places[number]), "prompt": rows.dataset[number]["prompt"]}
            for number, name in sorted(self.faults.items())
        ]
        cleaned = self.without(ADVICE).remove_columns(["chosen", "rejected"])
        write_dataset(cleaned, output)
        files.write_lines(dropped_path, dropped)
        return {
            "path": str(output),
            "questions": len(cleaned),
            "dropped_path": str(dropped_path),
            "dropped": dict(Counter(record["reason"] for record in dropped).most_common()),
        }

    def _add_uncheckable(self, number: int, row: Row) -> None:
        answer = self._typed_answer(row)
        if reference_texts(answer) or (isinstance(answer, list | dict) and answer):
            self._add("unparsable_answer", number, f"the answer is {answer!r:.80}")
        else:
            self._add("missing_answer", number)

    def _add_copies(self, numbers: Sequence[int], references: Sequence[Sequence[Any]]) -> None:
        """Record the rows of one question: as conflicting if their answers differ, and otherwise as duplicates."""
        agree = all(
            any(itertools.starmap(self._judge.are_equal, itertools.product(references[0], others)))
            for others in references[1:]
        )
        if agree:
            for number in numbers[1:]:
                self._add("duplicate", number, f"also at {self._rows.places[numbers[0]]}")
        else:
            for number in numbers:
                answer = reference_texts(self._judge.answer_in(self._rows.dataset[number]))[0]
                self._add("conflicting_answers", number, f"the answer is {answer!r:.80}")

    def _add(self, name: str, number: int, note: str | None = None) -> None:
        self.faults[number] = name
        self.findings[name].add_rows([self._rows.places[number]], self._rows.dataset[number]["prompt"], note)

    def _typed_answer(self, row: Row) -> Any:
        """Return a row's answer as the file has it. Its letter is blank too if the answer names no option."""
        source = find_column(row, (*ANSWER_COLUMNS, *CHOICE_COLUMNS)) if self.column == LETTER_COLUMN else None
        return value_at(row, source or self.column)
