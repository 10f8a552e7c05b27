"""Files that could be misread: each is read correctly, or raises an error that says how to read it."""

import ast
import json
import re

import pandas
import pytest
from datasets import Dataset

from curri_plugins import CurriError, CurriWarning, audit, load_preferences, online_dataset
from tests.data.test_layouts import EARLIER, SAMPLES, SYSTEM, read, triples
from tests.data.test_preferences import assistant, user, write

ASKED = [user("A metal?")]
METAL = {"prompt": ASKED, "chosen": [assistant("Tin.")], "rejected": [assistant("Wool.")]}


def error_of(source, **options):
    with pytest.raises(CurriError) as raised:
        load_preferences(source, **options)
    return str(raised.value)


@pytest.mark.parametrize("load", [load_preferences, audit, online_dataset])
@pytest.mark.parametrize(
    "source",
    [
        SAMPLES / "no_prompt.tsv",
        [{"response_a": "The train is cheap.", "response_b": "The taxi is quick.", "winner": "A"}],
        [{"chosen": "Trains are cheap.", "rejected": "Taxis are quick."}],
        [{"chosen": '"Trains."', "rejected": '"Taxis."'}],
        [{"chosen": "I think so.", "rejected": other} for other in ("I doubt it.", "I do.", "I did.", "No.", "Never.")],
    ],
)
def test_responses_that_begin_alike_by_chance_are_no_prompt(load, source):
    with pytest.raises(CurriError, match=r"There is no prompt .* columns=\{'prompt'"):
        load(source)


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("天空是什么颜色", "蓝色", "绿色"), ("2+2=", "41", "45"), ("Why", "?", "!"), ("Colour:", "blue", "black")],
)
def test_a_repeated_prompt_needs_no_spaces(prompt, chosen, rejected):
    rows = [{"chosen": prompt + chosen, "rejected": prompt + rejected}]
    assert triples(load_preferences(rows)) == [(prompt, chosen, rejected)]


def test_a_few_rows_without_a_prompt_are_dropped_and_counted():
    repeated = [{"chosen": "Why? Yes.", "rejected": "Why? No."}] * 30 + [{"chosen": "Yes.", "rejected": "No."}] * 2
    blank = [{"prompt": prompt, "chosen": "The cat.", "rejected": "The dog."} for prompt in ("Why?", None, None)]
    for rows in (repeated, blank):
        with pytest.warns(CurriWarning, match="2 pairs without a prompt"):
            assert set(load_preferences(rows)["prompt"]) == {"Why?"}


@pytest.mark.parametrize(
    "columns", [None, {"response": "messages"}, {"prompt": "messages", "response": "messages", "score": "label"}]
)
def test_labelled_conversations_give_their_last_answer_as_the_response(tmp_path, columns):
    path = SAMPLES / "kto_messages.jsonl"
    pandas.read_json(path, lines=True).to_csv(tmp_path / "table.csv", index=False)
    assert read(path, columns=columns) == read(tmp_path / "table.csv", columns=columns) == [METAL]


@pytest.mark.parametrize(("column", "label"), [("messages", "kto_tag"), ("completion", "score")])
def test_a_labelled_conversation_keeps_its_earlier_turns_and_needs_an_answer(column, label):
    prompt = [SYSTEM, *EARLIER, *ASKED]
    answers = (METAL["chosen"], 1), (METAL["rejected"], 0), ([], 1)
    with pytest.warns(CurriWarning, match="1 rows without a response"):
        found = load_preferences([{column: prompt + answer, label: value} for answer, value in answers])
    assert triples(found) == [(prompt, METAL["chosen"], METAL["rejected"])]


