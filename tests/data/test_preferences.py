import gzip
import json
from collections import Counter

import pytest
from datasets import Dataset, DatasetDict

from curri_plugins import CurriError, CurriWarning, load_preferences, online_dataset

PAIR = {"prompt": "Why?", "chosen": " Because.", "rejected": " No."}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


CHAT = {"prompt": [user("Why?")], "chosen": [assistant("Because.")], "rejected": [assistant("No.")]}
WHOLE = {side: CHAT["prompt"] + CHAT[side] for side in ("chosen", "rejected")}
SCORES = {"score_chosen": 2.0, "score_rejected": 1.0}
SAFE_RLHF = {
    "prompt": "Why?",
    "response_0": " No.",
    "response_1": " Because.",
    "better_response_id": 1,
    "safer_response_id": 0,
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (PAIR, PAIR),
        ({"chosen": "Why? Because.", "rejected": "Why? No."}, PAIR),
        (
            {"chosen": "It is blue", "rejected": "It is black"},
            {"prompt": "It is", "chosen": " blue", "rejected": " black"},
        ),
        (
            {"chosen": "\n\nHuman: Hi\n\nAssistant: I can", "rejected": "\n\nHuman: Hi\n\nAssistant: I won't"},
            {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": " I can", "rejected": " I won't"},
        ),
        (CHAT, CHAT),
        (WHOLE, CHAT),
        ({"prompt": "Why?", **WHOLE, **SCORES}, CHAT | SCORES),
        ({"prompt": CHAT["prompt"], **WHOLE}, CHAT),
        ({**CHAT, "prompt": "Why?"}, CHAT),
        ({**CHAT, "chosen": "Because.", "rejected": "No."}, CHAT),
        ({**PAIR, "metadata": SCORES}, PAIR | SCORES),
        (
            {"Prompt": "Why?", "CHOSEN ": " Because.", "rejected": " No.", "Score_Chosen": "2", "score_rejected": 1},
            PAIR | SCORES,
        ),
        ({"prompt": "Why?", "responses": [" No.", " Because."], "scores": [1, 2]}, PAIR | SCORES),
        (
            {"prompt": "Why?", "responses": [{"text": " No.", "score": 1}, {"text": " Because.", "score": 2}]},
            PAIR | SCORES,
        ),
        (
            {
                "instruction": "Why?",
                "completions": [{"response": PAIR[s], "overall_score": SCORES[f"score_{s}"]} for s in WHOLE],
            },
            PAIR | SCORES,
        ),
        (
            {"prompt": "Why?", "answers": [{"answer": " No.", "rank": 2}, {"answer": " Because.", "rank": 1}]},
            PAIR | {"score_chosen": -1, "score_rejected": -2},
        ),
        *(
            (PAIR | {name.format("chosen"): 2, name.format("rejected"): 1}, PAIR | SCORES)
            for name in ("{}_rating", "{}-rating", "{}_score")
        ),
        ({"system": "", "question": "Why?", "chosen": "Because.", "rejected": "No."}, CHAT),
        (
            {"system": "Be brief.", "input": "Why?", "chosen": "Because.", "rejected": "No."},
            CHAT | {"prompt": [{"role": "system", "content": "Be brief."}, user("Why?")]},
        ),
        (
            {"conversations": [{"from": "human", "value": "Why?"}]}
            | {side: {"from": "gpt", "value": PAIR[side].strip()} for side in WHOLE},
            CHAT,
        ),
        (
            {
                "input": {"messages": CHAT["prompt"]},
                "preferred_output": CHAT["chosen"],
                "non_preferred_output": CHAT["rejected"],
            },
            CHAT,
        ),
        (SAFE_RLHF, PAIR),
    ],
)
def test_layouts(tmp_path, row, expected):
    assert list(load_preferences(write(tmp_path / "data.jsonl", [row]))) == [expected]


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [("top", "ab ac ad"), ("best_worst", "ad"), ("adjacent", "ab bc cd"), ("all", "ab ac ad bc bd cd")],
)
def test_pairings(pairs, expected):
    dataset = load_preferences([{"prompt": "p", "responses": list("cadb"), "ranks": [3, 1, 4, 2]}], pairs)
    assert " ".join(row["chosen"] + row["rejected"] for row in dataset) == expected
    assert all(row["score_chosen"] > row["score_rejected"] for row in dataset)


def test_helpsteer_by_any_grade_and_safe_rlhf_by_safety():
    rows = [
        {"prompt": "Why?", "response": PAIR[side], "helpfulness": grade, "verbosity": -grade}
        for side, grade in (("rejected", 1), ("chosen", 2))
    ]
    assert list(load_preferences(rows)) == [PAIR | SCORES]
    assert load_preferences(rows, columns={"score": "verbosity"})[0]["chosen"] == " No."
    assert load_preferences([SAFE_RLHF], reader={"name": "safe_rlhf", "prefer": "safer"})[0]["chosen"] == " No."


