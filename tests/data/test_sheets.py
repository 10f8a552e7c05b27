import csv
import gzip
import io
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from curri_plugins import CurriError, CurriWarning, load_preferences, online_dataset
from curri_plugins.data.sources import read_source

CLEAN = """prompt,response,score
Agent?,007,7.5
"Sodium, in short?",NA,9
Agent?,"A ""spy"";
Bond",2
"Sodium, in short?",1e3,-1
"""
EXPECTED = [
    {"prompt": "Agent?", "chosen": "007", "rejected": 'A "spy";\nBond', "score_chosen": 7.5, "score_rejected": 2},
    {"prompt": "Sodium, in short?", "chosen": "NA", "rejected": "1e3", "score_chosen": 9, "score_rejected": -1},
]


def saved(separator=",", edit=lambda rows: rows, **dialect):
    csv.writer(text := io.StringIO(), delimiter=separator, **dialect).writerows(edit([*csv.reader(io.StringIO(CLEAN))]))
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CLEAN),
        ("EXCEL.CSV", "\ufeff" + saved(";").replace("7.5", "7,500")),
        ("hinted.csv", "sep=;\r\n" + saved(";")),
        ("tabs.tsv", saved("\t").replace("7.5", "7,5")),
        ("tabs.csv.gz", saved("\t")),
        ("quoted.csv", saved(quoting=csv.QUOTE_ALL).replace('"7.5"', '"\'7.5 "').replace('"-1"', '"−1"')),
        ("capitals.csv", CLEAN.replace("prompt,response,score", " Prompt ,RESPONSE,Score")),
        ("titled.csv", saved(edit=lambda rows: [["Our ratings, by prompt", "", ""], ["Score"], [], *rows])),
        ("gaps.csv", saved(edit=lambda rows: [part for row in rows for part in (["", *row, ""], [], [""] * 5)])),
        ("spaced.csv", CLEAN.replace(",", ", ").replace(",  ", ", ")),
    ],
    ids=lambda value: value[:12],
)
def test_a_sheet_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert list(load_preferences(tmp_path / name)) == EXPECTED


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.lists(st.text('ab ,;\t|"\n1', min_size=1), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_comes_back_as_it_was(tmp_path, texts, separator):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["prompt", "response"], *(["p", text] for text in texts)])
    assert [record["response"] for _, record in read_source(tmp_path / "data.csv")] == texts


def test_ranks_other_names_and_counted_gaps(tmp_path):
    (tmp_path / "data.csv").write_text("Export\nFrage;Antwort;Platz\nq;b;2\nq;a;1\nq;c;N/A\nq;;3\n;d;1\nalone;e;1\n")
    reasons = (
        "1 rows without a score; 1 rows without a response; 1 rows without a prompt; 1 prompts with fewer than two"
    )
    with pytest.warns(CurriWarning, match=reasons):
        (row,) = load_preferences(
            tmp_path / "data.csv", columns={"prompt": "frage", "response": "Antwort", "rank": "Platz"}
        )
    assert (row["chosen"], row["rejected"]) == ("a", "b")


def test_a_blank_is_not_filled_from_another_column(tmp_path):
    (tmp_path / "data.csv").write_text(
        "prompt,response,answer,rating,helpfulness\nq,a,x,2,0\nq,b,x,1,0\nq,,x,3,0\nq,c,x,,9\n"
    )
    with pytest.warns(CurriWarning, match="1 rows without a response; 1 rows without a score"):
        assert [row["chosen"] + row["rejected"] for row in load_preferences(tmp_path / "data.csv")] == ["ab"]


def test_a_sheet_of_prompts(tmp_path):
    (tmp_path / "data.csv").write_text("My prompts\n\nPrompt\nOne; two\n007\n")
    assert list(online_dataset(tmp_path / "data.csv")["prompt"]) == ["One; two", "007"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CLEAN}q,r,good\n", "line 7: a score is 'good'"),
        (f'{CLEAN}q,r,"1,250"\n', "line 7: .*decimals or thousands"),
        (f"{CLEAN}q,Yes, indeed,3\n", "line 7 has 4 cells under 3 columns"),
        (f'{CLEAN}q,"open,3\nq,r,1\n', "line 7 cannot be read"),
        ("prompt,score,response,Score\n", "'score' twice"),
        ("prompt,response,score\n" + "q,r,1\n" * 300, "line 258: a prompt has 257 responses"),
        ("\n\n", "no rows"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_broken_sheet_is_named(tmp_path, text, message):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(CurriError, match=message):
        load_preferences(tmp_path / "data.csv")


def test_a_quote_in_a_tab_separated_cell_is_text():
    found = load_preferences(Path(__file__).with_name("samples") / "quote_in_cell.tsv")
    assert found["chosen"] == ['"Wet paint" it says.', "Wren."]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_rows_that_a_quote_would_join_are_not_joined_in_silence(tmp_path, separator):
    lines = ["prompt|chosen|rejected", 'One.|"Wet paint.|Blue.', 'Two.|It is 12"|Fork.']
    (path := tmp_path / "data.tsv").write_text("\n".join(lines).replace("|", separator))
    with pytest.raises(CurriError, match=r"line 2.*quoting='none'.*quoting='csv'"):
        load_preferences(path)
    assert load_preferences(path, quoting="none")["chosen"] == ['"Wet paint.', 'It is 12"']
    assert len(load_preferences(path, quoting="csv")) == 1


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_own_quotes_need_no_option(tmp_path, quoting):
    texts = ['"Wet paint" it says.', '"Hello."', "Plain."]
    with (path := tmp_path / "data.tsv").open("w", newline="") as file:
        rows = [("prompt", "chosen", "rejected"), *(("p", text, "No.") for text in texts)]
        csv.writer(file, delimiter="\t", quoting=quoting).writerows(rows)
    assert load_preferences(path)["chosen"] == texts


@pytest.mark.parametrize(
    "lines",
    [
        ['p|a|b|"Wet paint|x', 'q|c|d|It is 5"'],
        ['p|"Hello, world."|No, thanks.|n|x'],
    ],
    ids=["a short row", "other commas are bare"],
)
def test_quotes_that_no_spreadsheet_wrote_are_not_lost(tmp_path, lines):
    (path := tmp_path / "data.tsv").write_text("\n".join(["prompt|chosen|rejected|note|by", *lines]).replace("|", "\t"))
    with pytest.raises(CurriError, match="quoting='none'"):
        load_preferences(path)
