import csv
import gzip
import json
import random
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from datasets import load_dataset

from curri_plugins import CurriError, audit, load_preferences
from curri_plugins.cli.main import main
from tests import tiny

HOSTILE = "<script>document.title = 'x'</script><b>{{ 7 * 7 }}</b>\x1b[31m"
WORDS = [f"{first}{second}{third}" for first in "bcdfg" for second in "aeiou" for third in "klmnprst"]


def sound_pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {name: " ".join(rng.sample(WORDS, rng.randint(12, 20))) for name in ("prompt", "chosen", "rejected")}
        for _ in range(count)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def counts(result):
    return {name: found["count"] for name, found in result["findings"].items() if found["count"]}


def lines(result, name):
    return [example["line"] for example in result["findings"][name]["examples"]]


@pytest.fixture
def planted(tmp_path):
    """Lines 1 to 100 are sound."""
    rows = sound_pairs(110)
    a, b, c = rows[100].values()
    faults = [
        rows[0],  # 101
        rows[0],
        rows[1] | {"chosen": rows[1]["rejected"], "rejected": rows[1]["chosen"]},
        rows[101] | {"chosen": " \n"},
        rows[102] | {"rejected": None},  # 105
        rows[2] | {"prompt": f"{rows[2]['prompt'].upper()}?", "chosen": f"{rows[2]['chosen']} indeed"},
        *({"prompt": HOSTILE, "chosen": x, "rejected": y} for x, y in ((a, b), (b, c), (c, a))),
        rows[103] | {"rejected": rows[103]["chosen"]},  # 110
        rows[104] | {"score_chosen": 3, "score_rejected": 3},
        rows[105] | {"score_chosen": 1, "score_rejected": 3},
        rows[106] | {"prompt": ""},
        *(row | {"chosen": "As a language model, I would rather not say. " * 2} for row in sound_pairs(6, seed=1)),
    ]
    held_out = [*sound_pairs(3, seed=2), rows[3], {**rows[4], "prompt": f" {rows[4]['prompt'].title()}"}]
    return write(tmp_path / "pairs.jsonl", rows[:100] + faults), write(tmp_path / "test.jsonl", held_out)


def test_sound_data_has_no_finding():
    assert counts(audit(sound_pairs(300))) == {}


def test_planted_faults_are_found_where_they_are_and_the_worst_comes_first(planted):
    result = audit(*planted)
    assert {name: lines(result, name) for name in counts(result)} == {
        "leaked": [4, 5],
        "contradiction": [2, 103],
        "empty": [104, 105],
        "duplicate": [101, 102],
        "stock_response": [114, 115, 116, 117, 118],
        "cycle": [107, 108, 109],
        "against_scores": [112],
        "near_duplicate": [106],
        "identical": [110],
        "tie": [111],
        "unusable": [113],
    }
    assert list(counts(result).items())[:2] == [("leaked", 2), ("contradiction", 2)]
    assert counts(result)["stock_response"] == 6
    assert result["findings"]["leaked"]["examples"][0]["file"] == str(planted[1])


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_the_output_is_clean_loses_no_row_in_silence_and_trains_in_stock_trl(planted, tmp_path, suffix):
    result = audit(
        *planted, output=(output := tmp_path / f"clean{suffix}"), filters=["stock_response", "near_duplicate"]
    )
    dropped = tiny.lines(tmp_path / "clean.dropped.jsonl")
    assert sorted(row["line"] for row in dropped) == [2, 4, 5, *range(101, 112), *range(113, 120)]
    assert Counter(row["reason"] for row in dropped) == result["output"]["dropped"]
    assert len(dropped) + result["output"]["pairs"] == result["rows"]
    assert counts(audit(output, planted[1])) == {"against_scores": 1}
    data = load_dataset("json" if suffix == ".jsonl" else "parquet", data_files=str(output), split="train")
    assert tiny.trainer(tmp_path, data=data, max_steps=1).train().global_step == 1


def test_the_input_is_never_overwritten(planted, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(planted[0])
    shutil.copy(planted[0], tmp_path / "x.dropped.jsonl")
    before = planted[0].read_bytes()
    for source, output in [
        (planted[0], planted[0]),
        (planted[0], planted[1]),
        (planted[0], tmp_path / "link.jsonl"),
        (tmp_path / "x.dropped.jsonl", tmp_path / "x.jsonl"),
        (tmp_path, tmp_path / "new.jsonl"),
    ]:
        with pytest.raises(CurriError, match=r"never overwritten|a part of the data"):
            audit(source, planted[1], output=output)
    assert planted[0].read_bytes() == before


def test_one_response_a_row(tmp_path):
    rows = [("p", "a", 1), ("q", "a", 0), ("p", "b", 0), ("p", "a", 1), ("q", "c", 1), ("q", "a", 1), ("p", "", 1)]
    rows += [("p", "", 1), ("r", "a", 1), ("s", "a", 2), ("s", "b", 2), ("p", "B!", 0), ("p", "d", "")]
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "response", "score"), *rows])
    result = audit(path, output=tmp_path / "clean.jsonl")
    assert {name: sorted(lines(result, name)) for name in counts(result)} == {
        "contradiction": [3, 7],
        "empty": [8, 9],
        "duplicate": [5, 9],
        "near_duplicate": [13],
        "tie": [11, 12],
        "unusable": [10, 14],
    }
    assert [(row["chosen"], row["rejected"]) for row in tiny.lines(tmp_path / "clean.jsonl")] == [
        ("a", "b"),
        ("a", "B!"),
    ]