@pytest.mark.parametrize("chat", [False, True])
def test_a_list_is_its_best_and_worst_pair_with_all_responses_and_reads_back(chat):
    dataset = load_preferences([{"prompt": "p", "responses": list("cab"), "ranks": [3, 1, 2]}], "list", chat=chat)
    a, b, c = ([assistant(text)] if chat else text for text in "abc")
    assert [dataset[0][name] for name in ("chosen", "rejected", "responses", "scores")] == [
        a,
        c,
        [a, b, c],
        [-1, -2, -3],
    ]
    assert list(load_preferences(dataset, "list")) == list(dataset)


def test_every_kind_of_source_gives_the_same(tmp_path):
    rows = [PAIR, {**PAIR, "prompt": "Wieso? 猫"}]
    dataset = Dataset.from_list(rows)
    (tmp_path / "folder").mkdir()
    write(tmp_path / "folder" / "train.jsonl", rows)
    write(tmp_path / "folder" / "test.jsonl", rows[:1])
    dataset.to_parquet(tmp_path / "data.parquet")
    DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "saved")
    (tmp_path / "list.json").write_text(json.dumps(rows, indent=2))
    windows = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode("utf-8-sig")
    (tmp_path / "WINDOWS.JSONL").write_bytes(windows)
    (tmp_path / "data.jsonl.gz").write_bytes(gzip.compress(windows))
    for name in ("folder", "data.parquet", "saved", "list.json", "WINDOWS.JSONL", "data.jsonl.gz"):
        assert list(load_preferences(tmp_path / name)) == rows, name
    assert list(load_preferences(dataset)) == rows
    assert [len(load_preferences(tmp_path / name, split="test")) for name in ("folder", "saved")] == [1, 1]


def test_a_hub_name_goes_to_datasets(monkeypatch):
    hub = {"someone/data": DatasetDict(train_prefs=Dataset.from_list([PAIR]), test_prefs=Dataset.from_list([CHAT]))}
    monkeypatch.setattr("datasets.load_dataset", hub.__getitem__)
    assert list(load_preferences("someone/data", split="train_prefs")) == [PAIR]
    with pytest.raises(CurriError, match="Choose one with split="):
        load_preferences("someone/data")


def test_columns_and_keep():
    row = {
        "q": {"Text": "Why?"},
        "outs": [{"body": " No.", "m": {"v": 1}}, {"body": " Because.", "m": {"v": 2}}],
        "id": 7,
    }
    columns = {"prompt": "q.text", "responses": "outs", "response": "body", "score": "m.v"}
    assert list(load_preferences([row], columns=columns, keep=["id"])) == [{**PAIR, **SCORES, "id": 7}]


def test_tool_calls_survive():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    rows = [{**CHAT, "tools": [{"name": "f"}]}, {**CHAT, "chosen": [call], "tools": [{"name": "g", "strict": True}]}]
    assert list(load_preferences(rows)) == rows
    rows = [CHAT, CHAT | {"chat_template_kwargs": {"think": True}}]
    assert list(load_preferences(rows)["chat_template_kwargs"]) == [{}, {"think": True}]


