"""Other tools' layouts, each with the keys that its own documentation gives."""

import json
import warnings
from pathlib import Path

import pandas
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from curri_plugins import CurriError, CurriWarning, load_preferences, online_dataset
from tests.data.test_preferences import assistant, user, write

SAMPLES = Path(__file__).parent / "samples"
Q, GOOD, BAD = "Name a fruit.", "Pear.", "Brick."
PLAIN = {"prompt": Q, "chosen": GOOD, "rejected": BAD}
CHAT = {"prompt": [user(Q)], "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]}
SYSTEM, EARLIER = {"role": "system", "content": "Be brief."}, [user("Hi."), assistant("Hello.")]
FULL = CHAT | {"prompt": [SYSTEM, *EARLIER, user(Q)]}
WHOLE = {side: CHAT["prompt"] + CHAT[side] for side in ("chosen", "rejected")}
SIDES = {"prompt": Q, "response_a": BAD, "response_b": GOOD}
TOOL = {"name": "weigh", "parameters": {}}


def read(source, **options):
    """Without a warning, and without the scores."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", CurriWarning)
        return [{name: row[name] for name in PLAIN} for row in load_preferences(source, **options)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "history.jsonl",
            {"prompt": [user("How warm is Oslo in July?"), assistant("About 18 C."), user("And in winter?")]},
        ),
        ("system_implicit_prompt.jsonl", {"prompt": [{"role": "system", "content": "Answer in French."}, user(Q)]}),
        ("system_blank.jsonl", CHAT | {"prompt": [user(Q), assistant("Fig."), user("And another?")]}),
        ("role_human.jsonl", CHAT),
        ("messages_in_cells.csv", CHAT),
        ("winner.jsonl", PLAIN),
        ("rejected_response.jsonl", CHAT),
        ("messages_as_prompt.jsonl", CHAT),
        ("generations.jsonl", PLAIN),
    ],
)
def test_sample_files(name, expected):
    (row,) = read(SAMPLES / name)
    assert row | expected == row
    assert list(online_dataset(SAMPLES / name)["prompt"]) == [row["prompt"]]


def label_studio(selected):
    return {"result": [{"type": "pairwise", "value": {"selected": selected}}]}


def parts(role, text):
    return {"role": role, "parts": [{"text": text}]}


LAYOUTS = {
    "swift 2": (
        {"system": "Be brief.", "query": Q, "response": GOOD, "rejected_response": BAD, "history": [["Hi.", "Hello."]]},
        FULL,
    ),
    "swift 3": ({"messages": [*FULL["prompt"], assistant(GOOD)], "rejected_response": [assistant(BAD)]}, FULL),
    "swift whole": ({"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]}, CHAT),
    "swift exchanges": ({"conversation": [{"human": Q, "assistant": GOOD}], "rejected_response": BAD}, CHAT),
    "axolotl argilla": ({"instruction": Q, "chosen_response": GOOD, "rejected_response": BAD}, PLAIN),
    "nemo aligner": (
        {"prompt": Q, "chosen_response": GOOD, "rejected_response": BAD, "chosen_reward": 2, "rejected_reward": 1},
        PLAIN,
    ),
    "nemo rl": (
        {
            "context": FULL["prompt"],
            "completions": [{"rank": 1, "completion": [assistant(BAD)]}, {"rank": 0, "completion": [assistant(GOOD)]}],
        },
        FULL,
    ),
    "helpsteer 2": ({"prompt": Q, "response_1": GOOD, "response_2": BAD, "preference_strength": -1}, PLAIN),
    "helpsteer 3": ({"context": [user(Q)], "response1": BAD, "response2": GOOD, "overall_preference": 1}, CHAT),
    "distilabel 0": ({"input": Q, "generations": [BAD, GOOD], "rating": [1.0, 5.0]}, PLAIN),
    "distilabel chat": ({"messages": FULL["prompt"], "generations": [BAD, GOOD], "ratings": [1, 5]}, FULL),
    "distilabel formatted": (
        {"prompt": "Hi.", "messages": FULL["prompt"]} | {side: FULL["prompt"] + FULL[side] for side in WHOLE},
        FULL,
    ),
    "binarized": ({"prompt": Q, "prompt_id": "x1", "messages": WHOLE["chosen"], **WHOLE}, CHAT),
    "llama-factory old": ({"instruction": Q, "input": "", "output": [GOOD, BAD]}, PLAIN),
    "llama-factory v1": (
        {
            f"{side}_messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in WHOLE[side]]
            for side in WHOLE
        },
        CHAT,
    ),
    "gemini": (
        {
            "system_instruction": {"parts": [{"text": "Be brief."}]},
            "contents": [parts("user", "Hi."), parts("model", "Hello."), parts("user", Q)],
            "completions": [{"score": n, "completion": parts("model", text)} for n, text in enumerate([BAD, GOOD])],
        },
        FULL,
    ),
    "arena": ({"conversation_a": WHOLE["rejected"], "conversation_b": WHOLE["chosen"], "winner": "model_b"}, CHAT),
    "mt-bench": (
        {f"conversation_{tag}": WHOLE[side] + EARLIER for tag, side in zip("ab", WHOLE, strict=True)}
        | {"winner": "model_a", "turn": 1, "question_id": 81},
        CHAT,
    ),
    "arena 55k": (
        {name: json.dumps([text]) for name, text in SIDES.items()}
        | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0},
        CHAT,
    ),
    "label studio": (
        {"data": {"prompt": Q, "answer1": BAD, "answer2": GOOD}, "annotations": [label_studio("right")]},
        PLAIN,
    ),
    "label studio min": ({"prompt": Q, "answer1": GOOD, "answer2": BAD, "comparison": [{"selected": "left"}]}, PLAIN),
    "prodigy": (
        {"text": Q, "options": [{"id": "A", "text": BAD}, {"id": "B", "text": GOOD}], "accept": ["B"]},
        PLAIN,
    ),
    "alpacafarm": ({"instruction": Q, "input": "", "output_1": BAD, "output_2": GOOD, "preference": 2}, PLAIN),
    "shp": ({"history": Q, "human_ref_A": GOOD, "human_ref_B": BAD, "labels": 1}, PLAIN),
    "webgpt": ({"question": {"full_text": Q}, "answer_0": BAD, "answer_1": GOOD, "score_0": -1, "score_1": 1}, PLAIN),
    "summaries": ({"info": {"post": Q}, "summaries": [{"text": BAD}, {"text": GOOD}], "choice": 1}, PLAIN),
    "vertex": ({"input_text": Q, "candidate_0": BAD, "candidate_1": GOOD, "choice": 1}, PLAIN),
    "by model name": (SIDES | {"model_a": "small", "model_b": "large", "winner": "large"}, PLAIN),
    "history as messages": (PLAIN | {"system_prompt": "Be brief.", "chat_history": EARLIER}, FULL),
    "history beside whole chats": (WHOLE | {"System Message": "Be brief.", "history": [["Hi.", "Hello."]]}, FULL),
    "history that the prompt has": (FULL | {"system": "Be brief.", "history": EARLIER}, FULL),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_same_pair_in_any_format_and_spelling(tmp_path, name):
    row, expected = LAYOUTS[name]
    spellings = (str.upper, lambda key: key.replace("_", " ").title(), lambda key: key.replace("_", "-"))
    for spell in (str, *spellings, lambda key: key.title().replace("_", "")):
        assert read(write(tmp_path / "data.jsonl", [{spell(key): value for key, value in row.items()}])) == [expected]
    dataset = Dataset.from_list([row])
    dataset.to_parquet(tmp_path / "data.parquet")
    dataset.to_csv(tmp_path / "numpy.csv")
    pandas.DataFrame([row]).to_csv(tmp_path / "python.csv")
    pandas.DataFrame([row]).to_excel(tmp_path / "data.xlsx")
    for file in ("data.parquet", "numpy.csv", "python.csv", "data.xlsx"):
        assert read(tmp_path / file) == [expected], file


@pytest.mark.parametrize("label", ["B", "b", "model_b", "Response B", "right", "[[B]]", "B>A", "B is better", 2, GOOD])
def test_the_winner_is_read_however_it_is_spelt(label):
    assert read([SIDES | {"winner": label}]) == [PLAIN]


def test_ties_and_missing_labels_are_counted():
    labels = ["tie", "tie (bothbad)", "both_bad", "Equal", None, "b"]
    with pytest.warns(CurriWarning, match="4 ties; 1 pairs without a label"):
        assert list(load_preferences([SIDES | {"winner": label} for label in labels])) == [PLAIN]


@pytest.mark.parametrize("labels", [[0], [1], [2, 0], ["maybe"]])
def test_a_label_that_could_mean_either_is_refused(labels):
    with pytest.raises(CurriError, match="'values'"):
        load_preferences([SIDES | {"label": label} for label in labels])
    assert read([SIDES | {"label": 0}], reader={"name": "winner", "values": [1, 0]}) == [PLAIN]


def test_rows_without_history_are_chats_if_others_have_some():
    rows = [PLAIN, PLAIN | {"system": "Be brief.", "history": [["Hi.", "Hello."]]}, PLAIN | {"history": []}]
    assert read(rows) == [CHAT, FULL, CHAT]
    assert list(online_dataset([{"prompt": Q}, {"prompt": Q, "system_prompt": "Be brief."}])["prompt"]) == [
        [user(Q)],
        [SYSTEM, user(Q)],
    ]


@pytest.mark.parametrize(
    ("columns", "tools"),
    [({"tools": json.dumps([TOOL])}, [TOOL]), ({"functions": [TOOL]}, [{"type": "function", "function": TOOL}])],
)
def test_tools_make_a_chat(columns, tools):
    assert list(load_preferences([PLAIN | columns])) == [CHAT | {"tools": tools}]


@pytest.mark.parametrize(
    "extra",
    [
        {"input": "in French"},
        {"images": ["pear.png"]},
        {"retrieved_documents": ["Pears are fruit."]},
        {"earlier": EARLIER},
        {"metadata": {"system_prompt": "Be brief."}},
    ],
    ids=lambda extra: next(iter(extra)),
)
@pytest.mark.parametrize("load", [load_preferences, online_dataset])
def test_what_is_left_out_of_the_prompt_is_named(extra, load):
    with pytest.warns(CurriWarning, match=f"will not see the column '{next(iter(extra))}"):
        load([PLAIN | extra])
    assert read([PLAIN | extra], columns=dict.fromkeys(extra)) == [PLAIN]


def test_a_response_that_is_json_stays_text_and_broken_messages_are_refused():
    rows = [PLAIN, PLAIN | {"chosen": json.dumps([assistant("x")]), "rejected": "[1, 2]"}]
    with pytest.warns(CurriWarning, match="1 cells of the column 'chosen' look like chat messages"):
        assert list(load_preferences(rows)) == rows
    with pytest.raises(CurriError, match="broken or cut short"):
        load_preferences([PLAIN | {"prompt": str([user(Q)])[:-5]}])
    with pytest.raises(CurriError, match="broken or cut short"):
        load_preferences([PLAIN | {"prompt": "[{'role': 'user', 'content': __import__('os').getcwd()}]"}])


@given(st.lists(st.text("a'\"\\\n ,:[]{}()é😀", min_size=1), min_size=1, max_size=3))
def test_messages_come_back_from_any_of_their_printed_forms(texts):
    from curri_plugins.data.literals import parse

    messages = [user(text) for text in texts]
    printed = str(messages), json.dumps(messages), str(pandas.Series(messages).to_numpy())
    assert [*map(parse, printed)] == [messages] * 3


def test_two_spellings_of_one_column_are_refused():
    with pytest.raises(CurriError, match="differ only in case"):
        load_preferences([PLAIN | {"Chosen": BAD}])


def test_template_arguments_reach_every_row():
    arguments = {"chat_template_kwargs": {"enable_thinking": False}}
    assert list(load_preferences([CHAT], **arguments)) == [CHAT | arguments]
    with pytest.raises(CurriError, match="no effect on plain text"):
        online_dataset([Q], **arguments)


def triples(dataset):
    return [(row["prompt"], row["chosen"], row["rejected"]) for row in dataset]


def test_a_tool_calls_arguments_become_an_object():
    def call(arguments):
        return [
            {
                "role": "assistant",
                "tool_calls": [{"type": "function", "function": {"name": "heat", "arguments": arguments}}],
            }
        ]

    asked = {"messages": [{"role": "user", "content": "Warm it."}]}
    (row,) = load_preferences(
        [{"input": asked, "preferred_output": call('{"room": "attic"}'), "non_preferred_output": call('{"room')}]
    )
    found = [row[side][0]["tool_calls"][0]["function"]["arguments"] for side in ("chosen", "rejected")]
    assert found == [{"room": "attic"}, '{"room']


def test_a_number_may_stand_for_a_tie():
    path = Path(__file__).with_name("samples") / "number_for_tie.jsonl"
    with pytest.raises(CurriError, match=r"'values': \[0, 1, 2\]"):
        load_preferences(path)
    with pytest.warns(CurriWarning, match="1 ties"):
        found = load_preferences(path, reader={"name": "winner", "values": [0, 1, 2]})
    assert [triple[1:] for triple in triples(found)] == [("Tin.", "Wool."), ("Nile.", "Toast.")]


@pytest.mark.parametrize(
    ("voters", "options"),
    [(("annotator1", "annotator2", "annotator3"), {}), (("ann", "bo", "cy"), {"voters": ["Ann", "Bo", "Cy"]})],
)
def test_the_majority_of_the_voters_decides_and_a_boolean_is_text(voters, options):
    votes = {"p": (2, 1, 2), "q": (1, 0, 0), "r": (1, 2, 0), "s": (1, 1, None)}
    rows = [
        {"instruction": prompt, "response1": True, "response2": "No.", **dict(zip(voters, some, strict=True))}
        for prompt, some in votes.items()
    ]
    with pytest.warns(CurriWarning, match="2 ties"):
        found = load_preferences(rows, reader={"name": "winner", "values": [1, 2, 0], **options})
    assert triples(found) == [("p", "No.", "true"), ("s", "true", "No.")]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "p", "chosen": ["a", "b"], "rejected": ["c"]}],
        [{"prompt": "p", "chosen": ["a", "b"], "rejected": "c"}],
        [{"prompt": "p", "completion": text, "label": text != "c"} for text in "acb"],
        [{"prompt": "p", "completion": text, "Label": "FALSE" if text == "c" else "True"} for text in "acb"],
        [
            {"question": "p", "ground_truth": "z"}
            | {f"model_{t}": {"solution": t, "is_correct": t != "c"} for t in "abc"}
        ],
        [{"prompt": "p", "responses": {f"m{t}": {"text": t, "score": int(t != "c")} for t in "abc"}}],
    ],
)
def test_each_of_these_is_a_group_for_each_prompt(rows):
    (row,) = load_preferences(rows, "list")
    assert (row["prompt"], row["responses"], row["scores"]) == ("p", ["a", "b", "c"], [1, 1, 0])
    assert triples(load_preferences(rows)) == [("p", "a", "c"), ("p", "b", "c")]


@pytest.mark.parametrize("load", [load_preferences, online_dataset])
@pytest.mark.parametrize("context", [{"context": "Pears are fruit."}, {"Passages": ["Pears are fruit."]}])
def test_plain_context_is_part_of_the_prompt(load, context):
    row = {"question": "What are pears?", "chosen": "Fruit.", "rejected": "Fish."} | context
    assert load([row])[0]["prompt"] == "Pears are fruit.\n\nWhat are pears?"
    assert load([row], chat=True)[0]["prompt"] == [{"role": "user", "content": "Pears are fruit.\n\nWhat are pears?"}]
    assert load([row | {"question": "Pears are fruit. So?"}])[0]["prompt"] == "Pears are fruit. So?"
    assert load([row], columns=dict.fromkeys(context))[0]["prompt"] == "What are pears?"


@pytest.mark.parametrize("prompt", [{"prompt": Q}, {"prompt": [user(Q)]}, {}])
def test_context_reaches_a_question_that_the_responses_repeat(prompt):
    row = {"chosen": [user(Q), assistant(GOOD)], "rejected": [user(Q), assistant(BAD)], "context": "A list."}
    assert load_preferences([row | prompt])[0] == CHAT | {"prompt": [user(f"A list.\n\n{Q}")]}


def test_a_column_with_another_part_and_a_files_name_are_no_context():
    (row,) = load_preferences([PLAIN | {"context": "Be brief."}], columns={"system": "context"})
    assert row["prompt"] == [SYSTEM, user(Q)]
    with pytest.warns(CurriWarning, match="will not see the column 'document'"):
        assert load_preferences([PLAIN | {"document": "report_17.pdf"}])[0] == PLAIN


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"chosen_scores": [9], "rejected_scores": [2, 5]}, {"a": 9, "b": 2, "c": 5}),
        ({"chosen_scores": [1], "rejected_scores": [2, 5]}, {"a": 5, "b": 1, "c": 2}),
        ({"rejected_scores": [2, 5]}, {"a": 1, "b": 0, "c": 0}),
    ],
)
def test_the_label_wins_over_the_scores_of_lists(scores, expected):
    (row,) = load_preferences([{"prompt": "p", "chosen": ["a"], "rejected": ["b", "c"]} | scores], "list")
    assert dict(zip(row["responses"], row["scores"], strict=True)) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"responses": [{"text": GOOD, "label": 1}, {"text": BAD, "label": 2}], "winner": "a"},
        {"responses": [{"text": GOOD, "label": "A"}, {"text": BAD, "label": "B"}], "winner": "a"},
        {"response_a": GOOD, "response_b": BAD, "score_a": 2, "score_b": 1, "rater_1": "Ann", "rater_2": "Bo"},
    ],
)
def test_a_name_is_taken_for_neither_a_score_nor_a_vote(row):
    assert triples(load_preferences([row | {"prompt": Q}])) == [(Q, GOOD, BAD)]
