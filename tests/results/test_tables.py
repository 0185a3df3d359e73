"""`allennlp predict` from a table to a table, `evaluate --mistakes`, and the report's table."""

import csv
import datetime
import json
from collections import Counter
from pathlib import Path

import allennlp.commands
import openpyxl
import pandas
import pyarrow.parquet
import pytest
from allennlp.common.checks import ConfigurationError
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape
from sklearn.metrics import classification_report

import allennlp_finetune as plugin
from allennlp_finetune.base.tables import write_table
from allennlp_finetune.host import predicting
from allennlp_finetune.tasks.labelled.predictor import LabelledPredictor
from tests import runs, tiny
from tests.results import jobs
from tests.tasks import labelled

ROWS = [("007", "the cat sat on a mat"), ("-5", ""), ("", ""), ("=1+1", "a\nhill"), ("3", "dog")]


@pytest.fixture
def command(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["allennlp", *map(str, arguments)])
        monkeypatch.setattr("sys.excepthook", None)
        allennlp.commands.main()

    return run


@pytest.fixture
def predict(command):
    def run(data, output="out.csv", *flags):
        command("predict", "run/model.tar.gz", data, "--output-file", output, *flags)
        return rows_in(output)

    return run


def trained(task="single_label", changes=None, **keys):
    return plugin.train(labelled.config(task, changes, layers=1, **keys), "run")


def rows_in(name):
    if name.endswith((".csv", ".tsv")):
        with open(name, encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, delimiter="\t" if "tsv" in name else ","))
    if name.endswith(".xlsx"):
        header, *rows = openpyxl.load_workbook(name).active.values
        return [dict(zip(header, row)) for row in rows]
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    return list(map(json.loads, Path(name).read_text().splitlines()))


def test_every_row_and_column_goes_from_each_format_to_each(predict, monkeypatch):
    monkeypatch.setattr(predicting, "_MOST_ROWS", 3)
    run, frame = trained(), pandas.DataFrame(ROWS, columns=["id", "text"])
    expected = [run.predict(text)[0] if text else None for _, text in ROWS]
    frame.to_csv("in.csv", index=False, sep=";")
    frame.to_csv("in.txt", index=False, sep="\t", encoding="utf-16")
    frame.to_json("in.json", orient="records")
    frame.to_parquet("in.parquet")
    write_table(Path("in.xlsx"), list(frame), frame.to_dict("records"))
    outputs = ["csv", "tsv", "xlsx", "parquet", "jsonl"]
    for source, suffix in zip(
        ["csv", "txt", "json", "xlsx", "parquet"] * 2, outputs + outputs[::-1]
    ):
        found = predict(f"in.{source}", f"new/out.{suffix}")
        assert list(found[1]) == ["id", "text", "prediction", "confidence"]
        ids = [f"'{one}" if one == "=1+1" and "sv" in suffix else one for one, _ in ROWS]
        assert [str(row["id"] or "") for row in found] == ids
        assert [row["text"] or "" for row in found] == [text for _, text in ROWS]
        assert [row["prediction"] or None for row in found] == [x and x["label"] for x in expected]
        chances = [max(one["probs"].values()) if one else 0 for one in expected]
        assert [float(row["confidence"] or 0) for row in found] == pytest.approx(chances, abs=1e-5)


def test_blank_lines_and_repeated_or_taken_names_lose_nothing(predict):
    trained()
    for name, content in [
        ("a.csv", "text\ncat\n\n---\n\n\n"),
        ("a.txt", "cat\n\n---\n\n"),
        ("b.txt", "text\ncat\n\na\n"),
        ("c.txt", "n,text\n1,a\n2,\nn,text\n"),
    ]:
        Path(name).write_text(content)
        assert [bool(row["prediction"]) for row in predict(name)] == [True, False, True]
    Path("a.csv").write_text("n,text,n,prediction\n1,cat,2,old\n\n")
    (row,) = predict("a.csv")
    assert list(row.items())[:4] == [
        ("n", "1"),
        ("text", "cat"),
        ("n.1", "2"),
        ("input_prediction", "old"),
    ]


def test_json_lines_keep_the_predictors_outputs_and_a_tables_own_labels(predict):
    (expected,) = trained().predict("cat")
    (row,) = predict(runs.write_records("a.jsonl", [{"text": "cat", "label": "x"}]), "out.jsonl")
    assert row.items() >= {**expected, "input_label": "x", "text": "cat"}.items()
    (row,) = predict(jobs.table([("cat", "x")]), "out.jsonl")
    assert (row["label"], row["prediction"], row["probs"]) == ("x", *expected.values())