@pytest.mark.parametrize(
    "labels", [None, [0], [1, 1], [1, 0], [2, 1, 0], [1, -1], [1, 2, 3]], ids=lambda labels: str(labels or "voters")
)
def test_each_numbering_that_the_error_offers_does_what_the_error_says(labels):
    rows = [
        {"prompt": f"Question {number}?", "response_a": "Tin.", "response_b": "Wool.", "label": label}
        for number, label in enumerate(labels or ())
    ]
    source = rows or SAMPLES / "voters.jsonl"
    message = error_of(source)
    prompt = re.search(r"look at .*(?:line|row) \d.* for the prompt '(.*?)'", message)[1]
    readings = re.findall(r"If '(\S+)' (beats|ties with) '(\S+)', pass reader=(\{.*?\})", message)
    assert len({reading[:3] for reading in readings}) > 1 or labels == [1, 2, 3]
    assert len(readings) > 1
    for first, verb, second, reader in readings:
        if verb == "beats":
            assert (prompt, first, second) in triples(load_preferences(source, reader=ast.literal_eval(reader)))
        else:
            assert "1 ties" in error_of(source, reader=ast.literal_eval(reader))


def test_the_error_for_voters_offers_counting_from_one_and_from_zero():
    message = error_of(SAMPLES / "voters.jsonl")
    assert re.search(r"line 1, .* 'Tin.' beats 'Wool.'.*\[1, 2, 0\].*'Wool.' beats 'Tin.'.*\[0, 1, 2\]", message)


@pytest.mark.parametrize("change", [{}, {"answer": None}, {"score": None, "is_correct": [True, False]}])
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_the_error_for_a_list_of_scores_names_the_list_of_responses(tmp_path, change, suffix):
    row = json.loads((SAMPLES / "samples_as_code.jsonl").read_text()) | change
    rows = [{name: value for name, value in row.items() if value is not None}]
    write(tmp_path / "data.jsonl", rows)
    pandas.DataFrame(rows).to_csv(tmp_path / "data.csv", index=False)
    path = tmp_path / f"data.{suffix}"
    columns = ast.literal_eval(re.search(r"columns=(\{.*?\})", error_of(path))[1])
    assert columns["responses"] == "code"
    assert triples(load_preferences(path, columns=columns)) == [("2+2?", "It is 4.", "It is 5.")]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": ["Blue.", "It's blue."], "rejected": ["Pink.", "Red."]},
        {"chosen": "Blue.", "rejected": ["Pink.", "Red."]},
        {"chosen": ["Blue."], "rejected": ["Pink.", "Red."], "chosen_scores": [9], "rejected_scores": [2, 5]},
        {"chosen": [[assistant("Blue.")], [assistant("Azure.")]], "rejected": [[assistant("Pink.")]]},
    ],
)
def test_lists_of_responses_in_a_table_are_read_as_in_json(tmp_path, row):
    rows = [{"prompt": "Sky?"} | row]
    expected = list(load_preferences(rows, "list"))
    pandas.DataFrame(rows).to_csv(tmp_path / "python.csv", index=False)
    Dataset.from_list(rows).to_csv(tmp_path / "numpy.csv")
    for name in ("python.csv", "numpy.csv"):
        assert list(load_preferences(tmp_path / name, "list")) == expected
    pandas.DataFrame(rows).rename(columns={"rejected": "bad"}).to_csv(tmp_path / "own.csv", index=False)
    assert list(load_preferences(tmp_path / "own.csv", "list", {"rejected": "bad"})) == expected


@pytest.mark.parametrize("text", ['["a", "b"]', '{"a": 1}', "[1, 2]"])
def test_a_response_that_is_written_as_json_stays_one_response(tmp_path, text):
    rows = [{"prompt": "p", "chosen": chosen, "rejected": "c"} for chosen in (text, "a", "b")]
    pandas.DataFrame(rows).to_csv(tmp_path / "data.csv", index=False)
    assert read(tmp_path / "data.csv") == rows
    assert read(write(tmp_path / "data.jsonl", rows[:1])) == rows[:1]


@pytest.mark.parametrize(
    ("rejected", "message"),
    [
        (["c"] * 3, "line 2: chosen is .* It may be"),
        (["['c']", "['c']", "['c"], "line 4: other cells of rejected"),
        (["['c']", "c", "d"], "line 3: other cells of rejected"),
    ],
)
def test_a_table_that_has_lists_only_in_part_raises_an_error(tmp_path, rejected, message):
    pandas.DataFrame({"prompt": "p", "chosen": "['a', 'b']", "rejected": rejected}).to_csv(tmp_path / "data.csv")
    assert re.search(message, error_of(tmp_path / "data.csv"))
