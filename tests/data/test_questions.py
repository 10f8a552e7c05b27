"""Files of questions with answers: how they are read, and their audit."""

import json
import re
from pathlib import Path

import openpyxl
import pytest
from datasets import Dataset

from curri_plugins import CurriError, CurriWarning, MultipleChoiceJudge, NumericJudge, audit, online_dataset
from curri_plugins.cli.main import main
from curri_plugins.data.options import ReadingOptions
from curri_plugins.data.prompts import holds_preferences

pytestmark = pytest.mark.filterwarnings("error::curri_plugins.CurriWarning")

SAMPLES = Path(__file__).with_name("samples")
METAL = "Which is a metal?"
LETTERED = f"{METAL}\n\nA. Wool\nB. Tin"
TEMPLATED = "<|im_start|>user\nWhat is 0+1?<|im_end|>\n<|im_start|>assistant\n<think>"


def rewards(judge, dataset, *responses):
    return judge(completions=responses, **{name: list(dataset[name]) for name in dataset.column_names})


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("choices.jsonl", [LETTERED, "Which is a river?\n\nA. Nile\nB. Toast"]),
        ("options.jsonl", ["Which is prime?\n\nA. 4\nB. 7", "Which is prime?\n\nA. 5\nB. 9"]),
    ],
)
def test_options_are_lettered_into_the_prompt(name, prompts):
    dataset = online_dataset(SAMPLES / name)
    assert list(dataset["prompt"]) == prompts
    assert rewards(MultipleChoiceJudge(), dataset, "B", "A") == [1, 1]
    assert rewards(MultipleChoiceJudge(), dataset, "A", "B") == [0, 0]


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": {"text": ["Wool", "Tin"], "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": {"text": ["Wool", "Tin"], "label": ["1", "2"]}, "answerKey": "2"},
        {"options": [{"label": "a", "text": "Wool"}, {"label": "b", "text": "Tin"}], "answer": "b"},
        {"options": {"A": "Wool", "B": "Tin"}, "answer": "Tin"},
        {"choices": "['Wool' 'Tin']", "label": "2"},
        {"A": "Wool", "B": "Tin", "C": None, "D": None, "Answer": "(B)"},
        {"Option 1": "Wool", "Option 2": "Tin", "Correct Answer": "B) Tin"},
    ],
    ids=str,
)
def test_other_layouts_of_options(columns):
    row = online_dataset([{"question": METAL, **columns}], chat=True)[0]
    assert (row["prompt"], row["answer_letter"]) == ([{"role": "user", "content": LETTERED}], "B")
    assert {name: row[name] for name in columns} == columns


def test_columns_named_a_and_b_need_not_be_options():
    assert online_dataset([{"question": "3 + 4?", "a": 3, "b": 4, "answer": 7}])[0]["prompt"] == "3 + 4?"


def test_options_and_answers_under_other_names():
    rows = [{"question": METAL, "endings": ["Wool", "Tin"], "key": 2}]
    row = online_dataset(rows, columns={"choices": "endings", "answer": "key"})[0]
    assert (row["prompt"], row["answer_letter"]) == (LETTERED, "B")


def test_numbers_that_may_count_from_0_or_1_raise_an_error_that_asks():
    rows = [{"question": METAL, "choices": ["Wool", "Tin"], "answer": 1}]
    with pytest.raises(CurriError, match=r"'Tin' if they count from 0, and 'Wool' if they count from 1.*count_from=0"):
        online_dataset(rows)
    assert [online_dataset(rows, count_from=start)[0]["answer_letter"] for start in (0, 1)] == ["B", "A"]
    for source in (["A prompt"], SAMPLES / "options.jsonl", SAMPLES / "worked_answer.jsonl"):
        with pytest.raises(CurriError, match="count_from has no effect"):
            online_dataset(source, count_from=0)