def test_lists():
    def row(prompt, responses, ranks):
        return {"prompt": prompt, "responses": list(responses), "ranks": ranks}

    rows = [
        row("p", "abc", [1, 2, 3]),
        row("p", "cba", [3, 2, 1]),
        row("q", "aab", [1, 1, 2]),
        row("r", "aab", [1, 3, 2]),
    ]
    rows += [row("s", "ab", [1, 2]), row("s", "ab", [2, 1]), row("t", "ab", [1, 2]), row("t", "bc", [1, 2])]
    result = audit(rows)
    assert {name: lines(result, name) for name in counts(result)} == {
        "contradiction": [3, 4, 5],
        "duplicate": [1],
        "repeated_response": [2],
    }


@pytest.mark.parametrize(("side", "name"), [("chosen", "longer_wins"), ("rejected", "shorter_wins")])
def test_a_bias_in_length(side, name):
    other = "rejected" if side == "chosen" else "chosen"
    rows = [
        row | {side if n % 5 else other: f"{row['chosen']} {row['rejected']}"} for n, row in enumerate(sound_pairs(100))
    ]
    result = audit(rows)
    assert counts(result) == {name: 80}
    assert result["statistics"]["longer_wins"] == (0.8 if side == "chosen" else 0.2)


@pytest.mark.parametrize("chat", [False, True])
def test_truncation_is_counted_as_the_trainer_cuts(tmp_path, chat):
    rows = [row | {side: f" c d{row[side]} " for side in ("chosen", "rejected")} for row in tiny.pairs(40)]
    limit = 9 + 2 * chat
    result = audit(rows, tokenizer=tiny.tokenizer(), max_length=limit, chat=chat, output=tmp_path / "clean.jsonl")
    tokenized = tiny.trainer(tmp_path, data=load_preferences(rows, chat=chat), max_length=None).train_dataset
    both = [[row["prompt_ids"] + row[f"{side}_ids"] for side in ("chosen", "rejected")] for row in tokenized]
    lengths, identical = sorted(max(map(len, pair)) for pair in both), sum(a[:limit] == b[:limit] for a, b in both)
    assert 0 < identical == counts(result)["identical_when_truncated"] == 40 - result["output"]["pairs"]
    assert identical < sum(length > limit for length in lengths) == counts(result)["truncated"]
    assert [result["statistics"]["tokens"][name] for name in ("p95", "p99")] == [lengths[37], lengths[39]]


def test_a_model_finds_the_flipped_labels():
    rows = [{"prompt": prompt, "chosen": " a c ", "rejected": " b d "} for prompt in tiny.prompts(48)]
    for number in (5, 30):
        rows[number] |= {"chosen": rows[number]["rejected"], "rejected": rows[number]["chosen"]}
    scorer = {"name": "held_out_margin", "learning_rate": 0.005, "batch_size": 4, "epochs": 3}
    result = audit(rows, model=tiny.model(), tokenizer=tiny.tokenizer(), pair_scorer=scorer)
    assert sorted(lines(result, "suspect_label")[:2]) == [5, 30]


@pytest.mark.parametrize("options", [{"max_length": 9}, {"filters": ["empty"]}, {"eval_split": "test"}])
def test_an_option_that_would_be_ignored_is_refused(options):
    with pytest.raises(CurriError, match="has no effect without"):
        audit(sound_pairs(2), **options)


