"""Tables and records as people have them: workbooks, no header, nested fields, stray quotes."""

import datetime
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest
from allennlp.common.checks import ConfigurationError

from allennlp_finetune.data.formats import workbook
from tests import runs
from tests.data import reading
from tests.data.reading import write
from tests.results import jobs
from tests.tasks import labelled


def read(path, **keys):
    found = labelled.examples("classifier", path, exact_labels=True, **keys)
    return [(*texts, *labels) for texts, labels in found]


def book(name="a.xlsx", **sheets):
    result = openpyxl.Workbook()
    result.remove(result.active)
    for title, rows in sheets.items():
        sheet = result.create_sheet(title)
        for row in rows:
            sheet.append(row)
    result.save(name)
    return name


def test_a_workbook_reads_as_its_csv():
    cells = [7, 2.5, 0.1 + 0.2, True, datetime.datetime(2024, 1, 2), "007", 7]
    rows = [
        ("Export",),
        (),
        ("Text", "Label"),
        *(('a "b",\nc', cell) for cell in cells),
        (),
        (1, "x"),
    ]
    stored = openpyxl.load_workbook(book(data=rows))
    stored["data"]["B10"].number_format = "000"
    stored.save("a.xlsx")
    labels = ["7", "2.5", "0.3", "TRUE", "2024-01-02", "007", "007"]
    assert read("a.xlsx") == [*(('a "b",\nc', label) for label in labels), ("1", "x")]
    with pytest.raises(ConfigurationError, match="b.xlsx, line 5: 'label' is missing"):
        read(book("b.xlsx", data=[*rows[:4], ("d",)]))


def test_a_space_before_a_name_in_a_workbook_changes_no_cell():
    assert read(book(data=[("text", " label"), ("  a", "x")])) == [("  a", "x")]


def test_every_reader_takes_a_workbook():
    path = book(data=[("prompt", "completion"), ("the", " cat")])
    assert reading.targets(reading.reader(), path) == [" cat<|endoftext|>"]
    expected = [(["a", ","], ["B-X", "O"]), (["cat", "sat"], ["O", "B-X"])]
    for rows in (
        [("tokens", "tags"), ("a ,", "B-X O"), ("cat sat", "O B-X")],
        [("word", "tag"), ("a", "B-X"), (",", "O"), (), ("cat", "O"), ("sat", "B-X")],
    ):
        assert labelled.examples("tagger", book(data=rows)) == expected


def test_the_sheet_is_the_one_with_the_columns_or_the_one_named():
    first, second = ([("text", "label"), (text, "x")] for text in "ab")
    assert read(book(notes=[("About this file",)], empty=[], data=first)) == [("a", "x")]
    path = book(train=first, Test=second)
    assert read(path, sheet="test") == read(path, sheet=1) == [("b", "x")]
    for keys in ({}, {"sheet": "dev"}, {"sheet": 2}):
        with pytest.raises(ConfigurationError, match=r"(?=.*'sheet').*\['train', 'Test'\]"):
            read(path, **keys)


def test_a_workbook_that_is_too_large_or_damaged(monkeypatch):
    path = book(data=[("text", "label"), ("a", "x")])
    with pytest.raises(ConfigurationError, match="no whole .xlsx"):
        read(write("cut.xlsx", Path(path).read_bytes()[:-50]))
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", " " * 2_000_001)
    monkeypatch.setattr(workbook, "MAX_CELL_BYTES", 2_000_000)
    monkeypatch.setattr(openpyxl, "load_workbook", None)
    with pytest.raises(ConfigurationError, match="unpack to 2 MB.*CSV"):
        read(path)


ROWS = [("a cat, a dog", "4", "id1"), ("the hill", "7", "id2"), ("a, b, c", "4", "id3")]


@pytest.mark.parametrize("name", ["a.tsv", "tabs.csv", "a.txt", "b.csv", "a.xlsx", "a.json"])
def test_with_numbers_as_keys_a_table_has_no_header(name):
    commas = "".join(f'"{text}",{label},{other}\n' for text, label, other in ROWS)
    tabs = "".join("\t".join(row) + "\n" for row in ROWS)
    write(name, {"b.csv": commas, "a.json": json.dumps(ROWS)}.get(name, tabs))
    if name == "a.xlsx":
        book(data=ROWS)
    assert read(name, text_key=0, label_key=1) == [row[:2] for row in ROWS]
    assert reading.documents(name, text_key=2) == ["id1", "id2", "id3"]
    if name != "a.json":
        assert read(name, text_key=0, label_key=1, header_line=1) == [row[:2] for row in ROWS[1:]]
        with pytest.raises(ConfigurationError, match="columns' numbers: 0 'a cat, a dog', 1 '4'"):
            read(name)


