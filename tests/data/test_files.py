"""Workbooks, encodings, folders, and the limits."""

import gzip
import json
import subprocess
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from curri_plugins import CurriError, load_preferences, online_dataset
from tests.data.test_layouts import PLAIN, SAMPLES
from tests.data.test_preferences import write

CAFE = [{"prompt": "Café?", "chosen": "Oui, très bon.", "rejected": "Non.", "score_chosen": 9, "score_rejected": 2}]
TABLE = [["prompt", "response", "score"], ["Café?", "Oui, très bon.", 9], ["Café?", "Non.", 2]]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_text_from_excel_is_a_table_and_other_encodings_are_named():
    assert list(load_preferences(SAMPLES / "tab_separated.txt")) == CAFE
    assert list(online_dataset(SAMPLES / "tab_separated.txt")["prompt"]) == ["Café?"]
    for name, encoding in (("windows_1252.csv", "cp1252"), ("utf_16.txt", "utf-16")):
        with pytest.raises(CurriError, match=f"encoding='{encoding}'"):
            load_preferences(SAMPLES / name)
        assert list(load_preferences(SAMPLES / name, encoding=encoding)) == CAFE
    with pytest.raises(CurriError, match="has no effect"):
        load_preferences(SAMPLES / "workbook.xlsx", encoding="cp1252")


def test_a_workbook_as_people_keep_it(tmp_path):
    assert len(load_preferences(SAMPLES / "workbook.xlsx")) > 0
    shifted = [[], [None, "Ratings"], [], *([None, *row] for row in TABLE)]
    book = workbook(tmp_path / "a.xlsx", Notes=[["Read the next sheet"]], Ratings=shifted, Old=TABLE[:2])
    book["Ratings"].merge_cells("B5:B6")
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert list(load_preferences(tmp_path / "a.xlsx")) == CAFE

    workbook(tmp_path / "b.xlsx", First=TABLE, Second=[TABLE[0], ["2 + 2?", 4, 1.5], ["2 + 2?", True, 0]])
    with pytest.raises(CurriError, match=r"\['First', 'Second'\]. Choose one with split="):
        load_preferences(tmp_path / "b.xlsx")
    (row,) = load_preferences(tmp_path / "b.xlsx", split="second")
    assert (row["chosen"], row["rejected"], row["score_chosen"]) == ("4", "TRUE", 1.5)

    workbook(tmp_path / "c.xlsx", Sheet1=[[], *TABLE, ["q", "r", "good"]])
    with pytest.raises(CurriError, match="sheet 'Sheet1', row 5: a score is 'good'"):
        load_preferences(tmp_path / "c.xlsx")
    (tmp_path / "d.xlsx").write_text("prompt")
    with pytest.raises(CurriError, match="cannot be read as a workbook"):
        load_preferences(tmp_path / "d.xlsx")


def test_a_prompt_typed_with_and_without_a_space_is_one(tmp_path):
    assert list(load_preferences(SAMPLES / "trailing_space.csv")["prompt"]) == ["Name a colour."] * 3
    (tmp_path / "data.csv").write_text("prompt,chosen,rejected\nA: ,b,c\nq ,b,c\nA: ,d,e\nq,d,e\n")
    assert list(load_preferences(tmp_path / "data.csv")["prompt"]) == ["A: ", "q", "A: ", "q"]


@pytest.mark.parametrize(
    ("separator", "scores", "best"),
    [
        (";", ["1.250", "900,5"], None),
        (";", ["900,5", "1.250"], None),
        (";", ["1.250", "900"], None),
        (";", ["1,250", "900.5"], None),
        ("\t", ["1.250", "900,5"], None),
        (";", ["1.250", "0.5", "1"], 1.25),
        (";", ["１．５", "－2"], 1.5),
        (";", ["1.250,5", "900,5"], 1250.5),
        ("\t", ["1,250.5", "1 200"], 1250.5),
    ],
)
def test_a_point_that_may_mark_thousands(tmp_path, separator, scores, best):
    rows = [("prompt", "response", "score"), *(("q", f"r{n}", score) for n, score in enumerate(scores))]
    (tmp_path / "data.csv").write_text("".join(separator.join(row) + "\n" for row in rows))
    if best is None:
        with pytest.raises(CurriError, match="decimals or thousands"):
            load_preferences(tmp_path / "data.csv")
    else:
        assert load_preferences(tmp_path / "data.csv")[0]["score_chosen"] == best