def test_the_command_prints_text_or_json_and_writes_a_page_of_plain_text(planted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.tokenizer().save_pretrained("tokenizer")
    argv = ["audit", "pairs.jsonl", "--eval_data", "test.jsonl", "--model", "tokenizer", "--max_length", "35"]
    assert main([*argv, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert main(argv) == 0
    text, page = capsys.readouterr().out, Path(result["page"]).read_text()
    assert text.startswith("2 rows: evaluation prompt")
    assert "pairs.jsonl, line 101" in text
    assert "\x1b" not in text
    assert all(name in text and name in page for name in counts(result))
    assert (page.count("<img"), "<script" in page, "&lt;b&gt;{{ 7 * 7 }}" in page) == (3, False, True)


def test_each_format_gives_the_same_counts(planted, tmp_path):
    rows = [dict.fromkeys(("score_chosen", "score_rejected")) | row for row in tiny.lines(planted[0])]
    with gzip.open(tmp_path / "pairs.csv.gz", "wt", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    chats = [row | {"prompt": row["prompt"] and [{"role": "user", "content": row["prompt"]}]} for row in rows]
    assert counts(audit(tmp_path / "pairs.csv.gz")) == counts(audit(chats)) == counts(audit(planted[0]))


def plain_responses(path):
    """Each row as its prompt and its scored responses, read without our readers."""
    if path.suffix == ".csv":
        return [(r["prompt"], [(r["response"], r["score"])]) for r in csv.DictReader(path.open(newline=""))]
    records = json.loads(path.read_text()) if path.suffix == ".json" else map(json.loads, path.open())
    rows = []
    for r in records:
        if "responses" in r:
            rows.append((r["prompt"], list(zip(r["responses"], r["scores"], strict=True))))
        elif "message_id" in r:
            is_ranked = r["role"] == "assistant" and r.get("rank") is not None and not r.get("deleted")
            rows += [(r["parent_id"], [(r["text"], r["rank"])])] * is_ranked
        else:
            sides = [
                r.get("chosen") or r.get("preferred_output", ""),
                r.get("rejected") or r.get("non_preferred_output", ""),
            ]
            r |= r.get("metadata") or {}
            prompt = r.get("prompt") or r.get("input") or r.get("conversations")
            texts = [
                s if isinstance(s, str) else s["value"] if isinstance(s, dict) else s[-1]["content"] for s in sides
            ]
            if prompt is None:
                prompt, texts = (
                    texts[0].rpartition("Assistant:")[0],
                    [text.rpartition("Assistant:")[2] for text in texts],
                )
            rows.append(
                (str(prompt), [(texts[0], r.get("score_chosen", "+")), (texts[1], r.get("score_rejected", "-"))])
            )
    return rows


@pytest.mark.parametrize(
    "name",
    [
        *("truthfulqa_answers.csv", "cloze_norms.jsonl", "gsm8k_solutions.jsonl", "hh_rlhf.jsonl", "openai_dpo.jsonl"),
        *("sharegpt_dpo.json", "ultrafeedback_binarized.jsonl", "ultrafeedback_pairs.jsonl", "oasst1_messages.jsonl"),
    ],
)
def test_real_files_against_a_plain_count(shared_data, name):
    rows, scores, by_prompt = plain_responses(shared_data / name), defaultdict(set), defaultdict(list)
    is_paired = all(len(responses) == 2 for _, responses in rows)
    for prompt, responses in rows:
        for text, score in responses:
            scores[prompt, text].add(score)
            by_prompt[prompt].append(score)
    pairs = {(prompt, *(text for text, _ in responses)) for prompt, responses in rows}
    expected = {
        "duplicate": len(rows) - len(pairs if is_paired else {(p, *sorted(responses)) for p, responses in rows}),
        "empty": sum(any(not text.strip() for text, _ in responses) for _, responses in rows),
        "tie": sum(
            len(by_prompt[p]) > 1 and len({*([s for _, s in rs] if rs[1:] else by_prompt[p])}) == 1 for p, rs in rows
        ),
        "contradiction": sum(
            (rs[0][0] != rs[1][0] and (p, rs[1][0], rs[0][0]) in pairs)
            if is_paired
            else any(len(scores[p, t]) > 1 for t, _ in rs)
            for p, rs in rows
        ),
    }
    findings = audit(shared_data / name)["findings"]
    assert {finding: findings[finding]["count"] for finding in expected} == expected


def test_real_trees_and_questions_against_a_plain_count(shared_data):
    trees = [json.loads(line)["prompt"] for line in (shared_data / "oasst_trees.jsonl").open()]

    def rankings(message):
        """The texts of the ranked replies, at each of a tree's turns that has any."""
        replies = [reply for reply in message.get("replies", []) if not reply.get("deleted")]
        own = [[r["text"] for r in replies if r.get("rank") is not None]] * (
            message["role"] == "prompter" and replies != []
        )
        return own + [found for reply in replies for found in rankings(reply)]

    found = [rankings(tree) for tree in trees]
    expected = {"unusable": sum(any(len(texts) < 2 for texts in each) for each in found)}
    assert counts(audit(shared_data / "oasst_trees.jsonl")) == expected
    for name in ("mt_bench_questions.jsonl", "vicuna_questions.jsonl"):
        questions = [json.loads(line)["turns"][0] for line in (shared_data / name).open()]
        pairs = [{"prompt": text.upper(), "chosen": "a", "rejected": "b"} for text in questions[::7]]
        assert audit(pairs, shared_data / name)["findings"]["leaked"]["count"] == len(pairs)


@pytest.mark.parametrize("pairs", ["top", "best_worst"])
def test_it_audits_the_pairs_that_are_trained_on(pairs):
    """The best response is the longest, and the others are in the opposite order."""
    responses = ["word " * count for count in (20, 2, 4, 6)]
    rows = [{"prompt": f"question {n}", "responses": responses, "scores": [3, 2, 1, 0]} for n in range(40)]
    found = audit(rows, pairs=pairs)
    assert found["statistics"]["longer_wins"] == 1
    assert found["findings"]["longer_wins"]["count"] > 0


def test_responses_that_are_tied_all_count_in_the_lengths():
    lengths = audit(Path(__file__).with_name("samples") / "lists_of_responses.jsonl")["statistics"]["length"]
    assert lengths["chosen"] == lengths["rejected"]
    assert (lengths["chosen"]["min"], lengths["chosen"]["max"]) == (5, 18)