def test_numbers_that_would_misread():
    path = write("a.csv", "text,label\na,x\n")
    with pytest.raises(ConfigurationError, match="line 1: .* looks like a header.*'header_line'"):
        read(path, text_key=0, label_key=1)
    with pytest.raises(ConfigurationError, match="looks like a header"):
        read(write("b.csv", "review,stars\na cat,4\na dog,5\n"), text_key=0, label_key=1)
    with pytest.raises(ConfigurationError, match="line 3: this row has 3 cells"):
        read(write("b.tsv", "a b\tpos\nc d\tneg\nhas\ttab\tneg\n"), text_key=0, label_key=1)
    with pytest.raises(ConfigurationError, match="column 2, but this table has 2"):
        read(path, text_key=1, label_key=2)
    with pytest.raises(ConfigurationError, match="'text_key' is -1"):
        read(path, text_key=-1)
    assert read(path, text_key=0, header_line=1) == [("a", "x")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_key_may_be_a_path(name):
    pair = {"en": "the", "ro": " cat", "tags": ["x", "y"]}
    runs.write_records("a.jsonl", [{"translation": pair}])
    jobs.table([(json.dumps(pair),)], header=["translation"])
    if name == "a.parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pytest.importorskip("pyarrow").table({"translation": [pair]}), name)
    reader = reading.reader(prompt_key="translation.en", completion_key="translation.ro")
    assert reading.targets(reader, name) == [" cat<|endoftext|>"]
    assert reader.schema.read_request({"translation": {"en": "a"}})[1]["prompt"] == "a"
    assert reader.schema.read_request({"prompt": "a"})[1]["prompt"] == "a"
    keys = {"prompt_template": "say {{ translation.en }}", "completion_key": "translation.ro"}
    assert reading.documents(name, **keys) == ["say the cat"]
    assert read(name, text_key="translation.en", label_key="translation.tags.1") == [("the", "y")]
    with pytest.raises(ConfigurationError, match="there is no 'translation.de', since .*en"):
        read(name, text_key="translation.de", label_key="translation.en")


def test_a_name_with_a_dot_in_it_is_no_path():
    path = runs.write_records("a.jsonl", [{"a.b": "own", "a": {"b": "nested"}, "label": "x"}])
    assert read(path, text_key="a.b") == [("own", "x")]


def test_a_tsv_cell_that_opens_with_a_quote_is_text():
    rows = [('"Go," he said', "a", "x"), ('"never closed', "b", "y"), ("c", "d", "x")]
    rows += [('size 15"', "e", "y"), ('"one', 'two"', "x"), ('"last', "f", "y")]
    content = "text\tmore\tlabel\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert read(write("a.tsv", content), text_pair_key="more") == rows
    excel = 'label\ttext\nx\t"def f():\n\treturn ""a"""\ny\t"two\nlines"\n'
    assert read(write("b.tsv", excel)) == [('def f():\n\treturn "a"', "x"), ("two\nlines", "y")]


@pytest.mark.parametrize(
    "header, row",
    [
        ("text,label", '"good cat,pos\n' + "a dog,neg\n" * 12 + 'size 15",neg'),
        ("text,label", '"good cat,pos\nsize 15",neg'),
        ("text,label", '"good cat,pos\n\nbig, red,pos\nsize 15",neg'),
        ("label,text", 'pos,"good cat\nneg,size 15"'),
        ("text,label,notes", '"good cat,pos,\nbad dog,neg,\nsize 15",neg,'),
        ("text,label,notes", "good, but small,pos,"),
        ("text,label,notes,more", "good, but small,pos,,"),
        ("text,label,notes", "good,pos"),
    ],
    ids=range(8),
)
def test_a_row_whose_cells_may_have_moved_is_an_error_with_its_line(header, row):
    cells = {"text": "fine", "label": "{}"}
    fine = ",".join(cells.get(name, "") for name in header.split(","))
    lines = [header, fine.format("pos"), row, fine.format("neg")]
    with pytest.raises(ConfigurationError, match="a.csv, line 3: "):
        read(runs.write_lines("a.csv", lines))


@pytest.mark.parametrize(
    "text",
    [
        "Hi Bob,\nthanks",
        "one, two\nthree, four\nfive",
        "costs 1,000\nok",
        "Price 1,200\nTax 1,300\nTotal due",
        "a,b\n1,2\n3,4",
    ],
)
def test_a_cell_of_several_lines_still_reads(text):
    rows = [("fine", "pos"), (text, "neg"), ("poor", "neg")]
    assert read(jobs.table(rows)) == rows


def test_quoting_says_which_it_is():
    path = write("a.csv", 'text,label\nb,pos\n"a,pos\n15",neg\n')
    assert read(path, quoting=True)[1:] == [("a,pos\n15", "neg")]
    assert read(path, quoting=False)[1:] == [('"a', "pos"), ('15"', "neg")]


@pytest.mark.parametrize(
    "content",
    [
        "text,label,notes\na,x,n,\nb,y,,\n",
        "text,label,,\na,x\nb,y,,\n",
        'text,label,"notes\n(free, optional)"\na,x,1\nb,y,2\n',
        "| text | label |\n|---|:---:|\n| a| x |\n| b| y |\n",
    ],
)
def test_other_harmless_shapes(content):
    assert read(write("a.csv", content)) == [("a", "x"), ("b", "y")]


def test_a_column_with_another_name_gets_one_message():
    config = jobs.config("classifier", jobs.table([("a", "x")] * 30, header=("text", "intent")))
    result = runs.train_by_command(config, "run", check=False, has_plugin=False)
    (error,) = (
        line for line in result.stderr.splitlines() if "rror" in line or "Exception" in line
    )
    assert "['text', 'intent']" in error and "'label_key'" in error and "no header" not in error
