"""Counts tables with summary rows, quotes and misaligned columns."""

import pytest

from tokenferry._cli.main import main

HEADER = "domain,layer,e0,e1,e2,e3\n"
TABLE = HEADER + "books,0,6,2,1,1\ncode,7,1,2,3,4\n"
WITH_TOTAL_COLUMN = "layer,e0,e1,e2,e3,Total\n0,6,2,1,1,10\n7,1,2,3,4,10\n"


@pytest.fixture
def run_balance(tmp_path, capsys):
    def run_balance(text, status):
        (tmp_path / "counts.csv").write_text(text, encoding="utf-8")
        assert main(["bench", "--suite", "balance", str(tmp_path / "counts.csv"), "--ranks", "2"]) == status
        return capsys.readouterr()

    return run_balance


@pytest.mark.parametrize(
    "text",
    [
        TABLE + "Total,,7,4,4,5\n",
        TABLE + ",TOTAL:,7,4,4,5\nAverage,,3.5,2,2,2.5\n",
        TABLE.replace("code", "books Total,,6,2,1,1\ncode") + "Grand Total,,7,4,4,5\n",
        WITH_TOTAL_COLUMN,
        WITH_TOTAL_COLUMN + "Total,7,4,4,5,20\n",
        "# e0,e1,e2,e3\n6,2,1,1\n1,2,3,4\n",
        TABLE.replace("books", '"books,\nnovels"'),
        TABLE.replace("books", "books\u2028novels"),
        TABLE.replace("code", '# next,"code\n' + HEADER + "code"),
    ],
    ids=lambda _: "table",
)
def test_table_gives_same_rows_as_clean_table(run_balance, text):
    assert [line.split()[:3] for line in run_balance(text, 0).out.splitlines()[2:]] == [
        ["1", "1.6000", "1.4000"],
        ["2", "1.4000", "1.0000"],
        ["mean", "1.5000", "1.2000"],
        ["worst", "1.6000", "1.4000"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("books", '"books'), "line 2: invalid CSV"),
        (TABLE.replace("books", '"books') + "code,7,1,2,3,4\n" * 10_000, "line 2: invalid CSV"),
        (TABLE.replace("books", '"books').replace("code", '"code'), "line 2: invalid CSV"),
        (TABLE.replace(",4", ',"4'), "line 3: invalid CSV"),
        (f'Title\n"{TABLE}', "line 2: invalid CSV"),
        ("x" * 200_000, "has no header"),
        (TABLE + "Gesamt,,7,4,4,5\n", "line 4: this row is the sum of the others"),
        (WITH_TOTAL_COLUMN.replace("7,1,", "7,"), "line 3: 5 cells, but the header has 6"),
        (TABLE + TABLE.replace("e0,e1", "e1,e0"), "line 4: this header has other expert columns"),
        (TABLE.replace("e3", "e3 (shared)"), "line 1: rename the column 'e3 (shared)'"),
        (TABLE.replace("6", "9" * 30), "line 2, expert 0: '999"),
    ],
    ids=lambda value: "table" if "\n" in value else value[:40],
)
def test_malformed_table_is_rejected_with_location(run_balance, text, message):
    assert message in run_balance(text, 1).err