def test_dropped_rows_are_counted_by_reason():
    rows = [
        PAIR | SCORES,
        PAIR | {"score_chosen": 1, "score_rejected": 1},
        PAIR | {"chosen": None},
        PAIR | {"chosen": " No."},
    ]
    with pytest.warns(CurriWarning, match="1 ties; 1 pairs without both responses; 1 pairs of identical responses"):
        assert len(load_preferences(rows)) == 1


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ('{"prompt": "cut', "line 2 is not valid JSON"),
        ("[1]", "line 2: a row must be an object"),
        (json.dumps(PAIR | {"score_chosen": float("nan")}), "line 2: score_chosen is nan"),
        (json.dumps(PAIR | {"score_chosen": "high"}), "line 2: score_chosen is 'high'"),
        (json.dumps(CHAT), "line 2: plain text and chat messages are mixed"),
        (json.dumps(PAIR | {"chosen": [{"text": "x"}]}), "line 2: each message of chosen needs"),
        (json.dumps(PAIR | {"chosen": "\ud83d"}), "line 2: the text holds an unpaired surrogate"),
        ("[" * 501 + "]" * 501, "the limit is 500 levels"),
        ("[" * 100_000, "line 2 is nested too deeply"),
        ("x" * 10_000_001, "line 2 has more than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_row_is_named(tmp_path, second_line, message):
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(PAIR)}\n{second_line}\n")
    with pytest.raises(CurriError, match=message):
        load_preferences(tmp_path / "data.jsonl")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.jsonl", {}, "no file or folder"),
        ([], {}, "no rows"),
        ([{"x": 1}], {}, "Map your columns"),
        ([PAIR], {"pairs": "best"}, "best_worst"),
        ([PAIR], {"columns": {"question": "prompt"}}, "standard column names"),
        ([PAIR], {"columns": {"prompt": "promt"}}, "Did you mean 'prompt'"),
        ([PAIR], {"keep": ["id"]}, "which no row has"),
        ([PAIR | {"score_chosen": 1, "score_rejected": 1}], {}, "no usable pair.*1 ties"),
        ([{"prompt": "p", "responses": ["r"] * 300, "scores": [1] * 300}], {}, "limit is 256"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(CurriError, match=message):
        load_preferences(source, **options)


def test_openassistant_flat_and_nested_agree():
    def message(name, role, *replies, **more):
        return {"message_id": name, "text": name, "role": role, "replies": list(replies), **more}

    def flat(node, parent=None):
        yield {key: value for key, value in node.items() if key != "replies"} | {"parent_id": parent}
        for reply in node["replies"]:
            yield from flat(reply, node["message_id"])

    follow_up = message("q2", "prompter", message("d", "assistant", rank=1), message("e", "assistant", rank=0))
    replies = [
        message("a", "assistant", follow_up, rank=1),
        message("b", "assistant", rank=0),
        message("c", "assistant"),
    ]
    tree = message("q", "prompter", *replies, message("x", "assistant", rank=2, deleted=True))
    expected = [([user("q")], "b", "a"), ([user("q"), assistant("a"), user("q2")], "e", "d")]
    orphan = {"message_id": "o", "parent_id": "lost", "role": "assistant", "text": "o", "rank": 0}
    for source, report in (
        ([{"prompt": tree}], "1 unranked replies; 1 deleted"),
        ([orphan, *flat(tree)][::-1], "1 messages whose"),
    ):
        with pytest.warns(CurriWarning, match=report):
            dataset = load_preferences(source)
        assert [
            (row["prompt"], row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in dataset
        ] == expected


def test_real_files(shared_data):
    oasst = load_preferences(shared_data / "oasst1_messages.jsonl")
    gaps = Counter(row["score_chosen"] - row["score_rejected"] for row in oasst)
    assert 690 < len(oasst) <= 714
    assert gaps[1] > gaps[2] > gaps[3] > 0
    assert all(row["prompt"][-1]["role"] == "user" for row in oasst)
    assert len(load_preferences(shared_data / "oasst_trees.jsonl")) > 100
    for name, path in (("ultrafeedback_pairs.jsonl", "metadata"), ("ultrafeedback_binarized.jsonl", None)):
        scores = [json.loads(line) for line in (shared_data / name).read_text().split("\n") if line]
        scores = [row[path] if path else row for row in scores if row["chosen"] != row["rejected"]]
        assert len(load_preferences(shared_data / name)) == sum(
            s["score_chosen"] != s["score_rejected"] for s in scores
        )
    assert all(row["prompt"].endswith("\n\nAssistant:") for row in load_preferences(shared_data / "hh_rlhf.jsonl"))
    for name in ("sharegpt_dpo.json", "openai_dpo.jsonl"):
        assert [row["prompt"][-1]["role"] for row in load_preferences(shared_data / name)] == ["user"] * 40
    assert len(online_dataset(shared_data / "mt_bench_questions.jsonl")) == 80
    assert len(online_dataset(shared_data / "oasst1_messages.jsonl")) > 300


def test_online_dataset_takes_lists_files_and_datasets(tmp_path):
    (tmp_path / "prompts.txt").write_text("One\n\nTwo\n")
    rows = [{"prompt": "One", "Answer": [1, 2]}, {"prompt": "Two", "Answer": [3]}]
    for source in (
        ["One", "Two"],
        tmp_path / "prompts.txt",
        write(tmp_path / "p.jsonl", rows),
        Dataset.from_list(rows),
    ):
        assert list(online_dataset(source)["prompt"]) == ["One", "Two"]
    assert list(online_dataset(rows)["Answer"]) == [[1, 2], [3]]
    assert online_dataset([CHAT["prompt"]])[0]["prompt"] == CHAT["prompt"]
    with pytest.warns(CurriWarning, match="1 repeated prompts"):
        assert list(online_dataset([PAIR, PAIR])["prompt"]) == ["Why?"]
    for source, message in (([], "no rows"), ([{"x": 1}], "no 'prompt'"), (["a", CHAT["prompt"]], "mixed")):
        with pytest.raises(CurriError, match=message):
            online_dataset(source)