def test_a_folder_holds_splits_and_files_that_are_no_data(tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data" / "train_prefs-00000-of-00001.jsonl", [PLAIN])
    write(tmp_path / "data" / "train_sft-00000-of-00001.jsonl", [PLAIN] * 2)
    write(tmp_path / "eval.jsonl", [PLAIN] * 3)
    for name in ("dataset_info.json", "notes.txt", "~$open.xlsx"):
        (tmp_path / name).write_text("{")
    assert [len(load_preferences(tmp_path, split=split)) for split in ("train_prefs", "test")] == [1, 3]


def test_a_json_list_is_read_across_its_chunks(tmp_path):
    rows = [PLAIN | {"prompt": f"{n} " + 'é\\"' * 40_000 * (n % 4), "id": n} for n in range(24)]
    (tmp_path / "data.json").write_text(json.dumps(rows, indent=1))
    assert list(load_preferences(tmp_path / "data.json", keep=["id"])) == rows
    (tmp_path / "data.json").write_text(json.dumps(rows)[:-1])
    with pytest.raises(CurriError, match="record 25 is not valid JSON"):
        load_preferences(tmp_path / "data.json")


def repeated(path, start, filling, megabytes):
    """Members of a gzip file can be laid end to end."""
    path.write_bytes(
        gzip.compress(start.encode()) + gzip.compress(filling.encode() * (2**20 // len(filling))) * megabytes
    )


def huge_cell(path, others):
    table = pyarrow.Table.from_pylist([PLAIN | {"chosen": "x" * 50_000_000}, *[PLAIN] * others])
    pyarrow.parquet.write_table(table, path, compression="zstd")


def stray_cell(path, cell):
    book = workbook(path, Sheet1=TABLE)
    book["Sheet1"][cell] = "x"
    book.save(path)


PAST_THE_LIMITS = {
    "cell.json.gz": (lambda path: repeated(path, '[{"prompt": "', "x", 200), "10,000,000 characters"),
    "cell.csv.gz": (lambda path: repeated(path, 'prompt,chosen,rejected\n"', "x" * 63 + "\n", 200), "10,000,000"),
    "one.parquet": (lambda path: huge_cell(path, 0), "10,000,000 characters"),
    "among.parquet": (lambda path: huge_cell(path, 100), "row 1 holds a cell"),
    "objects.json.gz": (lambda path: repeated(path, f"[{json.dumps(PLAIN)},", "{},", 239), "empty rows"),
    "spaces.json.gz": (lambda path: repeated(path, "[", " ", 4096), "empty rows"),
    "blank.jsonl.gz": (lambda path: repeated(path, "", "\n", 4096), "empty rows"),
    "blank.csv.gz": (lambda path: repeated(path, "prompt,chosen,rejected\n", ",,\n", 4096), "empty rows"),
    "corner.xlsx": (lambda path: stray_cell(path, "XFD1048576"), "stray cell"),
    "stray.xlsx": (lambda path: stray_cell(path, "CA1000000"), "limit of 768 MB"),
}
LOAD_ALL = """
import json, resource, sys
from curri_plugins import CurriError, load_preferences
size = 1024 * int(next(line for line in open("/proc/self/status") if "VmData" in line).split()[1])
resource.setrlimit(resource.RLIMIT_DATA, (size + 2**31, -1))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        load_preferences(path)
    except CurriError as error:
        print(error)
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory are Linux's")
@pytest.mark.slow
def test_the_limits_hold_in_every_format_under_a_cap(tmp_path):
    for name, (make, _) in PAST_THE_LIMITS.items():
        make(tmp_path / name)
    done = subprocess.run(
        [sys.executable, "-c", LOAD_ALL, *PAST_THE_LIMITS], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-1000:]
    *errors, peak_kilobytes = done.stdout.splitlines()
    assert [
        (name, error)
        for (name, (_, text)), error in zip(PAST_THE_LIMITS.items(), errors, strict=True)
        if text not in error
    ] == []
    assert int(peak_kilobytes) < 600_000


def test_the_limits_hold_for_rows_in_memory():
    with pytest.raises(CurriError, match="10,000,000 characters"):
        load_preferences([PLAIN | {"chosen": "x" * 10_000_001}])
