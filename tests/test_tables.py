"""A table as people save it gives the same result as a clean one, or a message that names the cause."""

import csv
import io
import json
import tempfile
from pathlib import Path

import duckdb
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import solo

from catherd import UsageError

CLEAN = "category,amount\nCafé crème,1.50\nGröße,1200.25\nCafé crème,2.00\n"
RECORDS = [
    {"category": "Café crème", "amount": 1.5},
    {"category": "Größe", "amount": 1200.25},
    {"category": "Café crème", "amount": 2},
]
EXPECTED = [{"category": "Größe", "count": 1, "sum": 1200.25}, {"category": "Café crème", "count": 2, "sum": 3.5}]


def aggregate(source, **args):
    args = args or {"group_by": "category", "measure": "sum(amount)"}
    body = {"run": lambda task: task.call("aggregate", source="t", **args), "effect": "read"}
    result = solo(tools=["aggregate"], sources={"t": source}, agent=body).run_sync("job")
    if result.error:
        raise UsageError(result.error.message)
    return result.output["rows"]


SAVED = {
    "clean.csv": CLEAN,
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "pipes.csv": CLEAN.replace(",", "|"),
    "decimal-commas.csv": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted-commas.csv": 'category,amount\nCafé crème,"1,50"\nGröße,"1200,25"\nCafé crème,"2,00"\n',
    "thousands.csv": CLEAN.replace("1200.25", '"$1,200.25"'),
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows.csv": CLEAN.encode("cp1252"),
    "title.csv": "Tickets of week 7\n\n" + CLEAN,
    "padded-title.csv": "Tickets of week 7,\n,\n" + CLEAN,
    "sep-line.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty-rows.csv": CLEAN.replace("\n", "\n,\n\n"),
    "empty-columns.csv": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "header-case.csv": CLEAN.replace("category,amount", " CATEGORY , Amount"),
    "spaces.csv": CLEAN.replace(",", " , "),
    "joined.csv": CLEAN.replace("Größe", "category,amount\nGröße"),
    "index.csv": ",category,amount\n" + "".join(f"{n},{line}\n" for n, line in enumerate(CLEAN.splitlines()[1:])),
    "columns.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(RECORDS)} for key in RECORDS[0]}),
    "list.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"total": 3, "rows": RECORDS}, indent=2),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_result(write, name):
    write({name: SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()})
    assert aggregate(name) == EXPECTED


def test_a_spreadsheet_with_a_title_and_parquet():
    book = openpyxl.Workbook()
    for row in [["Week 7"], [], ["Category", "Amount"], *(list(record.values()) for record in RECORDS)]:
        book.active.append(row)
    book.save("t.xlsx")
    Path("t.csv").write_bytes(CLEAN.encode())
    duckdb.execute("COPY (FROM 't.csv') TO 't[1].parquet'")
    assert aggregate("t.xlsx") == aggregate("t[1].parquet") == EXPECTED
    book.create_sheet("Other").append(["a", "b"])
    book.save("t.xlsx")
    with pytest.raises(UsageError, match="several sheets"):
        aggregate("t.xlsx")
    assert aggregate({"path": "t.xlsx", "sheet": "Sheet"}) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (CLEAN + "Late, again,3\n", "line 5 has 3 fields"),
        (CLEAN + "Total,1203.75\n", "line 5 .* looks like a total"),
        (CLEAN + "\nExported on Monday\n", "line 6"),
        (CLEAN + 'x,"3\ny,4\n', "line 5 has a quote"),
        (CLEAN + "x,ten\n", "'ten', which is not a number"),
        (CLEAN + 'x,"1,5"\n', "mixes decimal points and decimal commas"),
        ("category;amount\nx;1.234\n", "set `decimal`"),
        ("category,amount\nx,$1\ny,€1\n", "several currencies"),
        ("category,Category\nx,y\n", "two columns"),
        (CLEAN + "Total amount,3 €\nx,1\n", "line 5 .* looks like a total"),
        (CLEAN + ",1203.75\n", "line 5 .* looks like a total"),
        ("Report,Week 12\n\ncategory,amount\nx,1\n", "could be the header"),
        ('category\tamount\n"it broke\t1\nsize 5"\t2\n', "quote on line 2"),
        ("category,amount\nx,12E34\n", "not a number"),
        ("1,2\n3,4\n", "where the header should be"),
        ("categroy,amount\nx,1\n", "did you mean 'categroy'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(write, text, cause):
    write({"t.csv": text.encode()})
    with pytest.raises(UsageError, match=cause):
        aggregate("t.csv")


def test_options_settle_what_the_file_leaves_open(write):
    write({"t.csv": "category;amount\nx;1.234\nTotal;1.234\n"})
    assert aggregate({"path": "t.csv", "decimal": ",", "skip_footer": 1}) == [
        {"category": "x", "count": 1, "sum": 1234}
    ]


def test_versions_and_telephone_numbers_are_not_merged_as_numbers(write):
    write({"t.csv": "version,phone,note\n3.1,+4930123456,don’t\n3.10,+4930123456,don’t\n".encode("cp1252")})
    assert [row["version"] for row in aggregate("t.csv", group_by="version")] == ["3.1", "3.10"]
    assert aggregate("t.csv", group_by="phone", where={"note": "don’t"}) == [{"phone": "+4930123456", "count": 2}]


def test_codes_stay_text_and_filters_match_by_value(write):
    write({"t.csv": "zip,n,kind\n01234,1.0,a\n1234,1,a\n01234,2,\n"})
    assert aggregate("t.csv", group_by="zip") == [{"zip": "01234", "count": 2}, {"zip": "1234", "count": 1}]
    assert aggregate("t.csv", where={"n": 1}) == aggregate("t.csv", where={"kind": "a"}) == [{"count": 2}]
    assert aggregate("t.csv", where={"kind": None}, measure="mean(n)") == [{"count": 1, "mean": 2}]
    assert aggregate("t.csv", where={"kind": "a' OR 1=1 --"}) == [{"count": 0}]


def test_checks_ask_a_table_for_totals_beyond_the_reach_of_a_loop(write):
    write({"t.csv": "kind,n\n" + "a,1\nb,2\n" * 75_000})
    checks = [
        "count_by(sources.t, 'kind').a == 75000",
        "sum(sources.t, 'n') == 225000",
        "sources.t.size() == size(sources['t'])",
    ]
    team = solo(sources={"t": "t.csv"}, agent={"run": lambda task: {}}, checks=checks)
    assert team.run_sync("job").status == "succeeded"
    walking = solo(sources={"t": "t.csv"}, agent={"run": lambda task: {}}, checks=["sources.t.all(row, row.n > 0)"])
    assert "use count_by" in walking.run_sync("job").error.message


CELLS = st.text(st.sampled_from('ab,;"\n |\té中'), min_size=1, max_size=6).map(lambda text: f"x{text}y")


@settings(max_examples=40)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"])
)
def test_whatever_a_csv_writer_writes_is_read_back(rows, separator, newline):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline).writerows([("one", "two"), *rows])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "t.csv")).write_bytes(text.getvalue().encode())
        team = solo(
            sources={"t": str(path)}, agent={"run": lambda task: {}}, grounding={"output.rows": {"copy": "sources.t"}}
        )
        assert team.run_sync("job").output["rows"] == [{"one": one, "two": two} for one, two in rows]