@pytest.mark.parametrize(("answers", "letters"), [([0, 1, 2], "ABC"), ([1, 2, 3], "ABC"), ([7, 2, 1], "ABC")])
def test_the_whole_file_decides_what_a_number_means(answers, letters):
    rows = [{"question": "Which?", "choices": [7, 2, 1], "answer": answer} for answer in answers]
    assert "".join(online_dataset(rows)["answer_letter"]) == letters


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["choices.jsonl", "body.jsonl", "ground_truth.jsonl"])
def test_the_result_can_be_read_again(name, chat):
    rows = online_dataset(SAMPLES / name, chat=chat).remove_columns(["chosen", "rejected"]).to_list()[:1]
    assert online_dataset(rows, chat=chat).remove_columns(["chosen", "rejected"]).to_list() == rows


def test_the_body_is_in_the_prompt():
    dataset = online_dataset(SAMPLES / "body.jsonl")
    assert list(dataset["prompt"]) == ["A jar holds 9 plums. 4 are eaten.\n\nHow many are left?"]
    assert rewards(NumericJudge(), dataset, "5") == [1]


def test_only_a_text_column_that_nothing_uses_is_named():
    row = {"Body": "9 plums.", "Question": "How many?", "Answer": "9 plums", "question_concat": "9 plums. How many?"}
    row |= {"ID": "chal 1", "rationale": "Count them.", "Equation": "( 9 )", "level": "Level 1", "data_source": "a b"}
    online_dataset([row | {"note": "checked"}])
    with pytest.warns(CurriWarning, match=r"will not see the column 'Facts' \(1 rows\):"):
        online_dataset([row | {"Facts": "Each plum is red."}])


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_with_a_chat_template_does_not_get_it_again(chat):
    with pytest.warns(CurriWarning, match="4 prompts already have a chat template"):
        assert online_dataset(SAMPLES / "templated_prompt.jsonl", chat=chat)[0]["prompt"] == TEMPLATED


def test_a_template_that_cannot_be_kept_apart_raises_an_error():
    with pytest.raises(CurriError, match="would be applied twice"):
        online_dataset([{"system": "Be brief.", "prompt": TEMPLATED}])
    with pytest.raises(CurriError, match="only some prompts already have a chat template"):
        online_dataset([TEMPLATED, "Plain"], chat=True)
    assert online_dataset(["<s> is a tag. What is </s>?"], chat=True)[0]["prompt"][0]["role"] == "user"


def test_verls_parquet_layout(tmp_path):
    row = {"data_source": "openai/gsm8k", "prompt": [{"role": "user", "content": "3 + 4? Think."}], "ability": "math"}
    row |= {"reward_model": {"style": "rule", "ground_truth": "7"}, "extra_info": {"question": "3 + 4?", "index": 0}}
    Dataset.from_list([row]).to_parquet(tmp_path / "train.parquet")
    dataset = online_dataset(tmp_path / "train.parquet")
    assert dataset[0]["prompt"] == row["prompt"]
    for column in (None, "reward_model.ground_truth"):
        assert rewards(NumericJudge(column), dataset, "7") == [1]


def test_a_spreadsheet_keeps_its_answers_as_typed(tmp_path):
    rows = [("Quiz", ""), ("Question", "Answer"), ("Agent?", "007"), ("Five?", 5.0)]
    (tmp_path / "quiz.csv").write_text("".join(f"{question},{answer}\n" for question, answer in rows))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "quiz.xlsx")
    for name in ("quiz.csv", "quiz.xlsx"):
        dataset = online_dataset(tmp_path / name)
        assert dataset[0]["Answer"] == "007"
        assert rewards(NumericJudge(), dataset, "007", "5") == [1, 1]


def test_a_separator_that_may_mark_decimals_or_thousands_is_named(tmp_path):
    (tmp_path / "quiz.csv").write_text("Question;Answer\nHalf of 5?;2,5\nMore?;1,250\n")
    with pytest.warns(CurriWarning, match="line 3: the answer 1,250 is ambiguous"):
        assert rewards(NumericJudge(), online_dataset(tmp_path / "quiz.csv"), "2.5", "1250") == [1, 1]