def test_parquet_keeps_its_types_and_gives_mixed_values_one(predict):
    trained("multi_label")
    columns = {
        "text": ["cat", None],
        "at": [datetime.datetime(2020, 1, 2), None],
        "raw": [b"\xff", b""],
    }
    table = pyarrow.table({**columns, "n": pyarrow.array([1, None], pyarrow.int8())})
    pyarrow.parquet.write_table(table, "a.parquet")
    predict("a.parquet", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").select(table.column_names).equals(table)
    records = [{"text": "cat", "id": 1, "more": {}}, {"text": "a", "id": "b", "late": 2.5}]
    found = predict(runs.write_records("a.jsonl", records), "out.parquet")
    assert [(one["id"], one["late"]) for one in found] == [("1", None), ("b", 2.5)]
    assert isinstance(found[0]["prediction"], list)


@settings(max_examples=15, deadline=None)
@given(st.lists(st.text() | st.sampled_from(["=A1", "#N/A", "_x0041_", "1.50", "1e5", "12" * 9])))
def test_a_workbook_holds_any_text_as_it_is(texts):
    texts = ["a", *texts]
    write_table(Path("a.xlsx"), ["=n", "text"], ({"=n": 1, "text": one} for one in texts))
    cells = list(openpyxl.load_workbook("a.xlsx").active)
    assert {cell.data_type for row in cells for cell in row} <= {"s", "n", "inlineStr"}
    values = ["" if cell.value is None else unescape(str(cell.value)) for _, cell in cells[1:]]
    assert values == texts


def test_a_workbooks_column_is_all_numbers_or_all_text():
    columns = {"price": ["19.90", "123456.78", "-5", ""], "id": ["007", "-5", "1.10", "1"]}
    write_table(
        Path("a.xlsx"), list(columns), (dict(zip(columns, x)) for x in zip(*columns.values()))
    )
    assert [tuple(row.values()) for row in rows_in("a.xlsx")] == list(
        zip([19.9, 123456.78, -5, None], columns["id"])
    )
    assert openpyxl.load_workbook("a.xlsx").active["A2"].number_format == "0.00"
    write_table(Path("a.parquet"), ["a"], [{"a": 1.5}, {"a": True}])
    assert rows_in("a.parquet") == [{"a": "1.5"}, {"a": "True"}]


def test_a_failure_leaves_the_old_output_and_names_its_line(predict, monkeypatch):
    trained()
    for name in ("out.csv", "out.xlsx"):
        Path(name).write_text("old")
    with pytest.raises(ConfigurationError, match="would be overwritten"):
        predict("out.csv")
    with pytest.raises(ConfigurationError, match="a.csv, line 3: a workbook holds"):
        predict(jobs.table([("a", "b"), ("a " * 20_000, "b")]), "out.xlsx")
    with pytest.raises(ConfigurationError, match="a.jsonl, line 2"):
        predict(runs.write_records("a.jsonl", [{"text": "a"}, {"txt": "b"}]))
    monkeypatch.setattr(LabelledPredictor, "_outputs", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predict("a.csv")
    assert {path.read_text() for path in Path().glob("*out.*")} == {"old"}


def test_a_tagger_takes_texts_and_conll(predict):
    run = trained("tagger", {"trainer.num_epochs": 6})
    expected = run.predict("the cat sat")[0]["entities"]
    Path("a.txt").write_text("the O\ncat B-PET\nsat O\n\nhill B-PLACE\n")
    Path("b.txt").write_text("the cat sat\nhill\n")
    for name in ("a.txt", "b.txt", jobs.table([("the cat sat", "x"), (" ", "y")])):
        first, _ = predict(name)
        assert expected and json.loads(first["prediction"]) == expected


def test_a_language_model_answers_each_row_and_takes_no_column_for_an_option(predict):
    path = jobs.table([(text, "a cat") for text in jobs.texts(20)], header=("q", "a"))
    keys = {"dataset_reader.prompt_key": "q", "dataset_reader.completion_key": "a"}
    run = plugin.train(jobs.config("lm", path, keys, "gpt2"), "run")
    prompts = ["the red dog sat on a", "", "a"]
    expected = [one and run.predict(one)[0]["completion"] for one in prompts]
    for header in (("q", "temperature"), ("q", "a")):
        found = predict(jobs.table([(one, "warm") for one in prompts], "b.csv", header))
        assert [row["prediction"] for row in found] == expected


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_a_classifiers_mistakes_add_up_to_its_score(task):
    run = trained(task)
    records = [{"id": n, **one} for n, one in enumerate(list(labelled.records(task, 30, 2)) * 2)]
    Path("test.json").write_text(json.dumps(records))
    scores, wrong = run.evaluate("test.json", "wrong.jsonl"), rows_in("wrong.jsonl")
    assert len({row["id"] for row in wrong}) == len(wrong) > 0
    assert all(row.items() >= records[row["id"]].items() for row in wrong)
    sizes = [abs(row["error" if task == "regression" else "confidence"]) for row in wrong]
    assert sizes == sorted(sizes, reverse=True)
    if task == "regression":
        errors = [(row["prediction"] - row["label"]) ** 2 for row in wrong]
        assert sum(errors) / 60 == pytest.approx(scores["mse"], abs=1e-12)
    else:
        assert (60 - len(wrong)) / 60 == scores["accuracy"]
        assert all(set(row["prediction"]) != set(row["label"]) for row in wrong)


@pytest.mark.parametrize("layout", ["words", "spans", "parts of speech"])
def test_a_taggers_mistakes_add_up_to_its_score(layout):
    records, total = list(labelled.records("tagger", 80)), 0
    for record in records:
        words, spans = record["tokens"], []
        for place, word in enumerate(words):
            start = len(" ".join(words[: place + 1])) - len(word)
            spans += (
                [[start, start + len(word), labelled.TAGS[word][2:]]]
                if word in labelled.TAGS
                else []
            )
        record["tags"] = [f"B-{labelled.TAGS[x][2:]}" if x in labelled.TAGS else "O" for x in words]
        total += len(words if layout == "parts of speech" else spans)
        if layout == "parts of speech":
            record["tags"] = [f"N{len(word)}" for word in words]
        elif layout == "spans":
            record.clear()
            record.update(text=" ".join(words), spans=spans)
    path = runs.write_records("a.jsonl", records)
    run = plugin.train(jobs.config("tagger", path, {"dataset_reader.max_length": 8}, rate=0), "run")
    scores, wrong = run.evaluate(path, "wrong.jsonl"), rows_in("wrong.jsonl")
    counts = Counter(row["mistake"] for row in wrong)
    right = total - counts["missed"] - counts["wrong"]
    if layout == "parts of speech":
        assert counts.keys() == {"wrong"} and right / total == scores["accuracy"]
    else:
        assert (
            len(counts) == 3
            and 2 * right / (2 * right + len(wrong) + counts["wrong"]) == scores["f1"]
        )
    for row in (row for row in wrong if row["expected"]):
        text = row.get("text") or " ".join(row["tokens"])
        assert (
            text[row["expected_start"] : row["expected_end"]] == row["expected_text"] in tiny.WORDS
        )


def test_the_commands_need_no_package_and_print_scikit_learns_scores():
    run = trained(changes={"data_loader": {"batch_sampler": {"type": "bucket", "batch_size": 4}}})
    flags = "--mistakes", "wrong.csv", "--batch-size", 3
    printed = runs.command("evaluate", "run", "train.jsonl", *flags, has_plugin=False).stdout
    runs.command(
        "predict",
        "run/model.tar.gz",
        "-",
        "--output-file",
        "out.csv",
        has_plugin=False,
        input=Path("train.jsonl").read_text(),
    )
    gold, found = ([row[name] for row in rows_in("out.csv")] for name in ("label", "prediction"))
    assert len(rows_in("wrong.csv")) == sum(map(str.__ne__, gold, found))
    lines = [line.split() for line in printed.splitlines()]
    report = classification_report(gold, found, output_dict=True, zero_division=0)
    for label in run.predictor._model.labels:
        *scores, support = report[label].values()
        assert [label, *(f"{one:.3f}" for one in scores), str(int(support))] in lines
    (pair, times), *_ = Counter(x for x in zip(gold, found) if x[0] != x[1]).most_common()
    assert [*pair, str(times)] in lines


def test_mistakes_are_refused_for_a_language_model_and_in_place_of_the_data():
    run = trained()
    with pytest.raises(ConfigurationError, match="would be overwritten"):
        run.evaluate("valid.jsonl", "valid.jsonl")
    with pytest.raises(ConfigurationError, match="--mistakes is for"):
        plugin.train(runs.lm_config(), "lm").evaluate("valid.jsonl", "wrong.csv")


def test_the_report_writes_a_row_for_each_run(command):
    first = trained()
    second = plugin.train("run/config.json", "=2", {"trainer.num_epochs": 1})
    command("report", "run", "=2", "-o", "runs.csv")
    found = rows_in("runs.csv")
    assert [(row["run"], row["trainer.num_epochs"]) for row in found] == [
        ("run", "2"),
        ("'=2", "1"),
    ]
    for row, run in zip(found, (first, second)):
        assert float(row["best_validation_loss"]) == run.metrics["best_validation_loss"]