@pytest.mark.parametrize(("columns", "bad"), [({}, None), ({"choices": ["Wool", "Tin"]}, "E")])
def test_questions_without_an_answer_are_counted(columns, bad):
    with pytest.warns(CurriWarning, match="1 of the 2 questions have no usable answer, as at row 1"):
        assert len(online_dataset([{"question": METAL, "answer": answer, **columns} for answer in ("B", bad)])) == 2


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"answer": "Tin", "chosen": "Tin", "rejected": "Wool"}, True),
        ({"answer": "Tin", "score": 1}, True),
        ({"answers": ["Tin", "Wool"], "scores": [1, 0]}, True),
        ({"answers": [{"answer": "Tin", "rank": 1}, {"answer": "Wool", "rank": 2}]}, True),
        ({"options": [{"id": "a", "text": "Tin"}, {"id": "b", "text": "Wool"}], "accept": ["a"], "answer": "x"}, True),
        ({"answers": ["Tin", "Stannum"]}, False),
        ({"generations": ["Tin", "Wool"], "answer": "Tin"}, False),
    ],
)
def test_preference_data_with_an_answer_column_stays_preference_data(columns, expected):
    assert holds_preferences([{"question": METAL, **columns}], ReadingOptions()) == expected


def test_a_worked_answer_is_audited():
    result = audit(SAMPLES / "worked_answer.jsonl")
    assert result["statistics"] == {"judge": "numeric", "answer_column": "answer"}
    assert not any(finding["count"] for finding in result["findings"].values())
    assert rewards(NumericJudge(), online_dataset(SAMPLES / "worked_answer.jsonl"), "7") == [1]


def test_the_audit_finds_each_fault_and_cleans_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lines = ["Question,Answer", "One?,1", "ONE?,1.0", "Two?,2", "Two?,3", "<b>Four?,many", "Five?,", ",6", "Seven?,7"]
    Path("quiz.csv").write_text("\n".join(lines))
    Path("test.txt").write_text("Eight?\nseven?\n")
    command = ["audit", "quiz.csv", "--eval_data", "test.txt", "--output", "clean.jsonl"]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {name: [each["line"] for each in found["examples"]] for name, found in result["findings"].items()} == {
        "leaked": [2],
        "conflicting_answers": [4, 5],
        "unparsable_answer": [6],
        "missing_answer": [7],
        "duplicate": [3],
        "missing_question": [8],
    }
    assert list(online_dataset("clean.jsonl")["prompt"]) == ["One?"]
    assert len(Path("clean.dropped.jsonl").read_text().splitlines()) == result["rows"] - 1 == 7
    assert main(command) == 0
    page = Path("quiz.audit.html").read_text()
    for text in (capsys.readouterr().out, page):
        assert re.search(r"2 rows: question with two different answers.*many.*numeric, with the", text, re.DOTALL)
    assert "&lt;b&gt;Four?" in page
    assert audit("quiz.csv", judge="exact_match")["findings"]["unparsable_answer"]["count"] == 0


def test_the_audit_tells_questions_apart_by_their_options():
    rows = [json.loads(line) for line in (SAMPLES / "options.jsonl").read_text().splitlines()]
    found = audit([*rows, rows[0] | {"options": ["2", "6"], "correct": "E"}], eval_data=rows[1:])["findings"]
    assert {name: each["count"] for name, each in found.items() if each["count"]} == {
        "leaked": 1,
        "unparsable_answer": 1,
    }


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("worked_answer.jsonl", {"pairs": "all"}, "pairs is for preference data"),
        ("worked_answer.jsonl", {"tokenizer": "model"}, "tokenizer is for preference data"),
        ("worked_answer.jsonl", {"judge": "llm_score"}, "only with a built-in judge"),
        ("winner.jsonl", {"judge": "numeric"}, "needs a column of answers"),
        ("winner.jsonl", {"count_from": 0}, "count_from has no effect"),
    ],
)
def test_the_audit_refuses_an_option_that_does_not_apply(name, options, message):
    with pytest.raises(CurriError, match=message):
        audit(SAMPLES / name, **options)
